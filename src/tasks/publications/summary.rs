//! The totals of a run, for its `detail`.

use crate::pg::Timestamp;
use crate::words;

const MAX_NAMED: usize = 5;

#[derive(Default)]
pub struct Summary {
    pub expired: i64,
    pub dropped: i64,
    pub narrowed: i64,
    pub widened: i64,
    pub lingering: i64,
    pub first_linger_ends: Option<Timestamp>,
    pub busy: i64,
    pub lacking_rights: Vec<String>,
}

impl Summary {
    pub fn rows_removed(&self) -> i64 {
        self.expired + self.dropped
    }

    pub fn remaining(&self) -> i64 {
        self.lingering + self.busy
    }

    pub fn describe(&self, is_dry_run: bool, is_hindered: bool) -> String {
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
        if !self.lacking_rights.is_empty() {
            let named = self.lacking_rights[..self.lacking_rights.len().min(MAX_NAMED)].join(", ");
            let more = if self.lacking_rights.len() > MAX_NAMED { " and more" } else { "" };
            sentences.push(format!("Left {named}{more} alone: the caller lacks the owner's rights."));
        }
        if sentences.is_empty() && !is_hindered {
            return "No managed publication has more than its shapes use.".into();
        }
        sentences.join(" ")
    }
}
