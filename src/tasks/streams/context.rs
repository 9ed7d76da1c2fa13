//! The inputs of one batch of a walk, and the choice and removal of the rows that it has fetched.

use std::time::Duration;

use super::age::{Age, Verdict};
use super::choice::{self, Choice};
use super::history::SequenceHistory;
use super::pruned::PrunedUpTo;
use crate::contract::Batch;
use crate::outcome::{Outcome, reasons};
use crate::pg::hooks;
use crate::storage::space;
use crate::synapse::streams::{Row, Rows, Rule};
use crate::tasks::common::give_way;

/// How many rows past the stop are searched for the writers of carried rows.
const LOOK_AHEAD: i64 = 1000;

pub struct WalkContext<'a> {
    pub batch: &'a Batch<'a>,
    pub rows: &'a Rows<'a>,
    pub rule: &'a Rule,
    pub history: &'a SequenceHistory,
    pub age: Age,
}

impl WalkContext<'_> {
    /// How long to sleep first, if at all.
    pub fn before_deleting(&self) -> Result<Option<Duration>, Outcome> {
        if self.batch.request.is_dry_run() {
            return Ok(None);
        }
        space::ensure(0)?;
        Ok(give_way::rest_needed(self.rows.entry.name))
    }

    /// `stops_after` is the last ordinal of the walk, if it ends with these candidates.
    pub fn choose(&self, candidates: &[Row], stops_after: Option<i64>) -> Choice {
        if candidates.is_empty() {
            return Choice::default();
        }
        let later_writers = stops_after.map(|end| self.writers_after(end)).unwrap_or_default();
        let keys = self.rule.superseded_per;
        if keys.is_empty() || !hooks::guard("superseded_only") {
            return choice::choose(candidates, &later_writers, |_| true);
        }
        let ordinals: Vec<_> = candidates.iter().map(|row| row.ordinal).collect();
        let superseded = self.rows.superseded(&ordinals, keys);
        choice::choose(candidates, &later_writers, |ordinal| superseded.contains(&ordinal))
    }

    /// Writers that have a row after `end`: all of them if an index can tell.
    fn writers_after(&self, end: i64) -> Vec<String> {
        match self.rows.newest_by_index() {
            Some(newest) => newest.into_iter().filter(|(_, id)| *id > end).map(|(writer, _)| writer).collect(),
            None => self.rows.next_writers(end, LOOK_AHEAD),
        }
    }

    pub fn remove(&self, mut candidates: Vec<Row>, ordinals: &[i64]) -> Result<(i64, PrunedUpTo), Outcome> {
        candidates.retain(|row| ordinals.binary_search(&row.ordinal).is_ok());
        if self.batch.request.is_dry_run() || ordinals.is_empty() {
            return Ok((candidates.len() as i64, PrunedUpTo::new()));
        }
        let deleted = self.rows.delete(ordinals)?;
        let has_unseen = deleted.len() > candidates.len();
        let has_young = deleted.iter().any(|row| self.age.of(row) == Verdict::Young);
        if has_unseen || has_young {
            return Err(reasons::rows_changed(&self.rows.table.name));
        }
        let (count, mut pruned_up_to) = (deleted.len() as i64, PrunedUpTo::new());
        for row in deleted {
            let highest = pruned_up_to.entry(row.writer).or_default();
            *highest = row.ordinal.max(*highest);
        }
        Ok((count, pruned_up_to))
    }
}
