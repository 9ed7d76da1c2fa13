//! One walk through one stream table, a batch at a time.

use std::time::Duration;

use super::age::Verdict;
use super::context::WalkContext;
use super::limit::Limit;
use super::offline_rewrite::{self, Stage};
use super::pruned::{self, PrunedUpTo};
use super::range_delete::RangeDelete;
use crate::outcome::Outcome;
use crate::pg::{DAY, hooks, transaction};
use crate::synapse::streams::positions::MAX_WRITERS;
use crate::synapse::streams::{CACHE_TABLE, Dating, Fetched, Row, Rows};
use crate::tasks::common::bookmark::Bookmark;
use crate::tasks::common::{give_way, holds};

/// When a batch's fixed cost alone exceeds `batch_time`, smaller batches than these would only be slower.
const MIN_FETCH: i64 = 200;
const MIN_RANGE: i64 = 2000;
const FIRST_FETCH: i64 = 2000;
const MAX_FETCH: i64 = 50_000;
const FIRST_RANGE: i64 = 20_000;
const MAX_RANGE: i64 = 1_000_000;
/// Up to this many ids per row, a range is sized by its ids.
const DENSE_IDS_PER_ROW: i64 = 2;
/// A table of up to this many blocks is read in one fetch.
const SMALL_TABLE_BLOCKS: i64 = 64;

pub enum Stop {
    End,
    Held(Limit),
    At(Row, Verdict),
}

/// What one batch did. Without a `stop`, the walk goes on.
#[derive(Default)]
pub struct Step {
    pub removed: i64,
    pub stop: Option<Stop>,
    pub rest: Option<Duration>,
}

pub struct Walk {
    /// The first row passed that has no time and no sample.
    pub first_unsampled: Option<Row>,
    bookmark: Bookmark,
    stored: Bookmark,
    is_small: bool,
    /// Undated rows up to here come before an old one.
    undated_old_to: i64,
    /// Range deletes are tried once the walk is past this ordinal.
    ranges_after: Option<i64>,
    is_dense: bool,
    rewrite: Stage,
    costly_consumers: Option<Limit>,
    /// What Synapse had removed when the walk began, until it is recorded.
    removed_by_synapse: Option<i64>,
    /// For the estimate: where the walk started, the rows removed since, and about where the old rows end.
    start: Option<i64>,
    removed: i64,
    old_end: Option<i64>,
}

impl Walk {
    /// Resumes at the bookmark, but now and then at the lowest id: a row can commit late, or be superseded later.
    pub fn begin(WalkContext { batch, rows, history, .. }: &WalkContext) -> Result<Self, Outcome> {
        let table = rows.entry;
        let stored = Bookmark::load(table.stream.name, table.name).unwrap_or_default();
        let fresh = Bookmark::at_start(history.last_value);
        let is_small = rows.table.blocks() <= SMALL_TABLE_BLOCKS;
        let has_moved = history.last_value != stored.began_head;
        let went_backward = history.last_value < stored.began_head;
        let is_due = fresh.began_at.since(stored.began_at) > DAY;
        let rewinds = match is_small {
            true => has_moved || !batch.request.by_worker(),
            false => went_backward || (has_moved && is_due),
        };
        let is_cache = table.name == CACHE_TABLE.name;
        Ok(Self {
            removed_by_synapse: if is_cache { pruned::by_synapse(rows, &stored, history.last_value)? } else { None },
            bookmark: if rewinds { fresh } else { stored.clone() },
            stored,
            first_unsampled: None,
            is_small,
            undated_old_to: 0,
            ranges_after: None,
            is_dense: true,
            rewrite: Stage::Undecided,
            costly_consumers: None,
            start: None,
            removed: 0,
            old_end: None,
        })
    }

    pub fn step(&mut self, context: &mut WalkContext) -> Result<Step, Outcome> {
        let first = context.rows.first_after(self.bookmark.passed)?;
        context.age.undated_old_to = context.age.undated_old_to.max(self.undated_old_to);
        if matches!(context.rule.dating, Dating::Column(_))
            && first.as_ref().is_some_and(|row| context.age.of(row) == Verdict::Undated)
            && !self.find_next_date(context)?
        {
            self.save(context, PrunedUpTo::new());
            return Ok(Step::default());
        }
        self.start = self.start.or(first.as_ref().map(|row| row.ordinal - 1));
        let starts_old = first.as_ref().is_some_and(|row| context.age.of(row) == Verdict::Old);
        let limit = if starts_old || !self.bookmark.carried.is_empty() { self.limit(context)? } else { Limit::NONE };
        let fetched = match first {
            Some(row) if starts_old && row.ordinal <= limit.ordinal => {
                if let Some(step) = self.delete_range(context, row.ordinal - 1, &limit)? {
                    return Ok(step);
                }
                let size = context.batch.size("reading rows", FIRST_FETCH, MAX_FETCH).max(MIN_FETCH);
                let fetched = context.rows.fetch(self.bookmark.passed, if self.is_small { MAX_FETCH } else { size })?;
                context.batch.used(fetched.rows.len() as i64);
                fetched
            }
            first => Fetched { rows: Vec::from_iter(first), is_last: true },
        };
        self.prune_fetched(context, fetched, limit)
    }

