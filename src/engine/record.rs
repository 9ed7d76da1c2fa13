//! The rows behind `prune_status` and `prune_history`. The runner lock keeps two writers of a task's rows apart.

use super::{Outcome, Status};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Moment, Sql, report};

const RUNS_KEPT_PER_TASK: i64 = 200;

/// How much of one run is on record.
#[derive(Clone, Copy)]
pub struct Record {
    started: Moment,
    history_id: Option<i64>,
    rows_removed: i64,
    /// Whether the run has removed rows, or has changed the task's status.
    pub is_news: bool,
}

impl Record {
    pub fn begin() -> Self {
        Self { started: Moment::now(), history_id: None, rows_removed: 0, is_news: false }
    }

    /// Called in the transaction of the work, so that a crash loses neither or both. A worker that has nothing new to
    /// say writes nothing.
    pub fn save(mut self, outcome: &Outcome, commits: Commits) -> Self {
        let (sql, status) = (Sql::private(), outcome.status.name());
        let before = last(outcome.task);
        self.is_news |= outcome.rows_removed != 0
            || (outcome.status != Status::More && before.as_ref().is_none_or(|before| before.status != status));
        let repeats = before.is_some_and(|before| before.detail == outcome.detail && before.rows_removed == 0);
        if commits == Commits::Worker && !self.is_news && repeats {
            return self;
        }
        sql.execute(
            "INSERT INTO synapse_prune.last_runs AS old (task, status, detail, last_run, rows_removed, remaining,
                                                         waits_until, total_rows_removed, last_progress)
             VALUES ($1, $2, $3, clock_timestamp(), $4, $5, $6, $7, clock_timestamp())
             ON CONFLICT (task) DO UPDATE
             SET status = $2, detail = $3, last_run = excluded.last_run, rows_removed = $4, remaining = $5,
                 waits_until = $6, total_rows_removed = old.total_rows_removed + $7,
                 last_progress = CASE WHEN $7 <> 0 OR 'done' IN ($2, old.status) THEN excluded.last_run
                                      ELSE old.last_progress END",
            &[
                &outcome.task,
                &status,
                &outcome.detail,
                &outcome.rows_removed,
                &outcome.remaining,
                &outcome.until,
                &(outcome.rows_removed - self.rows_removed),
            ],
        );
        self.rows_removed = outcome.rows_removed;
        if self.is_news || commits != Commits::Worker {
            self.save_history(&sql, outcome, commits);
        }
        self
    }

    /// For use outside a batch. On a full disk even this can fail, and then the outcome goes to the log.
    pub fn try_save(self, outcome: &Outcome, commits: Commits) -> Self {
        transaction::catching(|| self.save(outcome, commits)).unwrap_or_else(|error| {
            report::log(&format!("could not record ({}) {}", error.message, outcome.sentence()));
            self
        })
    }

    fn save_history(&mut self, sql: &Sql, outcome: &Outcome, commits: Commits) {
        let driver = match commits {
            Commits::Caller => "prune_now",
            Commits::Procedure => "prune_all",
            Commits::Worker => "worker",
        };
        let id = sql.one(
            "INSERT INTO synapse_prune.runs (task, id, driver, started_at, elapsed, status, rows_removed, detail)
             VALUES ($1, coalesce($2, (SELECT max(id) + 1 FROM synapse_prune.runs WHERE task = $1), 1),
                     $3, $4, make_interval(secs => $5), $6, $7, $8)
             ON CONFLICT (task, id) DO UPDATE SET elapsed = excluded.elapsed, status = $6, rows_removed = $7, detail = $8
             RETURNING id",
            &[
                &outcome.task,
                &self.history_id,
                &driver,
                &self.started,
                &outcome.elapsed.as_secs_f64(),
                &outcome.status.name(),
                &outcome.rows_removed,
                &outcome.detail,
            ],
        );
        if self.history_id.replace(id).is_none() {
            let oldest_kept = id - RUNS_KEPT_PER_TASK + 1;
            sql.execute("DELETE FROM synapse_prune.runs WHERE task = $1 AND id < $2", &[&outcome.task, &oldest_kept]);
        }
    }
}

/// A task's last recorded run.
pub struct LastRun {
    pub status: String,
    pub detail: String,
    pub at: Moment,
    pub rows_removed: i64,
    pub remaining: Option<i64>,
    pub waits_until: Option<Moment>,
    pub total_rows_removed: i64,
    /// When the task last removed a row, or had nothing left to do.
    pub last_progress: Moment,
}

pub fn last(task: &str) -> Option<LastRun> {
    let (status, detail, at, rows_removed, remaining, waits_until, total_rows_removed, last_progress) = Sql::private()
        .optional(
            "SELECT status, detail, last_run, rows_removed, remaining, waits_until, total_rows_removed, last_progress
             FROM synapse_prune.last_runs WHERE task = $1",
            &[&task],
        )?;
    Some(LastRun { status, detail, at, rows_removed, remaining, waits_until, total_rows_removed, last_progress })
}
