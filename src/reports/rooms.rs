//! The rows of `prune_rooms()`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{counted, dry_run};
use crate::outcome::{Outcome, Status};
use crate::pg::transaction::{attempt, catching};
use crate::pg::{Timestamp, report};
use crate::storage::room_sizes::{self, RoomSize, RoomSizes};
use crate::storage::sizes;
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::synapse::{Store, Synapse};
use crate::tasks::{abandoned_rooms, compress};
use crate::words;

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
    let measured = sizes::measure(synapse);
    let RoomSizes { mut by_room, unread } = room_sizes::measure(synapse, &measured.sizes);
    let unread = unread.iter().map(|(table, why)| (table.as_str(), why.as_str()));
    let left_out = sizes::left_out(measured.set_aside().chain(unread));
    let (abandoned, mut gaps) = (abandoned(synapse), Vec::new());
    let abandoned = abandoned.unwrap_or_else(|refusal| {
        gaps.push(format!("abandoned_since is left empty. {}", refusal.sentence()));
        HashMap::new()
    });
    for id in abandoned.keys() {
        by_room.entry(id.clone()).or_default();
    }
    let room = |(id, size)| Room { abandoned_since: abandoned.get(&id).copied(), id, size, ..Room::default() };
    let mut rooms: Vec<_> = by_room.into_iter().map(room).collect();
    rooms.sort_by(|a, b| b.size.total_bytes.cmp(&a.size.total_bytes).then_with(|| a.id.cmp(&b.id)));
    rooms.truncate(max_rooms);
    gaps.extend(fill("name", &mut rooms, |room| room.name = synapse.room_name(&room.id)));
    gaps.extend(fill("no_local_users", &mut rooms, |room| {
        room.no_local_users = synapse.has_joined_local_user(&room.id).map(|has_one| !has_one);
    }));

    // Largest first, and no room may take more than a quarter of the time that is left.
    let turn = |until: Instant| until.checked_duration_since(Instant::now()).map(|left| Instant::now() + left / 4);
    let mut hindrance = None;
    let with_state_here = if synapse.is_elsewhere(Store::State) { 0 } else { rooms.len() };
    let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
    for room in &mut rooms[..with_state_here] {
        let Some(until) = turn(halfway) else { break };
        let Some(run) = dry_run(&["state_groups"], Some(&room.id), until).pop() else { break };
        room.prunable_rows = counted(&run);
        if run.status >= Status::Refused && hindrance.is_none() {
            hindrance = Some(format!("prunable_rows is left empty where the count failed. {}", run.detail()));
        }
        // A search by room starts from its groups. Without any, all its rows are left over.
        if room.prunable_rows == Some(0) && attempt(|| synapse.is_room_gone(&room.id)).unwrap_or(false) {
            room.prunable_rows = Some(room.size.state_rows);
        }
        room.prunable_bytes = room.prunable_rows.map(|rows| sizes::bytes_of_rows(&measured.sizes, &STATE_TABLES, rows));
    }
    for room in &mut rooms[..with_state_here] {
        let Some(until) = turn(deadline) else { break };
        let rows = catching(|| compress::saving(synapse, &room.id, until)).ok().flatten();
        room.compressible_bytes = rows.map(|rows| sizes::bytes_of_rows(&measured.sizes, &[ROWS], rows));
    }
    let gaps = words::sentences([left_out].into_iter().chain(gaps).chain(hindrance));
    if !gaps.is_empty() {
        report::warn(gaps, "");
    }
    rooms
}

/// Fills in one column. After an error, returns a sentence on it, and the other rooms go without.
fn fill(column: &str, rooms: &mut [Room], each: impl FnMut(&mut Room)) -> Option<String> {
    let error = catching(|| rooms.iter_mut().for_each(each)).err()?;
    Some(format!("Could not read the table behind {column}: {}.", sizes::why_unread(&error)))
}

/// The rooms that the task `abandoned_rooms` would purge, and when each was left.
fn abandoned(synapse: &Synapse) -> Result<HashMap<String, Timestamp>, Outcome> {
    let rooms = attempt(|| abandoned_rooms::search::all(synapse))?;
    Ok(rooms.into_iter().map(|room| (room.id, room.left_at)).collect())
}
