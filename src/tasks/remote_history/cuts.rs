//! Reads a room's events from the least depth on, until one must stay, and divides those before it into steps.

use std::collections::{HashSet, VecDeque};

use super::choice::{self, Shared};
use crate::pg::{Timestamp, hooks};
use crate::synapse::history::{Event, History, Place};

/// Synapse purges a step in one transaction, with all its ids in memory.
const EVENTS_PER_STEP: i64 = 2000;
/// No step can divide a depth.
const MOST_EVENTS_OF_A_DEPTH: i64 = 20_000;
/// Stays below the forward extremities, so that opening a quiet room fetches nothing.
const DEPTHS_KEPT: i64 = 20;
/// A server that has missed some of our events fetches only this many before the one that it receives.
const MISSING_EVENTS_FETCHED: i64 = 10;

#[derive(Clone, Copy, Default)]
pub struct Taken {
    /// Those that are deleted.
    pub messages: i64,
    /// All that leave the timeline.
    pub events: i64,
    pub state_events: i64,
}

impl std::ops::AddAssign for Taken {
    fn add_assign(&mut self, more: Self) {
        self.messages += more.messages;
        self.events += more.events;
        self.state_events += more.state_events;
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cut {
    pub below_depth: i64,
    /// Beyond what the cut before it takes.
    pub taken: Taken,
}

/// The events since a local one that no other server is known to have. If they were sent while we were cut off, only we
/// have their state. The purge would remove that, and nobody could fetch them, or anything before them, again.
struct Unanswered {
    step_before: Cut,
    events: i64,
}

pub struct Cuts {
    pub shared: Shared,
    /// Of the room when the reading began.
    positions: (i64, i64),
    received_before: Timestamp,
    /// No cut is deeper.
    limit: i64,
    after: Place,
    /// The users who were joined at this depth, of the other servers that are in the room now.
    witnesses: HashSet<String>,
    /// The first that a local user has sent.
    local_message: Option<Place>,
    /// Before the first, a room that was made here has only its initial state.
    has_remote_event: bool,
    unanswered: Option<Unanswered>,
    /// The step that is being filled, and the events of the depth that is being read.
    step: Cut,
    at_depth: Taken,
    pub steps: VecDeque<Cut>,
    /// Once the reading has ended, the end of a sentence on why.
    pub stop: Option<&'static str>,
}

impl Cuts {
    pub fn begin(history: &History, room: &str, shared: Shared, received_before: Timestamp) -> Self {
        Self {
            shared,
            positions: history.positions(room),
            received_before,
            limit: depth_limit(history, room),
            after: (i64::MIN, i64::MIN),
            witnesses: HashSet::new(),
            local_message: None,
            has_remote_event: false,
            unanswered: None,
            step: Cut::default(),
            at_depth: Taken::default(),
            steps: VecDeque::new(),
            stop: None,
        }
    }

    /// Returns how many events it has read.
    pub fn read(&mut self, history: &History, room: &str, count: i64) -> i64 {
        let events = history.events_after(self.after, room, &self.shared.local_suffix, count);
        let end = ((events.len() as i64) < count).then_some("it has no later event");
        self.stop = events.iter().find_map(|event| self.add(event).err()).or(end);
        if self.stop.is_some() {
            if let Some(unanswered) = self.unanswered.take() {
                self.step = unanswered.step_before;
            }
            self.end_step();
        }
        if self.stop == Some(choice::HIDDEN) {
            self.steps.clear();
        }
        events.len() as i64
    }

    fn add(&mut self, event: &Event) -> Result<(), &'static str> {
        if event.place.0 > self.after.0 {
            self.step.below_depth = event.place.0.min(self.limit);
            self.step.taken += std::mem::take(&mut self.at_depth);
            if self.step.taken.events >= EVENTS_PER_STEP && self.unanswered.is_none() && hooks::guard("purge_in_steps")
            {
                self.end_step();
            }
        }
        self.after = event.place;
        match (&event.state_key, event.membership.as_deref()) {
            (Some(user), Some("join")) if self.shared.has_server_of(user) => _ = self.witnesses.insert(user.clone()),
            (Some(user), Some(_)) => _ = self.witnesses.remove(user),
            (None, _) if !event.is_deleted => _ = self.local_message.get_or_insert(event.place),
            _ => {}
        }
        let is_taken = event.is_deleted || !event.is_outlier;
        let is_young = event.received_at.is_none_or(|at| at >= self.received_before);
        if event.place.0 >= self.limit {
            return Err("the rest lies near or above one of its forward extremities");
        } else if event.json.as_deref().is_some_and(choice::hides_history) {
            return Err(choice::HIDDEN);
        } else if is_taken && is_young && hooks::guard("young_events") {
            return Err(
                "its oldest events were received, or scrolled back to, within synapse_prune.remote_history_age",
            );
        } else if (event.is_deleted || (is_taken && event.state_key.is_none()))
            && self.witnesses.is_empty()
            && !self.shared.has_server_of(&event.sender)
            && hooks::guard("witness")
        {
            return Err("none of its other servers is known to have been there for the next message");
        } else if event.is_deleted && event.still_redacts && hooks::guard("redactions") {
            return Err(
                "it has a redaction that a purge would undo: see redaction_retention_period in homeserver.yaml",
            );
        } else if self.at_depth.events >= MOST_EVENTS_OF_A_DEPTH {
            return Err("it has too many events of one depth");
        }
        self.has_remote_event |= event.is_answered.is_none();
        if is_taken && self.has_remote_event && hooks::guard("unanswered_events") {
            self.count_unanswered(event)?;
        }
        let count = |is_so: bool| i64::from(is_taken && is_so);
        self.at_depth += Taken {
            messages: count(event.is_deleted),
            events: count(true),
            state_events: count(event.state_key.is_some()),
        };
        Ok(())
    }

    fn count_unanswered(&mut self, event: &Event) -> Result<(), &'static str> {
        match (event.is_answered, &mut self.unanswered) {
            (Some(true), _) => self.unanswered = None,
            (Some(false), None) => self.unanswered = Some(Unanswered { step_before: self.step, events: 1 }),
            (None, None) => {}
            (_, Some(Unanswered { events: MISSING_EVENTS_FETCHED, .. })) => {
                return Err("no other server is known to have the next events of its local users");
            }
            (_, Some(unanswered)) => unanswered.events += 1,
        }
        Ok(())
    }

    fn end_step(&mut self) {
        let step = std::mem::take(&mut self.step);
        self.steps.extend((step.taken.events > 0).then_some(step));
    }

    pub fn taken(&self) -> Taken {
        let mut all = self.step.taken;
        self.steps.iter().for_each(|step| all += step.taken);
        all
    }

    /// The position of a local user's message that the cut must spare.
    pub fn local_message_below(&self, cut: Cut) -> Option<i64> {
        self.local_message.filter(|(depth, _)| *depth < cut.below_depth).map(|(_, position)| position)
    }

    /// Whether nothing that has happened since the reading began speaks against the cut.
    pub fn is_still_safe(&self, history: &History, room: &str, cut: Cut) -> bool {
        cut.below_depth <= depth_limit(history, room)
            && !history.has_arrival_below(cut.below_depth, room, &self.shared.local_suffix, self.positions)
    }
}

/// Synapse checks only the deepest forward extremity, and would delete a shallower one or take its state.
fn depth_limit(history: &History, room: &str) -> i64 {
    if !hooks::guard("cut_below_extremities") {
        return i64::MAX;
    }
    history.least_head_depth(room).map_or(i64::MIN, |depth| depth.saturating_sub(DEPTHS_KEPT))
}
