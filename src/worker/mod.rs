//! The background worker.
//!
//! The launcher is connected to no database and lives as long as the server. For each database that is due it starts
//! a worker, which does a round and exits. So nothing of ours is connected between rounds, no memory builds up, and
//! settings given with ALTER DATABASE are read afresh. They talk through [`crate::pg::shared_status`]. With no slot for a
//! worker, the [`launcher`] does its part.

mod launcher;
mod permit;
mod round;
pub mod state;

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::bgworkers::BackgroundWorkerBuilder;

use crate::outcome::{Outcome, reasons};
use crate::pg::bgworker::{self, Child};
use crate::pg::{Oid, server, shared_status};

bgworker::entry_point!(synapse_prune_launcher, launcher::main);
bgworker::entry_point!(synapse_prune_worker, round::main);

/// It is restarted at once; after a failure it sleeps by itself.
fn launcher() -> BackgroundWorkerBuilder {
    let launcher = bgworker::describe("synapse_prune launcher", "synapse_prune_launcher", Oid::INVALID);
    launcher.set_restart_time(Some(Duration::ZERO))
}

/// While preloading.
pub fn register() {
    shared_status::request();
    launcher().load();
}

/// Starts the launcher in a running server. Returns false if it is there already.
pub fn start() -> Result<bool, Outcome> {
    if server::is_standby() {
        return Err(reasons::worker_on_standby());
    }
    let shared = shared_status::attach();
    if shared.is_registered.swap(true, SeqCst) {
        return Ok(false);
    }
    let Some(child) = Child::start(launcher()) else {
        shared.is_registered.store(false, SeqCst);
        return Err(reasons::no_worker_slot(bgworker::slots() + 1));
    };
    child.detach();
    Ok(true)
}
