//! What a run has come to.

use std::rc::Rc;
use std::time::Duration;

use crate::contract::{self, Run, Totals};
use crate::outcome::{Outcome, Outcomes, Status};
use crate::{settings, words};

#[derive(Clone)]
pub struct Report {
    pub task: &'static str,
    pub status: Status,
    pub rows_removed: i64,
    pub remaining: Option<i64>,
    pub totals: Totals,
    /// Time spent in batches, without the rests between them.
    pub elapsed: Duration,
    /// What the task says it has done.
    pub summary: String,
    pub outcomes: Outcomes,
    /// A dry run that has ended, for its estimate.
    pub dry_run: Option<Rc<dyn Run>>,
}

impl Report {
    pub fn new(task: &'static str, status: Status) -> Self {
        let (rows_removed, remaining, totals, elapsed, summary, outcomes, dry_run) = Default::default();
        Self { task, status, rows_removed, remaining, totals, elapsed, summary, outcomes, dry_run }
    }

    /// Needs a transaction.
    pub fn off(task: &'static str) -> Self {
        let summary = match contract::task(task).done_elsewhere().filter(|_| settings::task_is_on(task)) {
            Some(another) => another.into(),
            None => format!("This task is off. {}", settings::how_to_switch_on(task)),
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
        let rows = (self.rows_removed > 0).then(|| format!(", {} removed", words::count(self.rows_removed, "row")));
        format!("{}: {}{}. {}", self.task, self.status.name(), rows.unwrap_or_default(), self.detail())
    }

    /// At the pace of a run that began this long ago.
    pub fn time_left(&self, since_start: Duration) -> Option<String> {
        let (done, to_go) = match self.totals.bytes_given_back {
            1.. => (self.totals.bytes_given_back, self.totals.bytes_remaining?),
            _ => (self.rows_removed, self.remaining?),
        };
        let left = Duration::try_from_secs_f64(since_start.as_secs_f64() * to_go as f64 / done as f64).ok()?;
        (to_go > 0).then(|| words::duration(left.max(Duration::from_secs(1))))
    }

    pub fn has_freed_something(&self) -> bool {
        self.rows_removed != 0 || self.totals.bytes_given_back > 0
    }

    /// Whether there is more to say than that there was nothing to do.
    pub fn is_worth_telling(&self) -> bool {
        self.has_freed_something() || self.totals.has_notes || self.outcomes.worst().is_some()
    }

    /// Whether it takes a person to put something right.
    pub fn needs_attention(&self) -> bool {
        self.outcomes.needs_attention()
    }

    pub fn has_same_cause(&self, other: &Self) -> bool {
        self.status == other.status && self.outcomes.is_like(&other.outcomes)
    }
}
