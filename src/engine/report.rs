//! What a run has come to.

use std::time::Duration;

use crate::outcome::{Outcome, Outcomes, Status};
use crate::pg::report;
use crate::words;

#[derive(Clone)]
pub struct Report {
    pub task: &'static str,
    pub status: Status,
    pub rows_removed: i64,
    pub remaining: Option<i64>,
    /// Time spent in batches, without the rests between them.
    pub elapsed: Duration,
    /// What the task says it has done.
    pub summary: String,
    pub outcomes: Outcomes,
    /// See [`crate::tasks::LEFT_GARBAGE`].
    pub left_garbage: bool,
}

impl Report {
    pub fn new(task: &'static str, status: Status) -> Self {
        let (elapsed, summary, outcomes) = Default::default();
        Self { task, status, rows_removed: 0, remaining: None, elapsed, summary, outcomes, left_garbage: false }
    }

    pub fn off(task: &'static str) -> Self {
        let summary = match crate::settings::task_is_on(task) {
            true => "Another tool does this job here: see prune_check(). To run it anyway, name it in tasks.".into(),
            false => "Not in synapse_prune.tasks. Add it there, or name it in the argument tasks.".into(),
        };
        Self { summary, ..Self::new(task, Status::Off) }
    }

    /// Of a run that could not begin.
    pub fn of(task: &'static str, outcome: Outcome) -> Self {
        let mut report = Self::new(task, outcome.status);
        report.outcomes.add(outcome);
        report
    }

    pub fn finish(&mut self) {
        self.status = self.outcomes.worst().map_or(Status::Done, |worst| worst.status);
    }

    pub fn reason(&self) -> Option<&'static str> {
        self.outcomes.worst().map(|worst| worst.reason)
    }

    pub fn detail(&self) -> String {
        words::sentences([&self.summary, &self.outcomes.sentences()])
    }

    pub fn sentence(&self) -> String {
        let rows = (self.rows_removed != 0).then(|| format!(", {} removed", words::count(self.rows_removed, "row")));
        format!("{}: {}{}. {}", self.task, self.status.name(), rows.unwrap_or_default(), self.detail())
    }

    /// Whether it takes a person to put something right. Waiting ends by itself.
    pub fn needs_attention(&self) -> bool {
        self.outcomes.has_other_than(Status::Waiting)
    }

    pub fn warn(&self) {
        report::warn(self.sentence(), "");
    }
}
