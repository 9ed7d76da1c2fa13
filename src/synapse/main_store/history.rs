//! What a purge of a room's history would take, and whether other servers could show it again.
//!
//! The purge takes every event below a depth. It deletes other servers' messages, and makes outliers of state events
//! and local users' events: they stay, but leave the timeline until the history around them is fetched again.

use std::collections::HashMap;

use super::purges::Purges;
use crate::outcome::{Outcome, reasons};
use crate::pg::{Timestamp, hooks};
use crate::synapse::inventory::{EVENTS, SAMPLED_PAGES};
use crate::synapse::{Store, Synapse};

/// Beyond those of [`super::purges::NEEDS`].
pub const NEEDS: [(&str, &[&str]); 11] = [
    (EVENTS, &["room_id", "topological_ordering", "stream_ordering"]),
    ("event_json", &["event_id"]),
    ("state_events", &["event_id"]),
    ("room_memberships", &["event_id"]),
    ("redactions", &["event_id"]),
    ("event_edges", &["prev_event_id"]),
    ("event_to_state_groups", &["event_id"]),
    ("event_forward_extremities", &["room_id"]),
    (GAPS, &["room_id"]),
    ("current_state_events", &["room_id", "type"]),
    ("destinations", &["destination"]),
];
pub const GAPS: &str = "event_backward_extremities";
pub const VISIBILITY: &str = "m.room.history_visibility";

/// Came with Synapse 1.157. Before 1.156 a purge knew a local event by its id, and so deleted local users' messages in
/// every room from version 3 on. That release changed nothing in the schema.
const DELTA_AFTER_FIX: &str = "94/05_rerun_flag_existing_quarantined_media.sql";

/// Whether the purge deletes the event `e`, where `$2` ends each local user's id. A rejected event counts as no state.
const IS_DELETED: &str = "(right(e.sender, length($2)) IS DISTINCT FROM $2 AND (e.state_key IS NULL OR NOT EXISTS (
                              SELECT FROM $schema.state_events WHERE event_id = e.event_id OFFSET 0)))";

/// A depth, and a position in the stream of events.
pub type Place = (i64, i64);

pub struct Event {
    pub place: Place,
    pub sender: String,
    pub is_deleted: bool,
    pub is_outlier: bool,
    pub state_key: Option<String>,
    pub membership: Option<String>,
    /// By this server's clock, which no sender can forge.
    pub received_at: Option<Timestamp>,
    /// It is a redaction that Synapse has not yet applied for good, to an event that would outlast it.
    pub still_redacts: bool,
    /// For a local user's event: whether another server's event names it as a predecessor.
    pub is_answered: Option<bool>,
    /// For a change of the history's visibility.
    pub json: Option<String>,
}

pub struct History<'a> {
    pub purges: Purges<'a>,
    synapse: &'a Synapse,
}

impl<'a> History<'a> {
    pub fn open(synapse: &'a Synapse) -> Result<Self, Outcome> {
        let purges = Purges::open(synapse)?;
        synapse.require_known_schema()?;
        for (name, columns) in NEEDS {
            synapse.require(name)?.require_index(columns)?;
        }
        let has_fix = "SELECT EXISTS (SELECT FROM $schema.applied_schema_deltas WHERE version = 94 AND file = $1)";
        if !synapse.sql.one::<bool>(has_fix, &[&DELTA_AFTER_FIX]) && hooks::guard("spares_local_events") {
            return Err(reasons::purge_takes_local_events());
        }
        Ok(Self { purges, synapse })
    }

    /// The end of each local user's id, as `:example.org`. `None` unless one is joined.
    pub fn local_suffix(&self, room: &str) -> Option<String> {
        let text = "SELECT substr(user_id, strpos(user_id, ':')) FROM $schema.local_current_membership
                    WHERE room_id = $1 AND membership = 'join' LIMIT 1";
        self.synapse.sql.optional(text, &[&room])
    }

