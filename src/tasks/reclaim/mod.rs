//! The task `reclaim`: gives the space of deleted rows back to the file system, with no second copy of a table.
//!
//! A run estimates by sampling what each table and index could lose ([`survey`]), then works through a list of jobs:
//! [`shrink`] moves a table's last rows forward and has vacuum cut off the end; [`rebuild`] replaces an index.
//! Vacuum and reindex cannot run in a transaction, so each is a [`command`] for a second process. The files themselves
//! are the record of progress: a run that is cut short is taken up by the next from a new survey.

mod back_off;
mod cache;
pub mod choice;
mod command;
mod forecast;
mod horizon;
mod job;
mod leftovers;
mod long_values;
mod mover;
pub mod orphans;
mod plan;
mod rebuild;
mod retries;
mod run;
mod shrink;
mod vacuum_full;

pub use forecast::{after_removing, forecast, forecast_without};

use crate::contract::{Spec, Subject, Timing};
use crate::outcome::Finding;
use crate::storage::space;
use crate::synapse::Synapse;

pub const NAME: &str = "reclaim";

pub const TASKS: &[Spec] = &[Spec {
    timing: Timing::AfterBacklog,
    has_upkeep: true,
    ..Spec::new(NAME, Subject::AllTables, |_| Box::new(run::Reclaim::default()))
}];

/// This module's rows of `prune_check()`.
pub fn findings() -> Vec<Finding> {
    let mut findings = vec![space::finding(), horizon::finding()];
    if let Some(sentence) = Synapse::locate().ok().and_then(|synapse| choice::unknown_tables(&synapse)) {
        findings.push(Finding::warning("reclaim_tables", sentence, "Give names, * or -name, with commas between."));
    }
    findings
}
