//! How large tables and rooms are, how much of them is dead, and how much of the disk is free.

pub mod growth;
pub mod parts;
pub mod rewrites;
pub mod room_sizes;
pub mod sizes;
pub mod space;
pub mod survey;
pub mod trend;

use std::cell::OnceCell;

use crate::synapse::Synapse;

/// Taken when first asked for, so that one call samples each table once.
#[derive(Default)]
pub struct Samples {
    tables: OnceCell<sizes::Measured>,
    rooms: OnceCell<room_sizes::RoomSizes>,
}

impl Samples {
    pub fn tables(&self, synapse: &Synapse) -> &sizes::Measured {
        self.tables.get_or_init(|| sizes::measure(synapse))
    }

    pub fn rooms(&self, synapse: &Synapse) -> &room_sizes::RoomSizes {
        self.rooms.get_or_init(|| room_sizes::measure(synapse, &self.tables(synapse).sizes))
    }
}