    /// Looks past a run of rows that have no time. False if it needs another batch.
    fn find_next_date(&mut self, context: &mut WalkContext) -> Result<bool, Outcome> {
        let after = self.bookmark.passed.max(self.bookmark.undated_to);
        let mut fetched = Fetched { rows: Vec::from_iter(context.rows.first_after(after)?), is_last: true };
        if fetched.rows.iter().any(|row| row.time.is_none()) {
            let size = context.batch.size("looking for a date", 10 * FIRST_FETCH, MAX_FETCH).max(MIN_FETCH);
            fetched = context.rows.fetch(after, size)?;
        }
        let (undated, dated) = fetched.rows.split_at(fetched.rows.iter().take_while(|row| row.time.is_none()).count());
        self.bookmark.undated_to = undated.last().map_or(after, |row| row.ordinal);
        if dated.first().is_some_and(|row| context.age.of(row) == Verdict::Old) {
            (self.undated_old_to, context.age.undated_old_to) = (self.bookmark.undated_to, self.bookmark.undated_to);
        }
        Ok(fetched.is_last || !dated.is_empty())
    }

    fn limit(&mut self, WalkContext { batch, rows, .. }: &WalkContext) -> Result<Limit, Outcome> {
        let (synapse, table) = (batch.synapse()?, rows.entry);
        let costly = match self.costly_consumers.take() {
            Some(known) => known,
            None => Limit::of_consumers(synapse, table, true)?,
        };
        self.costly_consumers = Some(costly.clone());
        if !batch.request.is_dry_run() {
            holds::lock_table()?;
        }
        let limit = Limit::of_holds(table).lower(Limit::of_consumers(synapse, table, false)?).lower(costly);
        hooks::pause("stream_limit");
        Ok(limit)
    }

    fn delete_range(&mut self, context: &WalkContext, after: i64, limit: &Limit) -> Result<Option<Step>, Outcome> {
        if self.ranges_after.is_none_or(|from| after < from) {
            return Ok(None);
        }
        if let Some(step) = self.rewrite_without_range(context, after, limit)? {
            return Ok(Some(step));
        }
        let size = context.batch.size("removing a range", FIRST_RANGE, MAX_RANGE).max(MIN_RANGE);
        let plan = RangeDelete::plan(context.rows, after, size, self.is_dense, limit.ordinal, context.age.cutoff);
        let Some(range) = plan else {
            return Ok(None);
        };
        if let Some(rest) = context.before_deleting()? {
            context.batch.used(0);
            return Ok(Some(Step { rest: Some(rest), ..Step::default() }));
        }
        let Some((removed, pruned_up_to)) = range.run(context.rows, context.batch.request.is_dry_run())? else {
            self.ranges_after = Some(range.end);
            return Ok(None);
        };
        context.batch.used(if self.is_dense { range.end - after } else { removed });
        self.is_dense = removed >= (range.end - after) / DENSE_IDS_PER_ROW;
        self.move_past(context.rows, range.end)?;
        Ok(Some(self.finish(context, removed, pruned_up_to, None)))
    }

    /// The range is nearly all the old rows: near their end, the writers' clocks may differ.
    fn rewrite_without_range(
        &mut self,
        context: &WalkContext,
        after: i64,
        limit: &Limit,
    ) -> Result<Option<Step>, Outcome> {
        let WalkContext { batch, rows, age, history, .. } = context;
        let Some(old_end) = self.old_end else { return Ok(None) };
        if matches!(self.rewrite, Stage::Rewritten | Stage::Skipped) {
            return Ok(None);
        }
        let stage = std::mem::replace(&mut self.rewrite, Stage::Skipped);
        let size = (old_end - after) - (old_end - after) / 1000;
        let Some(range) = RangeDelete::plan(rows, after, size, true, limit.ordinal, age.cutoff) else {
            return Ok(None);
        };
        let Stage::Planned(expected) = stage else {
            let share = (range.end - after) as f64 / (history.last_value.max(range.end) - after) as f64;
            self.rewrite = offline_rewrite::decide(batch, rows, share);
            return Ok((self.rewrite != Stage::Skipped).then(Step::default));
        };
        // This commits with the rewrite, or not at all.
        expected.delete();
        let Some((removed, pruned_up_to)) = offline_rewrite::run(batch, rows, &range) else { return Ok(None) };
        self.rewrite = Stage::Rewritten;
        self.move_past(rows, range.end)?;
        Ok(Some(self.finish(context, removed, pruned_up_to, None)))
    }

