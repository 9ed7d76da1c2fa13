//! The order of the steps, and the run's `detail`.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::requests;
use super::search::{self, Criteria, Room, Search, Totals};
use super::submit::{self, Submission};
use super::watch::{Stage, Watch};
use crate::contract::{Batch, Counted, Estimate, Gain, Mode, Next, Progress, Run};
use crate::outcome::{Item, Outcome, reasons};
use crate::pg::transaction::Commits;
use crate::pg::{DAY, Timestamp, activity, report};
use crate::storage::sizes::Size;
use crate::storage::space;
use crate::synapse::purges::Purges;
use crate::words;

/// The scheduler polls once a minute, and a poll can fall between two of our transactions.
const WAIT_FOR_SCHEDULER: Duration = Duration::from_secs(130);
/// It also polls 100 ms after a task has ended. Being in time for that saves a minute for each room.
const WATCH_EVERY: Duration = Duration::from_millis(20);
const RETRY_AFTER: Duration = DAY;
const ROOMS_NAMED: usize = 10;
const USUAL_WAIT_FOR_SCHEDULER: Duration = Duration::from_secs(30);
const EVENTS_PURGED_PER_SECOND: f64 = 2e3;

#[derive(Default)]
pub struct Purging {
    search: Search,
    /// Largest first, once the search has ended.
    queue: Option<VecDeque<Room>>,
    waiting_since: Option<Instant>,
    watch: Watch,
    /// The first few, for the summary.
    purged: Vec<String>,
    /// Of the room that the call names.
    why_kept: Option<String>,
    /// When each room was left, also those whose purge has lately failed.
    left_at: Vec<(String, Timestamp)>,
    has_requested: bool,
}

impl Run for Purging {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let events_before = batch.counts::<Totals>().events;
        let next = self.advance(batch)?;
        let left = self.queue.as_ref().map(Totals::of);
        if batch.request.is_dry_run() && next == Next::Done {
            let rows_removed = left.map_or(0, |left| left.events);
            return Ok(Progress { rows_removed, remaining: Some(0), detail: self.describe_dry_run(), next });
        }
        let rows_removed = batch.counts::<Totals>().events - events_before;
        let detail = self.summary(batch, left.as_ref(), next);
        Ok(Progress { rows_removed, remaining: left.map(|left| left.events), detail, next })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        let Totals { rooms, events, bytes } = Totals::of(self.queue.iter().flatten());
        let share = bytes as f64 / counted.sizes.iter().map(Size::live_bytes).sum::<i64>().max(1) as f64;
        let after = counted.gain(|_| share, 0.0);
        let purging = USUAL_WAIT_FOR_SCHEDULER + Duration::from_secs_f64(events as f64 / EVENTS_PURGED_PER_SECOND);
        Estimate {
            gain: Gain { bytes, time: purging + after.time, ..after },
            note: format!("Purges {} that all local users have left. No undo.", words::count(rooms, "room")),
            purged_rooms: self.left_at.clone(),
            ..Estimate::default()
        }
    }
}

impl Purging {
    fn advance(&mut self, batch: &Batch) -> Result<Next, Outcome> {
        let mode = batch.request.mode;
        let only_watches = matches!(mode, Mode::Upkeep | Mode::StandDown);
        if only_watches && requests::unfinished().is_empty() {
            return Ok(Next::Done);
        }
        let synapse = batch.synapse()?;
        let purges = Purges::open(synapse)?;

        // One request at a time: the scheduler has few slots, and needs them for other work too.
        if mode != Mode::DryRun
            && let Some(next) = self.follow_requests(batch, &purges, only_watches)
        {
            return Ok(next);
        }
        if only_watches {
            return Ok(Next::Done);
        }

        let criteria = Criteria::read(&purges)?;
        if self.queue.is_none() {
            self.search(batch, &purges, &criteria);
            let kept = batch.request.room.as_ref().filter(|_| self.search.found.is_empty());
            self.why_kept = kept.map(|room| criteria.why_kept(synapse, &purges, room));
            if !self.search.is_done {
                return Ok(Next::More);
            }
            let mut rooms = std::mem::take(&mut self.search.found);
            self.left_at = rooms.iter().map(|room| (room.id.clone(), room.left_at)).collect();
            leave_out_failed(batch, &mut rooms);
            search::measure(synapse, &batch.request.samples, &mut rooms);
            self.queue = Some(rooms.into());
        }
        let Some(queue) = self.queue.as_mut().filter(|queue| !queue.is_empty() && mode == Mode::Prune) else {
            return Ok(Next::Done);
        };

        let has_waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if batch.request.commits == Commits::Caller {
            batch.report(reasons::purge_in_transaction());
            return Ok(Next::Done);
        }
        if has_waited > WAIT_FOR_SCHEDULER || activity::other_clients().is_empty() {
            batch.report(reasons::scheduler_absent());
            return Ok(Next::Done);
        }
        space::ensure(0)?;
        if !submit::lock_and_await_scheduler(&purges) {
            return Ok(Next::Poll(Duration::ZERO));
        }
        self.waiting_since = None;
        let room = queue.pop_front().expect("the queue is not empty");
        match submit::request(synapse, &purges, &criteria, &room) {
            Submission::Requested => self.has_requested = true,
            Submission::RoomBusy => batch.report(reasons::room_in_use(&room.id).about(Item::Room(room.id))),
            Submission::NoLongerAbandoned => {}
        }
        Ok(Next::Poll(Duration::ZERO))
    }

