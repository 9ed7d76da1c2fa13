//! What Synapse's `main` store says of events and rooms. It can be read only here.

pub mod purges;

use std::collections::HashSet;
use std::time::Duration;

use super::Synapse;
use super::groups::REFERENCES;
use super::lookup::Lookup;
use crate::pg::{Sql, Timestamp, hooks};

/// Synapse itself treats a lock as abandoned after this long without renewal.
const LOCK_LIFETIME: Duration = Duration::from_secs(120);

/// Each call reads in a new snapshot.
#[derive(Clone, Copy)]
pub struct MainStore<'a> {
    pub(super) synapse: &'a Synapse,
}

impl MainStore<'_> {
    fn sql(&self) -> &Sql {
        &self.synapse.sql
    }

    /// Those of `groups`, which ascend, that an event uses.
    pub fn referenced(&self, groups: &[i64]) -> Vec<i64> {
        Lookup::new(self.synapse, &[REFERENCES]).present(REFERENCES, "state_group", groups)
    }

    /// The highest group below `bound` that an event uses.
    pub fn referenced_below(&self, bound: i64) -> Option<i64> {
        self.sql().one("SELECT max(state_group) FROM $schema.event_to_state_groups WHERE state_group < $1", &[&bound])
    }

    /// A count that changes when a purge deletes references, as far as the statistics have heard of it.
    pub fn references_deleted(&self) -> i64 {
        let query = "SELECT coalesce(pg_stat_get_tuples_deleted($1) + pg_stat_get_tuples_updated($1), 0)";
        Sql::as_extension_owner().one(query, &[&self.synapse.table_id(REFERENCES)])
    }

    /// The last position given to an event, which may not have committed yet.
    pub fn last_event_position(&self) -> Option<i64> {
        self.synapse.sequence_value("events_stream_seq")
    }

    /// The position of the newest event that has a state group.
    pub fn newest_event_with_state(&self) -> i64 {
        let newest = self.sql().optional(
            "SELECT stream_ordering::bigint FROM $schema.events e
             WHERE stream_ordering IS NOT NULL
               AND EXISTS (SELECT FROM $schema.event_to_state_groups WHERE event_id = e.event_id OFFSET 0)
             ORDER BY e.stream_ordering DESC LIMIT 1",
            &[],
        );
        newest.unwrap_or(i64::MIN)
    }

    /// The group of each of the room's forward extremities; `None` where one that should have a group has none.
    /// A history purge can leave an outlier among them, which has no state and needs none.
    pub fn heads(&self, room: &str) -> Vec<Option<i64>> {
        self.sql().rows(
            "SELECT state_group FROM $schema.event_forward_extremities head LEFT JOIN LATERAL (
               SELECT state_group FROM $schema.event_to_state_groups WHERE event_id = head.event_id OFFSET 0) used ON true
             WHERE room_id = $1 AND CASE WHEN state_group IS NOT NULL THEN true ELSE NOT EXISTS (
               SELECT FROM $schema.events WHERE event_id = head.event_id AND outlier OFFSET 0) END",
            &[&room],
        )
    }

    /// The first rooms that have a forward extremity.
    pub fn rooms_with_heads(&self, limit: Option<i64>) -> Vec<String> {
        self.sql().rows("SELECT DISTINCT room_id FROM $schema.event_forward_extremities ORDER BY 1 LIMIT $1", &[&limit])
    }

    /// Rooms whose history is being purged, or that are being deleted. A room deletion is one long transaction that
    /// starts again whenever we change one of its rows, and fails the fifth time.
    pub fn rooms_under_purge(&self) -> HashSet<String> {
        if !hooks::guard("purge_check") {
            return HashSet::new();
        }
        let rooms = self.sql().rows(
            "SELECT lock_key FROM $schema.worker_read_write_locks
             WHERE lock_name = 'purge_pagination_lock' AND write_lock AND last_renewed_ts > $1",
            &[&(Timestamp::now() - LOCK_LIFETIME).unix_ms()],
        );
        rooms.into_iter().collect()
    }

    /// Those of `rooms` that exist. None of them can be deleted until this transaction ends.
    pub fn lock_rooms(&self, rooms: Vec<&str>) -> HashSet<String> {
        let query = "SELECT room_id FROM $schema.rooms WHERE room_id = ANY ($1) FOR KEY SHARE";
        self.sql()
            .with_lock_timeout(super::state_store::RESTORE_LOCK_TIMEOUT)
            .rows(query, &[&rooms])
            .into_iter()
            .collect()
    }
}
