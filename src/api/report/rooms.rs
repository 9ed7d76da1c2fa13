//! The rows of `prune_rooms()`: each table's live bytes, shared out by a sample of its column `room_id`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::sizes::{self, Size};
use super::{counted, dry_run};
use crate::pg::maintenance::PAGE_BYTES;
use crate::synapse::Synapse;
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::synapse::inventory::{self, EVENTS, RoomSample, SAMPLED_PAGES};
use crate::tasks::compress;

/// The pages of the sample are shared among the tables by size, but each gets this many.
const LEAST_PAGES_OF_A_TABLE: f64 = 50.0;

#[derive(Default)]
pub struct Room {
    pub id: String,
    pub name: Option<String>,
    pub no_local_users: Option<bool>,
    pub total_bytes: i64,
    pub state_bytes: i64,
    pub state_rows: i64,
    pub events: i64,
    pub prunable_rows: Option<i64>,
    pub prunable_bytes: Option<i64>,
    pub compressible_bytes: Option<i64>,
}

pub fn report(synapse: &Synapse, max_rooms: usize, budget: Duration) -> Vec<Room> {
    let deadline = Instant::now() + budget;
    let sizes = sizes::measure(synapse);
    let mut rooms = share_out(synapse, &sizes);
    rooms.sort_by(|a, b| b.total_bytes.cmp(&a.total_bytes).then_with(|| a.id.cmp(&b.id)));
    rooms.truncate(max_rooms);
    for room in &mut rooms {
        room.name = synapse.room_name(&room.id);
        room.no_local_users = synapse.has_joined_local_user(&room.id).map(|has_one| !has_one);
    }

    // Largest first, and no room may take more than a quarter of the time that is left.
    let turn = |until: Instant| until.checked_duration_since(Instant::now()).map(|left| Instant::now() + left / 4);
    let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
    for room in &mut rooms {
        let Some(until) = turn(halfway) else { break };
        room.prunable_rows = dry_run(&["state_groups"], Some(&room.id), until).first().and_then(counted);
        // A search by room starts from its groups. Without any, all its rows are left over.
        if room.prunable_rows == Some(0) && synapse.is_room_gone(&room.id).unwrap_or(false) {
            room.prunable_rows = Some(room.state_rows);
        }
        room.prunable_bytes = room.prunable_rows.map(|rows| sizes::bytes_of_rows(&sizes, &STATE_TABLES, rows));
    }
    for room in &mut rooms {
        let Some(until) = turn(deadline) else { break };
        let rows = compress::saving(synapse, &room.id, until);
        room.compressible_bytes = rows.map(|rows| sizes::bytes_of_rows(&sizes, &[ROWS], rows));
    }
    rooms
}

fn share_out(synapse: &Synapse, sizes: &[Size]) -> Vec<Room> {
    let in_use = sizes.iter().filter(|size| size.heap.bytes > 0 && !size.heap.is_ours);
    let tables: Vec<_> = in_use.filter_map(|size| Some((size, synapse.table_with_rooms(&size.relation)?))).collect();
    let pages_of = |size: &Size| (size.heap.bytes / PAGE_BYTES) as f64;
    let all_pages: f64 = tables.iter().map(|(size, _)| pages_of(size)).sum();
    let live_bytes = |name: &str| sizes.iter().find(|size| size.relation == name).map_or(0, Size::live_bytes);

    let mut rooms: HashMap<String, Room> = HashMap::new();
    for (size, table) in &tables {
        let fraction = (SAMPLED_PAGES / all_pages).max(LEAST_PAGES_OF_A_TABLE / pages_of(size)).min(1.0);
        let sample = synapse.sample_rooms(table, fraction);
        let sampled_bytes = sample.iter().map(|each| each.bytes).sum::<i64>().max(1);
        let table_bytes = size.live_bytes() + inventory::dependent_table(&size.relation).map_or(0, live_bytes);
        for RoomSample { room, rows, bytes } in sample {
            let Some(id) = room else { continue };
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
    rooms.into_iter().map(|(id, room)| Room { id, ..room }).collect()
}
