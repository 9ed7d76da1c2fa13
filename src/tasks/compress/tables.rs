//! Reads one room's groups from Synapse's tables. `OFFSET 0` keeps each lookup a probe of an index.

use super::max_hops;
use super::plan::{self, Facts, Forest, Group, Plan, Reader, Source, Unfit, Window};
use super::queue::Room;
use crate::outcome::Item;
use crate::pg::hooks;
use crate::synapse::Synapse;
use crate::synapse::groups::{self, DOWNWARDS, EDGES, GROUPS, MARKS, REFERENCES, ROW_COLUMNS, ROWS, UPWARDS};
use crate::synapse::lookup::{Keys, Lookup};

pub struct Tables<'a> {
    pub synapse: &'a Synapse,
    pub room: &'a Room,
}

impl Tables<'_> {
    /// Reads about `work` rows of the room, and plans them.
    pub fn plan_next(&self, reader: &mut Reader, work: i64) -> Result<(Window, Plan), Unfit> {
        let window = reader.read(self, work.max(1) as usize)?;
        let plan = plan::plan(&reader.forest, &window, &self.heads(), max_hops())?;
        Ok((window, plan))
    }

    pub fn item(&self) -> Item {
        Item::Room(self.room.id.clone())
    }

    /// The groups of the room's forward extremities.
    fn heads(&self) -> Vec<i64> {
        self.synapse.rows(
            "SELECT state_group FROM $schema.event_forward_extremities head, LATERAL (
               SELECT state_group FROM $schema.event_to_state_groups WHERE event_id = head.event_id OFFSET 0) used
             WHERE room_id = $1",
            &[&self.room.id],
        )
    }
}

pub fn highest_id(synapse: &Synapse) -> Option<i64> {
    synapse.one("SELECT max(id) FROM $schema.state_groups", &[])
}

impl Source for Tables<'_> {
    /// No index has both the room and the id, so this goes by whichever passes over fewer groups.
    fn ids_after(&self, id: i64, limit: usize) -> Vec<i64> {
        let Room { done_groups, new_groups, .. } = *self.room;
        let span = highest_id(self.synapse).map_or(0.0, |highest| highest as f64 - id.max(0) as f64);
        let by_id = span * (limit as f64 / new_groups as f64).min(1.0);
        let query = if by_id < (done_groups + new_groups) as f64 {
            "SELECT id FROM (SELECT id, room_id FROM $schema.state_groups WHERE id > $2 ORDER BY id OFFSET 0) later
             WHERE room_id = $1 ORDER BY id LIMIT $3"
        } else {
            "SELECT id FROM (SELECT id FROM $schema.state_groups WHERE room_id = $1 OFFSET 0) room
             WHERE id > $2 ORDER BY id LIMIT $3"
        };
        self.synapse.rows(query, &[&self.room.id, &id, &(limit as i64)])
    }

    fn own(&self, ids: &[i64]) -> Vec<i64> {
        let (wanted, mut own) = (groups::ascending(ids.iter().copied()), Vec::new());
        Lookup::new(self.synapse).rows(GROUPS, &["id", "room_id"], Keys::Each(&wanted), |id, row| {
            own.extend((row.get::<i64>(0) == id && row.text(1) == self.room.id).then_some(id));
            true
        });
        own.dedup();
        own
    }

    fn facts(&self, ids: &[i64]) -> Vec<Facts> {
        let lookup = Lookup::new(self.synapse);
        let [used, marked] = [REFERENCES, MARKS].map(|table| lookup.present(table, "state_group", ids));
        let mut edges = groups::edges(&lookup, ids).into_iter().peekable();
        let facts = |&id: &i64| {
            let (is_used, is_marked) = (used.binary_search(&id).is_ok(), marked.binary_search(&id).is_ok());
            let mut group = Group { is_used, is_marked, ..Group::default() };
            while let Some((_, parent)) = edges.next_if(|edge| edge.0 == id) {
                group.add_parent(id, parent);
            }
            (id, group)
        };
        ids.iter().map(facts).collect()
    }

    fn children(&self, parents: &[i64], above: i64, limit: usize) -> Vec<(i64, i64)> {
        let mut edges = Vec::new();
        Lookup::new(self.synapse).rows(EDGES, &DOWNWARDS, Keys::Each(parents), |parent, row| {
            edges.extend(Some((row.get(1), parent)).filter(|&(child, _)| child > above || child <= parent));
            edges.len() < limit
        });
        edges
    }

    fn descendants(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        Lookup::new(self.synapse).follow(EDGES, DOWNWARDS, ids, limit, |_, _| {})
    }

    fn ancestors(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        Lookup::new(self.synapse).follow(EDGES, UPWARDS, ids, limit, |_, _| {})
    }

    fn read_rows(&self, ids: &[i64], forest: &mut Forest) -> Result<(), Unfit> {
        hooks::pause("compress_reading");
        let (checks, mut result) = (hooks::guard("returning_check"), Ok(()));
        Lookup::new(self.synapse).rows(ROWS, &ROW_COLUMNS, Keys::Bulky(ids), |id, row| {
            // An index scan does not recheck its key.
            result = if checks && row.get::<i64>(0) != id {
                Err(Unfit::Misindexed(id))
            } else if checks && row.text(1) != self.room.id {
                Err(Unfit::Damaged(id))
            } else {
                let entry = forest.entry(&row.text(2), &row.text(3), &row.text(4));
                entry.map(|entry| forest.groups.entry(id).or_default().rows.push(entry))
            };
            result.is_ok()
        });
        result
    }
}
