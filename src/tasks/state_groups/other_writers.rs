//! Writers that can start to use a group without Synapse's handshake, and the groups that must wait for them.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};

use crate::outcome::{Outcome, reasons};
use crate::synapse::Synapse;
use crate::synapse::state_store::CompressorProgress;

/// Read this before the references and edges: a writer commits those before it says that it has finished.
pub struct OtherWriters {
    /// After a fast join, Synapse moves the room's events to new groups with no lock and no time limit.
    partial_state_rooms: HashSet<String>,
    compressor: Option<CompressorProgress>,
}

/// For each writer, one of the rooms whose garbage waits for it.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct WaitingRooms {
    resync: Option<String>,
    compressor: Option<String>,
}

impl OtherWriters {
    /// The result is valid only for groups in these rooms.
    pub fn read<'a>(
        synapse: &Synapse,
        rooms: impl Iterator<Item = &'a String>,
        offline: bool,
    ) -> Result<Self, Outcome> {
        let rooms = Vec::from_iter(rooms.map(String::as_str).collect::<HashSet<_>>());
        if rooms.is_empty() {
            return Ok(Self { partial_state_rooms: HashSet::new(), compressor: None });
        }
        let partial_state_rooms = if offline { HashSet::new() } else { synapse.main().partial_state_rooms() };
        Ok(Self { partial_state_rooms, compressor: synapse.state().outside_compressor_progress(rooms)? })
    }

    pub fn may_use(&self, group: i64, room: &str) -> bool {
        self.partial_state_rooms.contains(room)
            || self.compressor.as_ref().is_some_and(|tool| tool.is_head(group) || tool.has_yet_to_reach(group, room))
    }

    /// Records which writer a dead group waits for, if any.
    pub fn record_wait(&self, group: i64, room: &str, awaited: &mut WaitingRooms) {
        if self.partial_state_rooms.contains(room) {
            awaited.resync.get_or_insert_with(|| room.to_owned());
        } else if self.compressor.as_ref().is_some_and(|tool| tool.has_yet_to_reach(group, room)) {
            awaited.compressor.get_or_insert_with(|| room.to_owned());
        }
    }
}

impl WaitingRooms {
    pub fn outcomes(&self) -> impl Iterator<Item = Outcome> {
        self.resync
            .iter()
            .map(reasons::partial_state_room)
            .chain(self.compressor.iter().map(reasons::outside_compressor))
    }
}
