//! A vacuum, reindex or drop, watched so that it blocks no client and does not fill the disk.
//!
//! It runs in a second process. With no slot for one, the worker runs it itself, and a SQL call hands it to the launcher.

use std::ffi::CString;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::NAME;
use super::job::{Context, Step};
use crate::contract::{self, Next};
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::Lock;
use crate::pg::maintenance::in_process::{Scheduled, Watched};
use crate::pg::maintenance::watchdog::{self, Observation, Rules, Stop, Waiter};
use crate::pg::maintenance::{Action, PAGE_BYTES, Pace, Utility, UtilityWorker, WorkerState, statistics};
use crate::pg::report::Code;
use crate::pg::transaction::{self, Caught};
use crate::pg::{Oid, Sql, bgworker, hooks};
use crate::storage::space;
use crate::{settings, words};

/// A vacuum that truncates much can keep a client waiting. It is then stopped, and started again at most this often.
const MAX_SLOW_TRUNCATIONS: u32 = 3;
/// The slot of the last command, or of a parallel query, is soon free again.
const WAIT_FOR_SLOT: Duration = Duration::from_secs(1);
/// The launcher may have to end a batch, and restart.
const WAIT_FOR_LAUNCHER: Duration = Duration::from_secs(10);
/// Short enough to release a lock that a client waits for within a quarter of a second.
const POLL: Step = Step::Again(Next::Supervise(Duration::from_millis(20)));
/// Until it first truncates, only DDL can wait for it, and each read of `pg_locks` slows other writers a little.
const SLOW_POLL: Step = Step::Again(Next::Supervise(Duration::from_millis(80)));
/// The server's default for `vacuum_cost_page_dirty`: a page in each 2 ms, or 4 MB a second.
const DIRTY_PAGE_COST: i64 = 20;
/// The server's default for `vacuum_cost_limit`.
const DEFAULT_COST_LIMIT: i64 = 200;
const COST_DELAYS_PER_HOUR: i64 = 1_800_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Keeps what it has done when it is stopped. The size is the table's, with its indexes.
    Vacuum { bytes: i64 },
    /// Holds ACCESS EXCLUSIVE throughout.
    VacuumFull,
    /// With the bytes that it should free.
    Reindex { gain: i64 },
    /// Frees space, so it must run also when the disk is full.
    Drop,
}

pub struct SupervisedCommand {
    utility: Utility,
    kind: Kind,
    table: Oid,
    rules: Rules,
    began: Instant,
    has_truncated: bool,
    slow_truncations: u32,
    runner: Option<Runner>,
}

enum Runner {
    OtherProcess(UtilityWorker),
    ThisProcess(Rc<Scheduled>),
}

impl SupervisedCommand {
    pub fn new(kind: Kind, action: Action, statement: String, table: Oid, role: Oid) -> Self {
        let utility = Utility { action, statement, role, pace: Pace::Full };
        let (rules, began) = (Rules::default(), Instant::now());
        Self { utility, kind, table, rules, began, has_truncated: false, slow_truncations: 0, runner: None }
    }

