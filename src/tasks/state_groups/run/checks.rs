//! The checks and the upkeep that a run repeats between batches, and how it stops after a refusal.

use super::{Step, StepResult, more};
use crate::contract::{Mode, Next};
use crate::outcome::Outcome;
use crate::synapse::{audit, preconditions};
use crate::tasks::state_groups::cycle::Cycle;
use crate::tasks::state_groups::ledger::{self, Ledger, Release};
use crate::tasks::state_groups::upkeep;

impl Step<'_> {
    /// `Some` if this used up the batch, or if the run must end.
    pub(super) fn run_checks_and_upkeep(&mut self) -> Result<Option<StepResult>, Outcome> {
        let (batch, synapse, request) = (self.batch, self.synapse, self.batch.request);
        if let Err(refusal) = preconditions::check_schema(synapse).and_then(|()| preconditions::check_writable(synapse))
        {
            if preconditions::check_marks(synapse).is_err() {
                return Err(refusal);
            }
            return Ok(Some(self.refuse(refusal)));
        }
        let all_since = self.cycle.open.as_ref().filter(|_| !request.by_worker()).map(|open| open.began);
        if upkeep::check_quarantine(batch, synapse, all_since) {
            return Ok(Some(more("Checking the quarantine.")));
        }
        if let Some(advanced) = self.pin_or_release_marks() {
            return Ok(Some(advanced));
        }
        ledger::start_missing_grace_periods();
        match self.cycle.alarm.take().filter(|hidden| hidden.is_still_hidden(synapse)) {
            Some(hidden) => Ok(Some(self.refuse_for_hidden_row(hidden))),
            None => Ok(None),
        }
    }

    fn pin_or_release_marks(&mut self) -> Option<StepResult> {
        let which = if self.batch.request.mode == Mode::StandDown { Release::SwitchedOff } else { Release::Stale };
        if upkeep::pin(self.batch, self.synapse) {
            return Some(more("Pinning the marked state groups."));
        }
        self.release(which).then(|| more("Taking back old marks."))
    }

    fn release(&mut self, which: Release) -> bool {
        let next_unrecorded = self.run.next_unrecorded.get_or_insert(i64::MIN);
        let released = upkeep::release(self.batch, self.synapse, which)
            || upkeep::release_unrecorded(self.batch, self.synapse, next_unrecorded);
        if released {
            Cycle::require_full_passes();
            self.cycle.needs_full_pass = true;
            (self.run.ledger_groups, self.run.audited) = (None, None);
        }
        released
    }

    /// Our pins would keep Synapse from deleting those groups after a purge, so we release them before we stop.
    pub(super) fn release_and_stop(&mut self) -> StepResult {
        self.batch.report(self.run.refusal.clone().expect("set by the caller"));
        self.cycle.open = None;
        if upkeep::pin(self.batch, self.synapse) {
            return (Next::More, Vec::new());
        }
        let is_over =
            !self.release(Release::All) || (Ledger { offline: true }.size() == 0 && !self.release(Release::All));
        (if is_over { Next::Done } else { Next::More }, Vec::new())
    }

    fn refuse(&mut self, refusal: Outcome) -> StepResult {
        self.run.refusal = Some(refusal);
        self.release_and_stop()
    }

    pub(super) fn refuse_for_hidden_row(&mut self, hidden: audit::HiddenRow) -> StepResult {
        self.cycle.alarm = Some(hidden);
        self.refuse(hidden.outcome(self.synapse))
    }

    /// Called before marking and sweeping. `Some` if the run must end.
    pub(super) fn check_contents(&mut self) -> Option<StepResult> {
        if std::mem::replace(&mut self.run.contents_checked, true) {
            return None;
        }
        preconditions::check_contents(self.synapse).err().map(|refusal| self.refuse(refusal))
    }
}
