//! Reads one room's groups from the stores, for the planner.

use super::max_hops;
use super::plan::{
    self, Candidate, Forest, Group, GroupHeader, Plan, Reader, SkipReason, Source, Window, base_ids, bases,
};
use super::queue::Room;
use crate::outcome::Item;
use crate::pg::hooks;
use crate::synapse::Synapse;
use crate::synapse::state_store::ascending;

pub struct Tables<'a> {
    pub synapse: &'a Synapse,
    pub room: &'a Room,
}

impl Tables<'_> {
    /// Reads about `work` rows of the room, and plans them.
    pub fn plan_next(&self, reader: &mut Reader, work: i64) -> Result<(Window, Plan), SkipReason> {
        let window = reader.read(self, work.max(1) as usize)?;
        let plan = plan::plan(&reader.forest, &window, &self.heads(), max_hops())?;
        Ok((window, plan))
    }

    /// Plans bases for the first few `candidates`, and returns how many it took. `None` while a base is marked for
    /// deletion. `numbers` gives an unused number for each group.
    pub fn plan_bases(
        &self,
        reader: &mut Reader,
        candidates: &[Candidate],
        work: i64,
        numbers: impl FnOnce(&[i64]) -> Vec<i64>,
    ) -> Result<Option<(Window, Plan, usize)>, SkipReason> {
        let (window, taken) = reader.read_candidates(self, candidates, work.max(1) as usize)?;
        if reader.forest.groups.iter().any(|(&id, group)| base_ids::is_base(id) && group.is_marked) {
            return Ok(None);
        }
        let plan = bases::plan(&mut reader.forest, &window, &numbers(&window.range), &self.heads(), max_hops())?;
        Ok(Some((window, plan, taken)))
    }

    fn heads(&self) -> Vec<i64> {
        self.synapse.main().heads(&self.room.id).into_iter().flatten().collect()
    }

    pub fn item(&self) -> Item {
        Item::Room(self.room.id.clone())
    }
}

impl Source for Tables<'_> {
    /// No index has both the room and the id, so this uses whichever index scans fewer groups.
    fn ids_after(&self, id: i64, limit: usize) -> Vec<i64> {
        let Room { done_groups, new_groups, .. } = *self.room;
        let span = self.synapse.state().highest_id().map_or(0.0, |highest| highest as f64 - id.max(0) as f64);
        let by_id = span * (limit as f64 / new_groups as f64).min(1.0);
        if by_id < (done_groups + new_groups) as f64 {
            self.synapse.state().later_ids_in_room(&self.room.id, id, limit as i64)
        } else {
            self.synapse.state().ids_in_room(&self.room.id, id, Some(limit as i64))
        }
    }

    fn bases(&self) -> Vec<i64> {
        let mut ids = self.synapse.state().ids_in_room_below(&self.room.id, base_ids::ID_BOUND);
        ids.retain(|id| base_ids::is_base(*id));
        ids
    }

    fn in_room(&self, ids: &[i64]) -> Vec<i64> {
        let mut in_room = Vec::new();
        self.synapse.state().view().for_each_room(&ascending(ids.iter().copied()), |id, room| {
            in_room.extend((room == self.room.id).then_some(id));
        });
        in_room.dedup();
        in_room
    }

    fn headers(&self, ids: &[i64]) -> Vec<GroupHeader> {
        let view = self.synapse.state().view();
        let (marked, used) = (view.marked(ids), self.synapse.main().referenced(ids));
        let mut edges = view.edges(ids).into_iter().peekable();
        let headers = |&id: &i64| {
            let (is_used, is_marked) = (used.binary_search(&id).is_ok(), marked.binary_search(&id).is_ok());
            let mut group = Group { is_used, is_marked, ..Group::default() };
            while let Some((_, parent)) = edges.next_if(|edge| edge.0 == id) {
                group.add_parent(id, parent);
            }
            (id, group)
        };
        ids.iter().map(headers).collect()
    }

    fn children(&self, parents: &[i64], above: i64, limit: usize) -> Vec<(i64, i64)> {
        let mut edges = Vec::new();
        self.synapse.state().view().for_each_child(parents, |child, parent| {
            edges.extend((child > above || child <= parent).then_some((child, parent)));
            edges.len() < limit
        });
        edges
    }

    fn descendants(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        self.synapse.state().view().descendants(ids, limit)
    }

    fn ancestors(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        self.synapse.state().view().ancestors(ids, limit, |_, _| {})
    }

    fn read_rows(&self, ids: &[i64], forest: &mut Forest) -> Result<(), SkipReason> {
        hooks::pause("compress_reading");
        let (checks, mut result) = (hooks::guard("returning_check"), Ok(()));
        self.synapse.state().view().for_each_row(ids, |id, row| {
            result = if checks && *row.room() != *self.room.id.as_bytes() {
                Err(SkipReason::Damaged(id))
            } else {
                let entry = forest.entry(row.entry().each_ref().map(AsRef::as_ref));
                entry.map(|entry| forest.groups.entry(id).or_default().rows.push(entry))
            };
            result.is_ok()
        });
        result
    }
}