    fn prune_fetched(&mut self, context: &WalkContext, fetched: Fetched, limit: Limit) -> Result<Step, Outcome> {
        let WalkContext { rows, age, .. } = context;
        let has_own_times = matches!(age.dating, Dating::Column(_));

        // Pass the first rows, as far as they are old and nobody needs them.
        let old = age.old_prefix(&fetched.rows);
        let unheld = fetched.rows[..old].partition_point(|row| row.ordinal <= limit.ordinal);
        let stop = match fetched.rows.get(unheld) {
            Some(_) if unheld < old => Some(Stop::Held(limit.clone())),
            // The next batch looks for a date beyond these rows.
            Some(next) if unheld > 0 && has_own_times && age.of(next) == Verdict::Undated => None,
            Some(next) => Some(Stop::At(next.clone(), age.of(next))),
            None if fetched.is_last => Some(Stop::End),
            None => None,
        };
        let mut passed = fetched.rows;
        passed.truncate(unheld);
        let end = passed.last().map_or(self.bookmark.passed, |row| row.ordinal);
        let suits_ranges = has_own_times && !passed.is_empty() && passed.iter().all(|row| row.time.is_some());
        if self.first_unsampled.is_none() {
            self.first_unsampled = passed.iter().find(|row| row.time.is_none() && row.ordinal > age.sampled).cloned();
        }

        // Judge the carried rows again: a hold or a longer retention may have come since.
        let (mut candidates, mut kept) = (Vec::new(), Vec::new());
        for row in rows.at(&self.bookmark.carried)? {
            let is_still_old = match age.of(&row) {
                Verdict::Old => true,
                // Where rows have no time of their own, that is how a young one looks.
                Verdict::Undated => has_own_times,
                Verdict::Young | Verdict::FromTheFuture => false,
            };
            if is_still_old && row.ordinal <= limit.ordinal {
                candidates.push(row);
            } else {
                kept.push(row.ordinal);
            }
        }

        // Remove all but each writer's newest.
        candidates.append(&mut passed);
        let mut choice = context.choose(&candidates, stop.is_some().then_some(end));
        if !choice.remove.is_empty()
            && let Some(rest) = context.before_deleting()?
        {
            context.batch.used(0);
            return Ok(Step { rest: Some(rest), ..Step::default() });
        }
        let (removed, pruned_up_to) = context.remove(candidates, &choice.remove)?;

        choice.carry.extend(kept);
        choice.carry.sort_unstable();
        choice.carry.dedup();
        choice.carry.truncate(MAX_WRITERS);
        self.bookmark.carried = choice.carry;
        self.ranges_after = suits_ranges.then_some(self.ranges_after.unwrap_or(0));
        self.move_past(rows, end)?;
        Ok(self.finish(context, removed, pruned_up_to, stop))
    }

    fn move_past(&mut self, rows: &Rows, end: i64) -> Result<(), Outcome> {
        self.bookmark.passed = rows.first_after(end)?.map_or(end, |next| next.ordinal - 1);
        Ok(())
    }

    fn finish(&mut self, context: &WalkContext, removed: i64, pruned_up_to: PrunedUpTo, stop: Option<Stop>) -> Step {
        self.removed += removed;
        self.save(context, pruned_up_to);
        if stop.is_some() && self.rewrite == Stage::Rewritten {
            // Autovacuum has seen none of those rows go. A failure only leaves the statistics as they were.
            let _ = transaction::catching(|| context.rows.analyze());
        }
        let has_deleted = removed > 0 && !context.batch.request.is_dry_run();
        if has_deleted {
            hooks::pause("stream_deleted");
        }
        let rest = if has_deleted { give_way::rest_needed(context.rows.entry.name) } else { None };
        Step { removed, stop, rest }
    }

    fn save(&mut self, context: &WalkContext, mut pruned_up_to: PrunedUpTo) {
        // A small table is walked from the start so often that this alone is not worth a write.
        let is_new = !self.bookmark.is_at_same_place(&self.stored) || (!self.is_small && self.bookmark != self.stored);
        if context.batch.request.is_dry_run() || (!is_new && pruned_up_to.is_empty()) {
            return;
        }
        let table = context.rows.entry;
        pruned_up_to.extend(self.removed_by_synapse.take().map(|ordinal| (pruned::ANY_WRITER.to_owned(), ordinal)));
        pruned::record(table, pruned_up_to);
        self.bookmark.save(table.stream.name, table.name);
        self.stored = self.bookmark.clone();
    }

    /// The old ids that are left, found by bisection, at the density seen so far.
    pub fn remaining(&mut self, WalkContext { rows, age, history, .. }: &WalkContext) -> Result<Option<i64>, Outcome> {
        let walked = self.start.map_or(0, |start| self.bookmark.passed - start);
        if walked <= 0 {
            return Ok(None);
        }
        let (mut low, mut high) = self.old_end.map_or((self.bookmark.passed, history.last_value), |end| (end, end));
        while low < high {
            let middle = low + (high - low) / 2;
            match rows.first_after(middle)? {
                Some(row) if age.of(&row) == Verdict::Old && row.ordinal > middle => low = row.ordinal,
                _ => high = middle,
            }
        }
        self.old_end = Some(low);
        let old_end = low.min(Limit::of_holds(rows.entry).ordinal);
        let ids_left = old_end.saturating_sub(self.bookmark.passed).max(0);
        Ok(Some((ids_left as f64 * self.removed as f64 / walked as f64) as i64))
    }
}
