//! The task `reclaim`: gives the space of deleted rows back to the file system, with no second copy of a table.
//!
//! A run estimates by sampling what each table and index could lose, then works through a list of jobs:
//! [`shrink`] moves a table's last rows forward and has vacuum cut off the end; [`rebuild`] replaces an index.
//! Vacuum and reindex cannot run in a transaction, so each is a [`command`] for a second process. The files themselves
//! are the record of progress: a run that is cut short is taken up by the next from a new survey.

mod back_off;
mod cache;
mod choice;
mod command;
mod forecast;
mod horizon;
mod job;
mod leftovers;
mod long_values;
mod mover;
mod orphans;
mod plan;
mod rebuild;
mod retries;
mod run;
mod shrink;
mod vacuum_full;

use crate::contract::{Run, Shrinker, Spec, Subject, TableUse, Task, Timing};
use crate::outcome::Finding;
use crate::storage::space;
use crate::synapse::Synapse;

const NAME: &str = "reclaim";

pub struct Reclaim;

impl Task for Reclaim {
    fn spec(&self) -> Spec {
        Spec { timing: Timing::AfterBacklog, frees_much: true, has_upkeep: true, ..Spec::new(NAME, Subject::AllTables) }
    }

    fn tables(&self) -> Vec<TableUse> {
        Vec::new()
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some("dead space")
    }

    fn findings(&self) -> Vec<Finding> {
        let unknown = Synapse::locate().ok().and_then(|synapse| choice::unknown_tables(&synapse));
        let warning =
            |sentence| Finding::warning("reclaim_tables", sentence, "Give names, * or -name, with commas between.");
        [space::finding(), horizon::finding()].into_iter().chain(unknown.map(warning)).collect()
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<run::Jobs>::default()
    }

    fn as_shrinker(&self) -> Option<&dyn Shrinker> {
        Some(self)
    }
}
