//! The rows of `prune_plan()`, `prune_report()` and `prune_rooms()`.

pub mod plan;
pub mod rooms;
pub mod tables;

use std::time::Instant;

use crate::contract::{self, Mode, Request};
use crate::engine::Report;
use crate::engine::drivers::{self, Choice};
use crate::outcome::Status;
use crate::pg::server;
use crate::pg::transaction::Commits;

/// Dry runs of these tasks, whether they are on or not.
fn dry_run(names: &[&str], room: Option<&str>, deadline: Instant) -> Vec<Report> {
    let specs = contract::specs().filter(|spec| names.contains(&spec.name));
    let choices: Vec<_> = specs.map(|spec| Choice { spec, on: true }).collect();
    let (room, caller) = (room.map(str::to_owned), server::current_role());
    let request = Request {
        mode: Mode::DryRun,
        commits: Commits::Caller,
        offline: false,
        room,
        runs_to_its_end: false,
        is_only_task: false,
        caller,
    };
    drivers::within_budget(&choices, &request, deadline.saturating_duration_since(Instant::now()))
}

/// The rows that a dry run would remove, if it could tell.
fn counted(run: &Report) -> Option<i64> {
    match run.status {
        Status::Done | Status::Waiting => Some(run.rows_removed),
        Status::More => run.remaining.map(|_| run.rows_removed),
        Status::Off | Status::Refused | Status::Failed => None,
    }
}
