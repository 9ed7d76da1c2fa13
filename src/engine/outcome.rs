//! What a run has come to.

use std::time::Duration;

use crate::pg::Moment;
use crate::words;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Done,
    More,
    Waiting,
    Off,
    Refused,
    Failed,
}

impl Status {
    pub const ALL: [Self; 6] = [Self::Done, Self::More, Self::Waiting, Self::Off, Self::Refused, Self::Failed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Done => "done",
            Self::More => "more",
            Self::Waiting => "waiting",
            Self::Off => "off",
            Self::Refused => "refused",
            Self::Failed => "failed",
        }
    }
}

#[derive(Clone)]
pub struct Outcome {
    pub task: &'static str,
    pub status: Status,
    pub rows_removed: i64,
    pub remaining: Option<i64>,
    /// Time spent in batches, without the rests between them.
    pub elapsed: Duration,
    pub detail: String,
    /// When the waiting ends, if that is known.
    pub until: Option<Moment>,
}

impl Outcome {
    pub fn new(task: &'static str, status: Status, detail: impl Into<String>) -> Self {
        Self {
            task,
            status,
            rows_removed: 0,
            remaining: None,
            elapsed: Duration::ZERO,
            detail: detail.into(),
            until: None,
        }
    }

    pub fn off(task: &'static str) -> Self {
        Self::new(task, Status::Off, "Not in synapse_prune.tasks. Add it there, or name it in the argument tasks.")
    }

    pub fn sentence(&self) -> String {
        let rows = (self.rows_removed != 0).then(|| format!(", {} removed", words::count(self.rows_removed, "row")));
        format!("{}: {}{}. {}", self.task, self.status.name(), rows.unwrap_or_default(), self.detail)
    }
}