    pub fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        let step = self.advance(context)?;
        if matches!((&step, self.kind), (Step::Finished, Kind::Vacuum { .. } | Kind::VacuumFull)) {
            let _ = transaction::catching(|| statistics::forget_unreported_rows(self.table));
        }
        Ok(step)
    }

    fn advance(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        let state = match &self.runner {
            None => return self.start(context),
            Some(Runner::OtherProcess(worker)) => worker.state(),
            Some(Runner::ThisProcess(scheduled)) => scheduled.take_state(),
        };
        match state {
            WorkerState::Starting if *context.lacks_slot && self.began.elapsed() > WAIT_FOR_LAUNCHER => Err(no_slot()),
            WorkerState::Starting => Ok(POLL),
            WorkerState::Running { pid } => self.supervise(pid, context),
            WorkerState::Succeeded => Ok(Step::Finished),
            WorkerState::Stopped(stop) => self.stopped(stop),
            WorkerState::Interrupted => Err(reasons::command_interrupted(&self.utility.statement)),
            WorkerState::OtherLibrary => Err(reasons::library_replaced()),
            WorkerState::Failed(error) => self.failed(error),
        }
    }

    fn failed(&self, error: Caught) -> Result<Step, Outcome> {
        let statement = &self.utility.statement;
        if error.code == Code::ERRCODE_DISK_FULL {
            let what = format!("{statement} ran out of disk space: {}", error.message);
            return Ok(Step::LacksRoom(reasons::no_room(what, "Free some; the next run goes on from here.")));
        }
        if let (Kind::Reindex { gain }, Code::ERRCODE_LOCK_NOT_AVAILABLE) = (self.kind, error.code) {
            return Err(reasons::index_in_use(statement, words::bytes(gain)));
        }
        if error.code == Code::ERRCODE_QUERY_CANCELED || error.is_contention() {
            return Err(reasons::command_interrupted(statement));
        }
        let hint = error.hint.as_deref().unwrap_or_default();
        let outcome = reasons::command_failed(statement, &error.message, error.sqlstate(), hint);
        Err(Outcome { error: Some(error), ..outcome })
    }

    /// Looks at the other process that runs the statement.
    fn supervise(&mut self, pid: i32, context: &Context) -> Result<Step, Outcome> {
        let is_out_of_space = self.rules.needs_space && space::has_run_out();
        let (exclusive, waiter, waited, blocker, blocked): (Option<Oid>, Option<i32>, f64, Option<i32>, f64) =
            Sql::as_extension_owner().one(
                "WITH locks AS (SELECT *, date_part('epoch', clock_timestamp() - waitstart) AS waited FROM pg_locks),
                      waiters AS (SELECT * FROM locks
                                  WHERE CASE WHEN NOT granted THEN $1 = ANY (pg_blocking_pids(pid)) END)
                 SELECT (SELECT min(relation) FROM locks WHERE pid = $1 AND mode = 'AccessExclusiveLock'),
                        (SELECT min(pid) FROM waiters), (SELECT greatest(max(waited), 0) FROM waiters),
                        (pg_blocking_pids($1))[1], (SELECT greatest(max(waited), 0) FROM locks WHERE pid = $1)",
                &[&pid],
            );
        let [waited, blocked_for] = [waited, blocked].map(Duration::from_secs_f64);
        let seen = Observation {
            running_for: self.began.elapsed(),
            blocked_for,
            waiter: waiter.map(|pid| Waiter { pid, waited, is_behind_exclusive_lock: exclusive.is_some() }),
            is_out_of_space,
            wal_headroom: space::wal_headroom(),
            is_reload_pending: false, // This process can reload while the other goes on.
        };
        let truncating = exclusive.filter(|_| matches!(self.kind, Kind::Vacuum { .. }));
        match (watchdog::reason_to_stop(self.rules, seen), blocker) {
            (Some(Stop::Waiter { .. }), _) if truncating.is_some() && self.slow_truncations < MAX_SLOW_TRUNCATIONS => {
                self.slow_truncations += 1;
                return Ok(self.start_again());
            }
            (Some(Stop::Blocked), Some(by)) => return Err(reasons::command_blocked(&self.utility.statement, by)),
            // With no blocker left, the wait has just ended.
            (Some(Stop::Blocked), None) | (None, _) => {}
            (Some(stop), _) => return self.stopped(stop),
        }
        if let Some(table) = truncating {
            // Vacuum truncates what it has checked as soon as someone waits. Waiting ourselves keeps each truncation
            // small: a client that came during one of many gigabytes would wait for all of it.
            let _ =
                transaction::catching(|| Sql::as_extension_owner().execute("SELECT pg_relation_size($1)", &[&table]));
            self.has_truncated = true;
        }
        let may_poll_slowly = context.batch.is_brief && !self.has_truncated && !space::is_tight();
        Ok(if may_poll_slowly { SLOW_POLL } else { POLL })
    }

    fn stopped(&mut self, stop: Stop) -> Result<Step, Outcome> {
        let statement = &self.utility.statement;
        match (stop, self.kind) {
            (Stop::Waiter { pid }, _) => Err(reasons::command_gave_way(pid, statement)),
            (Stop::Blocked, _) | (Stop::Reload, Kind::Reindex { .. }) => Err(reasons::command_interrupted(statement)),
            (Stop::Reload, _) | (Stop::WalHeadroom, Kind::Vacuum { .. }) => Ok(self.start_again()),
            (Stop::OutOfSpace | Stop::WalHeadroom, _) => Ok(self.stop_for_lack_of_room()),
        }
    }

    fn stop_for_lack_of_room(&mut self) -> Step {
        self.runner = None;
        let what = format!("{} was stopped at synapse_prune.min_free_space", self.utility.statement);
        let shortage = space::ensure(0).err().map(|outcome| outcome.sentence()).unwrap_or_default();
        Step::LacksRoom(reasons::no_room(what, shortage))
    }

    fn start_again(&mut self) -> Step {
        (self.runner, self.began) = (None, Instant::now());
        POLL
    }

    fn start(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        if self.kind != Kind::Drop
            && let Err(shortage) = space::ensure(0)
        {
            return Ok(Step::LacksRoom(shortage));
        }
        let needs_space = self.kind != Kind::Drop && hooks::guard("free_space");
        self.rules = Rules {
            stops_for_waiters: hooks::guard("utility_gives_way"),
            locks_briefly: self.kind != Kind::VacuumFull,
            needs_space,
            min_wal_headroom: match self.kind {
                // WAL files are reused but seldom removed, so a vacuum that outruns the checkpoint starts again early.
                Kind::Vacuum { .. } => Some(space::wal_headroom() / 2),
                _ => needs_space.then_some(0),
            },
        };
        let by_worker = context.batch.request.by_worker();
        self.utility.pace = match self.kind {
            Kind::Vacuum { bytes } if context.batch.is_brief => Pace::Limited(cost_limit_beside_writers(bytes)),
            _ if (by_worker && settings::DUTY_CYCLE.get() < 100) || space::is_tight() => Pace::LikeAutovacuum,
            _ => Pace::Full,
        };
        self.runner = UtilityWorker::start(&self.utility).map(Runner::OtherProcess);
        if self.runner.is_some() {
            return Ok(POLL);
        }
        *context.lacks_slot |= self.began.elapsed() > WAIT_FOR_SLOT;
        if *context.lacks_slot {
            self.runner = Some(match by_worker {
                true => Runner::ThisProcess(Scheduled::new(self.utility.clone(), self.rules, self.watched())),
                false => Runner::OtherProcess(UtilityWorker::hand_to_launcher(&self.utility).ok_or_else(no_slot)?),
            });
        }
        Ok(POLL)
    }

    fn watched(&self) -> Watched {
        let (toast, file): (Oid, String) = Sql::as_extension_owner()
            .one("SELECT reltoastrelid, pg_relation_filepath(oid) FROM pg_class WHERE oid = $1", &[&self.table]);
        let [table, toast] = [self.table, toast].map(Lock::table_exclusive);
        Watched {
            locks: vec![table, toast, contract::runner_lock(NAME), Lock::database()],
            data_file: CString::new(file).expect("a path holds no NUL"),
            reserve: space::reserve(),
        }
    }
}

fn no_slot() -> Outcome {
    reasons::no_worker_slot(bgworker::slots() + 1)
}

/// Synapse's commits flush a vacuum's WAL too, so it gets a tenth of the default cost limit. But the worker prunes
/// nothing meanwhile, so a table whose pages would take over an hour to change is given more, up to the default.
fn cost_limit_beside_writers(bytes: i64) -> u32 {
    (bytes / PAGE_BYTES * DIRTY_PAGE_COST / COST_DELAYS_PER_HOUR).clamp(DIRTY_PAGE_COST, DEFAULT_COST_LIMIT) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_table_is_vacuumed_faster_but_never_above_the_default_cost_limit() {
        let gigabytes = [0, 14, 70, 191, 32_000];
        assert_eq!(gigabytes.map(|size| cost_limit_beside_writers(size << 30)), [20, 20, 101, 200, 200]);
    }
}
