//! A vacuum, reindex or drop in a second process, watched so that it is in nobody's way and does not fill the disk.

use std::time::{Duration, Instant};

use super::job::{Context, POLL, Step};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::{PAGE_BYTES, Pace, UtilityWorker, WorkerState};
use crate::pg::report::Code;
use crate::pg::{Oid, Sql, hooks, transaction};
use crate::settings;
use crate::tasks::{Next, space};

/// While it cuts off a file's end, vacuum has the table to itself, and makes way within 20 ms of its own accord.
const TIME_TO_MAKE_WAY: Duration = Duration::from_millis(120);
/// It may wait this long for others, or as long as it has worked: that much would be lost.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
/// The slot of the last command, or of a parallel query, is soon free again.
const WAIT_FOR_SLOT: Duration = Duration::from_secs(1);
/// Until it first cuts, only DDL can wait for it, and each look takes a little from other writers.
const SLOW_POLL: Step = Step::Again(Next::Poll(Duration::from_millis(80)));
/// The server's default for `vacuum_cost_page_dirty`: a page in each 2 ms, or 4 MB a second.
const COST_OF_A_PAGE: i64 = 20;
/// The server's default for `vacuum_cost_limit`.
const USUAL_COST_LIMIT: i64 = 200;
const RESTS_IN_AN_HOUR: i64 = 1_800_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Keeps what it has done when it is stopped. The size is the table's, with its indexes.
    Vacuum {
        bytes: i64,
    },
    Reindex,
    /// Makes room, so it must go on when there is none.
    Drop,
}

pub struct SupervisedCommand {
    statement: String,
    role: Oid,
    kind: Kind,
    /// Half the room for WAL that there was at its start.
    least_wal_headroom: i64,
    began: Instant,
    has_cut: bool,
    worker: Option<UtilityWorker>,
}

impl SupervisedCommand {
    pub fn new(kind: Kind, statement: String, role: Oid) -> Self {
        Self { statement, role, kind, least_wal_headroom: 0, began: Instant::now(), has_cut: false, worker: None }
    }

    pub fn step(&mut self, context: &Context) -> Result<Step, Outcome> {
        let Some(worker) = &self.worker else { return self.start(context) };
        let statement = &self.statement;
        match worker.state() {
            WorkerState::Starting => Ok(POLL),
            WorkerState::Running { pid } => self.supervise(pid, context),
            WorkerState::Succeeded => Ok(Step::Finished),
            WorkerState::Interrupted => Err(reasons::command_interrupted(statement)),
            WorkerState::OtherLibrary => Err(reasons::library_replaced()),
            WorkerState::Failed(error) if error.code == Code::ERRCODE_DISK_FULL => {
                let what = format!("{statement} ran out of disk space: {}", error.message);
                Ok(Step::LacksRoom(reasons::no_room(what, "Free some; the next run goes on from here.")))
            }
            WorkerState::Failed(error) if error.code == Code::ERRCODE_QUERY_CANCELED || error.is_contention() => {
                Err(reasons::command_interrupted(statement))
            }
            WorkerState::Failed(error) => {
                let hint = error.hint.as_deref().unwrap_or_default();
                let outcome = reasons::command_failed(statement, &error.message, error.sqlstate(), hint);
                Err(Outcome { error: Some(error), ..outcome })
            }
        }
    }

    fn supervise(&mut self, pid: i32, context: &Context) -> Result<Step, Outcome> {
        if self.kind != Kind::Drop && space::has_run_out() {
            self.worker = None;
            let what = format!("{} was stopped at synapse_prune.min_free_space", self.statement);
            let shortage = space::ensure(0).err().map(|outcome| outcome.sentence()).unwrap_or_default();
            return Ok(Step::LacksRoom(reasons::no_room(what, shortage)));
        }
        // It has outrun the checkpoint. WAL files are reused but seldom removed, so start again while room is left.
        if matches!(self.kind, Kind::Vacuum { .. }) && space::wal_headroom() < self.least_wal_headroom {
            self.worker = None;
            return Ok(POLL);
        }
        self.has_cut |= self.watch_locks(pid)?;
        let may_look_seldom = context.batch.is_brief && !self.has_cut && !space::is_tight();
        Ok(if may_look_seldom { SLOW_POLL } else { POLL })
    }

