//! Rooms that every local user has left, and requests to Synapse's task scheduler to purge a room or its history.

use std::time::Duration;

use crate::outcome::Outcome;
use crate::pg::{Timestamp, activity, hooks, transaction};
use crate::synapse::Synapse;

/// The tables that we rely on, and what an index of each must lead with.
pub const NEEDS: [(&str, &[&str]); 8] = [
    ("rooms", &["room_id"]),
    ("local_current_membership", &["room_id"]),
    ("events", &["event_id"]),
    ("events", &["room_id", "stream_ordering"]),
    ("partial_state_rooms", &["room_id"]),
    ("worker_read_write_locks", &["lock_name", "lock_key"]),
    ("worker_read_write_locks_mode", &["lock_name", "lock_key"]),
    ("scheduled_tasks", &["id"]),
];

/// Tables with a column for the room that its purge leaves as they are.
pub const KEPT_BY_PURGE: [&str; 8] = [
    "blocked_rooms",
    "current_state_delta_stream",
    "device_lists_changes_in_room",
    "event_reports",
    "ex_outlier_stream",
    "room_ban_redactions",
    "room_reports",
    "room_tags_revisions",
];

/// The scheduler begins each poll by reading the active tasks. Only the statement after this one reads those that are
/// due, and it has a condition on the time.
const SCHEDULERS_FIRST_READ: &str = r"FROM scheduled_tasks WHERE status = ANY ?\([^)]*\) ORDER BY timestamp LIMIT";

pub struct Purges<'a> {
    pub(super) synapse: &'a Synapse,
}

/// Who waits for our transaction.
#[derive(PartialEq, Eq)]
pub enum Waiter {
    Nobody,
    Expected,
    Other,
}

impl Waiter {
    /// The expected one is known by a regular expression for its statement.
    pub(super) fn among_blocked(statement: &str, must_be_alone: bool) -> Self {
        let is_expected = activity::sql().one(
            "SELECT CASE WHEN $2 THEN bool_and(query ~ $1) ELSE bool_or(query ~ $1) END FROM pg_stat_get_activity(NULL)
             WHERE CASE WHEN wait_event_type = 'Lock' THEN pg_backend_pid() = ANY (pg_blocking_pids(pid)) END",
            &[&statement, &must_be_alone],
        );
        match is_expected {
            None => Self::Nobody,
            Some(true) => Self::Expected,
            Some(false) => Self::Other,
        }
    }
}

#[derive(PartialEq, Eq)]
pub enum TaskStatus {
    Scheduled,
    Active,
    Complete,
    Failed(String),
    /// Synapse forgets a task a week after its end.
    Forgotten,
}

impl<'a> Purges<'a> {
    pub fn open(synapse: &'a Synapse) -> Result<Self, Outcome> {
        for (name, columns) in NEEDS {
            synapse.require(name)?.require_index(columns)?;
        }
        synapse.require("scheduled_tasks")?.writable()?;
        Ok(Self { synapse })
    }

    pub fn rooms_after(&self, room: &str, limit: i64) -> Vec<String> {
        let text = "SELECT room_id FROM $schema.rooms WHERE room_id > $1 ORDER BY room_id LIMIT $2";
        self.synapse.sql.rows(text, &[&room, &limit])
    }

    /// Those of `rooms` that Synapse does not know.
    pub fn unknown(&self, rooms: &[String]) -> Vec<String> {
        self.synapse.sql.rows(
            "SELECT room FROM unnest($1) room WHERE NOT EXISTS (SELECT FROM $schema.rooms WHERE room_id = room OFFSET 0)",
            &[&rooms.to_vec()],
        )
    }

