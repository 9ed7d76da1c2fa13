//! `prune_undo()`.

use std::time::{Duration, Instant};

use pgrx::prelude::*;

use crate::engine::Report;
use crate::engine::record::Record;
use crate::outcome::{OrRaise, Status};
use crate::pg::lock::Until;
use crate::pg::report::{self, Code, required};
use crate::pg::{Timestamp, server};
use crate::synapse::preconditions;
use crate::tasks::state_groups::{self, restore};
use crate::{engine, tasks, words};

const WAIT_FOR_RUNNER: Duration = Duration::from_secs(5);

#[pg_extern(sql = false)]
fn prune_undo(since: Option<TimestampWithTimeZone>) -> i64 {
    let since = required("since", since, "Give a time, as now() - interval '1 day', or '-infinity' for everything.");
    let synapse = super::synapse_of_caller();
    engine::check_may_write()
        .and_then(|()| tasks::check_isolation("isolation_check"))
        .and_then(|()| preconditions::check_schema(&synapse))
        .and_then(|()| preconditions::check_writable(&synapse))
        .or_raise();
    if !tasks::wait_for_runner(tasks::runner_lock(state_groups::NAME), Until::TransactionEnds, WAIT_FOR_RUNNER) {
        report::fail(
            Code::ERRCODE_LOCK_NOT_AVAILABLE,
            "another process is working on state_groups",
            "Cancel the prune_all(), or end the transaction that called prune_now(), and try again.",
        );
    }
    let (mut record, began, since) = (Record::begin(), Instant::now(), Timestamp::from(since));
    let restored = synapse.state().writing(|| restore::undo(&synapse, since));

    let mut summary = format!("Restored {} removed since {since}.", words::count(restored.back, "state group"));
    let left = restored.purged + restored.stuck;
    if left > 0 {
        let message = format!(
            "{} stayed in quarantine: the room is gone or under purge, Synapse has deleted the parent, \
             or a constraint refuses the rows",
            words::count(left, "state group")
        );
        summary += &format!(" {message}.");
        report::notice(message);
    }
    report::log(&format!("prune_undo() by {}: {summary}", server::role_name(server::current_role())));
    let run = Report { summary, elapsed: began.elapsed(), ..Report::new(state_groups::NAME, Status::Done) };
    record.save_history(&run, "prune_undo");
    restored.back
}
