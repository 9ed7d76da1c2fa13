//! The rows of `prune_rooms()`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{DryRuns, counted, has_access};
use crate::contract::{self, Access};
use crate::outcome::Status;
use crate::pg::transaction::{attempt, catching};
use crate::pg::{Timestamp, report};
use crate::storage::room_sizes::{RoomSize, RoomSizes};
use crate::storage::sizes;
use crate::synapse::Synapse;
use crate::synapse::inventory::RoomFacts;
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
    pub facts: Option<RoomFacts>,
    pub remote_history_bytes: Option<i64>,
}

pub fn report(synapse: &Synapse, max_rooms: usize, budget: Duration) -> Vec<Room> {
    let (deadline, dry_runs) = (Instant::now() + budget, DryRuns::new(synapse));
    let (measured, RoomSizes { by_room, unread, .. }) = (dry_runs.measured(), dry_runs.samples.rooms(synapse));
    let unread = unread.iter().map(|(table, why)| (table.as_str(), why.as_str()));
    let mut gaps = vec![sizes::left_out(measured.set_aside().chain(unread))];
    // People choose by this list what to exempt, so no budget may cut it short.
    let mut abandoned = HashMap::new();
    for report in dry_runs.run(|task| has_access(task, Access::Purge), None, Duration::MAX) {
        if report.dry_run.is_none() {
            gaps.push(format!("abandoned_since is left empty. {}", report.detail()));
        }
        abandoned.extend(dry_runs.estimate(&report).purged_rooms);
    }
    let mut by_room = by_room.clone();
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
    gaps.extend(fill("members", &mut rooms, |room| room.facts = synapse.room_facts(&room.id)));
    let budget = deadline.saturating_duration_since(Instant::now()) / 3;
    for report in dry_runs.run(|task| has_access(task, Access::PurgeHistory), None, budget) {
        let bytes = HashMap::<_, _>::from_iter(dry_runs.estimate(&report).bytes_by_room);
        let of_room = |room: &Room| counted(&report).map(|_| bytes.get(&room.id).copied().unwrap_or(0));
        rooms.iter_mut().for_each(|room| room.remote_history_bytes = of_room(room));
    }

    // Largest first, and no room may take more than a quarter of the time that is left.
    let mut hindrance = None;
    let mut count = |access, room: &str, until: Instant| {
        let budget = until.checked_duration_since(Instant::now())? / 4;
        let report = dry_runs.run(|task| task.spec().per_room && has_access(task, access), Some(room), budget).pop()?;
        if report.status >= Status::Refused && access == Access::Prune {
            hindrance.get_or_insert(format!("prunable_rows is left empty where the count failed. {}", report.detail()));
        }
        Some((counted(&report)?.max(0), contract::task(report.task).tables_with(&[access])))
    };
    let halfway = deadline - deadline.saturating_duration_since(Instant::now()) / 2;
    for room in &mut rooms {
        let Some((mut rows, tables)) = count(Access::Prune, &room.id, halfway) else { continue };
        // A search by room starts from its groups. Without any, all its rows are left over.
        if rows == 0 && attempt(|| synapse.is_room_gone(&room.id)).unwrap_or(false) {
            rows = room.size.state_rows;
        }
        (room.prunable_rows, room.prunable_bytes) =
            (Some(rows), Some(sizes::bytes_of_rows(&measured.sizes, &tables, rows)));
    }
    for room in &mut rooms {
        let saved = count(Access::Compress, &room.id, deadline);
        room.compressible_bytes = saved.map(|(rows, tables)| sizes::bytes_of_rows(&measured.sizes, &tables, rows));
    }
    let gaps = words::sentences(gaps.into_iter().chain(hindrance));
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
