//! The order of the steps, and the run's `detail`.

use std::time::Duration;

use super::cuts::{Cuts, Taken};
use super::{NAME, WHAT_IS_LOST, choice, estimate};
use crate::contract::{self, Access, Batch, Counted, Estimate, Next, Progress, Run};
use crate::outcome::{Item, Outcome, reasons};
use crate::pg::{DAY, Timestamp, hooks, report, server};
use crate::synapse::groups::{GROUPS, ROWS};
use crate::synapse::history::History;
use crate::tasks::common::bookmark::{Bookmark, NO_STREAM};
use crate::tasks::common::purging::requests::{self, NewRequest, Request};
use crate::tasks::common::purging::{self, Criteria, End, Requester};
use crate::{settings, words};

/// Each cut costs a minute's wait at worst, so a room with fewer is cut only when it is named.
const LEAST_MESSAGES: i64 = 50;
/// The worker looks at the rooms this many times within `remote_history_age`, and at least daily.
const PASSES_PER_AGE: u32 = 30;

pub struct Cutting {
    requester: Requester,
    /// The last room that has been considered, until all have.
    listed_through: Option<String>,
    /// Those that qualify and have yet to be read, with a rough count of their old messages. The largest is last.
    waiting: Vec<(String, i64)>,
    local_suffix: String,
    current: Option<(String, Cuts)>,
    /// What a dry run has found.
    counted: Vec<(String, Taken)>,
    /// Of the room that the call names.
    why_kept: Option<&'static str>,
}

impl Default for Cutting {
    fn default() -> Self {
        let (waiting, local_suffix, current, counted, why_kept) = Default::default();
        let (requester, listed_through) = (Requester::of(NAME), Some(String::new()));
        Self { requester, listed_through, waiting, local_suffix, current, counted, why_kept }
    }
}

/// What has been purged, or counted by a dry run.
#[derive(Clone, Default)]
struct RunCounts {
    messages: i64,
    rooms: i64,
    last_room: String,
}

impl RunCounts {
    fn add(&mut self, room: &str, messages: i64) {
        self.rooms += i64::from(self.last_room != room);
        (self.messages, self.last_room) = (self.messages + messages, room.to_owned());
    }
}

impl Run for Cutting {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let before = batch.counts::<RunCounts>().messages;
        let next = self.advance(batch)?;
        let left = self.listed_through.is_none().then(|| self.not_yet_counted().map(|(_, taken)| taken.messages).sum());
        let rows_removed = batch.counts::<RunCounts>().messages - before;
        Ok(Progress { rows_removed, remaining: left, detail: self.summary(batch, next), next })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        let rooms =
            self.counted.iter().cloned().chain(self.not_yet_counted().filter(|_| self.listed_through.is_none()));
        estimate::of_rooms(counted, &Vec::from_iter(rooms))
    }
}

impl Cutting {
    fn advance(&mut self, batch: &Batch) -> Result<Next, Outcome> {
        if self.requester.is_idle(batch) {
            return Ok(Next::Done);
        }
        let history = History::open(batch.synapse()?)?;
        let mut has_failed = false;
        let next = self.requester.follow(
            batch,
            &history.purges,
            |_| false,
            |request, end| {
                has_failed |= !after_cut(batch, &history, request, end);
            },
        );
        self.current.take_if(|_| has_failed);
        if let Some(next) = next {
            return Ok(next);
        }

        let criteria = Criteria::read(&history.purges, "remote_history_age", settings::REMOTE_HISTORY_AGE.duration())?;
        let mut harmed = requests::harmed_rooms();
        let gone = history.purges.unknown(&Vec::from_iter(harmed.iter().map(|(room, _)| room.clone())));
        harmed.retain(|(room, _)| !criteria.is_exempt(room) && !gone.contains(room));
        if let Some((room, fault)) = harmed.pop() {
            batch.report(reasons::room_harmed(room, fault));
            return Ok(Next::Done);
        }
        if self.listed_through.is_some() {
            return Ok(self.list(batch, &history, &criteria));
        }
        match &self.current {
            Some((_, cuts)) if cuts.stop.is_some() => self.cut(batch, &history, &criteria),
            None if self.waiting.is_empty() => {
                if batch.request.by_worker() {
                    Bookmark::at_start(0).save(NO_STREAM, NAME);
                }
                Ok(Next::Done)
            }
            _ => Ok(self.read(batch, &history, &criteria)),
        }
    }