    fn search(&mut self, batch: &Batch, purges: &Purges, criteria: &Criteria) {
        if let Some(room) = &batch.request.room {
            self.search.consider(purges, criteria, room);
            self.search.is_done = true;
        } else {
            self.search.advance(purges, criteria, batch.size("looking at rooms", 500, 10_000));
        }
    }

    /// What comes next, unless no request is open.
    fn follow_requests(&mut self, batch: &Batch, purges: &Purges, only_watches: bool) -> Option<Next> {
        let mut next = None;
        for request in requests::unfinished() {
            match self.watch.check(purges, &request) {
                Stage::Purging if only_watches => {}
                Stage::Starting | Stage::Purging => next = Some(Next::Poll(WATCH_EVERY)),
                Stage::Purged => {
                    let room = format!("{} ({})", request.room, search::size_in_words(request.events, request.bytes));
                    report::log(&format!("Synapse has purged the abandoned room {room}"));
                    if self.purged.len() < ROOMS_NAMED {
                        self.purged.push(room);
                    }
                    batch.count(|purged: &mut Totals| {
                        purged.rooms += 1;
                        purged.events += request.events;
                        purged.bytes += request.bytes;
                    });
                    // Unlike `Poll`, this lets the worker's other tasks have their turn.
                    next = next.or(Some(Next::More));
                }
                // A local user has returned, and Synapse was right to refuse.
                Stage::Failed(_) if purges.left_at(&request.room).is_none() => {}
                Stage::Failed(error) => batch.report(failure(&request.room, request.made_at, &error)),
                Stage::NotStarted if self.has_requested => {
                    batch.report(reasons::purge_not_started(&request.room));
                    return Some(Next::Done);
                }
                Stage::NotStarted | Stage::Ended => {}
            }
        }
        next
    }

    fn why_none(&self) -> &str {
        self.why_kept.as_deref().unwrap_or("No room is due to be purged.")
    }

    fn describe_dry_run(&self) -> String {
        let Some(rooms) = self.queue.as_ref().filter(|rooms| !rooms.is_empty()) else { return self.why_none().into() };
        let name = |room: &Room| format!("{} ({})", room.id, search::size_in_words(room.events, room.bytes));
        let named: Vec<_> = rooms.iter().take(ROOMS_NAMED).map(name).collect();
        let (totals, list) = (Totals::of(rooms), listed(&named, rooms.len() as i64, "prune_rooms()"));
        format!("Would have Synapse purge {totals}, which cannot be undone: {list}.")
    }

    fn summary(&self, batch: &Batch, left: Option<&Totals>, next: Next) -> String {
        let purged = batch.counts::<Totals>();
        let mut sentences = Vec::new();
        if purged.rooms > 0 {
            let list = listed(&self.purged, purged.rooms, "prune_purged_rooms");
            sentences.push(format!("Synapse has purged {purged}, which cannot be undone: {list}."));
        }
        if let Some(left) = left.filter(|left| left.rooms > 0) {
            sentences.push(format!("Still to be purged: {left}."));
        }
        if matches!(next, Next::Poll(_)) {
            sentences.push("Waiting for Synapse, which looks for work once a minute.".into());
        } else if sentences.is_empty() && !batch.is_hindered() {
            sentences.push(if next == Next::Done { self.why_none() } else { "Looking for abandoned rooms." }.into());
        }
        sentences.join(" ")
    }
}

fn listed(named: &[String], all: i64, source: &str) -> String {
    match all - named.len() as i64 {
        0 => named.join(", "),
        more => format!("{} and {} more, which {source} lists", named.join(", "), words::number(more)),
    }
}

/// A room that Synapse has failed to purge is tried again after a day, or when it is named.
fn leave_out_failed(batch: &Batch, rooms: &mut Vec<Room>) {
    if batch.request.room.is_some() {
        return;
    }
    for (failed, at, error) in requests::failed_since(Timestamp::now() - RETRY_AFTER) {
        if let Some(index) = rooms.iter().position(|room| room.id == failed) {
            rooms.swap_remove(index);
            batch.report(failure(&failed, at, &error));
        }
    }
}

fn failure(room: &str, at: Timestamp, error: &str) -> Outcome {
    reasons::purge_failed(room, words::shortened(error)).about(Item::Room(room.into())).until(Some(at + RETRY_AFTER))
}
