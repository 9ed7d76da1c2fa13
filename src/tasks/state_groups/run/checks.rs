//! What a run repeats between its stages: the refusals and the upkeep. And how it leaves when it must not go on.

use super::{Advanced, Step, more};
use crate::contract::{Mode, Next};
use crate::outcome::Outcome;
use crate::synapse::{audit, preconditions};
use crate::tasks::state_groups::cycle::Cycle;
use crate::tasks::state_groups::ledger::{self, Ledger, Release};
use crate::tasks::state_groups::upkeep;

impl Step<'_> {
    /// `Some` if that took the batch, or if the run must end.
    pub(super) fn check_and_tend(&mut self) -> Result<Option<Advanced>, Outcome> {
        let (batch, synapse, request) = (self.batch, self.synapse, self.batch.request);
        if let Err(refusal) = preconditions::check_schema(synapse).and_then(|()| preconditions::check_writable(synapse))
        {
            if preconditions::check_marks(synapse).is_err() {
                return Err(refusal);
            }
            return Ok(Some(self.refuse(refusal)));
        }
        let all_since = self.cycle.open.as_ref().filter(|_| !request.by_worker()).map(|open| open.began);
        if upkeep::tend_quarantine(batch, synapse, all_since) {
            return Ok(Some(more("Checking the quarantine.")));
        }
        if let Some(advanced) = self.tend_marks() {
            return Ok(Some(advanced));
        }
        ledger::stamp_strays();
        match self.cycle.alarm.take().filter(|hidden| hidden.is_still_hidden(synapse)) {
            Some(hidden) => Ok(Some(self.raise_alarm(hidden))),
            None => Ok(None),
        }
    }

    fn tend_marks(&mut self) -> Option<Advanced> {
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
            (self.run.members, self.run.audited) = (None, None);
        }
        released
    }

    /// Our pins would keep Synapse from deleting those groups after a purge, so we take them back before we stop.
    pub(super) fn leave(&mut self) -> Advanced {
        self.batch.report(self.run.leaving.clone().expect("set by the caller"));
        self.cycle.open = None;
        if upkeep::pin(self.batch, self.synapse) {
            return (Next::More, Vec::new());
        }
        let is_over =
            !self.release(Release::All) || (Ledger { offline: true }.size() == 0 && !self.release(Release::All));
        (if is_over { Next::Done } else { Next::More }, Vec::new())
    }

    fn refuse(&mut self, refusal: Outcome) -> Advanced {
        self.run.leaving = Some(refusal);
        self.leave()
    }

    pub(super) fn raise_alarm(&mut self, hidden: audit::HiddenRow) -> Advanced {
        self.cycle.alarm = Some(hidden);
        self.run.leaving = Some(hidden.outcome(self.synapse));
        self.leave()
    }

    /// Called before marking and sweeping. `Some` if the run must end.
    pub(super) fn check_contents(&mut self) -> Option<Advanced> {
        if std::mem::replace(&mut self.run.contents_checked, true) {
            return None;
        }
        preconditions::check_contents(self.synapse).err().map(|refusal| self.refuse(refusal))
    }
}
