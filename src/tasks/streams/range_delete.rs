//! The quick way through a backlog in the cache table: a range of ids is deleted in one pass.
//!
//! Each row is checked as it is read, and the pass is rolled back at the first that must stay. That is rare, since the
//! range's last rows are known to be old; the walk then takes the same range row by row.

use super::pruned::PrunedUpTo;
use crate::outcome::Outcome;
use crate::pg::transaction::{self, Caught};
use crate::synapse::streams::Rows;
use crate::synapse::streams::positions::MAX_WRITERS;

/// Below this many ids, the probes cost more than a range delete saves.
const MIN_WIDTH: i64 = 500;

pub struct RangeDelete {
    pub after: i64,
    pub end: i64,
    pub cutoff: i64,
    /// Each has a row after the range.
    writers: Vec<String>,
}

impl RangeDelete {
    /// The widest range of up to `size` rows that looks old, ends by `limit`, and has no writer's newest row. Where ids
    /// have been dense, the rows are not counted.
    pub fn plan(rows: &Rows, after: i64, size: i64, is_dense: bool, limit: i64, cutoff: i64) -> Option<Self> {
        let newest = rows.newest_by_index().filter(|writers| writers.len() < MAX_WRITERS)?;
        let (writers, newest): (Vec<_>, Vec<_>) = newest.into_iter().filter(|(_, id)| *id > after).unzip();
        let below_every_newest = newest.into_iter().min()? - 1;
        let highest = limit.min(below_every_newest);
        let end = if is_dense { highest.min(after.saturating_add(size)) } else { rows.nth_after(after, highest, size) };
        let mut width = end.saturating_sub(after);
        while width >= MIN_WIDTH {
            if rows.last_rows_are_old(after, after + width, cutoff) {
                return Some(Self { after, end: after + width, cutoff, writers });
            }
            width /= 2;
        }
        None
    }

    pub fn last_of_each_writer(&self, rows: &Rows) -> PrunedUpTo {
        let last = |writer: &String| Some((writer.clone(), rows.last_of(writer, self.after, self.end)?));
        self.writers.iter().filter_map(last).collect()
    }

    /// The number of rows removed and each writer's last; `None` if a row in the range must stay.
    pub fn run(&self, rows: &Rows, only_count: bool) -> Result<Option<(i64, PrunedUpTo)>, Outcome> {
        let pruned_up_to = self.last_of_each_writer(rows);
        let delete = || rows.delete_range(self.after, self.end, self.cutoff, only_count).ok_or(None);
        match transaction::attempt::<_, Option<Caught>>(delete) {
            Ok(removed) => Ok(Some((removed, pruned_up_to))),
            Err(None) => Ok(None),
            Err(Some(error)) => Err(error.into()),
        }
    }
}
