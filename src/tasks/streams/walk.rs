//! One walk through one stream table, a batch at a time.

use std::time::Duration;

use super::age::Verdict;
use super::bookmark::Bookmark;
use super::ceiling::Ceiling;
use super::ground::Ground;
use super::losses::{self, Losses};
use super::sweep::Sweep;
use super::{holds, neighbours};
use crate::outcome::Outcome;
use crate::pg::{DAY, hooks};
use crate::synapse::streams::positions::MAX_WRITERS;
use crate::synapse::streams::{CACHE_TABLE, Dating, Page, Row, Rows};

/// When a batch's fixed cost alone exceeds `batch_time`, smaller batches than these would only crawl.
const SMALLEST_PAGE: i64 = 200;
const NARROWEST_SWEEP: i64 = 2000;
const FIRST_PAGE: i64 = 2000;
const LARGEST_PAGE: i64 = 50_000;
const FIRST_SWEEP: i64 = 20_000;
const WIDEST_SWEEP: i64 = 1_000_000;
/// Sweeps are sized in ids, which works only while there are at most this many to a row.
const SPARSEST_SWEEP: i64 = 16;
/// A table of up to this many blocks is read in one page.
const SMALL_TABLE: i64 = 64;

/// Why a walk goes no further.
pub enum Stop {
    End,
    Held(Ceiling),
    At(Row, Verdict),
}

#[derive(Default)]
pub struct Stride {
    pub removed: i64,
    pub stop: Option<Stop>,
    pub rest: Option<Duration>,
}

pub struct Walk {
    /// The first row passed that has no time and no sample.
    pub foreseen: Option<Row>,
    place: Bookmark,
    stored: Bookmark,
    is_small: bool,
    /// Undated rows up to here come before an old one.
    vouched: i64,
    /// Sweeps are tried once the walk is past this ordinal.
    sweep_after: Option<i64>,
    costly_consumers: Option<Ceiling>,
    /// What Synapse had removed when the walk began, until it is recorded.
    lost_before: Option<i64>,
    /// For the estimate: the first row met, the rows removed since, and about where the old rows end.
    origin: Option<i64>,
    removed: i64,
    goal: Option<i64>,
}

impl Walk {
    /// Goes on from the bookmark, but now and then from the bottom: a row can commit late, or be superseded later.
    pub fn begin(Ground { batch, rows, history, .. }: &Ground) -> Result<Self, Outcome> {
        let table = rows.described;
        let stored = Bookmark::load(table.stream.name, table.name).unwrap_or_default();
        let fresh = Bookmark::at_the_bottom(history.head);
        let is_small = rows.table.blocks() <= SMALL_TABLE;
        let is_due = is_small || fresh.began_at.since(stored.began_at) > DAY || history.head < stored.began_head;
        let rewinds = (is_due && history.head != stored.began_head) || (is_small && !batch.request.by_worker());
        let is_cache = table.name == CACHE_TABLE.name;
        Ok(Self {
            lost_before: if is_cache { losses::by_synapse(rows, &stored, history.head)? } else { None },
            place: if rewinds { fresh } else { stored.clone() },
            stored,
            foreseen: None,
            is_small,
            vouched: 0,
            sweep_after: None,
            costly_consumers: None,
            origin: None,
            removed: 0,
            goal: None,
        })
    }

    pub fn step(&mut self, ground: &mut Ground) -> Result<Stride, Outcome> {
        let first = ground.rows.first_after(self.place.passed)?;
        ground.age.vouched = ground.age.vouched.max(self.vouched);
        if matches!(ground.rule.dating, Dating::Column(_))
            && first.as_ref().is_some_and(|row| ground.age.of(row) == Verdict::Undated)
            && !self.find_next_date(ground)?
        {
            self.save(ground, Losses::new());
            return Ok(Stride::default());
        }
        self.origin = self.origin.or(first.as_ref().map(|row| row.ordinal - 1));
        let starts_old = first.as_ref().is_some_and(|row| ground.age.of(row) == Verdict::Old);
        let ceiling = if starts_old || !self.place.carried.is_empty() { self.ceiling(ground)? } else { Ceiling::NONE };
        let page = match first {
            Some(row) if starts_old && row.ordinal <= ceiling.ordinal => {
                if let Some(stride) = self.sweep(ground, row.ordinal - 1, &ceiling)? {
                    return Ok(stride);
                }
                let size = ground.batch.size("reading rows", FIRST_PAGE, LARGEST_PAGE).max(SMALLEST_PAGE);
                let page = ground.rows.page(self.place.passed, if self.is_small { LARGEST_PAGE } else { size })?;
                ground.batch.used(page.rows.len() as i64);
                page
            }
            first => Page { rows: Vec::from_iter(first), is_last: true },
        };
        self.take_page(ground, page, ceiling)
    }

