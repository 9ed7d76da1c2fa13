//! `prune_undo()`.

use std::time::Duration;

use pgrx::prelude::*;

use crate::outcome::OrRaise;
use crate::pg::lock::Until;
use crate::pg::report::{self, Code, required};
use crate::synapse::state;
use crate::tasks::state_groups::{self, restore};
use crate::{engine, tasks, words};

const WAIT_FOR_RUNNER: Duration = Duration::from_secs(5);

#[pg_extern(sql = false)]
fn prune_undo(since: Option<TimestampWithTimeZone>) -> i64 {
    let since = required("since", since, "Give a time, as now() - interval '1 day', or '-infinity' for everything.");
    let synapse = super::synapse_of_caller();
    engine::check_may_write()
        .and_then(|()| tasks::check_isolation("isolation_check"))
        .and_then(|()| state::check_schema(&synapse))
        .and_then(|()| state::check_writable(&synapse))
        .or_raise();
    if !tasks::wait_for_runner(tasks::runner_lock(state_groups::NAME), Until::TransactionEnds, WAIT_FOR_RUNNER) {
        report::fail(
            Code::ERRCODE_LOCK_NOT_AVAILABLE,
            "another runner is working on state_groups",
            "Cancel the prune_all(), or end the transaction that called prune_now(), and try again.",
        );
    }
    let restored = restore::undo(&synapse, since.into());
    let left = restored.purged + restored.stuck;
    if left > 0 {
        report::notice(format!(
            "{} stayed in quarantine: the room is gone or under purge, or Synapse has deleted the parent",
            words::count(left, "state group")
        ));
    }
    restored.back
}
