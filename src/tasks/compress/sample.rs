//! Estimates the whole saving from a sample of state rows, for a dry run that may not get to the end.
//!
//! A few large rooms hold most of the rows, so the rooms planned so far say little about the rest. Each sampled row
//! instead represents its group, which is planned with the groups just before it.

use std::time::{Duration, Instant};

use super::adds_bases;
use super::plan::{Reader, SkipReason, bases};
use super::queue::{self, Room};
use super::tables::Tables;
use crate::pg::server;
use crate::synapse::Synapse;

/// Below this many state rows, planning everything is about as quick.
const MIN_ROWS: i64 = 20_000;
const SAMPLED_ROWS: i64 = 200;
const ENOUGH_PLANNED: usize = 20;
const GROUPS_BEFORE: i64 = 250;
const SNAPSHOTS_BEFORE: usize = 2;

#[derive(Default)]
pub struct Sample {
    state_rows: i64,
    /// The group and room of each row that is still to be planned.
    pending: Vec<(i64, String)>,
    /// For each of the others, the share of its group's rows that would be saved.
    shares: Vec<f64>,
}

impl Sample {
    pub fn draw(synapse: &Synapse) -> Self {
        match synapse.state().estimated_size() {
            [_, Some(state_rows @ MIN_ROWS..)] => {
                Self { state_rows, pending: synapse.state().sample_rows(SAMPLED_ROWS), shares: Vec::new() }
            }
            _ => Self::default(),
        }
    }

    /// Runs for about `time`, or a few times as long until there is an estimate.
    pub fn plan_some(&mut self, synapse: &Synapse, time: Duration) {
        let began = Instant::now();
        while let Some((group, room)) = self.pending.pop() {
            server::check_for_interrupts();
            self.shares.push(share_saved(synapse, &Room::load(&room), group).unwrap_or(0.0));
            let allowed = if self.shares.len() < ENOUGH_PLANNED { 5 * time } else { time };
            if began.elapsed() >= allowed {
                break;
            }
        }
    }

    /// The state rows that would be saved in the whole database.
    pub fn saving(&self) -> Option<i64> {
        let mean = self.shares.iter().sum::<f64>() / self.shares.len() as f64;
        (self.shares.len() >= ENOUGH_PLANNED).then_some((mean * self.state_rows as f64) as i64)
    }
}

fn share_saved(synapse: &Synapse, room: &Room, group: i64) -> Result<f64, SkipReason> {
    let stored = synapse.state().count_rows(vec![Some(group)])[0];
    if group <= room.done_through || stored < bases::MIN_ROWS as i64 {
        return Ok(0.0);
    }
    let mut ids = synapse.state().ids_in_room_before(&room.id, group, GROUPS_BEFORE);
    let deltas = synapse.state().view().having_parent(&ids);
    let mut snapshots = ids.iter().rev().filter(|id| deltas.binary_search(id).is_err());
    let first = snapshots.nth(SNAPSHOTS_BEFORE - 1).map_or(queue::START, |id| *id);
    ids.retain(|&id| id >= first.max(0));
    ids.push(group);

    let (tables, mut reader) = (Tables { synapse, room }, Reader::for_ids(ids));
    let (_, plan) = tables.plan_next(&mut reader, i64::MAX)?;
    let gain = |id, rows: usize| (reader.forest.groups[&id].rows.len() as f64 - rows as f64).max(0.0);
    let gross: f64 = plan.rewrites.iter().map(|rewrite| gain(rewrite.id, rewrite.rows.len())).sum();
    let own = plan.rewrites.iter().find(|rewrite| rewrite.id == group);
    // The rows that merged deltas add are shared among the groups that shrink.
    let share =
        own.map_or(0.0, |own| gain(group, own.rows.len()) / stored as f64 * plan.saving as f64 / gross.max(1.0));
    if !(adds_bases() && share < 0.5 && plan.candidates.iter().any(|candidate| candidate.id == group)) {
        return Ok(share);
    }

    // In the real run, the smallest of these would most likely have a base to build on too.
    let mut sizes: Vec<_> = plan.candidates.iter().map(|candidate| candidate.size).collect();
    sizes.sort_unstable();
    let could_save = sizes[1..].iter().sum::<usize>().max(1);
    let planned = tables.plan_bases(&mut room.reader(), &plan.candidates, i64::MAX, <[_]>::to_vec)?;
    Ok(planned.map_or(share, |(_, plan, _)| (plan.saving as f64 / could_save as f64).clamp(share.min(1.0), 1.0)))
}
