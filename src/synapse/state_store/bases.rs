//! Groups of our own, which no event uses and which other groups are deltas on.

use super::StateStore;

/// In `state_groups.event_id`, which Synapse never reads.
const BASE_EVENT_ID: &str = "$synapse_prune_base";

impl StateStore<'_> {
    pub fn ids_in_room_below(&self, room: &str, bound: i64) -> Vec<i64> {
        self.sql().one(
            "SELECT ARRAY(SELECT id FROM $schema.state_groups WHERE room_id = $1 AND id < $2 ORDER BY id)",
            &[&room, &bound],
        )
    }

    /// Numbers from Synapse's sequence of group ids, which outlasts the extension and so never gives one twice.
    pub fn draw_numbers(&self, count: usize) -> Vec<i64> {
        self.sql().rows(
            "SELECT nextval(oid) FROM pg_class, generate_series(1, $2)
             WHERE relname = 'state_group_id_seq' AND relnamespace = $1",
            &[&self.synapse.namespace, &(count as i64)],
        )
    }

    /// The caller inserts their rows and edges.
    pub fn insert_bases(&self, room: &str, ids: &[i64]) {
        self.sql().execute(
            "INSERT INTO $schema.state_groups (id, room_id, event_id) SELECT unnest($1), $2, $3",
            &[&ids.to_vec(), &room, &BASE_EVENT_ID],
        );
    }
}
