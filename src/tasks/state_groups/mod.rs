//! The task `state_groups`: removes groups that no event needs, directly or through a chain of deltas.
//!
//! It works in cycles, and stores its progress in the database ([`cycle`]):
//!
//! 1. [`find`] walks the ids downwards. Each dead group gets a mark in Synapse's table of pending deletions, a pin
//!    that keeps Synapse's own deleter away, and an entry in our [`ledger`]. Synapse changes the mark of a group
//!    that it starts to use again.
//! 2. Once the grace period is over and Synapse has stored an event since, [`crate::synapse::audit`] reads the
//!    references without their indexes.
//! 3. [`sweep`] locks each group and its mark without waiting, checks both again in a new snapshot, and moves
//!    it into the [`quarantine`].
//!
//! Each of Synapse's steps locks the group's row or writes the mark's (the *handshake*). If Synapse is first, we skip
//! the group or see the change; if we are, it retries and finds the group gone before it has written a reference. One
//! race remains: a rejected event whose context is older than the grace period. [`restore`] then puts the group back.
//! Groups that a writer without the handshake may use are left alone: see [`other_writers`].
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

use crate::contract::{Access, Batch, Counted, Estimate, Progress, Run, Spec, Subject, TableUse, Task};
use crate::outcome::{Finding, Outcome};
use crate::pg::{Timestamp, transaction};
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::synapse::{Store, Synapse, preconditions};
use crate::{settings, words};

pub const NAME: &str = "state_groups";

/// What Synapse's own deleter allows for work in flight.
const MIN_SAFE_GRACE: Duration = Duration::from_secs(600);

/// Rates of `CALL prune_all()` in `make bench`, rounded down.
const ROWS_SEARCHED_PER_SECOND: f64 = 2e6;
const ROWS_REMOVED_PER_SECOND: f64 = 200e3;

pub struct StateGroups;

impl Task for StateGroups {
    fn spec(&self) -> Spec {
        let spec = Spec::new(NAME, Subject::Store(Store::State));
        Spec { frees_much: true, adds_rows: true, per_room: true, has_upkeep: true, ..spec }
    }

    fn tables(&self) -> Vec<TableUse> {
        let pruned = STATE_TABLES.map(|table| TableUse { table, access: Access::Prune, index: &[] });
        preconditions::NEEDS.iter().flat_map(TableUse::of).chain(pruned).collect()
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn findings(&self) -> Vec<Finding> {
        let fine = || Finding::ok("state_grace", "The grace period covers Synapse's work in flight.");
        vec![short_grace().unwrap_or_else(fine)]
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<RemovalOrCount>::default()
    }

    /// The share of state rows whose groups are in their grace period, estimated from a sample.
    fn share_about_to_go(&self, synapse: &Synapse, table: &str) -> f64 {
        const SAMPLED_ROWS: i64 = 200;
        let ledger = ledger::Ledger { offline: false };
        let is_in_grace = || ledger.due(synapse).1.is_some_and(|pending| pending.all_due >= Timestamp::now());
        if table != ROWS || ledger.size() == 0 || !is_in_grace() {
            return 0.0;
        }
        let (marked, sample) = (ledger.group_ids(i64::MAX), synapse.state().sample_rows(SAMPLED_ROWS));
        sample.iter().filter(|(group, _)| marked.contains(*group)).count() as f64 / sample.len().max(1) as f64
    }

    fn about_grace(&self) -> Option<String> {
        let grace = Some(settings::STATE_GRACE.duration()).filter(|grace| !grace.is_zero())?;
        Some(format!(
            "If there is unused room state, this call marks it, waits {}, and removes it. Synapse must store an event \
             meanwhile, so on a quiet server change the topic of any room.",
            words::duration(grace)
        ))
    }

    fn search_again(&self) {
        cycle::Cycle::require_full_passes();
    }
}

#[derive(Default)]
struct RemovalOrCount {
    removal: run::Removal,
    count: dry_run::Count,
}

impl Run for RemovalOrCount {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        if batch.request.is_dry_run() {
            return self.count.step(batch);
        }
        batch.synapse()?.state().writing(|| self.removal.step(batch))
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        let seconds = counted.live_rows() / ROWS_SEARCHED_PER_SECOND + counted.rows as f64 / ROWS_REMOVED_PER_SECOND;
        let grace = words::duration(settings::STATE_GRACE.duration());
        let note = format!("State that no event uses. It goes {grace} after it is marked.");
        let waiting = "Unused state stays until synapse_auto_compressor has gone over it, or its tables are dropped.";
        let obstacle =
            counted.synapse.state().has_outside_compressor_tables().then_some(("outside compressor", waiting));
        Estimate { obstacle, ..counted.estimate(seconds, note) }
    }
}

fn short_grace() -> Option<Finding> {
    let grace = settings::STATE_GRACE.duration();
    (grace < MIN_SAFE_GRACE).then(|| {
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
