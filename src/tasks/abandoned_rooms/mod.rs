//! The task `abandoned_rooms`: has Synapse purge the rooms that every local user left long ago.
//!
//! We delete nothing. A row in `scheduled_tasks` asks Synapse to, and its scheduler polls it once a minute. Synapse
//! refuses a room with a joined user, but not one with an invite or a knock, so no request may stay pending:
//!
//! 1. [`search`] lists the rooms.
//! 2. [`submit`] locks the scheduler's table, and writes nothing until the scheduler is waiting for that lock. It
//!    then checks the room again and commits the request, which the scheduler's next statement reads. So a stopped
//!    Synapse, a cancel or a crash leaves no request behind.
//! 3. [`watch`] follows the request to its end, and withdraws it if Synapse does not start on it.
//!
//! The race that remains: an invite or a knock that begins between our check and Synapse's taking of the room's lock,
//! three short transactions later, is purged with the room.

mod requests;
mod search;
mod submit;
mod task;
mod watch;

use crate::contract::{self, Access, Run, Spec, Subject, TableUse, Task};
use crate::outcome::Finding;
use crate::storage::Samples;
use crate::synapse::inventory::EVENTS;
use crate::synapse::{Store, Synapse, purges};

const NAME: &str = "abandoned_rooms";

pub struct AbandonedRooms;

impl Task for AbandonedRooms {
    fn spec(&self) -> Spec {
        Spec { on_by_default: false, per_room: true, has_upkeep: true, ..Spec::new(NAME, Subject::Store(Store::Main)) }
    }

    fn tables(&self) -> Vec<TableUse> {
        let access = |table| if table == EVENTS { Access::Purge } else { Access::Read };
        purges::NEEDS.map(|(table, index)| TableUse { table, access: access(table), index }).into()
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn findings(&self) -> Vec<Finding> {
        let Some(synapse) = Synapse::locate().ok().filter(|_| contract::task(NAME).is_on()) else { return Vec::new() };
        let finding = |mut rooms: Vec<_>| {
            search::measure(&synapse, &Samples::default(), &mut rooms);
            let totals = search::Totals::of(&rooms);
            Finding::ok(NAME, format!("The task {NAME} is on, and has {totals} to purge for good."))
        };
        vec![search::all(&synapse).map_or_else(|refusal| Finding::refused(NAME, refusal), finding)]
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<task::Purging>::default()
    }
}
