//! One batch of each stage of a cycle, and what follows when the stage or the cycle ends.

use std::time::{Duration, Instant};

use super::{Step, StepResult, more};
use crate::contract::{Next, Totals};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Timestamp, report};
use crate::storage::space;
use crate::synapse::audit::{self, Scanned};
use crate::tasks::state_groups::cycle::{MAX_DELAY, OpenCycle, Pass, Stage, Timing};
use crate::tasks::state_groups::find::{self, Search};
use crate::tasks::state_groups::graph::{Obstacle, Verdict};
use crate::tasks::state_groups::summary::{self, RunCounts};
use crate::tasks::state_groups::sweep::{self, Sweep};
use crate::tasks::state_groups::{ledger, quarantine, room_health, short_grace};
use crate::{settings, words};

/// A SQL call starts another cycle if garbage may be left, up to this many in all.
const MAX_CYCLES: i64 = 3;
const AUDITING: &str = "Checking that no damaged index hides a state group that is in use.";

impl Step<'_> {
    fn open_cycle(&mut self) -> &mut OpenCycle {
        self.cycle.open.as_mut().expect("a stage belongs to an open cycle")
    }

    fn begin_pass(&mut self) -> Option<Pass> {
        let purges = self.synapse.main().references_deleted();
        let top = self.synapse.state().highest_id().unwrap_or(0);
        let pass = |lowest| Pass { next: i64::MAX, lowest, top, cost: Duration::ZERO };
        if !self.batch.request.by_worker() || self.cycle.full_pass_is_due(Timestamp::now(), purges) {
            (self.cycle.purges_seen, self.cycle.needs_full_pass, self.cycle.damaged_room) = (purges, false, None);
            self.cycle.awaited = Default::default();
            return Some(pass(i64::MIN));
        }
        (top > self.cycle.searched_through).then(|| pass(self.cycle.searched_through + 1))
    }

    pub(super) fn find(&mut self) -> Result<StepResult, Outcome> {
        if self.cycle.pass.is_none() {
            self.cycle.pass = self.begin_pass();
        }
        let Some(mut pass) = self.cycle.pass else { return Ok(self.after_finding()) };
        if let Some(report) = self.check_contents() {
            return Ok(report);
        }
        let (batch, synapse, ledger, start) = (self.batch, self.synapse, self.ledger, Instant::now());
        let ledger_groups = self.run.ledger_groups.get_or_insert_with(|| ledger.group_ids(i64::MAX));
        let purging = synapse.main().rooms_under_purge();
        let search = Search {
            synapse,
            known: ledger_groups,
            health: &mut self.run.health,
            room_ids: &mut self.run.room_ids,
            purging,
            awaited: &mut self.cycle.awaited,
            newest_used_group: i64::MAX,
        };
        let mut page = search.page(batch, pass.lowest, pass.next)?;
        let (found, mut locked) = (page.dead.len() as i64, 0);
        page.dead.retain(|dead| !ledger_groups.contains(dead.id));
        if !page.dead.is_empty() {
            space::ensure_leaving_room_for_reclaim(0)?;
            let added = ledger.add(synapse, &page.dead);
            ledger_groups.add_all(&added);
            locked = page.dead.len() as i64 - added.len();
            self.warn_of_short_grace();
        }

        self.cycle.needs_full_pass |= page.skipped_for_purge || locked > 0;
        self.cycle.damaged_room = self.cycle.damaged_room.take().or(self.run.health.example().cloned());
        let (open, full) = (self.open_cycle(), pass.lowest == i64::MIN);
        open.full = full;
        open.counts.found += found - locked;
        open.counts.locked += locked;
        open.counts.met_purge |= page.skipped_for_purge;
        let (found, is_overdue) = (open.counts.found, Timestamp::now().since(open.began) > MAX_DELAY);
        pass.cost += start.elapsed();
        self.cycle.pass = page.next.map(|next| Pass { next, ..pass });
        match page.next {
            Some(next) if !is_overdue => {
                let percent = (100.0 * find::share_done(synapse, next)).floor();
                return Ok(more(format!(
                    "Looked at {percent}% of the groups, and found {} unreferenced.",
                    words::number(found)
                )));
            }
            Some(_) => {}
            None => {
                self.cycle.searched_through = pass.top;
                if full {
                    self.cycle.last_full_pass = Some(Timing { ended: Timestamp::now(), cost: pass.cost });
                }
            }
        }
        Ok(self.after_finding())
    }

    fn warn_of_short_grace(&self) {
        if let Some(finding) = short_grace().filter(|_| !self.ledger.offline)
            && !self.batch.counts::<RunCounts>().has_warned
        {
            self.batch.count(|done: &mut RunCounts| done.has_warned = true);
            report::warn(finding.detail, finding.hint.unwrap_or_default());
        }
    }

    fn after_finding(&mut self) -> StepResult {
        let has_candidates = self.batch.request.room.is_none() || self.open_cycle().counts.found > 0;
        let Some(through) = self.ledger.due(self.synapse).0.filter(|_| has_candidates) else {
            return self.finish(None);
        };
        if let Some(at) = self.cycle.next_audit().filter(|at| self.batch.request.by_worker() && *at > Timestamp::now())
        {
            return self.finish(Some(at));
        }
        self.open_cycle().stage = Stage::Audit { through, cursor: audit::Cursor::START, cost: Duration::ZERO };
        self.run.audited = None;
        more(AUDITING)
    }

    pub(super) fn audit(&mut self, through: i64, cursor: audit::Cursor, cost: Duration) -> Result<StepResult, Outcome> {
        let (ledger, start) = (self.ledger, Instant::now());
        let due = self.run.audited.get_or_insert_with(|| ledger.group_ids(through));
        let size = self.batch.size(cursor.activity(), 256, 2048);
        let (scanned, blocks) = cursor.scan(self.synapse, size, |group| due.contains(group))?;
        self.batch.used(blocks);
        let cost = cost + start.elapsed();
        self.open_cycle().stage = match scanned {
            Scanned::Found(hidden) => return Ok(self.refuse_for_hidden_row(hidden)),
            Scanned::UpTo(cursor) => Stage::Audit { through, cursor, cost },
            Scanned::All => {
                (self.cycle.last_audit, self.run.audited) = (Some(Timing { ended: Timestamp::now(), cost }), None);
                (self.run.contents_checked, self.run.due) = (false, None);
                Stage::Sweep { through, cursor: sweep::Cursor::START }
            }
        };
        Ok(more(AUDITING))
    }

    pub(super) fn sweep(&mut self, audited: i64, cursor: sweep::Cursor) -> Result<StepResult, Outcome> {
        if let Some(report) = self.check_contents() {
            return Ok(report);
        }
        let (batch, synapse, ledger) = (self.batch, self.synapse, self.ledger);
        let Some(through) = self.due_through().min(Some(audited)) else { return Ok(self.finish(None)) };
        space::ensure_leaving_room_for_reclaim(sweep::MAX_ROWS * quarantine::BYTES_PER_ROW)?;
        let ledger_groups = self.run.ledger_groups.get_or_insert_with(|| ledger.group_ids(i64::MAX));
        let swept =
            Sweep { batch, synapse, ledger, ledger_groups, health: &mut self.run.health }.run(cursor, through)?;

        let count_of = |verdict| swept.verdicts.iter().filter(|given| **given == verdict).count() as i64;
        self.rows_removed = swept.removed.rows;
        batch.count(|done: &mut RunCounts| {
            done.rows += swept.removed.rows;
            done.groups += swept.removed.groups;
            done.leftovers += swept.removed.leftovers;
        });
        self.cycle.needs_full_pass |= count_of(Verdict::Restart) > 0;
        self.cycle.damaged_room = self.cycle.damaged_room.take().or(self.run.health.example().cloned());
        let counts = &mut self.open_cycle().counts;
        counts.settled += count_of(Verdict::Remove) + count_of(Verdict::Restart) + count_of(Verdict::Live);
        counts.locked += count_of(Verdict::Defer(Obstacle::Lock));
        counts.newer_than_used += count_of(Verdict::Defer(Obstacle::NewerThanUsed));
        counts.behind_child += count_of(Verdict::Defer(Obstacle::Child));
        counts.met_purge |= count_of(Verdict::Defer(Obstacle::Purge)) > 0;
        let Some(cursor) = swept.next else { return Ok(self.finish(None)) };
        self.open_cycle().stage = Stage::Sweep { through: audited, cursor };
        Ok(more(format!("{} still to check.", words::count(self.marked_groups(), "marked group"))))
    }

    /// The last chunk that is due. Cached, since it reads the whole ledger; only a longer grace period can lower it.
    fn due_through(&mut self) -> Option<i64> {
        let grace = settings::STATE_GRACE.duration();
        self.run.due.take_if(|(cached_grace, _)| *cached_grace != grace);
        self.run.due.get_or_insert_with(|| (grace, self.ledger.due(self.synapse).0)).1
    }

    /// Ends the cycle. `next_audit` is set if groups are due, but their audit is put off.
    fn finish(&mut self, next_audit: Option<Timestamp>) -> StepResult {
        let OpenCycle { full, counts, .. } = self.cycle.open.take().expect("only an open cycle ends");
        self.run.due = None;
        let request = self.batch.request;
        let mut pending = self.ledger.due(self.synapse).1;
        let postponed =
            next_audit.map(|at| (self.ledger.size() - pending.as_ref().map_or(0, |pending| pending.groups), at));
        if request.room.is_some() {
            let in_room = counts.found - counts.settled;
            pending = pending.filter(|_| in_room > 0).map(|pending| ledger::Pending { groups: in_room, ..pending });
        }
        let grace_ends = pending.as_ref().map(|pending| pending.all_due);
        self.batch.count(|totals: &mut Totals| totals.grace_ends = grace_ends);
        let (mut waits, sentences) = summary::obstacles(counts, pending, postponed);
        self.cycle.damaged_room.iter().for_each(|room| room_health::report(self.batch, room));

        let pass_can_go_on = self.cycle.pass.is_some();
        // A child that was marked afresh comes after its parent in the ledger, so the parent needs another sweep.
        let parents_need_sweep =
            waits.is_empty() && counts.behind_child > 0 && counts.newer_than_used == 0 && request.room.is_none();
        let still_purging = counts.met_purge && !self.synapse.main().rooms_under_purge().is_empty();
        let is_incomplete =
            !full || parents_need_sweep || ((self.cycle.needs_full_pass || counts.met_purge) && !still_purging);
        self.batch.count(|done: &mut RunCounts| done.cycles += i64::from(!pass_can_go_on));
        if pass_can_go_on
            || (!request.by_worker() && is_incomplete && self.batch.counts::<RunCounts>().cycles < MAX_CYCLES)
        {
            return (Next::More, sentences);
        }
        if waits.is_empty() && request.by_worker() {
            let extra_pass = self.cycle.extra_full_pass_at(self.synapse.main().references_deleted());
            waits.extend(extra_pass.map(|at| reasons::search_postponed(at).until(Some(at))));
        }
        waits.into_iter().chain(self.cycle.awaited.outcomes()).for_each(|wait| self.batch.report(wait));
        self.batch.count(|totals: &mut Totals| totals.has_notes |= counts.newer_than_used > 0);
        (Next::Done, sentences)
    }
}
