//! The rows of `prune_rooms()`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{counted, dry_run};
use crate::pg::{Timestamp, report};
use crate::synapse::Synapse;
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::tasks::room_sizes::{self, RoomSize};
use crate::tasks::{abandoned_rooms, compress, sizes};

#[derive(Default)]
pub struct Room {
    pub id: String,
    pub name: Option<String>,
    pub no_local_users: Option<bool>,
    pub abandoned_since: Option<Timestamp>,
    pub size: RoomSize,
    pub prunable_rows: Option<i64>,
    pub prunable_bytes: Option<i64>,
    pub compressible_bytes: Option<i64>,
}

pub fn report(synapse: &Synapse, max_rooms: usize, budget: Duration) -> Vec<Room> {
    let deadline = Instant::now() + budget;
    let sizes = sizes::measure(synapse);
    let mut by_room = room_sizes::measure(synapse, &sizes);
    let abandoned = abandoned(synapse);
    for id in abandoned.keys() {
        by_room.entry(id.clone()).or_default();
    }
    let room = |(id, size)| Room { abandoned_since: abandoned.get(&id).copied(), id, size, ..Room::default() };
    let mut rooms: Vec<_> = by_room.into_iter().map(room).collect();
    rooms.sort_by(|a, b| b.size.total_bytes.cmp(&a.size.total_bytes).then_with(|| a.id.cmp(&b.id)));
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
            room.prunable_rows = Some(room.size.state_rows);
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

/// The rooms that the task `abandoned_rooms` would purge, and when each was left.
fn abandoned(synapse: &Synapse) -> HashMap<String, Timestamp> {
    let rooms = abandoned_rooms::search::all(synapse).unwrap_or_else(|refusal| {
        report::warn(format!("abandoned_since is left empty. {}", refusal.cause), refusal.remedy);
        Vec::new()
    });
    rooms.into_iter().map(|room| (room.id, room.left_at)).collect()
}
