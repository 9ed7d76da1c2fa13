//! Which rooms to keep out of: those under purge, and those whose state is already damaged.

use std::collections::HashSet;
use std::time::Duration;

use super::Synapse;
use crate::pg::{Moment, hooks};

/// Synapse itself treats a lock as abandoned after this long without renewal.
const LOCK_LIFETIME: Duration = Duration::from_secs(120);

/// Rooms whose history is being purged, or that are being deleted. A room deletion is one long transaction that
/// starts again whenever we change one of its rows, and fails the fifth time.
pub fn under_purge(synapse: &Synapse) -> HashSet<String> {
    if !hooks::guard("purge_check") {
        return HashSet::new();
    }
    let rooms = synapse.rows(
        "SELECT lock_key FROM $schema.worker_read_write_locks
         WHERE lock_name = 'purge_pagination_lock' AND write_lock AND last_renewed_ts > $1",
        &[&(Moment::now() - LOCK_LIFETIME).unix_ms()],
    );
    rooms.into_iter().collect()
}

/// The head check. Returns those of `rooms` in which a forward extremity has no state group, or one whose chain has
/// a missing link, or whose state lacks `m.room.create`.
pub fn damaged(synapse: &Synapse, rooms: &[String]) -> Vec<String> {
    synapse.rows(
        "SELECT room FROM unnest($1) room
         WHERE EXISTS (
           SELECT FROM $schema.event_forward_extremities head
           WHERE head.room_id = room AND (
             WITH RECURSIVE chain(id) AS (
                 SELECT state_group FROM $schema.event_to_state_groups WHERE event_id = head.event_id
               UNION
                 SELECT parent FROM chain, LATERAL (
                   SELECT prev_state_group FROM $schema.state_group_edges WHERE state_group = chain.id OFFSET 0
                 ) edge(parent))
             SELECT bool_and(EXISTS (SELECT FROM $schema.state_groups g WHERE g.id = chain.id OFFSET 0))
                AND EXISTS (SELECT FROM (SELECT id FROM chain ORDER BY id) oldest_first WHERE EXISTS (
                      SELECT FROM $schema.state_groups_state
                      WHERE state_group = oldest_first.id AND type = 'm.room.create' AND state_key = '' OFFSET 0))
             FROM chain) IS NOT TRUE
           OFFSET 0)",
        &[&rooms.to_vec()],
    )
}

/// Remembers the head check of each room for the length of a run.
#[derive(Default)]
pub struct Health {
    checked: HashSet<String>,
    damaged: HashSet<String>,
}

impl Health {
    const MAX_REMEMBERED: usize = 50_000;

    /// Checks those of `rooms` that are new to us.
    pub fn examine<'a>(&mut self, synapse: &Synapse, rooms: impl Iterator<Item = &'a str>) {
        if self.checked.len() > Self::MAX_REMEMBERED {
            self.checked.clear();
        }
        let mut new = Vec::new();
        for room in rooms {
            if !self.checked.contains(room) {
                self.checked.insert(room.to_owned());
                new.push(room.to_owned());
            }
        }
        if !new.is_empty() && hooks::guard("head_check") {
            self.damaged.extend(damaged(synapse, &new));
        }
    }

    /// For a room that has been examined.
    pub fn is_damaged(&self, room: &str) -> bool {
        self.damaged.contains(room)
    }

    /// A sentence on the damaged rooms met so far.
    pub fn sentence(&self) -> Option<String> {
        let example = self.damaged.iter().min()?;
        let rooms = crate::words::count(self.damaged.len() as i64, "damaged room");
        Some(format!("Left {rooms} alone, such as {example}; see prune_check()."))
    }
}
