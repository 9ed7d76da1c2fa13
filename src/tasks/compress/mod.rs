//! The task `compress`: stores the same state in fewer rows.
//!
//! [`survey`] counts new groups, and [`queue`] says which room has most to gain. [`task`] takes that room a window at
//! a time: [`plan`] decides from what [`tables`] reads, and [`rewrite`] locks, checks, writes and verifies. A window
//! commits with the room's position, so any backend can go on from there. [`dry_run`] makes the same plans and writes
//! nothing. [`backfill`] records the groups that may get a base, and [`revisit`] those whose change queues their room
//! again.
//!
//! A group's state never changes, so what we read of it needs no lock. What can change is how it is stored and whether
//! it is still wanted; [`rewrite`] checks both under locks. One race remains: a delta that Synapse adds to an old group
//! while we move that group deeper can exceed `max_hops` until the room's next visit. That only slows reads.

mod backfill;
mod depths;
mod dry_run;
mod plan;
mod queue;
mod revisit;
mod rewrite;
mod sample;
mod survey;
mod tables;
mod task;
mod verify;

use crate::contract::{Access, Batch, Counted, Estimate, Progress, Run, Spec, Subject, TableUse, Task, Timing};
use crate::outcome::{Finding, Outcome, reasons};
use crate::pg::hooks;
use crate::synapse::groups::{GROUPS, ROWS};
use crate::synapse::{Store, Synapse, preconditions};
use crate::{settings, words};

const NAME: &str = "compress";
/// The rate of `CALL prune_all()` in `make bench`, rounded down.
const ROWS_PER_SECOND: f64 = 350e3;

pub struct Compress;

impl Task for Compress {
    fn spec(&self) -> Spec {
        let spec = Spec::new(NAME, Subject::Store(Store::State));
        Spec { timing: Timing::AfterBacklog, frees_much: true, adds_rows: true, per_room: true, ..spec }
    }

    fn tables(&self) -> Vec<TableUse> {
        let own = [
            TableUse { table: ROWS, access: Access::Compress, index: &[] },
            TableUse { table: GROUPS, access: Access::Write, index: &["room_id"] },
        ];
        preconditions::NEEDS.iter().flat_map(TableUse::of).chain(own).collect()
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        if let Some((rooms, room, problem)) = queue::problems() {
            findings.push(Finding::warning(
            "compress_rooms",
            format!("compress has left {} alone, such as {room}. {problem}.", words::count(rooms, "room")),
            "Nothing was changed there. It tries again as the room grows, or when you name the room in prune_now().",
        ));
        }
        if let Some(synapse) = Synapse::locate().ok().filter(|synapse| synapse.state().has_outside_compressor_tables())
        {
            findings.push(Finding::warning(
            "outside_compressor",
            "The tables of synapse_auto_compressor are here, so compress stays off, and unused state groups stay until \
             that tool has gone over them.",
            format!(
                "To move over, stop scheduling that tool, let any run of it finish, then as a superuser run DROP TABLE {}.",
                synapse.state().outside_compressor_tables().join(", ")
            ),
        ));
        }
        findings
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<CompressionOrCount>::default()
    }

    fn search_room_again(&self, room: &str) {
        queue::start_rooms_again(vec![room.to_owned()]);
    }

    /// Where synapse_auto_compressor has its tables, the task is off. Only someone who names it gets a refusal.
    fn done_by_another(&self, synapse: &Synapse) -> Option<&'static str> {
        let is_off = synapse.state().has_outside_compressor_tables() && !settings::tasks().names(NAME);
        is_off.then_some("Another tool does this job here. prune_check() says how to move over.")
    }
}

#[derive(Default)]
struct CompressionOrCount {
    compression: task::Compression,
    count: dry_run::Count,
    is_checked: bool,
}

impl Run for CompressionOrCount {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let synapse = batch.synapse()?;
        if !std::mem::replace(&mut self.is_checked, true) {
            preconditions::check_schema(synapse)?;
            preconditions::check_room_index(synapse)?;
        }
        if batch.request.is_dry_run() {
            return self.count.step(batch, synapse);
        }
        synapse.state().writing(|| self.compression.step(batch, synapse))
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        let option = (!adds_bases()).then_some(("compress_backfill", "Keeps fewer copies of old history."));
        Estimate { option, ..counted.estimate(counted.live_rows() / ROWS_PER_SECOND, "The same state in fewer rows.") }
    }
}

fn max_hops() -> usize {
    settings::MAX_HOPS.get() as usize
}

fn adds_bases() -> bool {
    settings::COMPRESS_BACKFILL.get()
}

/// synapse_auto_compressor takes no lock, so a group that both of us rewrote could end up with two parents.
fn check_no_other_compressor(synapse: &Synapse) -> Result<(), Outcome> {
    match synapse.state().has_outside_compressor_tables() && hooks::guard("two_compressors") {
        true => Err(reasons::two_compressors()),
        false => Ok(()),
    }
}
