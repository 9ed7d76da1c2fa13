//! The background worker.
//!
//! The launcher is connected to no database and lives as long as the server. For each database that is due it starts
//! a worker, which does a round and exits. So nothing of ours is connected between rounds, no memory builds up, and
//! settings given with ALTER DATABASE are read afresh. They talk through [`crate::pg::shared_status`].

mod launcher;
mod permit;
mod rest;
mod round;
pub mod state;

use std::time::Duration;

use crate::pg::{Oid, bgworker, shared_status};

const RESTART_LAUNCHER_AFTER: Duration = Duration::from_secs(5);

bgworker::entry_point!(synapse_prune_launcher, launcher::main);
bgworker::entry_point!(synapse_prune_worker, round::main);

pub fn register() {
    shared_status::request();
    let launcher = bgworker::describe("synapse_prune launcher", "synapse_prune_launcher", Oid::INVALID);
    bgworker::register_with_postmaster(launcher, RESTART_LAUNCHER_AFTER);
}
