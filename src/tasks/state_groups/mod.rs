//! The task `state_groups`: removes groups that no event needs, directly or through a chain of deltas.
//!
//! It works in cycles, whose place is kept in the database ([`cycle`]):
//!
//! 1. [`find`] walks the ids downwards. Each dead group gets a mark in Synapse's table of pending deletions, a pin
//!    that keeps Synapse's own deleter away, and an entry in our [`ledger`]. Synapse changes the mark of a group
//!    that it takes up again.
//! 2. Once the grace period is over and Synapse has stored an event since, [`crate::synapse::audit`] reads the references without
//!    their indexes.
//! 3. [`sweep`] locks each group and its mark without waiting, checks both again in a new snapshot, and moves
//!    it into the [`quarantine`].
//!
//! Each of Synapse's steps locks the group's row or writes the mark's. If it is first, we skip the group or see the
//! change; if we are, it retries and finds the group gone before it has written a reference. One race remains: a
//! rejected event whose context is older than the grace period. [`restore`] answers that. Groups that a writer without
//! that handshake may use are left alone: see [`other_writers`].
//!
//! The decisions are in [`graph`], which needs no server.

mod cycle;
mod dry_run;
mod find;
mod graph;
mod ledger;
mod other_writers;
mod quarantine;
pub mod restore;
mod room_health;
mod run;
#[cfg(test)]
mod simulation;
mod summary;
mod sweep;
mod unrestorable;
mod upkeep;

use std::time::Duration;

use crate::contract::{Batch, Progress, Run, Spec, Subject};
use crate::outcome::{Finding, Outcome};
use crate::pg::{Timestamp, transaction};
use crate::synapse::{Store, Synapse, preconditions};
use crate::{settings, words};

pub const NAME: &str = "state_groups";
pub const TASKS: &[Spec] = &[Spec {
    per_room: true,
    has_upkeep: true,
    ..Spec::new(NAME, Subject::Store(Store::State), |_| Box::<StateGroups>::default())
}];

/// What Synapse's own deleter allows for work in flight.
const SHORTEST_SAFE_GRACE: Duration = Duration::from_secs(600);

#[derive(Default)]
struct StateGroups {
    real: run::Removal,
    dry: dry_run::Count,
}

impl Run for StateGroups {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        if batch.request.is_dry_run() {
            return self.dry.step(batch);
        }
        batch.synapse()?.state().writing(|| self.real.step(batch))
    }
}

pub fn findings() -> Vec<Finding> {
    let fine = || Finding::ok("state_grace", "The grace period covers Synapse's work in flight.");
    vec![short_grace().unwrap_or_else(fine)]
}

fn short_grace() -> Option<Finding> {
    let grace = settings::STATE_GRACE.duration();
    (grace < SHORTEST_SAFE_GRACE).then(|| {
        Finding::warning(
            "state_grace",
            format!(
                "synapse_prune.state_grace is {}, which may not cover an event that Synapse is still working on.",
                words::duration(grace)
            ),
            "Keep it at 10min or more, except in tests.",
        )
    })
}

/// Pins the groups that an earlier release has marked, all in the caller's transaction.
pub fn pin_marked_groups() -> Result<(), Outcome> {
    if (ledger::Ledger { offline: false }).size() == 0 {
        return Ok(());
    }
    transaction::attempt(|| {
        let synapse = Synapse::locate()?;
        preconditions::check_marks(&synapse)?;
        synapse.state().writing(|| while transaction::in_scratch_memory(|| ledger::pin_next(&synapse)).is_some() {});
        Ok(())
    })
}

/// The share of the state rows whose groups were marked so lately that they are about to go, by a sample.
pub fn share_about_to_go(synapse: &Synapse) -> f64 {
    const SAMPLED_ROWS: i64 = 200;
    let ledger = ledger::Ledger { offline: false };
    if ledger.size() == 0 || ledger.due(synapse).1.is_none_or(|pending| pending.all_due < Timestamp::now()) {
        return 0.0;
    }
    let (marked, sample) = (ledger.members(i64::MAX), synapse.state().sample_rows(SAMPLED_ROWS));
    sample.iter().filter(|(group, _)| marked.contains(*group)).count() as f64 / sample.len().max(1) as f64
}

/// Tells the worker that old groups have become garbage.
pub fn search_again() {
    cycle::Cycle::require_full_passes();
}