    fn start(&mut self, context: &Context) -> Result<Step, Outcome> {
        if self.kind != Kind::Drop
            && let Err(shortage) = space::ensure(0)
        {
            return Ok(Step::LacksRoom(shortage));
        }
        self.least_wal_headroom = space::wal_headroom() / 2;
        let pace = match self.kind {
            Kind::Vacuum { bytes } if context.batch.is_brief => Pace::Limited(cost_limit_beside_writers(bytes)),
            _ if (context.batch.request.by_worker() && settings::DUTY_CYCLE.get() < 100) || space::is_tight() => {
                Pace::Gentle
            }
            _ => Pace::Full,
        };
        self.worker = UtilityWorker::start(&self.statement, self.role, pace);
        if self.worker.is_none() && self.began.elapsed() > WAIT_FOR_SLOT {
            return Err(reasons::no_worker_slot());
        }
        Ok(POLL)
    }

    /// Returns whether it is cutting off the end of a file.
    fn watch_locks(&self, pid: i32) -> Result<bool, Outcome> {
        let statement = &self.statement;
        let (cutting, waiter, waited, blocker, blocked): (Option<Oid>, Option<i32>, f64, Option<i32>, f64) =
            Sql::as_extension_owner().one(
                "WITH locks AS (SELECT *, date_part('epoch', clock_timestamp() - waitstart) AS waited FROM pg_locks),
                      waiters AS (SELECT * FROM locks
                                  WHERE CASE WHEN NOT granted THEN $1 = ANY (pg_blocking_pids(pid)) END)
                 SELECT (SELECT min(relation) FROM locks WHERE pid = $1 AND granted AND mode = 'AccessExclusiveLock'),
                        (SELECT min(pid) FROM waiters), (SELECT coalesce(max(waited), 0) FROM waiters),
                        (pg_blocking_pids($1))[1], (SELECT coalesce(max(waited), 0) FROM locks WHERE pid = $1)",
                &[&pid],
            );
        let will_make_way = cutting.is_some() && waited <= TIME_TO_MAKE_WAY.as_secs_f64();
        if let Some(waiter) = waiter
            && !will_make_way
            && hooks::guard("utility_gives_way")
        {
            return Err(reasons::command_gave_way(waiter, statement));
        }
        let worked = self.began.elapsed().as_secs_f64() - blocked;
        if let Some(blocker) = blocker.filter(|_| blocked > worked.max(LEAST_PATIENCE.as_secs_f64())) {
            return Err(reasons::command_blocked(statement, blocker));
        }
        if let Some(table) = cutting {
            // Vacuum cuts off what it has checked as soon as someone waits. Being that someone keeps each cut small:
            // a client that came during one cut of many gigabytes would wait for all of it.
            let _ =
                transaction::catching(|| Sql::as_extension_owner().execute("SELECT pg_relation_size($1)", &[&table]));
        }
        Ok(cutting.is_some())
    }
}

/// Synapse's commits flush a vacuum's WAL too, so it goes at a tenth of the usual pace. But the worker prunes nothing
/// meanwhile, so a table whose pages would take over an hour to change is given more, up to the usual.
fn cost_limit_beside_writers(bytes: i64) -> u32 {
    (bytes / PAGE_BYTES * COST_OF_A_PAGE / RESTS_IN_AN_HOUR).clamp(COST_OF_A_PAGE, USUAL_COST_LIMIT) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_table_is_vacuumed_faster_but_never_above_the_usual_pace() {
        let gigabytes = [0, 14, 70, 191, 32_000];
        assert_eq!(gigabytes.map(|size| cost_limit_beside_writers(size << 30)), [20, 20, 101, 200, 200]);
    }
}
