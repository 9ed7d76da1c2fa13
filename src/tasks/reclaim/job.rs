//! What a run's jobs have in common.

use std::time::Duration;

use crate::contract::{Batch, Next};
use crate::outcome::Outcome;
use crate::synapse::Synapse;

pub const POLL: Step = Step::Again(Next::Poll(Duration::from_millis(20)));
pub const MORE: Step = Step::Again(Next::More);

/// Work on one table or index, a transaction at a time.
pub trait Job {
    /// After `Err` the table is set aside, and the run goes on with the others.
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome>;
    /// A sentence on what it is doing.
    fn activity(&self) -> String;
    /// Rather than one of its files.
    fn does_whole_table(&self) -> bool {
        false
    }
}

pub enum Step {
    Again(Next),
    Finished,
    /// It may succeed once other jobs have given space back.
    LacksRoom(Outcome),
}

pub struct Context<'a> {
    pub synapse: &'a Synapse,
    pub batch: &'a Batch<'a>,
    /// This run has already waited for an old snapshot, without success.
    pub met_old_snapshot: &'a mut bool,
    /// The same for a free worker slot.
    pub lacks_slot: &'a mut bool,
}

impl Context<'_> {
    /// How long to wait for others before giving up. The worker waits longer: no user is waiting for it, and it may
    /// have to repeat a vacuum.
    pub fn patience(&self) -> Duration {
        Duration::from_secs(if self.batch.request.by_worker() { 15 } else { 3 })
    }
}