    /// When the last local user left the room, or its last event came if that is later. `None` if a local user is
    /// joined, invited or knocking, if none ever was, if a partial-state join is under way, or if a time is unknown.
    pub fn left_at(&self, room: &str) -> Option<Timestamp> {
        let sql = &self.synapse.sql;
        let (has_member, is_joining): (bool, bool) = sql.one(
            "SELECT EXISTS (SELECT FROM $schema.local_current_membership
                            WHERE room_id = $1 AND membership NOT IN ('leave', 'ban')),
                    EXISTS (SELECT FROM $schema.partial_state_rooms WHERE room_id = $1)",
            &[&room],
        );
        if (has_member || is_joining) && hooks::guard("local_members") {
            return None;
        }
        // Very old events have only their sender's time.
        let last_left: Option<i64> = sql.one(
            "SELECT CASE WHEN count(time) = count(*) THEN max(time) END
             FROM (SELECT (SELECT coalesce(received_ts, origin_server_ts) FROM $schema.events WHERE event_id = m.event_id)
                   FROM $schema.local_current_membership m WHERE room_id = $1 OFFSET 0) membership(time)",
            &[&room],
        );
        // A state reset removes a member without any event of theirs.
        let last_event: Option<i64> = sql.optional(
            "SELECT coalesce(received_ts, origin_server_ts) FROM $schema.events
             WHERE room_id = $1 AND stream_ordering IS NOT NULL ORDER BY stream_ordering DESC LIMIT 1",
            &[&room],
        )?;
        Some(Timestamp::from_unix_ms(last_left?.max(last_event?)))
    }

    pub fn count_events(&self, room: &str, limit: i64) -> i64 {
        let text = "SELECT count(*) FROM (SELECT FROM $schema.events WHERE room_id = $1 LIMIT $2) first";
        self.synapse.sql.one(text, &[&room, &limit])
    }

    /// Keeps everyone else from reading the scheduler's table until this transaction ends.
    pub fn try_lock_scheduler(&self) -> bool {
        let sql = self.synapse.sql.planned_freely();
        transaction::unless_contended(|| {
            sql.execute("LOCK ONLY $schema.scheduled_tasks IN ACCESS EXCLUSIVE MODE", &[]);
            true
        })
    }

    pub fn waiter_for_scheduler(&self) -> Waiter {
        Waiter::among_blocked(SCHEDULERS_FIRST_READ, false)
    }

    pub fn new_task_id(&self) -> String {
        self.synapse.sql.one("SELECT 'synapse_prune-' || gen_random_uuid()", &[])
    }

    /// Of the history below a depth, or else of the whole room. Without the parameter `force`, Synapse refuses a room
    /// in which a local user is joined.
    pub fn schedule(&self, id: &str, room: &str, below_depth: Option<i64>) {
        let params = below_depth.map(|depth| format!(r#"{{"token": "t{depth}-0", "delete_local_events": false}}"#));
        let action = if params.is_some() { "purge_history" } else { "purge_room" };
        // Due at once, also by a clock that is behind ours.
        let due = Timestamp::now() - Duration::from_secs(3600);
        self.synapse.sql.execute(
            "INSERT INTO $schema.scheduled_tasks (id, action, status, timestamp, resource_id, params)
             VALUES ($1, $2, 'scheduled', $3, $4, $5)",
            &[&id, &action, &due.unix_ms(), &room, &params],
        );
    }

    pub fn status(&self, task: &str) -> TaskStatus {
        let text = "SELECT status, coalesce(error, status) FROM $schema.scheduled_tasks WHERE id = $1";
        let Some((status, error)) = self.synapse.sql.optional::<(String, String)>(text, &[&task]) else {
            return TaskStatus::Forgotten;
        };
        match status.as_str() {
            "scheduled" => TaskStatus::Scheduled,
            "active" => TaskStatus::Active,
            "complete" => TaskStatus::Complete,
            _ => TaskStatus::Failed(error),
        }
    }

    /// Marks the task as failed, unless its status is no longer `seen`. The row stays, because a scheduler that has
    /// already read it goes ahead, and then writes the result there.
    pub fn withdraw(&self, task: &str, seen: &TaskStatus) -> bool {
        let seen = if *seen == TaskStatus::Active { "active" } else { "scheduled" };
        let text = "UPDATE $schema.scheduled_tasks SET status = 'failed', error = 'Withdrawn by synapse_prune'
                    WHERE id = $1 AND status = $2";
        self.synapse.sql.execute(text, &[&task, &seen]) > 0
    }
}
