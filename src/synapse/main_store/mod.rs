//! What Synapse's `main` store says of events and rooms. It may be in another database.

pub mod history;
pub mod purges;
pub mod room_locks;

use std::collections::HashSet;
use std::time::Duration;

use super::Synapse;
use super::groups::REFERENCES;
use super::lookup::Lookup;
use crate::pg::{Sql, Timestamp, hooks};

/// Synapse itself treats a lock as abandoned after this long without renewal.
const LOCK_LIFETIME: Duration = Duration::from_secs(120);

/// A longer list could fill the connection's buffer, and sending it could not be cancelled.
const IDS_SENT_AT_ONCE: usize = 4000;
const ROOMS_SENT_AT_ONCE: usize = 500;

/// Each call reads in a new snapshot, in this database or in another.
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
        if !self.synapse.is_remote() {
            return Lookup::new(self.synapse, &[REFERENCES]).present(REFERENCES, "state_group", groups);
        }
        let query = "SELECT ARRAY(SELECT id FROM unnest($1) wanted(id) WHERE EXISTS (
                                      SELECT FROM $schema.event_to_state_groups WHERE state_group = wanted.id OFFSET 0) ORDER BY id)";
        groups.chunks(IDS_SENT_AT_ONCE).flat_map(|ids| self.sql().one::<Vec<i64>>(query, &[&ids.to_vec()])).collect()
    }

    /// The same, for when a damaged index must not stop us: a match in any index counts.
    pub fn referenced_by_any_index(&self, groups: &[i64]) -> Vec<i64> {
        if self.synapse.is_remote() {
            return self.referenced(groups);
        }
        Lookup::new(self.synapse, &[REFERENCES]).present_in_any_index(REFERENCES, "state_group", groups)
    }

    /// Those of `groups` that an event uses; with `before`, one received before then. Locally, in the active snapshot.
    pub fn referenced_before(&self, groups: &[i64], before: Option<Timestamp>) -> Vec<i64> {
        let query = "SELECT id FROM unnest($1) wanted(id) WHERE EXISTS (
                         SELECT FROM $schema.event_to_state_groups r WHERE r.state_group = wanted.id AND ($2 IS NULL OR EXISTS (
                             SELECT FROM $schema.events WHERE event_id = r.event_id AND coalesce(received_ts, 0) < $2 OFFSET 0))
                         OFFSET 0)";
        let (sql, before) = (self.sql().in_one_snapshot(), before.map(Timestamp::unix_ms));
        groups.chunks(IDS_SENT_AT_ONCE).flat_map(|ids| sql.rows::<i64>(query, &[&ids.to_vec(), &before])).collect()
    }

    /// The lowest `limit` groups from `lowest` up that an event uses.
    pub fn referenced_from(&self, lowest: i64, limit: i64) -> Vec<i64> {
        let query = "SELECT ARRAY(SELECT DISTINCT state_group FROM $schema.event_to_state_groups
                                  WHERE state_group >= $1 ORDER BY 1 LIMIT $2)";
        self.sql().one(query, &[&lowest, &limit])
    }

    /// The highest `limit` groups that an event uses. One group can have millions of events, hence the loose index
    /// scan.
    pub fn highest_referenced(&self, limit: i64) -> Vec<i64> {
        self.sql().rows(
            "WITH RECURSIVE used(id) AS (
                 (SELECT state_group FROM $schema.event_to_state_groups ORDER BY 1 DESC LIMIT 1)
               UNION ALL
                 SELECT (SELECT state_group FROM $schema.event_to_state_groups WHERE state_group < used.id
                         ORDER BY 1 DESC LIMIT 1)
                 FROM used WHERE id IS NOT NULL)
             SELECT id FROM used WHERE id IS NOT NULL LIMIT $1",
            &[&limit],
        )
    }

    /// Of these groups, each with an event's id, the highest that is used by that event.
    pub fn highest_used_by_own_event(&self, groups: Vec<(i64, String)>) -> Option<i64> {
        let (ids, events): (Vec<_>, Vec<_>) = groups.into_iter().unzip();
        self.sql().one(
            "SELECT max(id) FROM (SELECT unnest($1), unnest($2)) own(id, event)
             WHERE id = (SELECT state_group FROM $schema.event_to_state_groups WHERE event_id = own.event)",
            &[&ids, &events],
        )
    }

    /// The highest group below `bound` that an event uses.
    pub fn referenced_below(&self, bound: i64) -> Option<i64> {
        let query =
            "SELECT state_group FROM $schema.event_to_state_groups WHERE state_group < $1 ORDER BY 1 DESC LIMIT 1";
        self.sql().optional(query, &[&bound])
    }

    /// A count that changes when a purge deletes references, once the statistics report it.
    pub fn references_deleted(&self) -> i64 {
        let query = "SELECT coalesce(pg_stat_get_tuples_deleted($1) + pg_stat_get_tuples_updated($1), 0)";
        self.synapse.catalogue.one(query, &[&self.synapse.table_id(REFERENCES)])
    }

    pub fn last_event_time(&self) -> Option<Timestamp> {
        let query = "SELECT received_ts FROM $schema.events WHERE stream_ordering IS NOT NULL ORDER BY stream_ordering DESC LIMIT 1";
        self.sql().optional::<Option<i64>>(query, &[]).flatten().map(Timestamp::from_unix_ms)
    }

    /// The last position given to an event, which may not have committed yet.
    pub(super) fn last_event_position(&self) -> Option<i64> {
        self.synapse.sequence_value("events_stream_seq")
    }

    /// The position of the newest event that has a state group.
    pub(super) fn newest_event_with_state(&self) -> i64 {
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

    /// Rooms that Synapse has joined with partial state, and whose full state it has yet to fetch.
    pub fn partial_state_rooms(&self) -> HashSet<String> {
        if !hooks::guard("partial_state_rooms") {
            return HashSet::new();
        }
        self.sql().rows("SELECT room_id FROM $schema.partial_state_rooms", &[]).into_iter().collect()
    }

    pub fn existing_rooms(&self, rooms: Vec<&str>) -> HashSet<String> {
        let query = "SELECT room_id FROM $schema.rooms WHERE room_id = ANY ($1)";
        rooms.chunks(ROOMS_SENT_AT_ONCE).flat_map(|rooms| self.sql().rows(query, &[&rooms.to_vec()])).collect()
    }

    /// Those of `rooms` that exist. In this database none of them can be deleted until this transaction ends. In
    /// another we only read; if one is deleted meanwhile, what we add to its state is garbage like any other.
    pub fn lock_rooms(&self, rooms: Vec<&str>) -> HashSet<String> {
        let lock = if self.synapse.is_remote() { "" } else { "FOR KEY SHARE" };
        let query = &format!("SELECT room_id FROM $schema.rooms WHERE room_id = ANY ($1) {lock}");
        self.sql()
            .with_lock_timeout(super::state_store::RESTORE_LOCK_TIMEOUT)
            .rows(query, &[&rooms])
            .into_iter()
            .collect()
    }
}
