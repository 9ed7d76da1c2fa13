//! The sizes of the database, its free space, and its largest tables and rooms, recorded once a day.

use std::collections::HashMap;

use super::{sizes, space};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Sql, disk, server};
use crate::synapse::Synapse;
use crate::synapse::contents::Owner;

pub const DATABASE: &str = "database";
pub const FREE_SPACE: &str = "free space";
pub const TABLE: &str = "table";
pub const ROOM: &str = "room";

const DAYS_KEPT: i32 = 400;
const TABLES_RECORDED: usize = 20;
const ROOMS_RECORDED: usize = 10;
/// Of each table, in a transaction of its own.
const PAGES_SAMPLED: f64 = 200.0;

/// Does nothing if today has its record, or if that cannot be written now. `enter` begins each transaction, and
/// says whether the extension may write.
pub fn record_today(commits: Commits, enter: impl Fn() -> bool) {
    let step = |work: &mut dyn FnMut(&Synapse)| {
        commits.transaction(|| enter() && transaction::catching(|| Synapse::locate().map(|found| work(&found))).is_ok())
    };
    let mut tables = Vec::new();
    step(&mut |synapse| {
        if !is_recorded() {
            tables = sizes::largest_files(synapse);
        }
    });
    tables.truncate(TABLES_RECORDED);

    let mut rooms: HashMap<String, i64> = HashMap::new();
    for (name, bytes) in tables.iter().filter(|(_, bytes)| *bytes * ROOMS_RECORDED as i64 * 5 >= tables[0].1) {
        step(&mut |synapse| {
            let owners = |table| synapse.largest_owners(&table, Owner::Room, PAGES_SAMPLED, 10 * ROOMS_RECORDED as i64);
            for (mut room, share) in synapse.table(name).map(owners).unwrap_or_default() {
                *rooms.entry(room.remove(0)).or_default() += (*bytes as f64 * share) as i64;
            }
        });
    }
    let mut rooms: Vec<_> = rooms.into_iter().filter(|(room, _)| room.starts_with('!')).collect();
    rooms.sort_by_key(|(_, bytes)| -bytes);
    rooms.truncate(ROOMS_RECORDED);

    if !tables.is_empty() {
        step(&mut |_| save(&tables, &rooms));
    }
}

fn is_recorded() -> bool {
    let text = "SELECT EXISTS (SELECT FROM synapse_prune.sizes WHERE day = (now() AT TIME ZONE 'UTC')::date)";
    Sql::as_extension_owner().one(text, &[])
}

fn save(tables: &[(String, i64)], rooms: &[(String, i64)]) {
    if space::has_run_out() {
        return;
    }
    let mut rows = vec![(DATABASE, server::quoted_database_name(), disk::database_bytes())];
    rows.extend(disk::free_for_data().map(|free| (FREE_SPACE, "data".into(), free)));
    rows.extend(tables.iter().map(|(name, bytes)| (TABLE, name.clone(), *bytes)));
    rows.extend(rooms.iter().map(|(id, bytes)| (ROOM, id.clone(), *bytes)));
    let (kinds, subjects, bytes): (Vec<_>, Vec<_>, Vec<_>) = rows.into_iter().collect();
    Sql::as_extension_owner().execute(
        "WITH today(day) AS (SELECT (now() AT TIME ZONE 'UTC')::date),
              expired AS (DELETE FROM synapse_prune.sizes WHERE day < (SELECT day FROM today) - $4)
         INSERT INTO synapse_prune.sizes
         SELECT day, new.*, (SELECT coalesce(sum(total_bytes_given_back), 0) FROM synapse_prune.last_runs)
         FROM today, unnest($1, $2, $3) new ON CONFLICT DO NOTHING",
        &[&kinds, &subjects, &bytes, &DAYS_KEPT],
    );
}
