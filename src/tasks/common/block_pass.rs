//! Goes through a table from its first block to its last, which needs no index and bounds each batch.

use std::ops::Range;
use std::time::Duration;

use super::bookmark::{Bookmark, NO_STREAM};
use super::give_way;
use crate::contract::{Batch, Next, Progress};
use crate::outcome::Outcome;
use crate::pg::Timestamp;
use crate::storage::space;
use crate::synapse::BlockRows;

pub struct BlockPass {
    /// The worker begins at most one pass in this time.
    period: Duration,
    /// `passed` counts blocks, and is zero between passes.
    bookmark: Option<Bookmark>,
    rows_removed: i64,
    blocks_read: i64,
}

impl BlockPass {
    pub fn new(period: Duration) -> Self {
        Self { period, bookmark: None, rows_removed: 0, blocks_read: 0 }
    }

    /// One batch. The caller fills in `detail`, unless the pass is giving way.
    pub fn step(&mut self, batch: &Batch, rows: &BlockRows) -> Result<Progress, Outcome> {
        let progress = |rows_removed, remaining, next| {
            let detail = if matches!(next, Next::Rest(_)) { give_way::DETAIL.into() } else { String::new() };
            Ok(Progress { rows_removed, remaining, detail, next })
        };
        let (name, blocks, by_worker) = (rows.name, rows.table.blocks(), batch.request.by_worker());
        rows.table.writable()?;
        let bookmark = self.bookmark.get_or_insert_with(|| Bookmark::load(NO_STREAM, name).unwrap_or_default());
        let first = bookmark.passed;
        if first == 0 {
            if blocks == 0 || (by_worker && Timestamp::now() < bookmark.began_at + self.period) {
                return progress(0, Some(0), Next::Done);
            }
            bookmark.began_at = Timestamp::now();
        }

        let size = batch.size("reading blocks", 200, 10_000).max(10);
        let range: Range<i64> = if first == 0 && !rows.may_have_any() { blocks..blocks } else { first..first + size };
        bookmark.passed = if range.end < blocks { range.end } else { 0 };
        batch.used(range.end.min(blocks) - range.start.min(blocks));
        let (mut removed, mut rest) = (rows.count(range.clone()), None);
        if removed > 0 && !batch.request.is_dry_run() {
            space::ensure(0)?;
            if let Some(rest) = give_way::rest_needed(name) {
                bookmark.passed = first;
                return progress(0, None, Next::Rest(rest));
            }
            removed = rows.delete(range)?;
            rest = give_way::rest_needed(name);
        }
        if !batch.request.is_dry_run() && (by_worker || bookmark.passed != first) {
            bookmark.save(NO_STREAM, name);
        }
        if bookmark.passed == 0 {
            return progress(removed, Some(0), Next::Done);
        }
        (self.rows_removed, self.blocks_read) = (self.rows_removed + removed, self.blocks_read + size);
        let remaining = self.rows_removed as f64 / self.blocks_read as f64 * (blocks - bookmark.passed) as f64;
        progress(removed, Some(remaining as i64), rest.map_or(Next::More, Next::Rest))
    }
}