    /// Considers the next rooms, and after the last puts those that qualify in order.
    fn list(&mut self, batch: &Batch, history: &History, criteria: &Criteria) -> Next {
        let after = self.listed_through.take().unwrap_or_default();
        let is_recent = |last: Bookmark| Timestamp::now() < last.began_at + DAY.min(criteria.age / PASSES_PER_AGE);
        if batch.request.by_worker() && after.is_empty() && Bookmark::load(NO_STREAM, NAME).is_some_and(is_recent) {
            return Next::Done;
        }
        let size = batch.size("looking at rooms", 200, 10_000);
        let rooms =
            batch.request.room.clone().map_or_else(|| history.purges.rooms_after(&after, size), |room| vec![room]);
        for room in &rooms {
            server::check_for_interrupts();
            match choice::check(history, criteria, room) {
                Ok(shared) => {
                    self.waiting.push((room.clone(), 0));
                    self.local_suffix = shared.local_suffix;
                }
                Err(why) => self.why_kept = Some(why),
            }
        }
        if batch.request.room.is_none() && rooms.len() as i64 == size {
            self.listed_through = rooms.last().cloned();
        } else if batch.request.room.is_none() && !self.waiting.is_empty() {
            let sampled = history.sample_old_messages(&self.local_suffix, Timestamp::now() - criteria.age);
            self.waiting.iter_mut().for_each(|(room, messages)| *messages = sampled.get(room).copied().unwrap_or(0));
            self.waiting.sort_by_key(|(_, messages)| *messages);
            self.requester.leave_out_failed(batch, &mut self.waiting, |(room, _)| room);
        }
        Next::More
    }

    /// Reads on in the current room, or begins the next.
    fn read(&mut self, batch: &Batch, history: &History, criteria: &Criteria) -> Next {
        if self.current.is_none() {
            let (room, _) = self.waiting.last().expect("a room is waiting");
            let shared = choice::check(history, criteria, room).ok();
            let shared = shared.filter(|_| !batch.is_set_aside(&Item::Room(room.clone())));
            self.current = shared
                .map(|shared| (room.clone(), Cuts::begin(history, room, shared, Timestamp::now() - criteria.age)));
        }
        let Some((room, cuts)) = &mut self.current else {
            self.waiting.pop();
            return Next::More;
        };
        batch.work_on(Some(Item::Room(room.clone())));
        batch.used(cuts.read(history, room, batch.size("reading events", 2000, 50_000)));
        if cuts.stop.is_none() {
            return Next::More;
        }
        self.waiting.pop();
        self.why_kept = cuts.stop;
        let (taken, least) = (cuts.taken(), if batch.request.room.is_some() { 1 } else { LEAST_MESSAGES });
        if taken.messages >= least && history.fault(room).is_some() && hooks::guard("healthy_before") {
            batch.report(reasons::damaged_room(&room).about(Item::Room(room.clone())));
        } else if taken.messages >= least && batch.request.is_dry_run() {
            batch.count(|counts: &mut RunCounts| counts.add(room, taken.messages));
            self.counted.push((room.clone(), taken));
        } else if taken.messages >= least {
            return Next::More;
        }
        self.current = None;
        Next::More
    }

