//! Makes the plans that a run would make, and only counts them.

use std::collections::HashMap;

use super::adds_bases;
use super::plan::{Candidate, Plan, Reader, SkipReason};
use super::queue::{self, ENOUGH_GROUPS, Room};
use super::sample::Sample;
use super::tables::Tables;
use super::task::{FIRST_ROWS, MAX_ROWS, WINDOW_COST, describe_saving};
use crate::contract::{Batch, Next, Progress};
use crate::outcome::{Outcome, reasons};
use crate::pg::server;
use crate::synapse::{Synapse, preconditions};
use crate::words::count;

#[derive(Clone, Copy, Default)]
struct Counts {
    groups: i64,
    rewritten: i64,
    saved: i64,
    work: i64,
}

struct RoomEstimate {
    room: Room,
    reader: Reader,
    is_head_checked: bool,
    candidates: Vec<Candidate>,
    is_at_bases: bool,
    /// What the windows saved on each group. Bases are planned from the tables, and would count that again.
    saved_by_group: HashMap<i64, i64>,
}

impl RoomEstimate {
    /// `None` if a run would not visit the room.
    fn begin(synapse: &Synapse, room: &str, is_named: bool) -> Option<Self> {
        let room = Room::load(room);
        let mut reader = room.reader();
        let is_due = is_named || room.is_queued || reader.is_due(&Tables { synapse, room: &room }, ENOUGH_GROUPS);
        let (is_head_checked, candidates, is_at_bases, saved_by_group) = Default::default();
        is_due.then_some(Self { room, reader, is_head_checked, candidates, is_at_bases, saved_by_group })
    }

    /// Counts one window. Returns whether there are more.
    fn advance(&mut self, synapse: &Synapse, work: i64, counts: &mut Counts) -> Result<bool, SkipReason> {
        server::check_for_interrupts();
        if self.is_at_bases {
            return self.count_bases(synapse, work, counts);
        }
        let (window, mut plan) = Tables { synapse, room: &self.room }.plan_next(&mut self.reader, work)?;
        counts.groups += window.range.len() as i64;
        counts.work += window.work as i64;
        if !self.count(synapse, &plan, counts) {
            return Ok(false);
        }
        if adds_bases() {
            self.candidates.append(&mut plan.candidates);
            for rewrite in &plan.rewrites {
                let stored = self.reader.forest.groups[&rewrite.id].rows.len() as i64;
                *self.saved_by_group.entry(rewrite.id).or_default() += stored - rewrite.rows.len() as i64;
            }
        }
        self.reader.move_past(&window, plan);
        if window.groups_ahead > 0 {
            return Ok(true);
        }
        if adds_bases() {
            self.candidates.extend(super::backfill::next(&self.room.id));
            self.candidates.sort_unstable_by_key(|candidate| (candidate.size, candidate.id));
        }
        (self.reader, self.is_at_bases) = (self.room.reader(), true);
        Ok(!self.candidates.is_empty())
    }

    fn count_bases(&mut self, synapse: &Synapse, work: i64, counts: &mut Counts) -> Result<bool, SkipReason> {
        let tables = Tables { synapse, room: &self.room };
        let planned = tables.plan_bases(&mut self.reader, &self.candidates, work, <[_]>::to_vec)?;
        let Some((window, mut plan, taken)) = planned else { return Ok(false) };
        counts.work += window.work as i64;
        plan.saving -= plan.rewrites.iter().filter_map(|rewrite| self.saved_by_group.remove(&rewrite.id)).sum::<i64>();
        if !self.count(synapse, &plan, counts) {
            return Ok(false);
        }
        self.reader.forest.apply(plan.rewrites);
        self.candidates.drain(..taken);
        Ok(!self.candidates.is_empty())
    }

    /// Returns false if a run would leave the room alone instead.
    fn count(&mut self, synapse: &Synapse, plan: &Plan, counts: &mut Counts) -> bool {
        let must_check = !plan.rewrites.is_empty() && !std::mem::replace(&mut self.is_head_checked, true);
        if must_check && synapse.is_damaged(&self.room.id) {
            return false;
        }
        counts.rewritten += plan.rewrites.len() as i64;
        counts.saved += plan.saving;
        true
    }
}

/// A dry run. It has no queue to write to, so it takes the rooms in order of their ids.
#[derive(Default)]
pub struct Count {
    last_room: Option<String>,
    estimate: Option<RoomEstimate>,
    counts: Counts,
    groups_to_do: Option<i64>,
    sample: Option<Sample>,
}

impl Count {
    pub fn step(&mut self, batch: &Batch, synapse: &Synapse) -> Result<Progress, Outcome> {
        if self.last_room.is_none() {
            preconditions::check_contents(synapse)?;
        }
        let named = batch.request.room.as_deref();
        if named.is_none() {
            self.sample.get_or_insert_with(|| Sample::draw(synapse)).plan_some(synapse, batch.time);
        }
        let (size, before) = (batch.size("planning", FIRST_ROWS, MAX_ROWS), self.counts);
        let mut next = Next::More;
        while next == Next::More && self.counts.work - before.work < size {
            if let Some(estimate) = &mut self.estimate {
                match estimate.advance(synapse, size, &mut self.counts) {
                    Ok(true) => {}
                    Ok(false) => self.estimate = None,
                    Err(reason) => {
                        self.estimate = None;
                        match (named, reason) {
                            (Some(room), SkipReason::TooLarge) => batch.report(reasons::state_too_large(room)),
                            (Some(room), SkipReason::Damaged(id)) => {
                                batch.report(reasons::damaged_group(room, id, "is damaged"))
                            }
                            (None, _) => {}
                        }
                    }
                }
            } else if let Some(room) = self.next_room(synapse, named) {
                self.counts.work += WINDOW_COST;
                self.estimate = RoomEstimate::begin(synapse, &room, named.is_some());
                self.last_room = Some(room);
            } else {
                next = Next::Done;
            }
        }
        let Counts { groups, rewritten, saved, work } = self.counts;
        batch.used(work - before.work);
        let remaining = if next == Next::Done {
            Some(0)
        } else if let Some(in_all) = self.sample.as_ref().and_then(Sample::saving) {
            Some((in_all - saved).max(0))
        } else {
            let left = (*self.groups_to_do.get_or_insert_with(|| groups_to_do(synapse, named)) - groups).max(0);
            (groups > 0).then(|| (saved.max(0) as f64 * left as f64 / groups as f64) as i64)
        };
        let detail = match rewritten {
            0 if !batch.reported().is_empty() => String::new(),
            0 if next == Next::Done => "No state group needs rewriting.".to_owned(),
            _ => format!("Would rewrite {}, which {}.", count(rewritten, "state group"), describe_saving(saved)),
        };
        Ok(Progress { rows_removed: saved - before.saved, remaining, detail, next })
    }

    fn next_room(&self, synapse: &Synapse, named: Option<&str>) -> Option<String> {
        match named {
            Some(room) => self.last_room.is_none().then(|| room.to_owned()),
            None => synapse.state().room_after(self.last_room.as_deref().unwrap_or_default()),
        }
    }
}

/// Roughly how many groups the whole dry run has to plan.
fn groups_to_do(synapse: &Synapse, named: Option<&str>) -> i64 {
    if let Some(room) = named {
        return synapse.state().count_groups_in(room) - Room::load(room).done_groups;
    }
    let highest = synapse.state().highest_id().unwrap_or(0);
    if let Some(surveyed) = queue::surveyed_through() {
        return queue::backlog().1 + (highest - surveyed);
    }
    let [groups, _] = synapse.state().estimated_size();
    groups.unwrap_or(highest)
}
