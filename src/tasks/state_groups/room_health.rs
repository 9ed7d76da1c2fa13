//! Remembers the head check of each room for the length of a run.

use std::collections::HashSet;

use crate::contract::Batch;
use crate::outcome::{Item, reasons};
use crate::pg::hooks;
use crate::synapse::Synapse;

const MOST_REMEMBERED: usize = 50_000;

#[derive(Default)]
pub struct RoomHealth {
    sound: HashSet<String>,
    damaged: HashSet<String>,
}

impl RoomHealth {
    /// Checks the room if it is new to us, and reports it if it is damaged.
    pub fn is_damaged(&mut self, batch: &Batch, synapse: &Synapse, room: &str) -> bool {
        if self.sound.contains(room) || !hooks::guard("head_check") {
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
        if self.sound.len() >= MOST_REMEMBERED {
            self.sound.clear();
        }
        self.sound.insert(room.to_owned());
        false
    }

    pub fn example(&self) -> Option<&String> {
        self.damaged.iter().next()
    }
}

pub fn report(batch: &Batch, damaged_room: &str) {
    batch.report(reasons::damaged_room(damaged_room).about(Item::Room(damaged_room.to_owned())));
}
