//! Synapse's two locks on a room, which we take as another of its processes would.
//!
//! A lock is a row in `worker_read_write_locks` and one in its `_mode` table. Synapse keeps the two in step by triggers
//! that need its `search_path`, and a deferred key that cannot fire in our frame, so we write both rows ourselves.

use std::time::Duration;

use super::LOCK_LIFETIME;
use super::purges::{Purges, Waiter};
use crate::pg::{Timestamp, activity, guc, server, transaction};

/// If we die, Synapse takes our locks for abandoned after this long.
const OUR_LOCK_LIFETIME: Duration = Duration::from_secs(10);
/// The third value of the INSERT says that it is a write lock, which only a purge takes.
const PURGES_INSERT: &str = r"^\s*INSERT INTO worker_read_write_locks .*', true, '";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RoomLock {
    /// Shared while a client's paging fetches history. Both kinds of purge take it.
    Pagination,
    /// Shared while any event is stored, and all through a local user's join or knock. A room's purge takes it.
    NewEvents,
}

impl RoomLock {
    pub const BOTH: [Self; 2] = [Self::Pagination, Self::NewEvents];

    fn name(self) -> &'static str {
        match self {
            Self::Pagination => "purge_pagination_lock",
            Self::NewEvents => "new_event_during_purge_lock",
        }
    }
}

fn names(locks: &[RoomLock]) -> Vec<&'static str> {
    locks.iter().map(|lock| lock.name()).collect()
}

fn without_triggers<T>(work: impl FnOnce() -> T) -> T {
    guc::with_settings([(c"session_replication_role", c"replica")], work)
}

impl Purges<'_> {
    /// Takes both locks for writing, or neither if Synapse has one.
    pub fn try_lock_room(&self, room: &str, token: &str) -> bool {
        let renewed = Timestamp::now() - (LOCK_LIFETIME - OUR_LOCK_LIFETIME);
        let insert = || {
            self.synapse.sql.execute(
                "WITH modes AS (INSERT INTO $schema.worker_read_write_locks_mode
                                    (lock_name, lock_key, write_lock, token)
                                SELECT unnest($1), $2, true, $3 ON CONFLICT DO NOTHING RETURNING lock_name)
                 INSERT INTO $schema.worker_read_write_locks
                     (lock_name, lock_key, write_lock, token, instance_name, last_renewed_ts)
                 SELECT lock_name, $2, true, $3, 'synapse_prune', $4 FROM modes",
                &[&names(&RoomLock::BOTH), &room, &token, &renewed.unix_ms()],
            )
        };
        transaction::unless_contended(|| without_triggers(insert) == 2)
    }

    pub fn unlock_room(&self, locks: &[RoomLock], room: &str, token: &str) {
        let text = "WITH modes AS (DELETE FROM $schema.worker_read_write_locks_mode
                                   WHERE lock_name = ANY ($1) AND lock_key = $2 AND token = $3)
                    DELETE FROM $schema.worker_read_write_locks
                    WHERE lock_name = ANY ($1) AND lock_key = $2 AND token = $3";
        without_triggers(|| self.synapse.sql.execute(text, &[&names(locks), &room, &token]));
    }

    pub fn holds(&self, lock: RoomLock, room: &str, token: &str) -> bool {
        let text = "SELECT EXISTS (SELECT FROM $schema.worker_read_write_locks
                                   WHERE lock_name = $1 AND lock_key = $2 AND token = $3)";
        self.synapse.sql.one(text, &[&lock.name(), &room, &token])
    }

    /// Whether anybody holds one of the two.
    pub fn is_locked(&self, room: &str) -> bool {
        self.synapse.sql.one(
            "SELECT EXISTS (SELECT FROM $schema.worker_read_write_locks
                            WHERE lock_name = ANY ($1) AND lock_key = $2 AND last_renewed_ts > $3)",
            &[&names(&RoomLock::BOTH), &room, &(Timestamp::now() - LOCK_LIFETIME).unix_ms()],
        )
    }

    /// Who waits to take a lock whose rows this transaction has deleted. The purge counts only if it waits alone.
    pub fn waiter_for_room(&self) -> Waiter {
        Waiter::among_blocked(PURGES_INSERT, true)
    }

    /// Whether the purge of this room's history has taken its snapshot, so that it cannot see the events that arrive
    /// from now on. Its statements do not name the room, so this cannot be told beside another purge.
    pub fn has_history_purge_begun(&self, room: &str) -> bool {
        self.synapse.main().rooms_under_purge().iter().all(|purged| purged == room)
            && activity::sql().one(
                "SELECT EXISTS (SELECT FROM pg_stat_get_activity(NULL)
                            WHERE datid = $1 AND backend_xmin IS NOT NULL AND pid <> pg_backend_pid()
                              AND query ~ '^\\s*(INSERT|SELECT|DELETE|UPDATE|CREATE) .*events_to_purge')",
                &[&server::database()],
            )
    }
}
