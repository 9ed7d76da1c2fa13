//! Counts new groups into their rooms. Only new groups are ever surveyed, so an idle round reads a few rows.
//!
//! A group that commits late is missed here, but not by its room's next visit.

use std::collections::BTreeMap;

use super::depths::Depths;
use super::max_hops;
use super::queue::{ENOUGH_GROUPS, START};
use crate::pg::Sql;
use crate::synapse::Synapse;

/// Rooms take turns, so a short batch has one group of each. Saving each such batch would cost more than reading it.
const GROUPS_UNSAVED: i64 = 200_000;
const ROOMS_UNSAVED: usize = 5000;
const ROOMS_CHECKED_AT_ONCE: i64 = 100;

#[derive(Default)]
pub struct Survey {
    depths: Depths,
    unsaved: BTreeMap<String, NewGroups>,
    groups_unsaved: i64,
    last_unsaved: Option<i64>,
}

#[derive(Default)]
struct NewGroups {
    last: i64,
    groups: i64,
    snapshots: Vec<i64>,
    has_long_chain: bool,
}

impl Survey {
    /// Reads up to `limit` more groups above `saved_through`. Returns the last id, and the number of groups.
    pub fn read(&mut self, synapse: &Synapse, saved_through: i64, limit: i64) -> (i64, i64) {
        let (view, after) = (synapse.state().view(), self.last_unsaved.unwrap_or(saved_through));
        let groups = view.groups_after(after, limit as usize);
        let ids: Vec<_> = groups.iter().map(|(id, _)| *id).collect();
        let (edges, max_hops) = (view.edges(&ids), max_hops());
        for (id, room) in groups {
            let new = self.unsaved.entry(room).or_default();
            (new.last, new.groups) = (id, new.groups + 1);
            let parent = edges.binary_search_by_key(&id, |(child, _)| *child).ok().map(|at| edges[at].1);
            new.snapshots.extend(parent.is_none().then_some(id));
            new.has_long_chain |= self.depths.is_too_deep(&view, id, parent, max_hops);
        }
        self.groups_unsaved += ids.len() as i64;
        (*self.last_unsaved.insert(ids.last().copied().unwrap_or(after)), ids.len() as i64)
    }

    pub fn has_much_unsaved(&self) -> bool {
        self.groups_unsaved >= GROUPS_UNSAVED || self.unsaved.len() >= ROOMS_UNSAVED
    }

    pub fn save(&mut self, synapse: &Synapse) {
        let columns = |(room, NewGroups { last, groups, snapshots, has_long_chain })| {
            (room, last, groups, snapshots.len() as i64, snapshots.get(snapshots.len() / 2).copied(), has_long_chain)
        };
        let (rooms, lasts, groups, snapshots, middles, long_chains): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            std::mem::take(&mut self.unsaved).into_iter().map(columns).collect();
        // All of a room's snapshots are assumed to be as large as the middle one.
        let sizes = synapse.state().count_rows(middles);
        let sql = Sql::as_extension_owner();
        sql.execute(
            "INSERT INTO synapse_prune.compress_rooms AS r
                 (room_id, done_through, new_groups, gain, is_queued, had_long_chain)
             SELECT new.room_id, $6, groups, greatest(snapshots - (done_through IS NULL)::int, 0) * size,
                    snapshots > 0 OR groups + coalesce(new_groups, 0) >= $7, has_long_chain
             FROM unnest($1, $2, $3, $4, $5, $8) new(room_id, last, groups, snapshots, size, has_long_chain)
             LEFT JOIN LATERAL (
               SELECT * FROM synapse_prune.compress_rooms WHERE room_id = new.room_id OFFSET 0) known ON true
             WHERE last > coalesce(done_through, $6)
             ON CONFLICT (room_id) DO UPDATE
             SET new_groups = r.new_groups + excluded.new_groups, gain = r.gain + excluded.gain,
                 is_queued = r.is_queued OR excluded.is_queued,
                 had_long_chain = r.had_long_chain OR excluded.had_long_chain",
            &[&rooms, &lasts, &groups, &snapshots, &sizes, &START, &(ENOUGH_GROUPS as i64), &long_chains],
        );
        sql.execute(
            "UPDATE synapse_prune.compress_survey SET surveyed_through = $1, tidied_through = $2",
            &[&self.last_unsaved.take(), &forget_deleted_rooms(synapse)],
        );
        self.groups_unsaved = 0;
    }
}

/// Checks a few rooms in each call. Returns the room id after which the next call continues.
fn forget_deleted_rooms(synapse: &Synapse) -> String {
    let sql = Sql::as_extension_owner();
    let rooms: Vec<String> = sql.rows(
        "SELECT room_id FROM synapse_prune.compress_rooms
         WHERE room_id > (SELECT tidied_through FROM synapse_prune.compress_survey) ORDER BY room_id LIMIT $1",
        &[&ROOMS_CHECKED_AT_ONCE],
    );
    let gone = synapse.state().rooms_without_groups(&rooms);
    sql.execute("DELETE FROM synapse_prune.compress_rooms WHERE room_id = ANY ($1)", &[&gone]);
    sql.execute("DELETE FROM synapse_prune.compress_candidates WHERE room_id = ANY ($1)", &[&gone]);
    rooms.get(ROOMS_CHECKED_AT_ONCE as usize - 1).cloned().unwrap_or_default()
}
