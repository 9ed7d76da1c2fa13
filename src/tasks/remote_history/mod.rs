//! The task `remote_history`: has Synapse purge other servers' old messages, where those servers can show them again.
//!
//! [`choice`] says which rooms qualify, and [`cuts`] reads a room's events to find the depths at which it is safe to
//! cut. [`task`] has each cut made through [`super::common::purging`], and looks at the room's health afterwards.

mod choice;
mod cuts;
mod estimate;
mod task;

use crate::contract::{self, Access, Run, Spec, Subject, TableUse, Task};
use crate::outcome::Finding;
use crate::synapse::inventory::EVENTS;
use crate::synapse::{Store, history, purges};
use crate::{settings, words};

const NAME: &str = "remote_history";
const WHAT_IS_LOST: &str =
    "Search no longer finds them, and they come back only while another server has them. No undo.";

pub struct RemoteHistory;

impl Task for RemoteHistory {
    fn spec(&self) -> Spec {
        Spec { on_by_default: false, per_room: true, has_upkeep: true, ..Spec::new(NAME, Subject::Store(Store::Main)) }
    }

    fn tables(&self) -> Vec<TableUse> {
        let access = |table| match table {
            EVENTS => Access::PurgeHistory,
            history::GAPS => Access::Write,
            _ => Access::Read,
        };
        let needs = purges::NEEDS.into_iter().chain(history::NEEDS);
        needs.map(|(table, index)| TableUse { table, access: access(table), index }).collect()
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn findings(&self) -> Vec<Finding> {
        let age = words::duration(settings::REMOTE_HISTORY_AGE.duration());
        let detail = format!("The task {NAME} is on, and purges other servers' messages after {age}. {WHAT_IS_LOST}");
        Vec::from_iter(contract::task(NAME).is_on().then(|| Finding::ok(NAME, detail)))
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<task::Cutting>::default()
    }
}
