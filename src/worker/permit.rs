//! Whether the worker may do heavy work now: `work_hours`, and the standbys.

use std::time::Duration;

use crate::engine::record::Record;
use crate::engine::{self, Install, Outcome, Status};
use crate::pg::lock::Until;
use crate::pg::transaction::Commits;
use crate::pg::{Moment, Sql, server};
use crate::tasks::{self, Mode, Spec};
use crate::{settings, words};

const RETRY_AFTER_LAG: Duration = Duration::from_secs(5);

/// Why heavy work must wait, and when to ask again.
pub struct Closed {
    detail: String,
    pub until: Moment,
}

pub fn mode_now(spec: &Spec) -> (Mode, Option<Closed>) {
    if !settings::task_is_on(spec.name) {
        return (Mode::StandDown, None);
    }
    match spec.heavy.then(|| outside_hours().or_else(standby_lags)).flatten() {
        Some(closed) => (Mode::Upkeep, Some(closed)),
        None => (Mode::Prune, None),
    }
}

fn outside_hours() -> Option<Closed> {
    let now = Moment::now().whole_second();
    let until = now + settings::work_hours().closed_for(now.second_of_day())?;
    Some(Closed { detail: format!("It is outside synapse_prune.work_hours; the worker goes on at {until}."), until })
}

fn standby_lags() -> Option<Closed> {
    let limit = settings::MAX_REPLICA_LAG.get();
    let standby: String = Commits::Worker.transaction(|| {
        Sql::as_role(server::current_role()).optional(
            "SELECT application_name FROM pg_stat_replication
             WHERE $1 > 0 AND state IN ('streaming', 'catchup') AND pg_current_wal_lsn() - replay_lsn > $1
               AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE active_pid = pid AND slot_type = 'logical')",
            &[&limit],
        )
    })?;
    let detail =
        format!("Standby \"{standby}\" is more than {} behind (synapse_prune.max_replica_lag).", words::bytes(limit));
    Some(Closed { detail, until: Moment::now() + RETRY_AFTER_LAG })
}

impl Closed {
    /// Puts it into `prune_status`.
    pub fn record(self, spec: &Spec) {
        let outcome = Outcome { until: Some(self.until), ..Outcome::new(spec.name, Status::Waiting, self.detail) };
        Commits::Worker.transaction(|| {
            if matches!(engine::installed(), Install::Current)
                && tasks::runner_lock(spec.name).try_acquire(Until::TransactionEnds)
            {
                Record::begin().try_save(&outcome, Commits::Worker);
            }
        });
    }
}
