//! What a run repeats between its stages: the refusals and the upkeep. And how it leaves when it must not go on.

use super::{Advanced, Step, more};
use crate::outcome::Outcome;
use crate::pg::{hooks, transaction};
use crate::synapse::{audit, preconditions};
use crate::tasks::state_groups::cycle::Cycle;
use crate::tasks::state_groups::ledger::{self, Ledger, Release};
use crate::tasks::state_groups::{leases, upkeep};
use crate::tasks::{Mode, Next};

impl Step<'_> {
    /// `Some` if that took the batch, or if the run must end.
    pub(super) fn check_and_tend(&mut self) -> Result<Option<Advanced>, Outcome> {
        let (batch, synapse, request) = (self.batch, self.synapse, self.batch.request);
        let check = || preconditions::check_schema(synapse).and_then(|()| preconditions::check_writable(synapse));
        let checked = match synapse.is_split() {
            true => transaction::catching(check),
            false => Ok(check()),
        };
        let checked = match checked {
            Ok(checked) => checked,
            Err(error) => return self.tend_without_main_database().map(Some).ok_or_else(|| error.into()),
        };
        if let Err(refusal) = checked {
            // Without a usable table of marks, their leases are left to run out.
            if !preconditions::can_release_marks(synapse) {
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
        if self.release(if self.batch.request.mode == Mode::StandDown { Release::SwitchedOff } else { Release::Stale })
        {
            return Some(more("Taking back old marks."));
        }
        if upkeep::renew_leases(self.batch, self.synapse) {
            self.run.members = None;
            return Some(more("Keeping Synapse from removing the marked state groups itself."));
        }
        None
    }

    /// Synapse's deleter would take our marks while the link is down, and they need no link.
    fn tend_without_main_database(&mut self) -> Option<Advanced> {
        if !preconditions::can_release_marks(self.synapse) || !hooks::guard("marks_without_link") {
            return None;
        }
        let tended = self.tend_marks();
        if tended.is_some() || std::mem::replace(&mut self.run.has_looked_for_bumps, true) {
            return tended;
        }
        leases::restore_after_bumps(self.synapse)
            .then(|| more("Keeping Synapse from removing the marked state groups itself."))
    }

    fn release(&mut self, which: Release) -> bool {
        let released = upkeep::release(self.batch, self.synapse, which);
        if released {
            Cycle::require_full_passes();
            self.cycle.needs_full_pass = true;
            (self.run.members, self.run.audited) = (None, None);
        }
        released
    }

    /// Synapse's deleter would act on our marks once their leases ran out, so we take them back before we stop.
    pub(super) fn leave(&mut self) -> Advanced {
        self.batch.report(self.run.leaving.clone().expect("set by the caller"));
        self.cycle.open = None;
        let is_over = !self.release(Release::All) || Ledger { offline: true }.size() == 0;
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
