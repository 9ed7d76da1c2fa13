//! The task `abandoned_rooms`: has Synapse purge the rooms that every local user left long ago.
//!
//! We delete nothing. A row in `scheduled_tasks` asks Synapse to, and its scheduler looks there once a minute. Synapse
//! refuses a room with a joined user, but not one with an invite or a knock, so a request must never lie waiting:
//!
//! 1. [`search`] lists the rooms.
//! 2. [`handover`] locks the scheduler's table, and writes nothing until the scheduler is waiting for that lock. It
//!    then checks the room again and commits the request, which the scheduler's next statement reads. So a stopped
//!    Synapse, a cancel or a crash leaves no request behind.
//! 3. [`watch`] follows the request to its end, and withdraws it if Synapse does not start on it.
//!
//! The race that remains: an invite or a knock that begins between our check and Synapse's taking of the room's lock,
//! three short transactions later, is purged with the room.

mod handover;
mod requests;
pub mod search;
mod task;
mod watch;

use crate::contract::{Spec, Subject};
use crate::outcome::{Finding, Outcome};
use crate::synapse::{Store, Synapse};

pub const NAME: &str = "abandoned_rooms";

pub const TASKS: &[Spec] = &[Spec {
    on_by_default: false,
    per_room: true,
    has_upkeep: true,
    ..Spec::new(NAME, Subject::Store(Store::Main), |_| Box::<task::AbandonedRooms>::default())
}];

/// What the task would purge now, whether it is on or not.
pub fn estimate(synapse: &Synapse) -> Result<search::Totals, Outcome> {
    let mut rooms = search::all(synapse)?;
    search::measure(synapse, &mut rooms);
    Ok(search::Totals::of(&rooms))
}

/// This module's row of `prune_check()`.
pub fn findings() -> Option<Finding> {
    let synapse = Synapse::locate().ok().filter(|_| crate::contract::is_on(NAME))?;
    Some(match estimate(&synapse) {
        Ok(totals) => Finding::ok(NAME, format!("The task {NAME} is on, and has {totals} to purge for good.")),
        Err(refusal) => Finding::refused(NAME, refusal),
    })
}
