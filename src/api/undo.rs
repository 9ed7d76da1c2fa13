//! `prune_undo()`.

use std::time::{Duration, Instant};

use pgrx::prelude::*;

use crate::engine::record::Record;
use crate::engine::{self, Report};
use crate::outcome::{OrRaise, Status};
use crate::pg::lock::Until;
use crate::pg::report::{self, Code, required};
use crate::pg::{Timestamp, server};
use crate::synapse::preconditions;
use crate::tasks::state_groups::{self, restore};
use crate::{contract, words};

const WAIT_FOR_RUNNER: Duration = Duration::from_secs(5);

#[pg_extern(sql = false)]
fn prune_undo(since: Option<TimestampWithTimeZone>) -> i64 {
    let since = required("since", since, "Give a time, as now() - interval '1 day', or '-infinity' for everything.");
    let since = Timestamp::from(since);
    if since > Timestamp::now() {
        report::bad_argument(
            "since is in the future, so nothing has been removed since then",
            "Give a time in the past, as now() - interval '1 day', or '-infinity' for everything.",
        );
    }
    let synapse = super::synapse_of_caller();
    engine::check_may_write()
        .and_then(|()| contract::check_isolation("isolation_check"))
        .and_then(|()| preconditions::check_schema(&synapse))
        .and_then(|()| preconditions::check_writable(&synapse))
        .or_raise();
    if !engine::wait_for_runner(contract::runner_lock(state_groups::NAME), Until::TransactionEnds, WAIT_FOR_RUNNER) {
        report::fail(
            Code::ERRCODE_LOCK_NOT_AVAILABLE,
            "another process is working on state_groups",
            "Cancel the prune_all(), or end the transaction that called prune_now(), and try again.",
        );
    }
    let (mut record, began) = (Record::begin(), Instant::now());
    let restored = synapse.state().writing(|| restore::undo(&synapse, since));

    let mut summary = format!("Restored {} removed since {since}.", words::count(restored.back, "state group"));
    let left_out = [
        (restored.purged, "Synapse has deleted the room"),
        (restored.stuck, "the room is under purge, the parent is gone, or a constraint refuses the rows"),
        (restored.damaged, "that part of the quarantine is damaged"),
    ];
    for (groups, cause) in left_out.into_iter().filter(|(groups, _)| *groups > 0) {
        let message = format!("{} could not be restored: {cause}", words::count(groups, "state group"));
        summary += &format!(" {message}.");
        report::warn(message, "");
    }
    report::log(&format!("prune_undo() by {}: {summary}", server::role_name(server::current_role())));
    let run = Report { summary, elapsed: began.elapsed(), ..Report::new(state_groups::NAME, Status::Done) };
    record.save_history(&run, "prune_undo");
    restored.back
}
