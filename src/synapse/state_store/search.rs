//! Lists and counts groups. Nothing is removed or rewritten on these answers alone.

use super::marks::FAR_FUTURE;
use super::{StateStore, ascending};
use crate::pg::Sql;
use crate::synapse::groups::{EDGES, GROUPS, MARKS, ROWS};

impl StateStore<'_> {
    pub fn id_range(&self) -> Option<(i64, i64)> {
        let lowest = self.sql().optional("SELECT id FROM $schema.state_groups ORDER BY id LIMIT 1", &[]);
        lowest.zip(self.highest_id())
    }

    pub fn highest_id(&self) -> Option<i64> {
        self.sql().optional("SELECT id FROM $schema.state_groups ORDER BY id DESC LIMIT 1", &[])
    }

    /// The last id given out, whose group may not have committed yet.
    pub fn last_id_drawn(&self) -> Option<i64> {
        self.synapse.sequence_value("state_group_id_seq")
    }

    /// The highest `limit` ids in this range, highest first.
    pub fn ids_between(&self, lowest: i64, highest: i64, limit: i64) -> Vec<i64> {
        self.sql().one(
            "SELECT ARRAY(SELECT id FROM $schema.state_groups WHERE id BETWEEN $1 AND $2 ORDER BY id DESC LIMIT $3)",
            &[&lowest, &highest, &limit],
        )
    }

    /// The room's lowest `limit` ids above `after`, in order. It reads the whole room, and no other.
    pub fn ids_in_room(&self, room: &str, after: i64, limit: Option<i64>) -> Vec<i64> {
        self.sql().one(
            "SELECT ARRAY(SELECT id FROM (SELECT id FROM $schema.state_groups WHERE room_id = $1 OFFSET 0) room
                          WHERE id > $2 ORDER BY id LIMIT $3)",
            &[&room, &after, &limit],
        )
    }

    /// The same, but it reads all rooms' groups from `after` on, until it has found `limit`.
    pub fn later_ids_in_room(&self, room: &str, after: i64, limit: i64) -> Vec<i64> {
        self.sql().rows(
            "SELECT id FROM (SELECT id, room_id FROM $schema.state_groups WHERE id > $2 ORDER BY id OFFSET 0) later
             WHERE room_id = $1 ORDER BY id LIMIT $3",
            &[&room, &after, &limit],
        )
    }

    /// The room's last `limit` ids below `before`, in order. A small room is read whole, and a large one by ids.
    pub fn ids_in_room_before(&self, room: &str, before: i64, limit: i64) -> Vec<i64> {
        const SMALL_ROOM: i64 = 5000;
        let query = "SELECT ARRAY(SELECT id FROM $schema.state_groups WHERE room_id = $1 LIMIT $2)";
        let mut ids: Vec<i64> = self.sql().one(query, &[&room, &SMALL_ROOM]);
        if ids.len() as i64 == SMALL_ROOM {
            ids = self.sql().rows(
                "SELECT id FROM (SELECT id, room_id FROM $schema.state_groups WHERE id < $2 ORDER BY id DESC OFFSET 0) earlier
                 WHERE room_id = $1 LIMIT $3",
                &[&room, &before, &limit],
            );
        }
        ids.retain(|&id| id < before);
        ids.sort_unstable();
        ids.split_off(ids.len().saturating_sub(limit as usize))
    }

    /// The groups and rooms of up to `count` state rows from all over the table, in no order.
    pub fn sample_rows(&self, count: i64) -> Vec<(i64, String)> {
        self.synapse.sample(ROWS, "state_group, room_id", count)
    }

    /// The mean distance between the ids of groups, by the planner's statistics.
    pub fn id_spacing(&self) -> i64 {
        *self.synapse.id_spacing.get_or_init(|| {
            let (lowest, highest) = self.id_range().unwrap_or_default();
            let [groups, _] = self.estimated_size();
            groups.map_or(1, |groups| (highest - lowest.clamp(0, highest.max(0))) / groups).max(1)
        })
    }

    /// The ids from `low` to `high` that are not among `existing`, which ascend, but still have rows, edges or a mark.
    pub fn leftovers(&self, existing: &[i64], low: i64, high: i64) -> Vec<i64> {
        let (lookup, tables) = (self.view().0, [ROWS, EDGES, MARKS]);
        ascending(tables.into_iter().flat_map(|table| lookup.keys_except(table, "state_group", existing, low, high)))
    }

    /// The room with groups that comes next by its id.
    pub fn room_after(&self, room: &str) -> Option<String> {
        let query = "SELECT room_id FROM $schema.state_groups WHERE room_id > $1 ORDER BY room_id LIMIT 1";
        self.sql().optional(query, &[&room])
    }

    pub fn rooms_without_groups(&self, rooms: &[String]) -> Vec<String> {
        self.sql().rows(
            "SELECT room FROM unnest($1) room
             WHERE NOT EXISTS (SELECT FROM $schema.state_groups WHERE room_id = room OFFSET 0)",
            &[&rooms.to_vec()],
        )
    }

    pub fn count_groups_in(&self, room: &str) -> i64 {
        self.sql().one("SELECT count(*) FROM $schema.state_groups WHERE room_id = $1", &[&room])
    }

    /// The number of state rows of each group, which may be in any order.
    pub fn count_rows(&self, ids: Vec<Option<i64>>) -> Vec<i64> {
        self.sql().rows(
            "SELECT (SELECT count(*) FROM $schema.state_groups_state WHERE state_group = wanted) FROM unnest($1) wanted",
            &[&ids],
        )
    }

    /// The rows that removing these groups would count: all but our own marks.
    pub fn count_removable_rows(&self, ids: &[i64]) -> i64 {
        self.sql().one(
            "SELECT (SELECT count(*) FROM $schema.state_groups WHERE id = ANY ($1))
                  + (SELECT count(*) FROM $schema.state_groups_state WHERE state_group = ANY ($1))
                  + (SELECT count(*) FROM $schema.state_group_edges WHERE state_group = ANY ($1))
                  + (SELECT count(*) FILTER (WHERE insertion_ts <> $2)
                     FROM $schema.state_groups_pending_deletion WHERE state_group = ANY ($1))",
            &[&ids.to_vec(), &FAR_FUTURE],
        )
    }

    /// The groups and the state rows in all, by the planner's statistics.
    pub fn estimated_size(&self) -> [Option<i64>; 2] {
        let query = "SELECT reltuples::bigint FROM pg_class WHERE oid = $1 AND reltuples > 0";
        [GROUPS, ROWS].map(|table| Sql::as_extension_owner().optional(query, &[&self.synapse.table_id(table)]))
    }

    /// Whether one of these groups has the room's `m.room.create` among its own rows.
    pub fn has_create_event(&self, ids: &[i64]) -> bool {
        self.sql().one(
            "SELECT EXISTS (SELECT FROM unnest($1) wanted WHERE EXISTS (
                              SELECT FROM $schema.state_groups_state
                              WHERE state_group = wanted AND type = 'm.room.create' AND state_key = '' OFFSET 0))",
            &[&ids.to_vec()],
        )
    }
}
