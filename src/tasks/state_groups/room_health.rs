//! Caches [`Synapse::is_damaged`] for each room during a run.

use std::collections::HashSet;

use crate::contract::Batch;
use crate::outcome::{Item, reasons};
use crate::pg::hooks;
use crate::synapse::Synapse;

const MAX_CACHED_ROOMS: usize = 50_000;

#[derive(Default)]
pub struct RoomHealth {
    healthy: HashSet<String>,
    damaged: HashSet<String>,
}

impl RoomHealth {
    /// Reports a damaged room the first time that it is seen.
    pub fn is_damaged(&mut self, batch: &Batch, synapse: &Synapse, room: &str) -> bool {
        if self.healthy.contains(room) || !hooks::guard("head_check") {
            return false;
        }
        if self.damaged.contains(room) {
            return true;
        }
        if synapse.is_damaged(room) {
            report(batch, room);
            self.damaged.insert(room.to_owned());
            return true;
        }
        if self.healthy.len() >= MAX_CACHED_ROOMS {
            self.healthy.clear();
        }
        self.healthy.insert(room.to_owned());
        false
    }

    pub fn example(&self) -> Option<&String> {
        self.damaged.iter().next()
    }
}

pub fn report(batch: &Batch, damaged_room: &str) {
    batch.report(reasons::damaged_room(damaged_room).about(Item::Room(damaged_room.to_owned())));
}
