//! Which rooms are abandoned, and how large they are.

use std::fmt;

use crate::outcome::Outcome;
use crate::pg::{Timestamp, server};
use crate::storage::Samples;
use crate::synapse::Synapse;
use crate::synapse::purges::Purges;
use crate::tasks::common::purging::Criteria;
use crate::{settings, words};

const MAX_ROOMS: usize = 100_000;
const ROOMS_AT_ONCE: i64 = 1000;
/// A room with more events than this is large enough for a sample to count them.
const EVENTS_COUNTED: i64 = 2000;

pub struct Room {
    pub id: String,
    pub left_at: Timestamp,
    pub events: i64,
    pub bytes: i64,
}

pub fn criteria(purges: &Purges) -> Result<Criteria, Outcome> {
    Criteria::read(purges, "abandoned_room_age", settings::ABANDONED_ROOM_AGE.duration())
}

/// When the room was left, if it may be purged.
pub fn abandoned_since(purges: &Purges, criteria: &Criteria, room: &str) -> Option<Timestamp> {
    purges.left_at(room).filter(|left_at| *left_at <= Timestamp::now() - criteria.age && !criteria.is_exempt(room))
}

/// A sentence on a room that may not be purged.
pub fn why_kept(synapse: &Synapse, purges: &Purges, criteria: &Criteria, room: &str) -> String {
    let why = match (purges.left_at(room), synapse.count_local_members(room)) {
        _ if criteria.is_exempt(room) => "it is in synapse_prune.exempt_rooms".into(),
        (Some(left_at), _) => format!("by synapse_prune.abandoned_room_age, it is due at {}", left_at + criteria.age),
        (None, Some((present @ 1.., _))) => {
            format!("it has {} joined, invited or knocking", words::count(present, "local user"))
        }
        (None, Some((_, 0))) => "no local user has a membership there, so it is not known when it was left".into(),
        (None, _) => "Synapse is still joining it, or lacks the event that says when it was left".into(),
    };
    format!("Room {room} is not purged: {why}.")
}

#[derive(Default)]
pub struct Search {
    after: String,
    pub found: Vec<Room>,
    pub is_done: bool,
}

impl Search {
    pub fn advance(&mut self, purges: &Purges, criteria: &Criteria, rooms: i64) {
        let page = purges.rooms_after(&self.after, rooms);
        page.iter().for_each(|room| self.consider(purges, criteria, room));
        self.is_done = (page.len() as i64) < rooms || self.found.len() >= MAX_ROOMS;
        self.after = page.last().cloned().unwrap_or_default();
    }

    pub fn consider(&mut self, purges: &Purges, criteria: &Criteria, room: &str) {
        server::check_for_interrupts();
        if let Some(left_at) = abandoned_since(purges, criteria, room) {
            let events = purges.count_events(room, EVENTS_COUNTED);
            self.found.push(Room { id: room.to_owned(), left_at, events, bytes: 0 });
        }
    }
}

/// Every abandoned room, not yet measured.
pub fn all(synapse: &Synapse) -> Result<Vec<Room>, Outcome> {
    let purges = Purges::open(synapse)?;
    let criteria = criteria(&purges)?;
    let mut search = Search::default();
    while !search.is_done {
        search.advance(&purges, &criteria, ROOMS_AT_ONCE);
    }
    Ok(search.found)
}

/// Gives the rooms the sizes that `prune_rooms()` shows, and puts the largest first.
pub fn measure(synapse: &Synapse, samples: &Samples, rooms: &mut [Room]) {
    if rooms.is_empty() {
        return;
    }
    let by_room = &samples.rooms(synapse).by_room;
    for room in rooms.iter_mut() {
        let size = by_room.get(&room.id).copied().unwrap_or_default();
        room.bytes = size.total_bytes;
        if room.events == EVENTS_COUNTED {
            room.events = size.events.max(EVENTS_COUNTED);
        }
    }
    rooms.sort_by_key(|room| std::cmp::Reverse((room.bytes, room.events)));
}

#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub rooms: i64,
    pub events: i64,
    pub bytes: i64,
}

impl Totals {
    pub fn of<'a>(rooms: impl IntoIterator<Item = &'a Room>) -> Self {
        let mut totals = Self::default();
        for room in rooms {
            totals.rooms += 1;
            totals.events += room.events;
            totals.bytes += room.bytes;
        }
        totals
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} ({})", words::count(self.rooms, "room"), size_in_words(self.events, self.bytes))
    }
}

/// The sample that gives the bytes can miss a small room.
pub fn size_in_words(events: i64, bytes: i64) -> String {
    let events = words::count(events, "event");
    if bytes == 0 { events } else { format!("{events}, about {}", words::bytes(bytes)) }
}
