//! Takes the task through its cycle, one batch at a time.
//!
//! A SQL call always looks at every group. The worker looks at the new ones, and at all of them when [`Cycle`] says so.

mod checks;
mod stages;

use std::time::{Duration, Instant};

use super::cycle::{Counts, Cycle, OpenCycle, Stage};
use super::graph::GroupSet;
use super::ledger::Ledger;
use super::summary;
use crate::contract::{self, Batch, Mode, Next, Progress};
use crate::outcome::Outcome;
use crate::pg::Timestamp;
use crate::synapse::Synapse;
use crate::tasks::state_groups::room_health::RoomHealth;

/// In a long run, the preconditions are checked and the upkeep is done this often.
const CHECK_EVERY: Duration = Duration::from_secs(10);
/// Even with long rests between batches, the checks must not take most of the time.
const MIN_BATCHES_PER_CHECK: u32 = 20;

#[derive(Default)]
pub struct Removal {
    checked_at: Option<Instant>,
    batches_unchecked: u32,
    contents_checked: bool,
    /// The group from which to look for pins that no ledger records.
    next_unrecorded: Option<i64>,
    /// If set, the run is releasing its marks, and then ends with this outcome.
    refusal: Option<Outcome>,
    ledger_groups: Option<GroupSet>,
    audited: Option<GroupSet>,
    /// The last chunk that is due, and the grace period under which it is.
    due: Option<(Duration, Option<i64>)>,
    health: RoomHealth,
    room_ids: Option<Vec<i64>>,
}

/// One batch of a run.
struct Step<'a> {
    run: &'a mut Removal,
    batch: &'a Batch<'a>,
    synapse: &'a Synapse,
    ledger: Ledger,
    cycle: Cycle,
    rows_removed: i64,
}

/// What comes next, and sentences for the run's `detail`.
type StepResult = (Next, Vec<String>);

fn more(sentence: impl Into<String>) -> StepResult {
    (Next::More, vec![sentence.into()])
}

impl Removal {
    pub fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let (request, synapse) = (batch.request, batch.synapse()?);
        contract::check_isolation("isolation_check")?;
        let (stored, ledger) = (Cycle::load(request), Ledger { offline: request.offline });
        let mut step = Step { run: self, batch, synapse, ledger, cycle: stored.clone(), rows_removed: 0 };
        let (next, sentences) = step.advance()?;
        if step.cycle != stored {
            step.cycle.save(request);
        }
        let remaining = match (next, &request.room) {
            (Next::Done, _) if !batch.is_hindered() => Some(0),
            (_, None) if step.run.refusal.is_none() && step.cycle.pass.is_none() => {
                Some(summary::rows_of(batch, synapse, step.marked_groups()))
            }
            _ => None,
        };
        Ok(Progress { rows_removed: step.rows_removed, remaining, detail: summary::detail(batch, sentences), next })
    }
}

impl Step<'_> {
    fn marked_groups(&self) -> i64 {
        self.run.ledger_groups.as_ref().map_or_else(|| self.ledger.size(), GroupSet::len)
    }

    /// Skips stages that have nothing to do, so that an idle round is one batch and writes nothing.
    fn advance(&mut self) -> Result<StepResult, Outcome> {
        if self.run.refusal.is_some() {
            return Ok(self.release_and_stop());
        }
        let prunes = self.batch.request.mode == Mode::Prune;
        if prunes && self.cycle.open.is_none() {
            let open =
                OpenCycle { began: Timestamp::now(), stage: Stage::Find, full: false, counts: Counts::default() };
            self.cycle.open = Some(open);
        }
        self.run.batches_unchecked += 1;
        let has_worked = self.run.batches_unchecked >= MIN_BATCHES_PER_CHECK;
        if self.run.checked_at.is_none_or(|at| has_worked && at.elapsed() > CHECK_EVERY) {
            if let Some(report) = self.run_checks_and_upkeep()? {
                return Ok(report);
            }
            (self.run.checked_at, self.run.contents_checked) = (Some(Instant::now()), false);
            self.run.batches_unchecked = 0;
        }
        match self.cycle.open.as_ref().map(|open| open.stage).filter(|_| prunes) {
            None => Ok((Next::Done, Vec::new())),
            Some(Stage::Find) => self.find(),
            Some(Stage::Audit { through, cursor, cost }) => self.audit(through, cursor, cost),
            Some(Stage::Sweep { through, cursor }) => self.sweep(through, cursor),
        }
    }
}
