//! Our record of each request for a purge, which `prune_purged_rooms` shows.

use crate::pg::{Sql, Timestamp};

#[derive(Default)]
pub struct NewRequest {
    pub name: Option<String>,
    /// Without one, the whole room is purged.
    pub below_depth: Option<i64>,
    /// Of the room's history, to be restored after the purge.
    pub gaps: Vec<String>,
    /// The position of an event that must outlast the purge.
    pub spared_event: Option<i64>,
    pub events: i64,
    pub bytes: i64,
}

/// A request whose end we have yet to see.
pub struct Request {
    /// In Synapse's scheduler. It is also the token of our locks on the room.
    pub id: String,
    pub room: String,
    pub made_at: Timestamp,
    pub is_withdrawn: bool,
    pub is_of_history: bool,
    pub events: i64,
    pub bytes: i64,
}

/// A room can be cut every day, so those records last only a year.
pub fn add(task: &str, id: &str, room: &str, new: &NewRequest) {
    Sql::as_extension_owner().execute(
        "WITH expired AS (DELETE FROM synapse_prune.room_purges
                          WHERE status = 'purged' AND requested_at < now() - interval '1 year'
                            AND below_depth IS NOT NULL)
         INSERT INTO synapse_prune.room_purges
             (task, task_id, room_id, name, status, requested_at, events, bytes, below_depth, gaps, spared_event)
         VALUES ($1, $2, $3, $4, 'requested', clock_timestamp(), $5, $6, $7, $8, $9)",
        &[&task, &id, &room, &new.name, &new.events, &new.bytes, &new.below_depth, &new.gaps, &new.spared_event],
    );
}

pub fn unfinished(task: &str) -> Vec<Request> {
    let mut requests = Vec::new();
    Sql::as_extension_owner().for_each(
        "SELECT task_id, room_id, requested_at, status = 'withdrawn', below_depth IS NOT NULL, events, bytes
         FROM synapse_prune.room_purges WHERE status = ANY ('{requested, withdrawn}') AND task = $1",
        &[&task],
        |(id, room, made_at, is_withdrawn, is_of_history, events, bytes)| {
            requests.push(Request { id, room, made_at, is_withdrawn, is_of_history, events, bytes });
        },
    );
    requests
}

/// The room, the time and Synapse's error, of each request since then that has failed.
pub fn failed_since(task: &str, time: Timestamp) -> Vec<(String, Timestamp, String)> {
    let text = "SELECT room_id, requested_at, error FROM synapse_prune.room_purges
                WHERE status = 'failed' AND requested_at > $2 AND task = $1";
    Sql::as_extension_owner().rows(text, &[&task, &time])
}

/// The rooms in which something was wrong after a purge, and what.
pub fn harmed_rooms() -> Vec<(String, String)> {
    Sql::as_extension_owner().rows("SELECT room_id, error FROM synapse_prune.room_purges WHERE status = 'harmed'", &[])
}

impl Request {
    pub fn gaps_and_spared_event(&self) -> (Vec<String>, Option<i64>) {
        let text = "SELECT gaps, spared_event FROM synapse_prune.room_purges WHERE task_id = $1";
        Sql::as_extension_owner().one(text, &[&self.id])
    }

    pub fn forget_gaps(&self) {
        Sql::as_extension_owner()
            .execute("UPDATE synapse_prune.room_purges SET gaps = '{}' WHERE task_id = $1", &[&self.id]);
    }

    pub fn record_purged(&self) {
        self.record("purged", None);
    }

    pub fn record_failed(&self, error: &str) {
        self.record("failed", Some(error));
    }

    pub fn record_harm(&self, fault: &str) {
        self.record("harmed", Some(fault));
    }

    pub fn record_withdrawn(&self) {
        self.record("withdrawn", None);
    }

    pub fn forget(&self) {
        Sql::as_extension_owner()
            .execute("DELETE FROM synapse_prune.room_purges WHERE task_id = $1 AND status <> 'harmed'", &[&self.id]);
    }

    fn record(&self, status: &str, error: Option<&str>) {
        let text = "UPDATE synapse_prune.room_purges SET status = $2, error = $3 WHERE task_id = $1";
        Sql::as_extension_owner().execute(text, &[&self.id, &status, &error]);
    }
}
