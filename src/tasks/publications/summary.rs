//! What a run of the task has come to, as its status and its `detail`.

use crate::pg::Moment;
use crate::tasks::Next;
use crate::words;

const MOST_NAMED: usize = 5;

#[derive(Default)]
pub struct Summary {
    pub expired: i64,
    pub dropped: i64,
    pub narrowed: i64,
    pub widened: i64,
    pub lingering: i64,
    pub busy: Vec<String>,
    pub not_ours: Vec<String>,
    pub refusals: Vec<String>,
    pub failures: Vec<String>,
    come_back: Option<Moment>,
}

impl Summary {
    pub fn rows_removed(&self) -> i64 {
        self.expired + self.dropped
    }

    pub fn remaining(&self) -> i64 {
        self.lingering + self.busy.len() as i64
    }

    pub fn come_back_at(&mut self, moment: Moment) {
        self.come_back = Some(self.come_back.map_or(moment, |earlier| earlier.min(moment)));
    }

    pub fn ending(&self) -> Next {
        match self.come_back {
            _ if !self.failures.is_empty() => Next::Failed,
            Some(until) => Next::Waiting { until: Some(until) },
            None if !self.refusals.is_empty() => Next::Refused,
            None => Next::Done,
        }
    }

    pub fn describe(&self, is_dry_run: bool) -> String {
        let mut sentences = Vec::new();
        for (count, noun, done, to_do) in [
            (self.expired, "expired shape", "Removed", "Would remove"),
            (self.dropped, "table", "Stopped publishing", "Would stop publishing"),
            (self.narrowed, "table", "Narrowed", "Would narrow"),
            (self.widened, "table", "Widened", "Would widen"),
        ] {
            let verb = if is_dry_run { to_do } else { done };
            sentences.extend((count > 0).then(|| format!("{verb} {}.", words::count(count, noun))));
        }
        if self.lingering > 0 {
            let tables = words::count(self.lingering, "table");
            sentences.push(format!("{tables} will shrink or go after synapse_prune.publication_linger."));
        }
        let some = |names: &[String]| {
            let more = if names.len() > MOST_NAMED { " and more" } else { "" };
            names[..names.len().min(MOST_NAMED)].join(", ") + more
        };
        if !self.busy.is_empty() {
            sentences.push(format!("Passed over {}: in use by another transaction.", some(&self.busy)));
        }
        if !self.not_ours.is_empty() {
            sentences.push(format!("Left {} alone: the caller lacks the owner's rights.", some(&self.not_ours)));
        }
        sentences.extend(self.failures.iter().chain(&self.refusals).take(MOST_NAMED).cloned());
        if sentences.is_empty() {
            return match self.come_back {
                Some(_) => "A restored or renamed publication is left alone for synapse_prune.publication_linger.",
                None => "No managed publication has more than its shapes use.",
            }
            .into();
        }
        sentences.join(" ")
    }
}
