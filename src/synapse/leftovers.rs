//! Rows that Synapse leaves behind when it purges a room or an event or deletes a device, and tokens that have expired.
//!
//! Two tables with such rows are left alone, since a server that joins the room again reads them:
//! `current_state_delta_stream`, for the devices that a client may forget, and `room_ban_redactions`.

use super::block_rows::Parent;
use super::{BlockRows, Synapse};
use crate::outcome::Outcome;
use crate::pg::{DAY, Timestamp, hooks};

pub const INBOX: &str = "device_inbox";
/// With this many devices, the inbox is read without knowing that one is gone.
const MOST_DEVICES_PROBED: i64 = 10_000;

pub struct LeftoverTable {
    pub name: &'static str,
    pub rule: Rule,
}

#[derive(Clone, Copy)]
pub enum Rule {
    RoomIsGone,
    DeviceIsGone,
    EventIsGone,
    HasExpired,
}

pub const TABLES: [LeftoverTable; 6] = [
    // Read only for a member of the room, and filled again as the replies arrive.
    LeftoverTable { name: "threads", rule: Rule::RoomIsGone },
    // `/sync` uses a room's last gap, and a join over federation adds one.
    LeftoverTable { name: "timeline_gaps", rule: Rule::RoomIsGone },
    // Both readers join it with the room's current state.
    LeftoverTable { name: "room_retention", rule: Rule::RoomIsGone },
    // Its reader joins it with `events`.
    LeftoverTable { name: "event_labels", rule: Rule::EventIsGone },
    // Synapse's own rule. It stores no message for a device that does not exist.
    LeftoverTable { name: INBOX, rule: Rule::DeviceIsGone },
    // Its reader asks for a token that is still valid.
    LeftoverTable { name: "open_id_tokens", rule: Rule::HasExpired },
];

impl Rule {
    /// The other tables that it reads, and what an index of each must lead with. A row's parent is in the first.
    pub fn needs(self) -> &'static [(&'static str, &'static [&'static str])] {
        match self {
            Self::RoomIsGone => &[("rooms", &["room_id"])],
            Self::DeviceIsGone => &[("devices", &["user_id", "device_id"]), ("scheduled_tasks", &[])],
            Self::EventIsGone => &[("events", &["event_id"]), ("events", &["room_id", "topological_ordering"])],
            Self::HasExpired => &[],
        }
    }

    fn parent(self) -> Parent {
        let (table, key) = self.needs()[0];
        Parent { table, key }
    }

    fn condition(self) -> String {
        let without_parent = || self.parent().is_missing();
        match self {
            Self::RoomIsGone => without_parent(),
            // Synapse's own task for a deleted device may be at work.
            Self::DeviceIsGone => format!(
                "stream_id + 0 <= $3 AND {} AND device_id <> ALL (ARRAY(
                     SELECT coalesce(resource_id, '') FROM $schema.scheduled_tasks
                     WHERE status = 'active' AND action = 'delete_device_messages'))",
                without_parent()
            ),
            // `events` is too large to read without an index, so two of them must agree.
            Self::EventIsGone => format!(
                "{} AND NOT EXISTS (SELECT FROM $schema.events p
                                    WHERE p.room_id = t.room_id AND p.topological_ordering = t.topological_ordering
                                      AND p.event_id || '' = t.event_id AND {} OFFSET 0)",
                without_parent(),
                hooks::guard("leftover_parents")
            ),
            Self::HasExpired => "ts_valid_until_ms + 0 < $3".into(),
        }
    }
}

impl LeftoverTable {
    /// `None` if this release of Synapse lacks the table. In the inbox, the rows after `held_after` stay.
    pub fn open<'a>(&self, synapse: &'a Synapse, held_after: i64) -> Result<Option<BlockRows<'a>>, Outcome> {
        let Self { name, rule } = *self;
        let Some(table) = synapse.table(name) else { return Ok(None) };
        table.readable()?;
        for (other, index) in rule.needs() {
            let other = synapse.require(other)?;
            if !index.is_empty() {
                other.require_index(index)?;
            }
        }
        let bound = match rule {
            // Synapse reads the highest id as it starts.
            Rule::DeviceIsGone => {
                table.require_index(&["stream_id"])?;
                let newest = "SELECT stream_id FROM $schema.device_inbox ORDER BY stream_id DESC LIMIT 1";
                held_after.min(synapse.sql.optional(newest, &[]).unwrap_or(0_i64) - 1)
            }
            _ => (Timestamp::now() - DAY).unix_ms(),
        };
        let probe = (name == INBOX && table.has_index(&["user_id", "device_id"])).then(inbox_probe);
        let parent = matches!(rule, Rule::RoomIsGone | Rule::DeviceIsGone).then(|| rule.parent());
        Ok(Some(BlockRows { name, table, synapse, condition: rule.condition(), bound, probe, parent }))
    }
}

/// Whether the inbox may have a device that is gone. It can be very large, but has few devices.
fn inbox_probe() -> String {
    format!(
        "WITH RECURSIVE hop AS (
             (SELECT user_id, device_id FROM $schema.device_inbox ORDER BY 1, 2 LIMIT 1)
           UNION ALL
             SELECT next.* FROM hop, LATERAL (SELECT user_id, device_id FROM $schema.device_inbox
                                              WHERE (user_id, device_id) > (hop.user_id, hop.device_id)
                                              ORDER BY 1, 2 LIMIT 1) next)
         SELECT count(*) = {MOST_DEVICES_PROBED} OR bool_or(NOT EXISTS (
                    SELECT FROM $schema.devices WHERE user_id = t.user_id AND device_id = t.device_id OFFSET 0)) IS TRUE
         FROM (SELECT * FROM hop LIMIT {MOST_DEVICES_PROBED}) t"
    )
}
