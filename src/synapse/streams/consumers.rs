//! The readers whose position Synapse keeps in the database. A position is the last id that was handled.

use super::TABLES;
use crate::outcome::Outcome;
use crate::pg::Timestamp;
use crate::synapse::Synapse;

const DELTAS: &str = "current_state_delta_stream";
const MAX_READERS_OF_A_KIND: i64 = 1000;

pub struct Consumer {
    name: &'static str,
    pub stream: &'static str,
    /// The table that it reads.
    pub reads: &'static str,
    table: &'static str,
    column: &'static str,
    kind: Kind,
}

enum Kind {
    /// One row. Without it, the position is unknown.
    Single,
    /// A row for each reader, whose name is in this column, where this condition holds.
    Named(&'static str, &'static str),
    /// Too many to list: only the slowest counts.
    Slowest,
    /// The slowest of the connections that were used within the retention.
    SlidingSync,
}

pub struct Reader {
    pub name: String,
    /// `None` if it has not begun.
    pub position: Option<i64>,
}

const fn of_events(name: &'static str, reads: &'static str, table: &'static str, column: &'static str) -> Consumer {
    Consumer { name, stream: "events", reads, table, column, kind: Kind::Single }
}

const fn of_service(stream: &'static str, reads: &'static str, column: &'static str) -> Consumer {
    let kind = Kind::Named("as_id", "true");
    Consumer { name: "application service", stream, reads, table: "application_services_state", column, kind }
}

/// A token is `s123` or `m123~1.130`, and its first number is its lower bound. Any other holds everything back.
const LOWEST_TOKEN: &str = "min(coalesce(substring(last_token FROM '^[sm]([0-9]{1,18})(?:~|$)')::bigint, 0))";

#[rustfmt::skip]
pub const CONSUMERS: &[Consumer] = &[
    of_events("room statistics", DELTAS, "stats_incremental_position", "stream_id"),
    of_events("user directory", DELTAS, "user_directory_stream_pos", "stream_id"),
    of_events("user directory rebuild", DELTAS, "_temp_populate_user_directory_position", "position"),
    of_events("room forgetter", DELTAS, "room_forgetter_stream_pos", "stream_id"),
    of_events("delayed events", DELTAS, "delayed_events_stream_pos", "stream_id"),
    Consumer { kind: Kind::SlidingSync,
        ..of_events("slowest sliding sync connection", DELTAS, "sliding_sync_connection_streams", "last_token") },
    Consumer { kind: Kind::Named("instance_name", "type = 'events'"),
        ..of_events("federation sender", "events", "federation_stream_position", "stream_id") },
    Consumer { kind: Kind::Slowest,
        ..of_events("slowest remote server", "events", "destinations", "last_successful_stream_ordering") },
    Consumer { kind: Kind::Slowest,
        ..of_events("slowest pusher", "event_push_actions", "pushers", "last_stream_ordering") },
    of_events("application services", "events", "appservice_stream_position", "stream_ordering"),
    of_events("notification counts", "event_push_actions", "event_push_summary_stream_ordering", "stream_ordering"),
    Consumer { stream: "receipts",
        ..of_events("notification counts", "receipts_linearized", "event_push_summary_last_receipt_stream_id",
            "stream_id") },
    Consumer { stream: "device_lists_stream",
        ..of_events("device list sender", "device_lists_changes_in_room",
            "device_lists_changes_converted_stream_position", "stream_id") },
    of_service("receipts", "receipts_linearized", "read_receipt_stream_id"),
    of_service("presence_stream", "presence_stream", "presence_stream_id"),
    of_service("to_device", "device_inbox", "to_device_stream_id"),
    of_service("device_lists_stream", "device_lists_stream", "device_list_stream_id"),
];

impl Consumer {
    /// Whether [`Self::readers`] reads a table that may be large.
    pub fn is_costly(&self) -> bool {
        matches!(self.kind, Kind::Slowest | Kind::SlidingSync)
    }

    /// There are none if this release of Synapse lacks the consumer.
    pub fn readers(&self, synapse: &Synapse) -> Result<Vec<Reader>, Outcome> {
        let Self { name, table, column, .. } = *self;
        match synapse.table(table).filter(|found| found.has_column(column)) {
            Some(found) => found.readable()?,
            None => return Ok(Vec::new()),
        }
        let text = match self.kind {
            Kind::Single => format!("SELECT $1, min(\"{column}\")::bigint FROM $schema.{table}"),
            Kind::Named(key, condition) => format!(
                "SELECT $1 || ' ' || {key}, {column}::bigint FROM $schema.{table}
                 WHERE {condition} AND {column} IS NOT NULL ORDER BY 2 LIMIT {MAX_READERS_OF_A_KIND}"
            ),
            Kind::Slowest => {
                format!("SELECT $1, min({column})::bigint FROM $schema.{table} HAVING count({column}) > 0")
            }
            Kind::SlidingSync => slowest_sliding_sync(synapse)?,
        };
        let rows = synapse.sql.planned_freely().rows(&text, &[&name, &self.idle_since().unix_ms()]);
        Ok(rows.into_iter().map(|(name, position)| Reader { name, position }).collect())
    }

    /// A client that has been idle since before this may lose rows.
    fn idle_since(&self) -> Timestamp {
        let rule = TABLES.iter().filter(|table| table.name == self.reads).find_map(|table| table.rule());
        Timestamp::now() - rule.map(|rule| rule.retention()).unwrap_or_default()
    }
}

/// Synapse never expires a connection whose `last_used_ts` is NULL, and before schema 93 it has no such column. There,
/// the time of a connection's newest position is the only sign of its use. `$2` is the cutoff.
fn slowest_sliding_sync(synapse: &Synapse) -> Result<String, Outcome> {
    synapse.require("sliding_sync_connection_positions")?;
    let mut in_use =
        "SELECT connection_key FROM $schema.sliding_sync_connection_positions WHERE created_ts > $2".to_owned();
    if synapse.require("sliding_sync_connections")?.has_column("last_used_ts") {
        in_use += " UNION SELECT connection_key FROM $schema.sliding_sync_connections WHERE last_used_ts > $2";
    }
    Ok(format!(
        "SELECT $1, {LOWEST_TOKEN}::bigint
         FROM $schema.sliding_sync_connection_streams
         JOIN $schema.sliding_sync_connection_positions USING (connection_position)
         WHERE stream = 'rooms' AND last_token IS NOT NULL AND connection_key IN ({in_use})
         HAVING count(*) > 0"
    ))
}
