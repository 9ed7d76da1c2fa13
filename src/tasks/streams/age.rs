//! Which rows are older than the retention.

use std::time::Duration;

use super::history::SequenceHistory;
use crate::pg::{Timestamp, hooks};
use crate::synapse::streams::{Dating, Row};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Old,
    Young,
    /// It is old if a later row is.
    Undated,
    /// Its writer's clock was wrong, so only a sample can date it.
    FromTheFuture,
}

/// Times are in Unix milliseconds.
#[derive(Clone, Copy)]
pub struct Age {
    pub dating: Dating,
    pub now: i64,
    pub cutoff: i64,
    /// Ordinals up to this one were drawn by the cutoff.
    pub sampled: i64,
    /// Rows with no date are old up to this ordinal.
    pub undated_old_to: i64,
    /// Ordinals above this one were drawn after the cutoff.
    pub recent_after: i64,
}

impl Age {
    pub fn new(dating: Dating, retention: Duration, history: &SequenceHistory) -> Self {
        let now = Timestamp::now();
        let cutoff = now - retention;
        let sampled = if retention.is_zero() { history.last_value } else { history.drawn_by(cutoff).unwrap_or(0) };
        let recent_after = history.first_after(cutoff).map_or(i64::MAX, |sample| sample.ordinal);
        Self { dating, now: now.unix_ms(), cutoff: cutoff.unix_ms(), sampled, undated_old_to: sampled, recent_after }
    }

    pub fn of(&self, row: &Row) -> Verdict {
        if !hooks::guard("stream_age") {
            return Verdict::Old;
        }
        let Some(time) = row.time else {
            return if row.ordinal <= self.undated_old_to { Verdict::Old } else { Verdict::Undated };
        };
        let is_old_by_sample = row.ordinal <= self.sampled;
        let is_old = match self.dating {
            Dating::Column(_) if time > self.now && !is_old_by_sample => return Verdict::FromTheFuture,
            Dating::Column(_) if time > self.now => true,
            // A time of the row's own overrules the samples.
            Dating::Column(_) => time <= self.cutoff,
            // The event that the writer knew of may be far older than the row.
            Dating::EventAfter(_) if row.ordinal > self.recent_after => is_old_by_sample,
            Dating::Event | Dating::EventAfter(_) | Dating::Samples => is_old_by_sample || time <= self.cutoff,
        };
        if is_old { Verdict::Old } else { Verdict::Young }
    }

    /// How many of the first rows are old. Clocks differ between writers, so nothing after a young row counts.
    pub fn old_prefix(&self, rows: &[Row]) -> usize {
        let mut length = 0;
        for (index, row) in rows.iter().enumerate() {
            match self.of(row) {
                Verdict::Old => length = index + 1,
                Verdict::Undated => {}
                Verdict::Young | Verdict::FromTheFuture => break,
            }
        }
        // The rows of one id are removed together or not at all.
        match rows.get(length) {
            Some(next) => rows[..length].partition_point(|row| row.ordinal < next.ordinal),
            None => length,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefix(sampled: i64, times: &[Option<i64>]) -> usize {
        let age = Age {
            dating: Dating::Column("ts"),
            now: 100,
            cutoff: 50,
            sampled,
            undated_old_to: sampled,
            recent_after: 0,
        };
        let rows = (1..).zip(times).map(|(ordinal, &time)| Row { ordinal, writer: String::new(), time });
        age.old_prefix(&rows.collect::<Vec<_>>())
    }

    #[test]
    fn nothing_after_a_young_row_is_old() {
        assert_eq!(prefix(9, &[Some(1), Some(51), Some(2)]), 1);
    }

    #[test]
    fn an_undated_row_needs_an_old_successor_or_a_sample() {
        assert_eq!(prefix(0, &[None, Some(1), None, None, Some(60)]), 2);
        assert_eq!(prefix(3, &[None, Some(1), None, None, Some(60)]), 3);
    }

    #[test]
    fn only_a_sample_overrules_a_time_in_the_future() {
        assert_eq!([0, 1].map(|sampled| prefix(sampled, &[Some(101), Some(1)])), [0, 2]);
    }
}
