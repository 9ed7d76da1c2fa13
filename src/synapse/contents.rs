//! What each table that can grow large holds, and whose its rows are. Nothing here decides a removal.

use super::streams::{INBOUND_LOGS, TABLES};
use super::{Synapse, Table};
use crate::pg::Timestamp;

/// Whose a row is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Room,
    User,
    Device,
    Server,
}

impl Owner {
    pub fn name(self) -> &'static str {
        match self {
            Self::Room => "room",
            Self::User => "user",
            Self::Device => "device",
            Self::Server => "server",
        }
    }

    fn columns(self) -> &'static [&'static str] {
        match self {
            Self::Room => &["room_id"],
            Self::User => &["user_id"],
            Self::Device => &["user_id", "device_id"],
            Self::Server => &["destination"],
        }
    }
}

/// What makes one owner's share of a table large.
#[derive(Clone, Copy)]
pub enum Cause {
    DeviceNeverSyncs,
    ServerUnreachable,
    DevicesChange,
    ManyExtremities,
    LargePrivateRoom,
    /// One that Synapse has no remedy for.
    Other(Owner, &'static str),
}

impl Cause {
    pub fn owner(self) -> Owner {
        match self {
            Self::DeviceNeverSyncs => Owner::Device,
            Self::ServerUnreachable => Owner::Server,
            Self::DevicesChange => Owner::User,
            Self::ManyExtremities | Self::LargePrivateRoom => Owner::Room,
            Self::Other(owner, _) => owner,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Contents {
    /// Sentences on what it holds, and why that stays.
    pub about: &'static str,
    /// It grows with the rooms' history, and is large on every server.
    pub is_history: bool,
    pub cause: Option<Cause>,
}

pub fn of(table: &str) -> Option<Contents> {
    let history = |about| Contents { about, is_history: true, cause: None };
    let other = |about, cause| Contents { about, is_history: false, cause };
    Some(match table {
        "event_json" => history("The events themselves. Only a purge removes them."),
        "events" | "state_events" | "room_memberships" | "event_relations" | "redactions" => {
            history("An entry for each event. It goes with the event.")
        }
        "event_edges" => history("The order of events. It goes with them."),
        "event_auth" | "event_auth_chains" | "event_auth_chain_links" => {
            history("What authorised each change of state. Synapse needs it to resolve state.")
        }
        "event_to_state_groups" | "state_groups" | "state_group_edges" | "state_groups_state" => {
            history("The rooms' state at each event. It stays while an event uses it.")
        }
        "current_state_events" => history("The rooms' current state."),
        "event_search" => history(
            "The index for searching unencrypted messages. To stop it growing, set enable_search: false in \
             homeserver.yaml.",
        ),
        "stream_ordering_to_exterm" => other(
            "A copy of a room's forward extremities for each event. Remote joins read the last hour's.",
            Some(Cause::ManyExtremities),
        ),
        "device_inbox" => {
            other("Messages and encryption keys that devices have yet to fetch.", Some(Cause::DeviceNeverSyncs))
        }
        "device_federation_outbox" => {
            other("Messages and encryption keys that other servers have yet to take.", Some(Cause::ServerUnreachable))
        }
        "device_lists_outbound_pokes" => {
            other("Changes of devices that other servers have yet to be told of.", Some(Cause::ServerUnreachable))
        }
        "device_lists_changes_in_room" => other(
            "Each change of a device, for each of its user's rooms. Synapse keeps 30 days since 1.152, and before that all.",
            Some(Cause::DevicesChange),
        ),
        "users_who_share_private_rooms" => other(
            "The user directory: each pair of members of a private room. It stays while they are members.",
            Some(Cause::LargePrivateRoom),
        ),
        "users_in_public_rooms" => other(
            "The user directory: each member of a public room. It stays while they are members.",
            Some(Cause::Other(Owner::Room, "They go when the last local user leaves it.")),
        ),
        "federation_inbound_events_staging" => other(
            "Events from other servers that Synapse has yet to work on.",
            Some(Cause::Other(Owner::Room, "Synapse's log says why it is stuck in this room.")),
        ),
        "event_push_actions" => other(
            "Notifications. Synapse sums up old ones, but keeps mentions until they are read.",
            Some(Cause::Other(Owner::User, "They go as this user reads its rooms.")),
        ),
        "e2e_room_keys" => other(
            "Users' backups of their encryption keys. It may be the only copy.",
            Some(Cause::Other(Owner::User, "Only this user can delete its backup.")),
        ),
        "user_ips" => other(
            "Where users have connected from. Synapse keeps user_ips_max_age, 28 days by default.",
            Some(Cause::DevicesChange),
        ),
        "synapse_prune.quarantine" => {
            other("Removed state, for prune_undo(). It goes after synapse_prune.quarantine.", None)
        }
        "synapse_prune.baseline_groups" => other("The checksums for prune_verify(), until the next baseline.", None),
        _ => {
            let of_stream = TABLES.iter().find(|stream| stream.name == table).map(|stream| stream.reason);
            other(of_stream.or(INBOUND_LOGS.iter().find(|log| log.name == table).map(|log| log.reason))?, None)
        }
    })
}

pub enum Device {
    Deleted,
    NeverSeen,
    LastSeen(Timestamp),
}

impl Synapse {
    /// The owners with the largest shares of a sample of so many pages, each with the values that identify it.
    pub fn largest_owners(&self, table: &Table, owner: Owner, pages: f64, count: i64) -> Vec<(Vec<String>, f64)> {
        if table.readable().is_err() || !owner.columns().iter().all(|column| table.has_column(column)) {
            return Vec::new();
        }
        let key = owner.columns().iter().map(|column| format!("coalesce({column}::text, '')"));
        let (key, width, name) = (key.collect::<Vec<_>>().join(", "), table.row_width(), &table.name);
        let text = format!(
            "SELECT ARRAY[{key}], (sum({width}) / sum(sum({width})) OVER ())::float8
             FROM {name} TABLESAMPLE SYSTEM ($1) REPEATABLE (0) GROUP BY {key} ORDER BY 2 DESC, 1 LIMIT $2"
        );
        let percent = (100.0 * pages / table.blocks().max(1) as f64).min(100.0);
        self.sql.planned_freely().rows(&text, &[&percent, &count])
    }

    /// The rooms with at least so many forward extremities, most first.
    pub fn rooms_with_extremities(&self, least: i64, count: i64) -> Vec<(String, i64)> {
        let text = "SELECT room_id, count(*) FROM $schema.event_forward_extremities
                    GROUP BY 1 HAVING count(*) >= $1 ORDER BY 2 DESC, 1 LIMIT $2";
        let sql = self.main_sql("event_forward_extremities", &[]);
        sql.map_or_else(Vec::new, |sql| sql.planned_freely().rows(text, &[&least, &count]))
    }

    /// `None` if that cannot be told.
    pub fn device(&self, user: &str, device: &str) -> Option<Device> {
        let text = "SELECT last_seen FROM $schema.devices WHERE user_id = $1 AND device_id = $2";
        Some(match self.main_sql("devices", &["user_id"])?.optional(text, &[&user, &device]) {
            None => Device::Deleted,
            Some(None) => Device::NeverSeen,
            Some(Some(time)) => Device::LastSeen(Timestamp::from_unix_ms(time)),
        })
    }

    pub fn unreachable_since(&self, server: &str) -> Option<Timestamp> {
        let text = "SELECT failure_ts FROM $schema.destinations WHERE destination = $1 AND failure_ts IS NOT NULL";
        self.main_sql("destinations", &["destination"])?.optional(text, &[&server]).map(Timestamp::from_unix_ms)
    }

    pub fn is_local_user(&self, user: &str) -> bool {
        let text = "SELECT EXISTS (SELECT FROM $schema.users WHERE name = $1)";
        self.main_sql("users", &["name"]).is_some_and(|sql| sql.one(text, &[&user]))
    }
}
