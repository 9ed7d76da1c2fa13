//! Work that cannot wait for `work_hours`: watching the quarantine, and keeping the marks and pins in order.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::ledger::{self, Release};
use super::summary::Done;
use super::unrestorable::Unrestorable;
use super::{quarantine, restore};
use crate::contract::Batch;
use crate::pg::{Sql, Timestamp, hooks};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::preconditions::check_rows;

/// Past this many groups, a SQL call too checks the quarantine only as often as the worker does.
const MOST_CHECKED_BY_A_CALL: i64 = 1_000_000;
/// A smaller quarantine row counts as this many groups.
const LEAST_COST: i32 = 20;

/// Checks quarantine rows for groups that have come into use, and drops what is past its time or can never come back.
/// Returns whether there were any.
///
/// A late reference most likely comes soon after the removal, so a quarantine row is checked only if references have been
/// written or deleted, and less often as it ages: at the least every 10 ms for each group in quarantine, which is about a
/// thousandth of the time. Quarantine rows not checked since `all_since` are checked in any case.
///
/// Quarantine rows are dropped oldest first, since a group can come back only with its ancestors, which are in later ones.
pub fn tend_quarantine(batch: &Batch, synapse: &Synapse, all_since: Option<Timestamp>) -> bool {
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
            &MOST_CHECKED_BY_A_CALL,
            &LEAST_COST,
        ],
    );
    // The wrong main database would say that nothing in quarantine is in use.
    let is_misled = || synapse.is_split() && hooks::guard("quarantine_main") && check_rows(synapse).is_err();
    if due.is_empty() || is_misled() {
        return false;
    }
    let (size, mut used) = (batch.size("checking the quarantine", 5000, 200_000), 0);
    let (began, mut ancestors, mut unrestorable) = (Instant::now(), Ancestors::default(), Unrestorable::default());
    // Upkeep goes on while a setting is rejected, but the value that took its place may be shorter than was meant.
    let is_time_in_doubt =
        LazyCell::new(|| settings::rejected::find().is_some() && hooks::guard("rejected_quarantine"));
    for (quarantine_row, groups, expired) in due {
        let rescued = restore::rescue(synapse, quarantine_row);
        let restored = rescued.unwrap_or_default();
        let is_needed = restored.stuck + restored.damaged > 0
            || (expired && (*is_time_in_doubt || ancestors.are_in(synapse, quarantine_row)));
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
        batch.count(|done: &mut Done| done.restored += restored.back);
        used += i64::from(groups.max(LEAST_COST));
        // The next batch has to search for ancestors again, so this one must be worth its search.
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
struct Ancestors {
    quarantine_rows: HashSet<i64>,
    searched_below: i64,
    cost: Duration,
}

impl Ancestors {
    /// Ask in order of ids. Usually no earlier quarantine row is left to search.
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

/// Releases a batch of the ledger's groups. Returns whether there were any.
pub fn release(batch: &Batch, synapse: &Synapse, which: Release) -> bool {
    in_chunks(batch, "taking back marks", || ledger::release_newest(synapse, which))
}

/// Releases a batch of the pins that no ledger records, from the group `next` on. Returns whether there were any.
pub fn release_unrecorded(batch: &Batch, synapse: &Synapse, next: &mut i64) -> bool {
    in_chunks(batch, "taking back marks", || ledger::release_unrecorded(synapse, next))
}

/// Pins a batch of the groups whose pins are missing or would not last. Returns whether there were any.
pub fn pin(batch: &Batch, synapse: &Synapse) -> bool {
    in_chunks(batch, "pinning marked groups", || ledger::pin_next(synapse))
}

/// `next` does one chunk and gives its number of groups, if one is left.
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
