//! Finds the dead groups in one page of ids. Reads only.

use std::collections::HashSet;

use super::graph::{self, GroupSet};
use super::other_writers::{OtherWriters, WaitingRooms};
use crate::contract::Batch;
use crate::outcome::Outcome;
use crate::synapse::Synapse;
use crate::synapse::state_store::ascending;
use crate::tasks::state_groups::room_health::RoomHealth;

/// Until a vacuum, the gaps that a sweep leaves are full of dead index entries. So a page spans only so many ids.
const IDS_PER_GROUP: i64 = 4;
/// Bounds memory: the limit on a page's groups, and separately on its leftovers.
const MAX_IDS: i64 = 50_000;

pub struct DeadGroup {
    pub id: i64,
    /// False for a *leftover*: a deleted group whose rows, edges or mark remain.
    pub exists: bool,
}

pub struct Page {
    /// Highest first.
    pub dead: Vec<DeadGroup>,
    /// The highest id that is still to be looked at.
    pub next: Option<i64>,
    pub skipped_for_purge: bool,
}

pub struct Search<'a> {
    pub synapse: &'a Synapse,
    /// Found dead on earlier pages, or in earlier passes.
    pub known: &'a GroupSet,
    pub health: &'a mut RoomHealth,
    /// The ids of the request's room that are still to be looked at, if it names one and they have been listed.
    pub room_ids: &'a mut Option<Vec<i64>>,
    pub purging: HashSet<String>,
    pub awaited: &'a mut WaitingRooms,
    /// Existing groups above this count as live.
    pub newest_used_group: i64,
}

impl Search<'_> {
    /// Looks at ids from `highest` downwards, and not below `lowest`.
    pub fn page(mut self, batch: &Batch, lowest: i64, highest: i64) -> Result<Page, Outcome> {
        let (mut ids, end) = match &batch.request.room {
            Some(room) => self.ids_in_room(batch, room, lowest, highest),
            None => self.ids_in_any_room(batch, lowest, highest),
        };

        let view = self.synapse.state().view();
        let roots = self.synapse.roots(&view, &ids);
        ids.retain(|id| !roots.contains(id));
        let (rooms, children) = (view.rooms(&ids), view.children(&ids));
        let mut skipped_for_purge = false;
        ids.retain(|id| {
            let Some(room) = rooms.get(id) else { return true };
            let is_under_purge = self.purging.contains(room);
            skipped_for_purge |= is_under_purge;
            !is_under_purge && !self.health.is_damaged(batch, self.synapse, room) && *id <= self.newest_used_group
        });

        // The sweep decides; here it does not matter that the edges were read first.
        let writers = OtherWriters::read(self.synapse, rooms.values(), batch.request.offline)?;
        let dead_among = |ids: &[i64]| {
            graph::dead(ids.iter().rev().map(|id| (*id, children.get(id).map_or(&[][..], Vec::as_slice))), self.known)
        };
        let mut dead = dead_among(&ids);
        let must_wait = |id: &i64| rooms.get(id).is_some_and(|room| writers.may_use(*id, room));
        if dead.iter().any(must_wait) {
            dead.iter().filter(|id| must_wait(id)).for_each(|id| writers.record_wait(*id, &rooms[id], self.awaited));
            ids.retain(|id| !must_wait(id));
            dead = dead_among(&ids);
        }
        let dead = dead.into_iter().map(|id| DeadGroup { id, exists: rooms.contains_key(&id) }).collect();
        Ok(Page { dead, next: (end > lowest).then(|| end - 1), skipped_for_purge })
    }

    /// The page's ids in ascending order, and the lowest id that it covers.
    fn ids_in_room(&mut self, batch: &Batch, room: &str, lowest: i64, highest: i64) -> (Vec<i64>, i64) {
        // No index has both the room and the id, so the room is listed once.
        let list = || self.synapse.state().ids_in_room(room, lowest.saturating_sub(1), None);
        let mut ids = self.room_ids.take().unwrap_or_else(list);
        ids.truncate(ids.partition_point(|id| *id <= highest));
        let page = ids.split_off(ids.len().saturating_sub(page_size(batch) as usize));
        batch.used(page.len() as i64);
        let end = if ids.is_empty() { lowest } else { page[0] };
        *self.room_ids = Some(ids).filter(|ids| !ids.is_empty());
        (page, end)
    }

    /// Like [`Self::ids_in_room`], but for all rooms, and with leftovers.
    fn ids_in_any_room(&self, batch: &Batch, lowest: i64, highest: i64) -> (Vec<i64>, i64) {
        let (state, size) = (self.synapse.state(), page_size(batch));
        let mut ids = state.ids_between(lowest, highest, size);
        let mut end = if ids.len() as i64 == size { ids[ids.len() - 1] } else { lowest };

        // A gap can also come from a jump of the sequence, so a page spans at least 1% of it.
        let top = highest.min(state.last_id_drawn().unwrap_or(highest));
        let gap = top.saturating_sub(ids.first().copied().unwrap_or(0));
        let span_end = top.saturating_sub((size * IDS_PER_GROUP).saturating_mul(state.id_spacing()).max(gap / 100));
        let is_cut_short = span_end > end.max(0);
        if is_cut_short {
            end = span_end;
            ids.retain(|&id| id >= end);
        }

        ids.reverse();
        let leftovers = state.leftovers(&ids, end, highest);
        if let Some(excess) = leftovers.len().checked_sub(MAX_IDS as usize) {
            end = leftovers[excess];
        }
        let ids = ascending(ids.into_iter().chain(leftovers).filter(|&id| id >= end));
        batch.used(if is_cut_short { size.max(ids.len() as i64) } else { ids.len() as i64 });
        (ids, end)
    }
}

fn page_size(batch: &Batch) -> i64 {
    batch.size("looking for unreferenced groups", 2000, MAX_IDS)
}

/// The share of a full pass that is done when it has reached the id `next`, from 0 to 1.
pub fn share_done(synapse: &Synapse, next: i64) -> f64 {
    let (lowest, highest) = synapse.state().id_range().unwrap_or_default();
    // The bases of `compress` are few, and their ids far below all others.
    let lowest = lowest.max(0);
    ((highest as f64 - next as f64) / (highest as f64 - lowest as f64 + 1.0)).clamp(0.0, 1.0)
}
