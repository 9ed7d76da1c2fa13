//! Follows a request to its end.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::requests::Request;
use crate::pg::{DAY, Timestamp, hooks, transaction};
use crate::synapse::purges::{Purges, TaskStatus};
use crate::synapse::room_locks::RoomLock;

/// The scheduler was reading when we made the request, so it needs far less than this to start.
const TIME_TO_START: Duration = Duration::from_secs(5);
const FORGOTTEN: &str = "it no longer knows whether the purge succeeded";

pub enum Stage {
    /// We hold a lock on the room.
    Locked,
    /// Synapse has yet to take the room's lock.
    Starting,
    Purging,
    Purged,
    Failed(String),
    /// Withdrawn just now, because Synapse is not running it.
    NotStarted,
    /// Withdrawn, or ended with no record of the result.
    Ended,
    /// The same, so long ago that our record can go.
    Expired,
}

#[derive(Default)]
pub struct Watch {
    /// Since when each active task has been without its lock.
    idle_since: HashMap<String, Instant>,
}

impl Watch {
    pub fn check(&mut self, purges: &Purges, request: &Request, is_unwanted: impl Fn(&Request) -> bool) -> Stage {
        let status = purges.status(&request.id);
        let is_late = Timestamp::now().since(request.made_at) > TIME_TO_START;
        let is_unwanted = status == TaskStatus::Scheduled && is_unwanted(request);
        let is_under_way = matches!(status, TaskStatus::Scheduled | TaskStatus::Active) && !is_late && !is_unwanted;
        if keep_locks(purges, request, is_under_way) {
            return Stage::Locked;
        }
        let is_purged = || !purges.unknown(std::slice::from_ref(&request.room)).is_empty();
        match status {
            TaskStatus::Scheduled if is_under_way || !withdraw(purges, request, &status) => Stage::Starting,
            TaskStatus::Scheduled if is_unwanted => Stage::Ended,
            TaskStatus::Scheduled => Stage::NotStarted,
            TaskStatus::Active if purges.is_locked(&request.room) => {
                self.idle_since.remove(&request.id);
                Stage::Purging
            }
            // Synapse was stopped midway, and would start again without any check of ours.
            TaskStatus::Active => {
                let since = self.idle_since.entry(request.id.clone()).or_insert_with(Instant::now);
                if since.elapsed() > TIME_TO_START && withdraw(purges, request, &status) {
                    return Stage::NotStarted;
                }
                Stage::Starting
            }
            TaskStatus::Failed(error) if !request.is_withdrawn => {
                request.record_failed(&error);
                Stage::Failed(error)
            }
            TaskStatus::Complete => purged(request),
            TaskStatus::Forgotten if is_purged() => purged(request),
            TaskStatus::Forgotten if request.is_of_history && !request.is_withdrawn => {
                request.record_failed(FORGOTTEN);
                Stage::Failed(FORGOTTEN.into())
            }
            // The record of a withdrawn request stays a day, in case Synapse had read it and goes ahead.
            TaskStatus::Failed(_) | TaskStatus::Forgotten if Timestamp::now().since(request.made_at) > DAY => {
                Stage::Expired
            }
            TaskStatus::Failed(_) | TaskStatus::Forgotten => Stage::Ended,
        }
    }
}

/// Gives up our locks on the room as soon as that is safe or they are of no use. Returns whether to look again at once.
fn keep_locks(purges: &Purges, request: &Request, is_under_way: bool) -> bool {
    let Request { id, room, .. } = request;
    if !purges.holds(RoomLock::NewEvents, room, id) {
        return false;
    }
    if is_under_way && purges.holds(RoomLock::Pagination, room, id) {
        // A purge of history does not keep events out, so we do that until it has its snapshot.
        let wanted = if request.is_of_history { &[RoomLock::Pagination][..] } else { &RoomLock::BOTH };
        // Until we commit or roll back, whoever asks for the locks waits for us, and so can be seen.
        transaction::unless_contended(|| {
            purges.unlock_room(wanted, room, id);
            super::await_waiter(Duration::ZERO, || purges.waiter_for_room())
        });
        return true;
    }
    if is_under_way && !purges.has_history_purge_begun(room) {
        return true;
    }
    purges.unlock_room(&RoomLock::BOTH, room, id);
    false
}

fn purged(request: &Request) -> Stage {
    request.record_purged();
    Stage::Purged
}

fn withdraw(purges: &Purges, request: &Request, seen: &TaskStatus) -> bool {
    if !hooks::guard("withdraw_purge") {
        return true;
    }
    let is_withdrawn = purges.withdraw(&request.id, seen);
    if is_withdrawn {
        request.record_withdrawn();
    }
    is_withdrawn
}