    /// Looks past a run of rows that have no time. False if it needs another batch.
    fn find_next_date(&mut self, ground: &mut Ground) -> Result<bool, Outcome> {
        let after = self.place.passed.max(self.place.undated_to);
        let mut page = Page { rows: Vec::from_iter(ground.rows.first_after(after)?), is_last: true };
        if page.rows.iter().any(|row| row.time.is_none()) {
            let size = ground.batch.size("looking for a date", 10 * FIRST_PAGE, LARGEST_PAGE).max(SMALLEST_PAGE);
            page = ground.rows.page(after, size)?;
        }
        let (undated, dated) = page.rows.split_at(page.rows.iter().take_while(|row| row.time.is_none()).count());
        self.place.undated_to = undated.last().map_or(after, |row| row.ordinal);
        if dated.first().is_some_and(|row| ground.age.of(row) == Verdict::Old) {
            (self.vouched, ground.age.vouched) = (self.place.undated_to, self.place.undated_to);
        }
        Ok(page.is_last || !dated.is_empty())
    }

    fn ceiling(&mut self, Ground { batch, rows, .. }: &Ground) -> Result<Ceiling, Outcome> {
        let (synapse, table) = (batch.synapse()?, rows.described);
        let costly = match self.costly_consumers.take() {
            Some(known) => known,
            None => Ceiling::of_consumers(synapse, table, true)?,
        };
        self.costly_consumers = Some(costly.clone());
        if !batch.request.is_dry_run() {
            holds::freeze()?;
        }
        let ceiling = Ceiling::of_holds(table).lower(Ceiling::of_consumers(synapse, table, false)?).lower(costly);
        hooks::pause("stream_ceiling");
        Ok(ceiling)
    }

    fn sweep(&mut self, ground: &Ground, after: i64, ceiling: &Ceiling) -> Result<Option<Stride>, Outcome> {
        if self.sweep_after.is_none_or(|from| after < from) {
            return Ok(None);
        }
        let width = ground.batch.size("removing a range", FIRST_SWEEP, WIDEST_SWEEP).max(NARROWEST_SWEEP);
        let Some(sweep) = Sweep::plan(ground.rows, after, width, ceiling.ordinal, ground.age.cutoff) else {
            return Ok(None);
        };
        if let Some(rest) = ground.before_deleting()? {
            ground.batch.used(0);
            return Ok(Some(Stride { rest: Some(rest), ..Stride::default() }));
        }
        let Some((removed, losses)) = sweep.run(ground.rows, ground.batch.request.is_dry_run())? else {
            self.sweep_after = Some(sweep.end);
            return Ok(None);
        };
        ground.batch.used(sweep.end - after);
        if removed < (sweep.end - after) / SPARSEST_SWEEP {
            self.sweep_after = None;
        }
        self.move_past(ground.rows, sweep.end)?;
        Ok(Some(self.finish(ground, removed, losses, None)))
    }

