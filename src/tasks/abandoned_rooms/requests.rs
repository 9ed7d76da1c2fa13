//! Our record of each request to purge a room, which `prune_purged_rooms` shows.

use super::search::Room;
use crate::pg::{Sql, Timestamp};

/// A request whose end we have yet to see.
pub struct Request {
    pub task: String,
    pub room: String,
    pub made_at: Timestamp,
    pub is_withdrawn: bool,
    pub events: i64,
    pub bytes: i64,
}

pub fn add(task: &str, room: &Room, name: Option<String>) {
    Sql::as_extension_owner().execute(
        "INSERT INTO synapse_prune.room_purges (task_id, room_id, name, status, requested_at, events, bytes)
         VALUES ($1, $2, $3, 'requested', clock_timestamp(), $4, $5)",
        &[&task, &room.id, &name, &room.events, &room.bytes],
    );
}

pub fn unfinished() -> Vec<Request> {
    let mut requests = Vec::new();
    Sql::as_extension_owner().for_each(
        "SELECT task_id, room_id, requested_at, status = 'withdrawn', events, bytes FROM synapse_prune.room_purges
         WHERE status = ANY ('{requested, withdrawn}')",
        &[],
        |(task, room, made_at, is_withdrawn, events, bytes)| {
            requests.push(Request { task, room, made_at, is_withdrawn, events, bytes });
        },
    );
    requests
}

/// The room, the time and Synapse's error, of each request since then that has failed.
pub fn failed_since(time: Timestamp) -> Vec<(String, Timestamp, String)> {
    let text = "SELECT room_id, requested_at, error FROM synapse_prune.room_purges
                WHERE status = 'failed' AND requested_at > $1";
    Sql::as_extension_owner().rows(text, &[&time])
}

impl Request {
    pub fn record_purged(&self) {
        self.record("purged", None);
    }

    pub fn record_failed(&self, error: &str) {
        self.record("failed", Some(error));
    }

    pub fn record_withdrawn(&self) {
        self.record("withdrawn", None);
    }

    pub fn forget(&self) {
        Sql::as_extension_owner().execute("DELETE FROM synapse_prune.room_purges WHERE task_id = $1", &[&self.task]);
    }

    fn record(&self, status: &str, error: Option<&str>) {
        let text = "UPDATE synapse_prune.room_purges SET status = $2, error = $3 WHERE task_id = $1";
        Sql::as_extension_owner().execute(text, &[&self.task, &status, &error]);
    }
}
