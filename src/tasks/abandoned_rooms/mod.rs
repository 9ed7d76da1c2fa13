//! The task `abandoned_rooms`: has Synapse purge the rooms that every local user left long ago.
//!
//! Synapse refuses a room with a joined user, but not one with an invite or a knock. So [`search`] checks those too,
//! and once more as [`super::common::purging`] makes the request.

mod search;
mod task;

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
