//! Offline, a range that is most of a large table is removed by copying the rows that stay. That is one batch, which
//! reads the table once and writes far less than deletes do.

use std::time::Duration;

use super::pruned::PrunedUpTo;
use super::range_delete::RangeDelete;
use crate::contract::{self, Batch, Totals};
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::{activity, hooks, lock_wait, transaction};
use crate::settings;
use crate::storage::rewrites::{self, RewriteRecord};
use crate::storage::{sizes, space, survey};
use crate::synapse::streams::Rows;

/// A table of less than this many times `reclaim_min_size` is not worth it.
const MIN_SIZE_FACTOR: i64 = 8;
const MIN_SHARE: f64 = 0.5;
/// For a new connection that has begun to start.
const WAIT_FOR_CONNECTIONS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Undecided,
    Planned(RewriteRecord),
    Rewritten,
    Skipped,
}

/// Says whether to rewrite in the next batch. `share` is that of the table's rows which would go.
pub fn decide(batch: &Batch, rows: &Rows, share: f64) -> Stage {
    let request = batch.request;
    // A rewrite cannot stop halfway.
    if !(request.offline && request.runs_to_its_end && share >= MIN_SHARE) {
        return Stage::Skipped;
    }
    let is_worth_it = sizes::measure_table(rows.table.oid, survey::THOROUGH).is_some_and(|size| {
        size.total_bytes >= MIN_SIZE_FACTOR * settings::RECLAIM_MIN_SIZE.get()
            && space::has_room_for_rewrite((size.live_bytes() as f64 * (1.0 - share)) as i64)
    });
    if !(is_worth_it && rows.can_be_rewritten() && activity::has_no_other_readers()) {
        return Stage::Skipped;
    }
    Stage::Planned(rewrites::record_rewrite())
}

/// As [`RangeDelete::run`]. `None` if nothing has changed, and the rows must be deleted after all.
pub fn run(batch: &Batch, rows: &Rows, range: &RangeDelete) -> Option<(i64, PrunedUpTo)> {
    // Meanwhile reclaim would take the new file for what a crash has left.
    if !contract::runner_lock(contract::shrinker().spec().name).try_acquire(Until::TransactionEnds) {
        return None;
    }
    let (pruned_up_to, size_before) = (range.last_of_each_writer(rows), rows.table.total_bytes());
    let rewrite = || {
        let check = || check_may_go_on(rows);
        let removed = rows.rewrite_without_range(range.after, range.end, range.cutoff, check)?.ok_or(RolledBack)?;
        // An older snapshot would see the table empty. New connections now wait for our commit.
        lock_wait::up_to(WAIT_FOR_CONNECTIONS, || Lock::connections().acquire(Until::TransactionEnds));
        let is_alone = activity::other_clients().is_empty() && activity::has_no_other_readers();
        if is_alone || !hooks::guard("rewrite_alone") { Ok(removed) } else { Err(RolledBack) }
    };
    let removed = transaction::attempt(rewrite).ok()?;
    batch.count(|totals: &mut Totals| totals.bytes_given_back += size_before - rows.table.total_bytes());
    Some((removed, pruned_up_to))
}

/// The cause is dropped: the deletes that follow will hit it too, and report it.
struct RolledBack;

impl<E: Into<Outcome>> From<E> for RolledBack {
    fn from(_: E) -> Self {
        Self
    }
}

fn check_may_go_on(rows: &Rows) -> Result<(), Outcome> {
    hooks::pause("rewrite_copy");
    if Lock::table_exclusive(rows.table.oid).has_waiters() && hooks::guard("rewrite_gives_way") {
        return Err(reasons::other_clients("a client", format!("it is waiting for {}", rows.table.name)));
    }
    space::ensure(0)
}
