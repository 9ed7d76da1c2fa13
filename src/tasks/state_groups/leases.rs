//! Keeps Synapse's own deleter away from our marks.
//!
//! It takes any mark that is over ten minutes old, keeps no quarantine, and turns the group's children into snapshots.
//! So our marks are dated in the future. That lease can end in two ways: it runs out, or Synapse bumps the mark.

use std::time::Duration;

use super::graph::GroupSet;
use super::ledger::{self, Chunk, Ledger};
use crate::pg::{DAY, Sql, Timestamp, hooks};
use crate::synapse::Synapse;
use crate::synapse::state_store::ascending;
use crate::tasks::{Batch, Finding};

/// A run renews a lease that has less left, so that a monthly call is in time.
const LEAST_LEASE: Duration = DAY.saturating_mul(35);
/// The doctor warns when a lease has less left.
const ENDING: Duration = DAY.saturating_mul(14);
/// Well within the ten minutes from a bump to Synapse's deleter.
pub const LOOK_FOR_BUMPS_EVERY: Duration = Duration::from_secs(240);
/// Bounds memory. A bump is among the newest marks.
const MOST_MARKS_READ: i64 = 100_000;

const MARKED: Ledger = Ledger { offline: false };

/// When the first lease ends. `None` if nothing is marked.
pub fn deadline() -> Option<Timestamp> {
    let query = "SELECT min(lease_ms) FROM synapse_prune.ledger WHERE event_position IS NOT NULL";
    Sql::as_extension_owner().one::<Option<i64>>(query, &[]).map(Timestamp::from_unix_ms)
}

/// Renews the first chunk whose lease is too short, or has been overtaken by a renewal. Returns its number of groups.
pub fn renew_next(batch: &Batch, synapse: &Synapse) -> Option<i64> {
    if !hooks::guard("renew_lease") {
        return None;
    }
    let (id, old, earlier) = Sql::as_extension_owner().optional(
        "SELECT id, lease_ms, earlier
         FROM (SELECT id, lease_ms, coalesce(lag(lease_ms) OVER (ORDER BY id), 0) AS earlier
               FROM synapse_prune.ledger WHERE event_position IS NOT NULL) chunk
         WHERE lease_ms < $1 OR lease_ms <= earlier ORDER BY id LIMIT 1",
        &[&(Timestamp::now() + LEAST_LEASE).unix_ms()],
    )?;
    let (chunk, lease) = (MARKED.first_chunk(id, id)?, ledger::lease_after(earlier));
    synapse.state().lease(&ledger::marks_of(&chunk.entries), old, lease);
    Sql::as_extension_owner().execute("UPDATE synapse_prune.ledger SET lease_ms = $2 WHERE id = $1", &[&id, &lease]);
    if old < Timestamp::now().unix_ms() {
        batch.count("lapsed", forget_deleted(synapse, &chunk));
    }
    Some(chunk.entries.len() as i64)
}

/// Drops the entries of groups that Synapse has deleted since the lease ran out. Returns how many.
fn forget_deleted(synapse: &Synapse, chunk: &Chunk) -> i64 {
    let marked = ascending(ledger::marks_of(&chunk.entries).iter().map(|mark| mark.group));
    let existing = synapse.state().view().existing(&marked);
    let deleted: GroupSet = marked.into_iter().filter(|id| existing.binary_search(id).is_err()).collect();
    chunk.drop_entries(&deleted);
    deleted.len()
}

/// Gives a bumped mark its lease back. Its new number stays, so the sweep starts that group's grace period again.
/// Returns whether there may have been one.
pub fn restore_after_bumps(synapse: &Synapse) -> bool {
    let first_marked: Option<Timestamp> = Sql::as_extension_owner()
        .one("SELECT min(marked_at) FROM synapse_prune.ledger WHERE event_position IS NOT NULL", &[]);
    let Some(first_marked) = first_marked.filter(|_| hooks::guard("lease_after_bump")) else { return false };
    let recent = synapse.state().marks_since(first_marked, MOST_MARKS_READ);
    if recent.is_empty() {
        return false;
    }
    let (groups, mut chunks) = (recent.keys().copied().collect::<GroupSet>(), Vec::new());
    MARKED.for_each_chunk(i64::MAX, |id, members| chunks.extend(members.intersects(&groups).then_some(id)));
    for chunk in chunks.iter().filter_map(|&id| MARKED.first_chunk(id, id)) {
        let mut bumped = ledger::marks_of(&chunk.entries);
        bumped.retain(|mark| recent.get(&mark.group).is_some_and(|number| *number != mark.sequence_number));
        synapse.state().lease(&bumped, chunk.lease, chunk.lease);
    }
    !chunks.is_empty()
}

/// The row `marks` of `prune_check()`.
pub fn finding() -> Finding {
    let Some(deadline) = deadline() else { return Finding::ok("marks", "No state group is marked.") };
    let verb = if deadline > Timestamp::now() { "will remove" } else { "has been free to remove" };
    let detail = format!(
        "Unless pruning runs again first, Synapse {verb} the marked state groups after {deadline}, with no undo."
    );
    if deadline > Timestamp::now() + ENDING {
        return Finding::ok("marks", detail);
    }
    Finding::warning("marks", detail, "CALL prune_all() now, and then at least once a month.")
}