    /// Requests the current room's next cut, when the scheduler comes to look.
    fn cut(&mut self, batch: &Batch, history: &History, criteria: &Criteria) -> Result<Next, Outcome> {
        let (synapse, (room, cuts)) = (batch.synapse()?, self.current.as_mut().expect("a room has been read"));
        let Some(&cut) = cuts.steps.front() else {
            self.current = None;
            return Ok(Next::Poll(Duration::ZERO));
        };
        let (tables, sizes) = (&batch.request.samples.tables(synapse).sizes, batch.request.samples.rooms(synapse));
        if !synapse.main().rooms_under_purge().is_empty() {
            batch.report(reasons::purge_under_way());
            return Ok(Next::Done);
        }
        hooks::pause("history_read");
        if let Some(next) = self.requester.meet_scheduler(batch, &history.purges)? {
            return Ok(next);
        }
        cuts.steps.pop_front();
        let request = || NewRequest {
            name: synapse.room_name(room),
            below_depth: Some(cut.below_depth),
            gaps: history.gaps(room),
            spared_event: cuts.local_message_below(cut),
            events: cut.taken.messages,
            bytes: estimate::bytes(tables, sizes, room, cut.taken),
        };
        let is_requested = choice::check(history, criteria, room).is_ok()
            && self.requester.request(batch, &history.purges, room, || cuts.is_still_safe(history, room, cut), request);
        if !is_requested {
            (self.current, self.why_kept) = (None, Some("it has changed since it was read"));
        }
        Ok(if is_requested { Next::Supervise(Duration::ZERO) } else { Next::More })
    }

    /// What the rooms that are still to come would lose.
    fn not_yet_counted(&self) -> impl Iterator<Item = (String, Taken)> {
        let roughly = |(room, messages): &(String, i64)| {
            (room.clone(), Taken { messages: *messages, events: *messages, state_events: 0 })
        };
        let read = self
            .current
            .iter()
            .filter(|(_, cuts)| cuts.stop.is_some())
            .map(|(room, cuts)| (room.clone(), cuts.taken()));
        self.waiting.iter().map(roughly).filter(|(_, taken)| taken.messages >= LEAST_MESSAGES).chain(read)
    }

    fn summary(&self, batch: &Batch, next: Next) -> String {
        let RunCounts { messages, rooms, .. } = batch.counts();
        let what = format!("{} of other servers in {}", words::count(messages, "message"), words::count(rooms, "room"));
        let done = match (rooms, batch.request.is_dry_run()) {
            (0, _) => String::new(),
            (_, true) => format!("Would have Synapse purge {what}, which prune_rooms() lists. {WHAT_IS_LOST}"),
            (_, false) => format!("Synapse has purged {what}, which prune_purged_rooms lists. {WHAT_IS_LOST}"),
        };
        let state = match (next, batch.request.room.as_ref().zip(self.why_kept)) {
            (Next::Poll(_) | Next::Supervise(_), _) => {
                "Waiting for Synapse, which looks for work once a minute.".into()
            }
            _ if rooms > 0 || batch.is_hindered() => String::new(),
            (Next::Done, Some((room, why))) => format!("Room {room} keeps its history: {why}."),
            (Next::Done, None) => "No room has enough old history that can be fetched again.".into(),
            _ => "Looking for old history.".into(),
        };
        words::sentences([done, state])
    }
}

/// Returns whether the room's next cut may follow.
fn after_cut(batch: &Batch, history: &History, request: &Request, end: End) -> bool {
    let (room, (gaps, spared_event)) = (&request.room, request.gaps_and_spared_event());
    if hooks::guard("keep_gaps") {
        history.restore_gaps(room, &gaps);
    }
    batch.leave_garbage_in(GROUPS);
    // Synapse's deleter will make snapshots of the children of the groups that it removes.
    contract::task_with(Access::Compress, ROWS).iter().for_each(|task| task.search_room_again(room));
    match &end {
        End::Purged => {
            request.forget_gaps();
            report::log(&format!(
                "Synapse has purged {} of other servers in {room}",
                words::count(request.events, "message")
            ));
            batch.count(|counts: &mut RunCounts| counts.add(room, request.events));
        }
        End::Failed(error) => batch.report(purging::failure(room, request.made_at, error)),
        End::Withdrawn => {}
    }
    // Synapse may have been rolled back to a release that deletes them.
    let loss = spared_event
        .filter(|&position| !history.has_event_at(room, position))
        .map(|_| "a local user's message is gone");
    // A room that the last local user has left meanwhile has no forward extremities, and rightly so.
    let is_checked = history.local_suffix(room).is_some() && hooks::guard("healthy_after");
    let fault = loss.or_else(|| history.fault(room)).filter(|_| is_checked);
    if let Some(fault) = fault {
        request.record_harm(fault);
        batch.report(reasons::room_harmed(room, fault));
    }
    fault.is_none() && matches!(end, End::Purged)
}
