//! Reads one room's groups from Synapse's tables. `OFFSET 0` keeps each lookup a probe of an index.

use super::max_hops;
use super::plan::{self, Facts, Forest, Group, Plan, Reader, Source, Unfit, Window};
use super::queue::Room;
use crate::pg::hooks;
use crate::synapse::Synapse;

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

    /// The groups of the room's forward extremities.
    fn heads(&self) -> Vec<i64> {
        self.synapse.rows(
            "SELECT state_group FROM $schema.event_forward_extremities head, LATERAL (
               SELECT state_group FROM $schema.event_to_state_groups WHERE event_id = head.event_id OFFSET 0) used
             WHERE room_id = $1",
            &[&self.room.id],
        )
    }

    fn follow_edges(&self, ids: &[i64], from: &str, to: &str, limit: usize) -> Vec<i64> {
        let query = format!(
            "WITH RECURSIVE found(id) AS (
                 SELECT unnest($1)
               UNION
                 SELECT {to} FROM found, LATERAL (
                   SELECT {to} FROM $schema.state_group_edges WHERE {from} = found.id OFFSET 0) edge)
             SELECT id FROM found LIMIT $2"
        );
        self.synapse.rows(&query, &[&ids.to_vec(), &(limit as i64)])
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

    fn facts(&self, ids: &[i64]) -> Vec<Facts> {
        let rows: Vec<(i64, Option<i64>, bool, bool, bool)> = self.synapse.rows(
            "SELECT g.id, edge.lowest, coalesce(edge.lowest <> edge.highest OR edge.highest >= g.id, false),
                    EXISTS (SELECT FROM $schema.event_to_state_groups WHERE state_group = g.id OFFSET 0),
                    EXISTS (SELECT FROM $schema.state_groups_pending_deletion WHERE state_group = g.id OFFSET 0)
             FROM (SELECT id, room_id FROM $schema.state_groups WHERE id = ANY ($1) OFFSET 0) g, LATERAL (
               SELECT min(prev_state_group), max(prev_state_group)
               FROM (SELECT prev_state_group FROM $schema.state_group_edges WHERE state_group = g.id OFFSET 0) e
             ) edge(lowest, highest)
             WHERE g.room_id = $2 ORDER BY g.id",
            &[&ids.to_vec(), &self.room.id],
        );
        let facts = |(id, parent, is_tangled, is_used, is_marked)| {
            (id, Group { parent, rows: Vec::new(), is_used, is_marked, is_tangled })
        };
        rows.into_iter().map(facts).collect()
    }

    fn children(&self, parents: &[i64], above: i64, limit: usize) -> Vec<(i64, i64)> {
        self.synapse.rows(
            "SELECT * FROM (SELECT state_group, prev_state_group FROM $schema.state_group_edges
                            WHERE prev_state_group = ANY ($1) OFFSET 0) edge
             WHERE state_group > $2 LIMIT $3",
            &[&parents.to_vec(), &above, &(limit as i64)],
        )
    }

    fn descendants(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        self.follow_edges(ids, "prev_state_group", "state_group", limit)
    }

    fn ancestors(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        self.follow_edges(ids, "state_group", "prev_state_group", limit)
    }

    fn read_rows(&self, ids: &[i64], forest: &mut Forest) -> Result<(), Unfit> {
        hooks::pause("compress_reading");
        self.synapse.stream(
            "SELECT wanted, s.state_group, s.room_id = $2, s.type, s.state_key, s.event_id
             FROM unnest($1) wanted, LATERAL (
               SELECT * FROM $schema.state_groups_state WHERE state_group = wanted OFFSET 0) s",
            &[&ids.to_vec(), &self.room.id],
            |(id, found, is_in_room, kind, state_key, event): (i64, i64, bool, String, String, String)| {
                // An index scan does not recheck its key.
                if (found != id || !is_in_room) && hooks::guard("returning_check") {
                    return Err(if found == id { Unfit::Damaged(id) } else { Unfit::Misindexed(id) });
                }
                let entry = forest.entry(&kind, &state_key, &event)?;
                forest.groups.entry(id).or_default().rows.push(entry);
                Ok(())
            },
        )
    }
}
