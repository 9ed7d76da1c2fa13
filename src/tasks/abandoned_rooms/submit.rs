//! Inserts a request at the moment when Synapse's scheduler polls its table.

use std::time::{Duration, Instant};

use super::requests;
use super::search::{Criteria, Room};
use crate::pg::{hooks, server};
use crate::synapse::Synapse;
use crate::synapse::purges::{Purges, Waiter};

const MAX_LOCK_TIME: Duration = Duration::from_millis(250);
const POLL_EVERY: Duration = Duration::from_millis(10);
/// Synapse cleans up the table just as its scheduler polls, and either may reach the lock first.
const MAX_WAIT_OF_OTHERS: Duration = Duration::from_millis(30);

/// Takes the lock, and says whether the scheduler is waiting for it. The caller must commit promptly.
pub fn lock_and_await_scheduler(purges: &Purges) -> bool {
    if !hooks::guard("meet_scheduler") {
        return true;
    }
    purges.lock_scheduler();
    let mut deadline = Instant::now() + MAX_LOCK_TIME;
    loop {
        match purges.waiter() {
            Waiter::Scheduler => return true,
            Waiter::Other => deadline = deadline.min(Instant::now() + MAX_WAIT_OF_OTHERS),
            Waiter::Nobody => {}
        }
        if Instant::now() >= deadline {
            return false;
        }
        server::nap(POLL_EVERY);
    }
}

pub enum Submission {
    Requested,
    NoLongerAbandoned,
    RoomBusy,
}

pub fn request(synapse: &Synapse, purges: &Purges, criteria: &Criteria, room: &Room) -> Submission {
    let name = synapse.room_name(&room.id);
    // The locks first: an event that has released its lock is then seen by the second check.
    if purges.is_locked(&room.id) && hooks::guard("room_locks") {
        return Submission::RoomBusy;
    }
    if criteria.abandoned_since(purges, &room.id).is_none() && hooks::guard("room_recheck") {
        return Submission::NoLongerAbandoned;
    }
    requests::add(&purges.schedule(&room.id), room, name);
    Submission::Requested
}
