//! When a batch of moves may commit, so that no transaction of Synapse's fails twice in a row because of moves.
//!
//! A REPEATABLE READ transaction must start again if it changes a row that was moved after its snapshot. Until it does
//! so, nothing shows which rows those will be, or even which table. So a batch commits at an instant when no other
//! transaction holds a snapshot. On a server that has no such instant it commits all the same, but only when all this holds:
//!
//! 1. Every transaction that was open at the last commit has ended, so each that the commit could fail has failed.
//! 2. [`TIME_TO_RETRY`] has passed, so their retries have begun. Synapse begins them at once.
//! 3. Every transaction that was open then has ended, so those retries have run undisturbed.
//!
//! A Synapse that is starting retries nothing, so no commit falls into a transaction that could be of that kind.

use std::time::{Duration, Instant};

use crate::outcome::{Outcome, reasons};
use crate::pg::snapshots::{self, SnapshotHolder};
use crate::pg::{activity, hooks, server};

const TIME_TO_RETRY: Duration = Duration::from_millis(130);
/// How long to look for an instant without a snapshot.
const WAIT_FOR_NO_SNAPSHOT: Duration = Duration::from_millis(25);
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// Longer than a worker of Synapse's takes to start.
const TIME_TO_START: Duration = Duration::from_secs(60);

/// The wait of step 1. Make a new one after each batch.
#[derive(Default)]
pub struct EarlierTransactions {
    /// Filled at the first look, which comes after that batch has committed.
    open: Option<Vec<SnapshotHolder>>,
    ended_at: Option<Instant>,
}

impl EarlierTransactions {
    /// The process of one that is still open.
    pub fn still_open(&mut self) -> Option<i32> {
        if self.ended_at.is_some() || !hooks::guard("open_transactions") {
            return None;
        }
        let now = snapshots::holders();
        let pid = self.open.get_or_insert_with(|| now.clone()).iter().find(|open| now.contains(open)).map(|t| t.pid);
        self.ended_at = pid.is_none().then(Instant::now);
        pid
    }

    /// What is left of step 2.
    pub fn time_for_retries(&self) -> Duration {
        self.ended_at.map_or(Duration::ZERO, |ended| TIME_TO_RETRY.saturating_sub(ended.elapsed()))
    }
}

/// Steps 2 and 3, while the batch holds its rows. `check` is called often, and says if the batch must give way.
/// Commit at once after `Ok`, and roll back after `Err`.
pub fn await_turn_to_commit(
    table: &str,
    time_for_retries: Duration,
    patience: Duration,
    check: impl Fn() -> Result<(), Outcome>,
) -> Result<(), Outcome> {
    let began = Instant::now();
    while began.elapsed() < time_for_retries {
        check()?;
        server::nap(LOOK_EVERY);
    }
    let (retrying, open_before) = (connections_past_their_start(), snapshots::holders());
    let looking_since = Instant::now();
    loop {
        check()?;
        let could_fail = |holder: &SnapshotHolder| {
            looking_since.elapsed() < WAIT_FOR_NO_SNAPSHOT
                || open_before.contains(holder)
                || (!retrying.contains(&holder.pid) && hooks::guard("starting_synapse"))
        };
        match snapshots::holders().into_iter().find(could_fail).filter(|_| hooks::guard("open_transactions")) {
            None => return Ok(()),
            Some(holder) if began.elapsed() >= patience => return Err(stays_open(table, holder.pid)),
            Some(_) => server::nap(LOOK_EVERY),
        }
    }
}

pub fn stays_open(table: &str, pid: i32) -> Outcome {
    reasons::move_gave_way(table, format!("the open transaction of process {pid} could fail if rows moved under it"))
}

/// Synapse migrates its schema and starts its stores on one connection, and opens its pool only afterwards.
fn connections_past_their_start() -> Vec<i32> {
    activity::sql().rows(
        "SELECT pid FROM (SELECT pid, backend_start, max(backend_start) OVER (PARTITION BY usesysid) AS newest
                          FROM pg_stat_get_activity(NULL)
                          WHERE datid = $1 AND backend_type = 'client backend' AND pid <> pg_backend_pid()) clients
         WHERE backend_start < least(newest, clock_timestamp() - make_interval(secs => $2))",
        &[&server::database(), &TIME_TO_START.as_secs_f64()],
    )
}
