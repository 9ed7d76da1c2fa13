//! The size of each room: each table's live bytes, shared out by a sample of its rows.

use std::collections::HashMap;

use super::sizes::{self, Size};
use crate::pg::maintenance::PAGE_BYTES;
use crate::pg::transaction;
use crate::synapse::Synapse;
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::synapse::inventory::{self, EVENTS, RoomSample, SAMPLED_PAGES};

/// The pages of the sample are shared among the tables by size, but each gets this many.
const LEAST_PAGES_OF_A_TABLE: f64 = 50.0;

#[derive(Clone, Copy, Default)]
pub struct RoomSize {
    pub total_bytes: i64,
    pub state_bytes: i64,
    pub state_rows: i64,
    pub events: i64,
}

pub struct RoomSizes {
    pub by_room: HashMap<String, RoomSize>,
    /// The tables with a column for the room that could not be read, each with the end of a sentence on why.
    pub unread: Vec<(String, String)>,
}

/// In a large database, the sample can miss a small room.
pub(super) fn measure(synapse: &Synapse, sizes: &[Size]) -> RoomSizes {
    let (mut tables, mut unread) = (Vec::new(), Vec::new());
    for size in sizes.iter().filter(|size| size.heap.bytes > 0 && !size.heap.is_ours) {
        let Some(table) = synapse.table(&size.relation).filter(|table| table.has_column("room_id")) else { continue };
        match table.readable() {
            Ok(()) => tables.push((size, table)),
            Err(refusal) => unread.push((size.relation.clone(), refusal.cause)),
        }
    }
    let pages_of = |size: &Size| (size.heap.bytes / PAGE_BYTES) as f64;
    let all_pages: f64 = tables.iter().map(|(size, _)| pages_of(size)).sum();
    let live_bytes = |name: &str| sizes.iter().find(|size| size.relation == name).map_or(0, Size::live_bytes);

    let mut rooms: HashMap<String, RoomSize> = HashMap::new();
    for (size, table) in &tables {
        let fraction = (SAMPLED_PAGES / all_pages).max(LEAST_PAGES_OF_A_TABLE / pages_of(size)).min(1.0);
        let sample = transaction::catching(|| synapse.sample_rooms(table, fraction)).unwrap_or_else(|error| {
            unread.push((size.relation.clone(), sizes::why_unread(&error)));
            Vec::new()
        });
        let sampled_bytes = sample.iter().map(|each| each.bytes).sum::<i64>().max(1);
        let table_bytes = size.live_bytes() + inventory::dependent_table(&size.relation).map_or(0, live_bytes);
        for RoomSample { room, rows, bytes } in sample {
            // Synapse also keeps an empty text there, for "no room yet".
            let Some(id) = room.filter(|id| id.starts_with('!')) else { continue };
            let room = rooms.entry(id).or_default();
            let bytes = (table_bytes as f64 * bytes as f64 / sampled_bytes as f64) as i64;
            let rows = (rows as f64 / fraction).round() as i64;
            room.total_bytes += bytes;
            room.state_bytes += if STATE_TABLES.contains(&size.relation.as_str()) { bytes } else { 0 };
            match size.relation.as_str() {
                ROWS => room.state_rows = rows,
                EVENTS => room.events = rows,
                _ => {}
            }
        }
    }
    RoomSizes { by_room: rooms, unread }
}