    fn take_page(&mut self, ground: &Ground, page: Page, ceiling: Ceiling) -> Result<Stride, Outcome> {
        let Ground { rows, age, .. } = ground;
        let old = age.old_prefix(&page.rows);
        let free = page.rows[..old].partition_point(|row| row.ordinal <= ceiling.ordinal);
        let top = ceiling.ordinal;
        let stop = match page.rows.get(free).map(|row| (row, age.of(row))) {
            _ if free < old => Some(Stop::Held(ceiling)),
            // The next batch looks for a date beyond this page.
            Some((_, Verdict::Undated)) if free > 0 && matches!(age.dating, Dating::Column(_)) => None,
            Some((row, verdict)) => Some(Stop::At(row.clone(), verdict)),
            None => page.is_last.then_some(Stop::End),
        };
        let mut passed = page.rows;
        passed.truncate(free);
        let is_foreseen = |row: &&Row| row.time.is_none() && row.ordinal > age.sampled;
        self.foreseen = self.foreseen.take().or_else(|| passed.iter().find(is_foreseen).cloned());
        let end = passed.last().map_or(self.place.passed, |row| row.ordinal);
        let is_dense = passed.first().is_some_and(|row| (end - row.ordinal) / SPARSEST_SWEEP < free as i64)
            && matches!(age.dating, Dating::Column(_))
            && passed.iter().all(|row| row.time.is_some());

        // A hold or a longer retention may have come since a row was first carried.
        let is_still_old = |row: &Row| match age.of(row) {
            // Where rows have no time of their own, that is how a young one looks.
            Verdict::Undated => matches!(age.dating, Dating::Column(_)),
            verdict => verdict == Verdict::Old,
        };
        let (mut candidates, kept): (Vec<_>, Vec<_>) =
            rows.at(&self.place.carried)?.into_iter().partition(|row| row.ordinal <= top && is_still_old(row));
        candidates.append(&mut passed);
        let mut choice = ground.choose(&candidates, stop.is_some().then_some(end));
        if !choice.remove.is_empty()
            && let Some(rest) = ground.before_deleting()?
        {
            ground.batch.used(0);
            return Ok(Stride { rest: Some(rest), ..Stride::default() });
        }
        let (removed, losses) = ground.remove(candidates, &choice.remove)?;

        choice.carry.extend(kept.iter().map(|row| row.ordinal));
        choice.carry.sort_unstable();
        choice.carry.dedup();
        choice.carry.truncate(MAX_WRITERS);
        self.place.carried = choice.carry;
        self.sweep_after = is_dense.then_some(self.sweep_after.unwrap_or(0));
        self.move_past(rows, end)?;
        Ok(self.finish(ground, removed, losses, stop))
    }

    fn move_past(&mut self, rows: &Rows, end: i64) -> Result<(), Outcome> {
        self.place.passed = rows.first_after(end)?.map_or(end, |next| next.ordinal - 1);
        Ok(())
    }

    fn finish(&mut self, ground: &Ground, removed: i64, losses: Losses, stop: Option<Stop>) -> Stride {
        self.removed += removed;
        self.save(ground, losses);
        let has_deleted = removed > 0 && !ground.batch.request.is_dry_run();
        if has_deleted {
            hooks::pause("stream_deleted");
        }
        let rest = has_deleted.then(|| neighbours::rest_needed(ground.rows.described.name)).flatten();
        Stride { removed, stop, rest }
    }

    fn save(&mut self, ground: &Ground, mut losses: Losses) {
        // A small table is walked from the bottom so often that this alone is not worth a write.
        let is_news = !self.place.is_at_same_place(&self.stored) || (!self.is_small && self.place != self.stored);
        if ground.batch.request.is_dry_run() || (!is_news && losses.is_empty()) {
            return;
        }
        let table = ground.rows.described;
        losses.extend(self.lost_before.take().map(|ordinal| (losses::ANY_WRITER.to_owned(), ordinal)));
        losses::record(table, losses);
        self.place.save(table.stream.name, table.name);
        self.stored = self.place.clone();
    }

    /// The old ids that are left, found by bisection, at the density met so far.
    pub fn remaining(&mut self, Ground { rows, age, history, .. }: &Ground) -> Result<Option<i64>, Outcome> {
        let walked = self.origin.map_or(0, |origin| self.place.passed - origin);
        if walked <= 0 {
            return Ok(None);
        }
        let (mut low, mut high) = self.goal.map_or((self.place.passed, history.head), |goal| (goal, goal));
        while low < high {
            let middle = low + (high - low) / 2;
            match rows.first_after(middle)? {
                Some(row) if age.of(&row) == Verdict::Old && row.ordinal > middle => low = row.ordinal,
                _ => high = middle,
            }
        }
        self.goal = Some(low);
        let goal = low.min(Ceiling::of_holds(rows.described).ordinal);
        Ok(Some((goal.saturating_sub(self.place.passed).max(0) as f64 * self.removed as f64 / walked as f64) as i64))
    }
}
