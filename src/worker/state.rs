//! The worker of this database, as a SQL call sees it.

use crate::pg::board::{self, Phase};
use crate::pg::{Moment, server};
use crate::settings;
use crate::synapse::Refusal;

pub struct WorkerState {
    pub last_round: Option<Moment>,
    pub next_round: Option<Moment>,
    /// Why it is not at work here.
    pub problem: Option<Refusal>,
}

pub fn current() -> WorkerState {
    let entry = board::read(server::database());
    let phase = entry.map(|entry| entry.phase);
    let problem = match phase {
        _ if !board::is_preloaded() => Some((
            "The background worker is not preloaded",
            "Add synapse_prune to shared_preload_libraries and restart PostgreSQL, or CALL prune_all() regularly.",
        )),
        _ if server::is_standby() => {
            Some(("This server is a standby, so the background worker is idle", "It takes over on promotion."))
        }
        _ if !settings::ENABLED.get() => {
            Some(("The background worker is paused", "Set synapse_prune.enabled = on and reload."))
        }
        _ if !launcher_runs() => Some((
            "The background worker's launcher is not running",
            "See the server's log. If it lacks a slot, raise max_worker_processes and restart PostgreSQL.",
        )),
        None => Some((
            "The background worker does not serve this database",
            "Add the database to synapse_prune.databases, or leave that empty. Templates are never served.",
        )),
        Some(Phase::NoSlot) => {
            Some(("No background worker slot is free", "Raise max_worker_processes and restart PostgreSQL."))
        }
        Some(Phase::Crashed) => Some(("The background worker's last round ended early", "See the server's log.")),
        Some(Phase::NeedsUpdate) => Some((
            "The background worker waits, because the library and the extension differ in version",
            "Run ALTER EXTENSION synapse_prune UPDATE.",
        )),
        Some(Phase::Working | Phase::Resting | Phase::NotInstalled | Phase::Paused) => None,
    };
    let comes_back = problem.is_none() || matches!(phase, Some(Phase::NoSlot | Phase::Crashed));
    WorkerState {
        last_round: entry.and_then(|entry| entry.last_round),
        next_round: entry.filter(|_| comes_back).map(|entry| entry.next_round.max(Moment::now())),
        problem: problem.map(|(cause, remedy)| Refusal::new(cause, remedy)),
    }
}

fn launcher_runs() -> bool {
    crate::pg::Sql::private()
        .one("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'synapse_prune launcher')", &[])
}

/// Asks for a round in this database at once.
pub fn wake() {
    board::update(server::database(), |entry| entry.next_round = Moment::default());
}
