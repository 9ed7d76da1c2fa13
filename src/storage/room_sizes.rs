//! The size of each room: each table's live bytes, shared out by a sample of its rows.

use std::collections::HashMap;

use super::sizes::{self, Size};
use crate::pg::maintenance::PAGE_BYTES;
use crate::pg::transaction;
use crate::synapse::Synapse;
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::synapse::inventory::{DEPENDENT_TABLES, EVENTS, RoomSample, SAMPLED_PAGES};

/// The pages of the sample are shared among the tables by size, but each gets this many.
const LEAST_PAGES_OF_A_TABLE: f64 = 50.0;

#[derive(Clone, Copy, Default)]
pub struct RoomSize {
    pub total_bytes: i64,
    pub state_bytes: i64,
    pub state_rows: i64,
    pub events: i64,
}

/// What a room has of one table.
#[derive(Clone, Copy, Default)]
pub struct Share {
    /// From 0 to 1.
    pub bytes: f64,
    pub rows: i64,
}

pub struct RoomSizes {
    pub by_room: HashMap<String, RoomSize>,
    by_table: HashMap<String, HashMap<String, Share>>,
    /// The tables with a column for the room that could not be read, each with the end of a sentence on why.
    pub unread: Vec<(String, String)>,
}

impl RoomSizes {
    pub fn share(&self, table: &str, room: &str) -> Share {
        let table = DEPENDENT_TABLES.iter().find(|(dependent, _)| *dependent == table).map_or(table, |(_, main)| main);
        self.by_table.get(table).and_then(|rooms| rooms.get(room)).copied().unwrap_or_default()
    }
}

/// In a large database, the sample can miss a small room.
pub(super) fn measure(synapse: &Synapse, sizes: &[Size]) -> RoomSizes {
    let (mut tables, mut unread) = (Vec::new(), Vec::new());
    let is_dependent = |size: &Size| DEPENDENT_TABLES.iter().any(|(table, _)| *table == size.relation);
    for size in sizes.iter().filter(|size| size.heap.bytes > 0 && !size.heap.is_ours && !is_dependent(size)) {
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
    let mut by_table: HashMap<String, HashMap<String, Share>> = HashMap::new();
    for (size, table) in &tables {
        let fraction = (SAMPLED_PAGES / all_pages).max(LEAST_PAGES_OF_A_TABLE / pages_of(size)).min(1.0);
        let sample = transaction::catching(|| synapse.sample_rooms(table, fraction)).unwrap_or_else(|error| {
            unread.push((size.relation.clone(), sizes::why_unread(&error)));
            Vec::new()
        });
        let sampled_bytes = sample.iter().map(|each| each.bytes).sum::<i64>().max(1);
        let dependents = DEPENDENT_TABLES.iter().filter(|(_, main)| *main == size.relation);
        let table_bytes = size.live_bytes() + dependents.map(|(table, _)| live_bytes(table)).sum::<i64>();
        let shares = by_table.entry(size.relation.clone()).or_default();
        for RoomSample { room, rows, bytes } in sample {
            // Synapse also keeps an empty text there, for "no room yet".
            let Some(id) = room.filter(|id| id.starts_with('!')) else { continue };
            let share =
                Share { bytes: bytes as f64 / sampled_bytes as f64, rows: (rows as f64 / fraction).round() as i64 };
            shares.insert(id.clone(), share);
            let (room, bytes, rows) =
                (rooms.entry(id).or_default(), (table_bytes as f64 * share.bytes) as i64, share.rows);
            room.total_bytes += bytes;
            room.state_bytes += if STATE_TABLES.contains(&size.relation.as_str()) { bytes } else { 0 };
            match size.relation.as_str() {
                ROWS => room.state_rows = rows,
                EVENTS => room.events = rows,
                _ => {}
            }
        }
    }
    RoomSizes { by_room: rooms, by_table, unread }
}
