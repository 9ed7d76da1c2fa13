//! The rows behind `prune_status` and `prune_history`. The runner lock keeps two writers of a task's rows apart.

use super::Report;
use crate::outcome::Status;
use crate::pg::report::warn;
use crate::pg::transaction::{self, Commits};
use crate::pg::{Sql, Timestamp};

const RUNS_KEPT_PER_TASK: i64 = 200;

/// How much of one run is on record.
#[derive(Clone, Copy)]
pub struct Record {
    started: Timestamp,
    history_id: Option<i64>,
    rows_removed: i64,
    bytes_given_back: i64,
    /// Whether the run has freed something, or has changed the task's status.
    pub is_worth_telling: bool,
}

impl Record {
    pub fn begin() -> Self {
        Self {
            started: Timestamp::now(),
            history_id: None,
            rows_removed: 0,
            bytes_given_back: 0,
            is_worth_telling: false,
        }
    }

    /// Called in the transaction of the work, so that a crash loses neither or both. A worker that has nothing new to
    /// say writes nothing.
    pub fn save(mut self, report: &Report, commits: Commits) -> Self {
        let (sql, status) = (Sql::as_extension_owner(), report.status.name());
        let before = last(report.task);
        let changes_status = before.as_ref().is_none_or(|before| before.status != status);
        let changes_reason = before.as_ref().is_some_and(|before| before.reason.as_deref() != report.reason());
        let is_new_end =
            report.status != Status::More && (changes_status || (changes_reason && report.needs_attention()));
        self.is_worth_telling |= report.has_freed_something() || is_new_end;
        let repeats = before.is_some_and(|before| before.detail == report.detail() && before.rows_removed == 0);
        if commits == Commits::Worker && !self.is_worth_telling && repeats {
            return self;
        }
        sql.execute(
            "INSERT INTO synapse_prune.last_runs AS old (task, status, detail, last_run, rows_removed, remaining,
                                                         waits_until, total_rows_removed, last_progress, reason,
                                                         total_bytes_given_back, bytes_remaining)
             VALUES ($1, $2, $3, clock_timestamp(), $4, $5, $6, $7, clock_timestamp(), $8, $9, $10)
             ON CONFLICT (task) DO UPDATE
             SET status = $2, detail = $3, last_run = excluded.last_run, rows_removed = $4, remaining = $5,
                 waits_until = $6, reason = $8, total_rows_removed = old.total_rows_removed + $7,
                 total_bytes_given_back = old.total_bytes_given_back + $9, bytes_remaining = $10,
                 last_progress = CASE WHEN $7 <> 0 OR $9 > 0 OR 'done' IN ($2, old.status) THEN excluded.last_run
                                      ELSE old.last_progress END",
            &[
                &report.task,
                &status,
                &report.detail(),
                &report.rows_removed,
                &report.remaining,
                &report.outcomes.until(),
                &(report.rows_removed - self.rows_removed),
                &report.reason(),
                &(report.totals.bytes_given_back - self.bytes_given_back).max(0),
                &report.totals.bytes_remaining,
            ],
        );
        self.rows_removed = report.rows_removed;
        self.bytes_given_back = self.bytes_given_back.max(report.totals.bytes_given_back);
        if self.is_worth_telling || commits != Commits::Worker {
            let driver = match commits {
                Commits::Caller => "prune_now",
                Commits::Procedure => "prune_all",
                Commits::Worker => "worker",
            };
            self.save_history(report, driver);
        }
        self
    }

    /// For use outside a batch. On a full disk even this can fail, and then the report goes to the log.
    pub fn try_save(self, report: &Report, commits: Commits) -> Self {
        transaction::catching(|| self.save(report, commits)).unwrap_or_else(|error| {
            warn(format!("synapse_prune: could not record ({}) {}", error.message, report.sentence()), "");
            self
        })
    }

    pub fn save_history(&mut self, report: &Report, driver: &str) {
        let sql = Sql::as_extension_owner();
        let id = sql.one(
            "INSERT INTO synapse_prune.runs (task, id, driver, started_at, elapsed, status, rows_removed, detail, reason,
                                             bytes_given_back)
             VALUES ($1, coalesce($2, (SELECT max(id) + 1 FROM synapse_prune.runs WHERE task = $1), 1),
                     $3, $4, make_interval(secs => $5), $6, $7, $8, $9, $10)
             ON CONFLICT (task, id) DO UPDATE
             SET elapsed = excluded.elapsed, status = $6, rows_removed = $7, detail = $8, reason = $9,
                 bytes_given_back = $10
             RETURNING id",
            &[
                &report.task,
                &self.history_id,
                &driver,
                &self.started,
                &report.elapsed.as_secs_f64(),
                &report.status.name(),
                &report.rows_removed,
                &report.detail(),
                &report.reason(),
                &report.totals.bytes_given_back,
            ],
        );
        if self.history_id.replace(id).is_none() {
            let oldest_kept = id - RUNS_KEPT_PER_TASK + 1;
            sql.execute("DELETE FROM synapse_prune.runs WHERE task = $1 AND id < $2", &[&report.task, &oldest_kept]);
        }
    }
}

/// A task's last recorded run.
pub struct LastRun {
    pub status: String,
    pub reason: Option<String>,
    pub detail: String,
    pub at: Timestamp,
    pub rows_removed: i64,
    pub remaining: Option<i64>,
    pub waits_until: Option<Timestamp>,
    pub total_rows_removed: i64,
    /// When the task last removed a row, or had nothing left to do.
    pub last_progress: Timestamp,
}

pub fn last(task: &str) -> Option<LastRun> {
    let (status, reason, detail, at, rows_removed, remaining, waits_until, total_rows_removed, last_progress) = Sql::as_extension_owner()
        .optional(
            "SELECT status, reason, detail, last_run, rows_removed, remaining, waits_until, total_rows_removed, last_progress
             FROM synapse_prune.last_runs WHERE task = $1",
            &[&task],
        )?;
    Some(LastRun {
        status,
        reason,
        detail,
        at,
        rows_removed,
        remaining,
        waits_until,
        total_rows_removed,
        last_progress,
    })
}
