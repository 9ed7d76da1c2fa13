//! What the cuts would give back.

use super::WHAT_IS_LOST;
use super::cuts::Taken;
use crate::contract::{Counted, Estimate};
use crate::storage::room_sizes::RoomSizes;
use crate::storage::sizes::Size;
use crate::synapse::groups::{GROUPS, REFERENCES, STATE_TABLES};
use crate::synapse::inventory::EVENTS;
use crate::tasks::common::purging::{self, EVENTS_PURGED_PER_SECOND, USUAL_WAIT_FOR_SCHEDULER};
use crate::{settings, words};

/// The share of a table that goes with these events of a room.
fn share(sizes: &RoomSizes, table: &str, room: &str, taken: Taken) -> f64 {
    // So many rows go, of those that the room has in this table.
    let (going, among) = match table {
        EVENTS | "event_json" | "event_search" => (taken.messages, table),
        "event_edges" | "event_relations" => (taken.messages, EVENTS),
        REFERENCES => (taken.events, EVENTS),
        _ if STATE_TABLES.contains(&table) => (taken.state_events, GROUPS),
        _ => return 0.0,
    };
    sizes.share(table, room).bytes * (going as f64 / sizes.share(among, room).rows.max(1) as f64).min(1.0)
}

pub fn bytes(tables: &[Size], sizes: &RoomSizes, room: &str, taken: Taken) -> i64 {
    tables.iter().map(|table| table.live_bytes() as f64 * share(sizes, &table.relation, room, taken)).sum::<f64>()
        as i64
}

pub fn of_rooms(counted: &Counted, rooms: &[(String, Taken)]) -> Estimate {
    if rooms.is_empty() {
        return Estimate::default();
    }
    let sizes = counted.samples.rooms(counted.synapse);
    let share_of = |table: &str| rooms.iter().map(|(room, taken)| share(sizes, table, room, *taken)).sum();
    let events: i64 = rooms.iter().map(|(_, taken)| taken.events).sum();
    let seconds = USUAL_WAIT_FOR_SCHEDULER.as_secs_f64() + events as f64 / EVENTS_PURGED_PER_SECOND;
    let (age, count) =
        (words::duration(settings::REMOTE_HISTORY_AGE.duration()), words::count(rooms.len() as i64, "room"));
    Estimate {
        gain: counted.gain(|size| purging::share_beyond_compression(counted, size, share_of), seconds),
        note: format!("Purges other servers' messages older than {age}, in {count}. {WHAT_IS_LOST}"),
        bytes_by_room: rooms
            .iter()
            .map(|(room, taken)| (room.clone(), bytes(counted.sizes, sizes, room, *taken)))
            .collect(),
        ..Estimate::default()
    }
}
