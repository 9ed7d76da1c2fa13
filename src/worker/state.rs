//! The worker of this database, as a SQL call sees it.

use std::sync::atomic::Ordering::SeqCst;

use crate::outcome::{Outcome, reasons};
use crate::pg::shared_status::{self, Phase};
use crate::pg::{Timestamp, bgworker, server, transaction};
use crate::settings;

pub struct WorkerState {
    pub last_round: Option<Timestamp>,
    pub next_round: Option<Timestamp>,
    /// Why it is not at work here.
    pub problem: Option<Outcome>,
}

pub fn current() -> WorkerState {
    let launcher = shared_status::attach_if_in_use();
    let entry = shared_status::read(server::database());
    let phase = entry.map(|entry| entry.phase);
    let is_registered = launcher.is_some_and(|launcher| launcher.is_registered.load(SeqCst));
    let problem = match phase {
        _ if launcher.is_none() => Some(reasons::worker_not_preloaded()),
        _ if server::is_standby() => Some(reasons::worker_on_standby()),
        _ if !settings::ENABLED.get() => Some(reasons::worker_paused()),
        _ if !is_registered => Some(reasons::worker_not_started(bgworker::slots() + 1)),
        None => Some(reasons::worker_elsewhere()),
        Some(Phase::NoSlot) => Some(reasons::no_worker_slot(bgworker::slots() + 1)),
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

/// Asks for a round in this database as soon as this transaction has committed.
pub fn wake_after_commit() {
    if shared_status::attach_if_in_use().is_some() {
        transaction::after_commit(|| {
            shared_status::update(server::database(), |entry| entry.next_round = Timestamp::default())
        });
    }
}
