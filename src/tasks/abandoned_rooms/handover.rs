//! Makes a request at the moment when Synapse's scheduler looks for one.

use std::time::{Duration, Instant};

use super::requests;
use super::search::{Criteria, Room};
use crate::pg::{hooks, server};
use crate::synapse::Synapse;
use crate::synapse::purges::{Purges, Waiter};

/// One transaction holds the lock for this long at most.
const LONGEST_LOCK: Duration = Duration::from_millis(250);
const LOOK_EVERY: Duration = Duration::from_millis(10);
/// Synapse tidies the table just as its scheduler looks, and either may reach the lock first.
const KEEP_OTHERS_WAITING: Duration = Duration::from_millis(30);

/// Takes the lock, and says whether the scheduler has come to wait for it. The caller must commit promptly.
pub fn meet_scheduler(purges: &Purges) -> bool {
    if !hooks::guard("meet_scheduler") {
        return true;
    }
    purges.lock_scheduler();
    let mut deadline = Instant::now() + LONGEST_LOCK;
    loop {
        match purges.waiter() {
            Waiter::Scheduler => return true,
            Waiter::Other => deadline = deadline.min(Instant::now() + KEEP_OTHERS_WAITING),
            Waiter::Nobody => {}
        }
        if Instant::now() >= deadline {
            return false;
        }
        server::nap(LOOK_EVERY);
    }
}

pub enum Handover {
    Requested,
    NoLongerAbandoned,
    RoomBusy,
}

pub fn request(synapse: &Synapse, purges: &Purges, criteria: &Criteria, room: &Room) -> Handover {
    let name = synapse.room_name(&room.id);
    // The locks first: an event that has released its lock is then seen by the second check.
    if purges.is_locked(&room.id) && hooks::guard("room_locks") {
        return Handover::RoomBusy;
    }
    if criteria.abandoned_since(purges, &room.id).is_none() && hooks::guard("room_recheck") {
        return Handover::NoLongerAbandoned;
    }
    requests::add(&purges.schedule(&room.id), room, name);
    Handover::Requested
}
