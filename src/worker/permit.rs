//! Whether the worker may do heavy work now: `work_hours`, and the standbys.

use std::time::Duration;

use crate::contract::{self, Mode, Task, Timing};
use crate::engine::record::Record;
use crate::engine::{self, Install, Report};
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::Until;
use crate::pg::transaction::Commits;
use crate::pg::{Sql, Timestamp};
use crate::{settings, words};

const RETRY_AFTER_LAG: Duration = Duration::from_secs(5);

/// The mode, and why heavy work must wait if it must.
pub fn mode_now(task: &dyn Task) -> (Mode, Option<Outcome>) {
    if !Commits::Worker.transaction(|| task.is_on()) {
        return (Mode::StandDown, None);
    }
    match (task.spec().timing != Timing::EveryRound).then(|| outside_hours().or_else(standby_lags)).flatten() {
        Some(wait) => (Mode::Upkeep, Some(wait)),
        None => (Mode::Prune, None),
    }
}

fn outside_hours() -> Option<Outcome> {
    let now = Timestamp::now().whole_second();
    let until = now + settings::work_hours().closed_for(now.second_of_day())?;
    Some(reasons::outside_work_hours(until).until(Some(until)))
}

fn standby_lags() -> Option<Outcome> {
    let limit = settings::MAX_REPLICA_LAG.get();
    let standby: String = Commits::Worker.transaction(|| {
        Sql::as_current_role().optional(
            "SELECT application_name FROM pg_stat_replication
             WHERE $1 > 0 AND state IN ('streaming', 'catchup') AND pg_current_wal_lsn() - replay_lsn > $1
               AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = pid AND slot_type = 'logical')",
            &[&limit],
        )
    })?;
    Some(reasons::standby_lags(standby, words::bytes(limit)).until(Some(Timestamp::now() + RETRY_AFTER_LAG)))
}

/// Puts into `prune_status` why heavy work must wait.
pub fn record_wait(task: &'static str, wait: Outcome) {
    Commits::Worker.transaction(|| {
        let is_current = matches!(engine::installed(), Install::Current);
        if is_current && contract::runner_lock(task).try_acquire(Until::TransactionEnds) {
            Record::begin().try_save(&Report::of(task, wait), Commits::Worker);
        }
    });
}