    /// The other servers that have a joined member, without those that Synapse is failing to reach.
    pub fn reachable_servers(&self, room: &str, local_suffix: &str) -> Vec<String> {
        self.synapse.sql.rows(
            "SELECT server FROM (SELECT DISTINCT substr(state_key, strpos(state_key, ':') + 1) AS server
                                 FROM $schema.current_state_events
                                 WHERE room_id = $1 AND type = 'm.room.member' AND membership = 'join') joined
             WHERE ':' || server <> $2 AND NOT EXISTS (
                 SELECT FROM $schema.destinations WHERE destination = server AND failure_ts IS NOT NULL OFFSET 0)",
            &[&room, &local_suffix],
        )
    }

    /// The JSON of the room's current state event of this type.
    pub fn current_state(&self, room: &str, kind: &str) -> Option<String> {
        let text = "SELECT (SELECT json FROM $schema.event_json WHERE event_id = c.event_id)
                    FROM $schema.current_state_events c WHERE room_id = $1 AND type = $2 AND state_key = ''";
        self.synapse.sql.optional::<Option<String>>(text, &[&room, &kind]).map(Option::unwrap_or_default)
    }

    pub fn is_joining(&self, room: &str) -> bool {
        self.synapse.sql.one("SELECT EXISTS (SELECT FROM $schema.partial_state_rooms WHERE room_id = $1)", &[&room])
    }

    /// That of the shallowest forward extremity.
    pub fn least_head_depth(&self, room: &str) -> Option<i64> {
        let text = "SELECT min((SELECT topological_ordering FROM $schema.events WHERE event_id = head.event_id))
                    FROM $schema.event_forward_extremities head WHERE room_id = $1";
        self.synapse.sql.one(text, &[&room])
    }

    /// What is wrong with the room, as the end of a sentence.
    pub fn fault(&self, room: &str) -> Option<&'static str> {
        let (heads, heads_with_state): (i64, i64) = self.synapse.sql.one(
            "SELECT count(*), count(*) FILTER (WHERE EXISTS (
                 SELECT FROM $schema.event_to_state_groups WHERE event_id = head.event_id OFFSET 0))
             FROM $schema.event_forward_extremities head WHERE room_id = $1",
            &[&room],
        );
        if heads == 0 || heads_with_state < heads {
            Some("a forward extremity is missing, or has no state")
        } else if !self.synapse.is_elsewhere(Store::State) && self.synapse.is_damaged(room) {
            Some("its latest state is incomplete")
        } else {
            None
        }
    }

    pub fn has_event_at(&self, room: &str, position: i64) -> bool {
        let text = "SELECT EXISTS (SELECT FROM $schema.events WHERE room_id = $1 AND stream_ordering = $2)";
        self.synapse.sql.one(text, &[&room, &position])
    }

    /// The room's lowest and highest positions. Whatever arrives later lies outside them.
    pub fn positions(&self, room: &str) -> (i64, i64) {
        let end = |order| {
            let text = format!(
                "SELECT stream_ordering::bigint FROM $schema.events WHERE room_id = $1 AND stream_ordering IS NOT NULL
                 ORDER BY stream_ordering {order} LIMIT 1"
            );
            self.synapse.sql.optional(&text, &[&room]).unwrap_or(0)
        };
        (end("ASC"), end("DESC"))
    }

    /// Whether an event that a purge below `depth` would take has arrived since the room had these positions.
    pub fn has_arrival_below(&self, depth: i64, room: &str, local_suffix: &str, (lowest, highest): (i64, i64)) -> bool {
        let exists = |outside| {
            format!(
                "EXISTS (SELECT FROM $schema.events e WHERE room_id = $1 AND stream_ordering {outside}
                           AND topological_ordering + 0 < $3 AND (NOT outlier OR {IS_DELETED}))"
            )
        };
        let text = format!("SELECT {} OR {}", exists("< $4"), exists("> $5"));
        self.synapse.sql.one(&text, &[&room, &local_suffix, &depth, &lowest, &highest])
    }

    /// The room's next events in the order of their depths.
    pub fn events_after(&self, after: Place, room: &str, local_suffix: &str, limit: i64) -> Vec<Event> {
        let text = format!(
            "SELECT topological_ordering, coalesce(stream_ordering, 0)::bigint, coalesce(sender, ''), {IS_DELETED},
                    outlier, state_key, coalesce(received_ts, origin_server_ts),
                    CASE type WHEN 'm.room.member'
                        THEN (SELECT membership FROM $schema.room_memberships WHERE event_id = e.event_id) END,
                    type = 'm.room.redaction' AND EXISTS (
                        SELECT FROM $schema.redactions r, LATERAL (
                            SELECT * FROM $schema.events WHERE event_id = r.redacts OFFSET 0) target
                        WHERE r.event_id = e.event_id AND NOT have_censored
                          AND (target.state_key IS NOT NULL OR right(target.sender, length($2)) = $2
                               OR target.topological_ordering > e.topological_ordering) OFFSET 0),
                    CASE WHEN right(e.sender, length($2)) = $2 THEN EXISTS (
                        SELECT FROM $schema.event_edges edge, LATERAL (
                            SELECT * FROM $schema.events WHERE event_id = edge.event_id OFFSET 0) later
                        WHERE edge.prev_event_id = e.event_id AND right(later.sender, length($2)) <> $2 OFFSET 0) END,
                    CASE type WHEN '{VISIBILITY}'
                        THEN coalesce((SELECT json FROM $schema.event_json WHERE event_id = e.event_id), '') END
             FROM $schema.events e WHERE room_id = $1 AND (topological_ordering, stream_ordering) > ($3, $4)
             ORDER BY topological_ordering, e.stream_ordering LIMIT $5"
        );
        let rows = self.synapse.sql.rows(&text, &[&room, &local_suffix, &after.0, &after.1, &limit]);
        let event = |(
            depth,
            position,
            sender,
            is_deleted,
            is_outlier,
            state_key,
            received,
            membership,
            still_redacts,
            is_answered,
            json,
        )| Event {
            place: (depth, position),
            sender,
            is_deleted,
            is_outlier,
            state_key,
            membership,
            received_at: Option::map(received, Timestamp::from_unix_ms),
            still_redacts,
            is_answered,
            json,
        };
        rows.into_iter().map(event).collect()
    }

    /// How many messages of other servers each room received before then, from a sample.
    pub fn sample_old_messages(&self, local_suffix: &str, before: Timestamp) -> HashMap<String, i64> {
        let blocks = self.synapse.table(EVENTS).map_or(1, |events| events.blocks().max(1));
        let text =
            "SELECT room_id, (count(*) / $1)::bigint FROM $schema.events TABLESAMPLE SYSTEM (100 * $1) REPEATABLE (0)
                    WHERE state_key IS NULL AND right(sender, length($2)) <> $2 AND received_ts < $3 GROUP BY 1";
        let fraction = (SAMPLED_PAGES / blocks as f64).min(1.0);
        self.synapse
            .sql
            .planned_freely()
            .rows(text, &[&fraction, &local_suffix, &before.unix_ms()])
            .into_iter()
            .collect()
    }

    /// The events that Synapse knows to be missing, and fetches when somebody scrolls back to them.
    pub fn gaps(&self, room: &str) -> Vec<String> {
        self.synapse.sql.rows("SELECT event_id FROM $schema.event_backward_extremities WHERE room_id = $1", &[&room])
    }

    /// A purge forgets all gaps but its own. This puts back those that are still missing and still in the timeline.
    pub fn restore_gaps(&self, room: &str, gaps: &[String]) {
        self.synapse.sql.execute(
            "INSERT INTO $schema.event_backward_extremities (event_id, room_id)
             SELECT gap, $1 FROM unnest($2) gap
             WHERE NOT EXISTS (SELECT FROM $schema.events WHERE event_id = gap AND NOT outlier OFFSET 0)
               AND EXISTS (SELECT FROM $schema.event_edges edge WHERE prev_event_id = gap AND EXISTS (
                               SELECT FROM $schema.events WHERE event_id = edge.event_id AND NOT outlier OFFSET 0)
                           OFFSET 0)
             ON CONFLICT DO NOTHING",
            &[&room, &gaps.to_vec()],
        );
    }
}
