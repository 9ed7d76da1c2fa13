//! The worker of this database, as a SQL call sees it.

use crate::outcome::{Outcome, reasons};
use crate::pg::shared_status::{self, Phase};
use crate::pg::{Timestamp, server};
use crate::settings;

pub struct WorkerState {
    pub last_round: Option<Timestamp>,
    pub next_round: Option<Timestamp>,
    /// Why it is not at work here.
    pub problem: Option<Outcome>,
}

pub fn current() -> WorkerState {
    let entry = shared_status::read(server::database());
    let phase = entry.map(|entry| entry.phase);
    let problem = match phase {
        _ if !shared_status::is_preloaded() => Some(reasons::worker_not_preloaded()),
        _ if server::is_standby() => Some(reasons::worker_on_standby()),
        _ if !settings::ENABLED.get() => Some(reasons::worker_paused()),
        _ if !launcher_runs() => Some(reasons::worker_not_started()),
        None => Some(reasons::worker_elsewhere()),
        Some(Phase::NoSlot) => Some(reasons::no_worker_slot()),
        Some(Phase::Crashed) => Some(reasons::worker_crashed()),
        Some(Phase::NeedsUpdate) => Some(reasons::worker_needs_update()),
        Some(Phase::ReadOnly) => Some(reasons::read_only_database()),
        Some(Phase::Working | Phase::Resting | Phase::NotInstalled | Phase::Paused) => None,
    };
    let comes_back = problem.is_none() || matches!(phase, Some(Phase::NoSlot | Phase::Crashed));
    WorkerState {
        last_round: entry.and_then(|entry| entry.last_round),
        next_round: entry.filter(|_| comes_back).map(|entry| entry.next_round.max(Timestamp::now())),
        problem,
    }
}

fn launcher_runs() -> bool {
    crate::pg::Sql::as_extension_owner()
        .one("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE backend_type = 'synapse_prune launcher')", &[])
}

/// Asks for a round in this database at once.
pub fn wake() {
    shared_status::update(server::database(), |entry| entry.next_round = Timestamp::default());
}
