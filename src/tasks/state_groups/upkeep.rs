//! Work that cannot wait for `work_hours`: checking the quarantine, and pinning or releasing marked groups.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::ledger::{self, Release};
use super::summary::RunCounts;
use super::unrestorable::Unrestorable;
use super::{quarantine, restore};
use crate::contract::Batch;
use crate::pg::{Sql, Timestamp, hooks};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::preconditions::check_rows;

/// Past this many groups, a SQL call too checks the quarantine only as often as the worker does.
const MAX_GROUPS_CHECKED_BY_CALL: i64 = 1_000_000;
/// The fixed cost of checking a quarantine row, in groups.
const MIN_COST_PER_ROW: i32 = 20;

/// Checks quarantine rows for groups that have come into use, and drops groups that have expired or cannot be restored.
/// Returns whether any row was due.
///
/// A late reference most likely comes soon after the removal. So a row is checked only if references have been written
/// or deleted, and less often as it ages. The longest interval is 10 ms for each group in quarantine, so that checking
/// takes about 0.1% of the time. Rows not checked since `all_since` are checked in any case.
///
/// Rows are dropped oldest first, since restoring a group needs its ancestors, which are in later rows.
pub fn check_quarantine(batch: &Batch, synapse: &Synapse, all_since: Option<Timestamp>) -> bool {
    let (sql, now) = (Sql::as_extension_owner(), Timestamp::now());
    let writes = synapse.references_written() + synapse.main().references_deleted();
    let due: Vec<(i64, i32, bool)> = sql.rows(
        "SELECT id, size, removed_at <= $4 - kept FROM synapse_prune.quarantine,
                (SELECT sum(greatest(size, $6)), make_interval(secs => $1)
                 FROM synapse_prune.quarantine) everything(total, kept)
         WHERE removed_at + kept <= $4 AND (checked_at <= removed_at + kept OR checked_writes IS NOT NULL)
            OR checked_at < $2 AND total <= $5
            OR (checked_writes IS DISTINCT FROM $3 OR removed_at + kept <= $4) AND $4 - checked_at >
               least(greatest(checked_at - removed_at, '1 s'), greatest(total * interval '10 ms', '1 min'))
         ORDER BY CASE WHEN removed_at + kept <= $4 THEN id END, id DESC LIMIT 1000",
        &[
            &settings::QUARANTINE.duration().as_secs_f64(),
            &all_since,
            &writes,
            &now,
            &MAX_GROUPS_CHECKED_BY_CALL,
            &MIN_COST_PER_ROW,
        ],
    );
    // The wrong main database would say that nothing in quarantine is in use.
    let has_wrong_main_store = || synapse.is_split() && hooks::guard("quarantine_main") && check_rows(synapse).is_err();
    if due.is_empty() || has_wrong_main_store() {
        return false;
    }
    let (size, mut used) = (batch.size("checking the quarantine", 5000, 200_000), 0);
    let (began, mut ancestors, mut unrestorable) =
        (Instant::now(), NeededAncestors::default(), Unrestorable::default());
    // Upkeep goes on while a setting is rejected, but the value that took its place may be shorter than was meant.
    let has_rejected_setting =
        LazyCell::new(|| settings::rejected::find().is_some() && hooks::guard("rejected_quarantine"));
    for (quarantine_row, groups, expired) in due {
        let rescued = restore::rescue(synapse, quarantine_row);
        let restored = rescued.unwrap_or_default();
        let is_needed = restored.stuck + restored.damaged > 0
            || (expired && (*has_rejected_setting || ancestors.are_in(synapse, quarantine_row)));
        if expired && !is_needed {
            quarantine::delete(quarantine_row);
        } else {
            sql.execute(
                "UPDATE synapse_prune.quarantine SET checked_at = greatest($2, $3), checked_writes = $4 WHERE id = $1",
                &[&quarantine_row, &now, &all_since, &(!is_needed).then_some(writes)],
            );
            if rescued.is_none() && !is_needed {
                unrestorable.drop_from(synapse, quarantine_row);
            }
        }
        batch.count(|done: &mut RunCounts| done.restored += restored.back);
        used += i64::from(groups.max(MIN_COST_PER_ROW));
        // Each batch repeats the search for ancestors, so it goes on until that search is at most half of its time.
        let is_full = used >= size && began.elapsed() >= 2 * (ancestors.cost + unrestorable.cost);
        // A rescue may have emptied later quarantine rows.
        if is_full || restored.back > 0 {
            break;
        }
    }
    batch.used(used);
    true
}

/// The quarantine rows that hold ancestors of groups which are in use and could not be restored yet.
#[derive(Default)]
struct NeededAncestors {
    quarantine_rows: HashSet<i64>,
    searched_below: i64,
    cost: Duration,
}

impl NeededAncestors {
    /// Must be called in ascending order of ids. Usually no earlier quarantine row is left to search.
    fn are_in(&mut self, synapse: &Synapse, quarantine_row: i64) -> bool {
        let (from, began) = (std::mem::replace(&mut self.searched_below, quarantine_row), Instant::now());
        let query = "SELECT id FROM synapse_prune.quarantine WHERE id >= $1 AND id < $2";
        for earlier in Sql::as_extension_owner().rows(query, &[&from, &quarantine_row]) {
            self.quarantine_rows
                .extend(restore::needed(synapse, earlier).into_iter().flat_map(|needed| needed.quarantine_rows));
        }
        self.cost = self.cost.max(began.elapsed());
        self.quarantine_rows.contains(&quarantine_row) && hooks::guard("keep_ancestors")
    }
}

pub fn release(batch: &Batch, synapse: &Synapse, which: Release) -> bool {
    in_chunks(batch, "taking back marks", || ledger::release_newest(synapse, which))
}

pub fn release_unrecorded(batch: &Batch, synapse: &Synapse, next: &mut i64) -> bool {
    in_chunks(batch, "taking back marks", || ledger::release_unrecorded(synapse, next))
}

pub fn pin(batch: &Batch, synapse: &Synapse) -> bool {
    in_chunks(batch, "pinning marked groups", || ledger::pin_next(synapse))
}

/// Calls `next`, which does a chunk and returns its number of groups, until the batch is full. False if none was left.
fn in_chunks(batch: &Batch, activity: &'static str, mut next: impl FnMut() -> Option<i64>) -> bool {
    let Some(mut used) = next() else { return false };
    let size = batch.size(activity, 2000, 100_000);
    while used < size
        && let Some(groups) = next()
    {
        used += groups;
    }
    batch.used(used);
    true
}
