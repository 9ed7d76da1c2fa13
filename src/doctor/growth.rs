//! Findings on a disk that is filling, and on what fills it.

use crate::outcome::Finding;
use crate::pg::{DAY, Timestamp, disk};
use crate::storage::growth::TABLE;
use crate::storage::sizes;
use crate::storage::trend::Trend;
use crate::synapse::{Synapse, contents};
use crate::words;

const SOON_DAYS: u32 = 14;
/// Outside the rooms' history, no table of a usual server has more than 11%.
const UNUSUAL_PERCENT: i64 = 15;
const HINT: &str = "prune_explain() says whose the rows are, and what to do.";

pub fn examine(synapse: &Synapse) -> Vec<Finding> {
    let trend = Trend::read();
    let disk = match trend.disk_full_at().filter(|at| *at < Timestamp::now() + DAY * SOON_DAYS) {
        Some(_) => Finding::warning("growth", trend.sentences(), "prune_explain() says what grows, and what to do."),
        None => Finding::ok("growth", trend.sentences()),
    };
    vec![disk, large_tables(synapse, &trend)]
}

fn large_tables(synapse: &Synapse, trend: &Trend) -> Finding {
    const NAME: &str = "large_tables";
    let database = disk::database_bytes().max(1);
    let describe = |(table, bytes): (String, i64)| {
        let (percent, size) = (100 * bytes / database, words::bytes(bytes));
        let rate = trend.bytes_per_day(TABLE, &table).filter(|rate| rate * i64::from(SOON_DAYS) >= bytes);
        let growth = rate.map(|rate| format!(", and grows by {} a day", words::bytes(rate))).unwrap_or_default();
        (percent >= UNUSUAL_PERCENT || rate.is_some())
            .then(|| format!("Table {table} has {size}, {percent}% of the database{growth}."))
    };
    let mut tables = sizes::largest_files(synapse);
    tables.retain(|(table, bytes)| {
        *bytes >= sizes::WORTH_EXPLAINING && !contents::of(table).is_some_and(|it| it.is_history)
    });
    match words::sentences(tables.into_iter().filter_map(describe)) {
        none if none.is_empty() => Finding::ok(NAME, "No table is unusually large, or grows unusually fast."),
        sentences => Finding::warning(NAME, sentences, HINT),
    }
}
