//! What `CALL prune_all()` says while a task is at work.

use std::time::{Duration, Instant};

use super::Report;
use crate::contract::{self, Access};
use crate::pg::report;
use crate::pg::transaction::{self, Commits};
use crate::storage::sizes;
use crate::synapse::Synapse;
use crate::words;

const FIRST_AFTER: Duration = Duration::from_secs(3);
/// The pauses double up to this, so that a long run does not fill the screen.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct ProgressNotices {
    commits: Commits,
    began: Instant,
    next_after: Duration,
    /// Sampled for the first notice that needs it.
    bytes_per_row: Option<f64>,
}

impl ProgressNotices {
    pub fn new(commits: Commits) -> Self {
        Self { commits, began: Instant::now(), next_after: FIRST_AFTER, bytes_per_row: None }
    }

    /// Sends a notice if one is due. Call it between batches.
    pub fn tell(&mut self, so_far: &Report) {
        let elapsed = self.began.elapsed();
        if elapsed < self.next_after {
            return;
        }
        self.next_after = elapsed + elapsed.min(LONGEST_PAUSE);
        let left = so_far.time_left(elapsed).map(|left| format!(", about {left} left")).unwrap_or_default();
        let text = if so_far.totals.bytes_given_back > 0 {
            format!("{} given back{left}.", words::bytes(so_far.totals.bytes_given_back))
        } else if so_far.rows_removed > 0 {
            let bytes = (so_far.rows_removed as f64 * self.bytes_per_row(so_far.task)) as i64;
            let size = if bytes > 0 { format!(" ({})", words::bytes(bytes)) } else { String::new() };
            format!("{} removed{size}{left}.", words::count(so_far.rows_removed, "row"))
        } else {
            so_far.summary.clone()
        };
        report::notice(format!("{}: {text}", so_far.task));
    }

    /// Zero if it cannot be told now.
    fn bytes_per_row(&mut self, task: &str) -> f64 {
        let tables = contract::task(task).tables_with(&[Access::Prune, Access::Compress]);
        let measure = || Synapse::locate().map_or(0.0, |synapse| sizes::bytes_per_row(&synapse, &tables));
        let commits = self.commits;
        *self.bytes_per_row.get_or_insert_with(|| commits.transaction(|| transaction::catching(measure).unwrap_or(0.0)))
    }
}
