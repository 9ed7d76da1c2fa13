//! What the task would do now. Writes nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::choice;
use super::plan::{Planner, small_gain, time_of_job};
use crate::pg::Oid;
use crate::pg::transaction::{self, Commits};
use crate::storage::parts::Kind;
use crate::storage::sizes::{self, Size};
use crate::storage::survey::Survey;
use crate::synapse::Synapse;
use crate::words;

pub struct Forecast {
    /// The bytes that each table would give back, with its indexes and long values. Largest first.
    pub tables: Vec<(String, i64)>,
    /// The free space that the largest step needs, beyond `min_free_space`.
    pub room_needed: i64,
    /// A rough figure, for `CALL prune_all()`.
    pub time: Duration,
    /// Sentences on what would not shrink, with its size.
    pub notes: String,
}

impl Forecast {
    pub fn bytes(&self) -> i64 {
        self.tables.iter().map(|(_, bytes)| bytes).sum()
    }
}

pub fn forecast(synapse: &Synapse) -> Forecast {
    forecast_without(synapse, &[])
}

/// For a caller that has already found these tables unreadable.
pub fn forecast_without(synapse: &Synapse, left_out: &[Oid]) -> Forecast {
    let mut planner = Planner::new(synapse, Commits::Caller);
    let mut notes = Vec::new();
    while let Some((table, item)) = planner.next_table() {
        if !left_out.contains(&table)
            && let Err(error) = transaction::catching(|| planner.look_at(table, synapse))
        {
            notes.push(format!("The figure leaves out {item}: {}.", sizes::why_unread(&error)));
        }
    }
    let plan = planner.finish(synapse);
    notes.push(plan.notes());

    let mut gains: BTreeMap<String, i64> = BTreeMap::new();
    for candidate in plan.candidates.iter().filter(|candidate| candidate.gain > 0) {
        *gains.entry(candidate.part.table_name.clone()).or_default() += candidate.gain;
    }
    let mut tables: Vec<_> = gains.into_iter().collect();
    tables.sort_by_key(|&(_, bytes)| Reverse(bytes));
    Forecast {
        tables,
        room_needed: plan.candidates.iter().map(|candidate| candidate.room_needed()).max().unwrap_or(0),
        time: plan.candidates.iter().map(|candidate| candidate.time()).sum(),
        notes: words::sentences(notes),
    }
}

/// What shrinking some tables would bring and cost.
#[derive(Default)]
pub struct Shrinking {
    pub bytes: i64,
    pub time: Duration,
    pub room_needed: i64,
}

/// If this share of the live rows of these tables were removed first. Space that is dead already is not counted.
pub fn after_removing(synapse: &Synapse, tables: &[&Size], share: f64) -> Shrinking {
    let (covered, mut all) = (choice::covered_tables(synapse), Shrinking::default());
    for table in tables.iter().filter(|table| covered.iter().any(|(oid, _)| *oid == table.heap.table)) {
        let freed = (table.live_bytes() as f64 * share) as i64;
        let survey = Survey { size: table.total_bytes, ..Survey::default() };
        if freed == 0
            || !survey.is_worth(freed + table.dead_bytes, small_gain())
            || table.heap.refusal(synapse).is_some()
        {
            continue;
        }
        let staying =
            |bytes: i64| (bytes as f64 * (table.live_bytes() - freed) as f64 / table.total_bytes as f64) as i64;
        let (heap, indexes) = (table.total_bytes - table.index_bytes, table.index_bytes);
        let indexes_share = indexes as f64 / table.total_bytes as f64;
        all.bytes += if table.heap.obstacle().is_none() { freed } else { (freed as f64 * indexes_share) as i64 };
        all.time += time_of_job(Kind::Heap, true, heap, staying(heap));
        all.time += time_of_job(Kind::Index, false, indexes, staying(indexes));
        all.room_needed = all.room_needed.max(2 * staying(indexes));
    }
    all
}
