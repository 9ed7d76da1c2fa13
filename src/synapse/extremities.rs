//! `stream_ordering_to_exterm`, which has a copy of a room's forward extremities for each batch of its events.
//!
//! Synapse's only reader answers a remote join, and wants the room's newest set at or below a recent position. It
//! fails if there is none. A worker whose cache lags asks for a slightly earlier position.

use super::block_rows::IN_BLOCKS;
use super::{BlockRows, Synapse};
use crate::outcome::Outcome;
use crate::pg::{Timestamp, hooks};

pub const TABLE: &str = "stream_ordering_to_exterm";
pub const INDEX: &[&str] = &["room_id", "stream_ordering"];
pub const EVENTS_INDEX: &[&str] = &["stream_ordering"];

/// The sets that a later one of their room had already replaced at some time.
pub fn sets_replaced_by(time: Timestamp, synapse: &Synapse) -> Result<BlockRows<'_>, Outcome> {
    synapse.require_known_schema()?;
    synapse.require("events")?.require_index(EVENTS_INDEX)?;
    let table = synapse.require(TABLE)?;
    table.require_index(INDEX)?;
    // One probe for each room in the blocks, not for each row. An entry that the index has lost only keeps more.
    let mut condition = format!(
        "stream_ordering + 0 < ((
             SELECT jsonb_object_agg(room_id, (SELECT stream_ordering FROM $schema.{TABLE}
                                               WHERE room_id = r.room_id AND stream_ordering <= $3
                                               ORDER BY stream_ordering DESC LIMIT 1))
             FROM (SELECT DISTINCT room_id || '' AS room_id FROM $schema.{TABLE} WHERE {IN_BLOCKS}) r
         ) ->> room_id)::bigint"
    );
    if !hooks::guard("newest_extremities") {
        condition = "stream_ordering + 0 <= $3".into();
    }
    let bound = if hooks::guard("recent_extremities") { events_position_at(synapse, time) } else { i64::MAX };
    Ok(BlockRows { name: TABLE, table, synapse, condition, bound, probe: None, parent: None })
}

/// The position of an event that was received before `time`, by bisection the last one. Zero if there is none.
fn events_position_at(synapse: &Synapse, time: Timestamp) -> i64 {
    let last_up_to = |position: i64| {
        synapse.sql.optional::<(i64, bool)>(
            "SELECT stream_ordering::bigint, coalesce(received_ts, 0) < $2 FROM $schema.events
             WHERE stream_ordering BETWEEN 1 AND $1 ORDER BY stream_ordering DESC LIMIT 1",
            &[&position, &time.unix_ms()],
        )
    };
    let Some((newest, is_old)) = last_up_to(i64::MAX) else { return 0 };
    if is_old {
        return newest;
    }
    let (mut found, mut low, mut high) = (0, 1, newest - 1);
    while low <= high {
        let middle = low.midpoint(high);
        match last_up_to(middle) {
            Some((young, false)) => high = young - 1,
            old => (found, low) = (old.map_or(found, |(position, _)| position), middle + 1),
        }
    }
    found
}
