//! The order of the steps, and the run's `detail`.

use std::collections::VecDeque;
use std::time::Duration;

use super::NAME;
use super::search::{self, Room, Search, Totals};
use crate::contract::{Batch, Counted, Estimate, Next, Progress, Run};
use crate::outcome::Outcome;
use crate::pg::{DAY, Timestamp, report};
use crate::synapse::purges::{KEPT_BY_PURGE, Purges};
use crate::tasks::common::purging::requests::{NewRequest, Request};
use crate::tasks::common::purging::{
    self, Criteria, EVENTS_PURGED_PER_SECOND, End, Requester, USUAL_WAIT_FOR_SCHEDULER,
};
use crate::words;

const ROOMS_NAMED: usize = 10;

pub struct Purging {
    requester: Requester,
    search: Search,
    /// Largest first, once the search has ended.
    queue: Option<VecDeque<Room>>,
    /// The first few, for the summary.
    purged: Vec<String>,
    /// Of the room that the call names.
    why_kept: Option<String>,
    /// When each room was left, also those whose purge has lately failed.
    left_at: Vec<(String, Timestamp)>,
}

impl Default for Purging {
    fn default() -> Self {
        let (search, queue, purged, why_kept, left_at) = Default::default();
        Self { requester: Requester::of(NAME), search, queue, purged, why_kept, left_at }
    }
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
        let Totals { rooms, events, .. } = Totals::of(self.queue.iter().flatten());
        let share_of = |table: &str| {
            let rooms = self.queue.iter().flatten().filter(|_| !KEPT_BY_PURGE.contains(&table));
            rooms.map(|room| counted.samples.rooms(counted.synapse).share(table, &room.id).bytes).sum()
        };
        let seconds = USUAL_WAIT_FOR_SCHEDULER.as_secs_f64() + events as f64 / EVENTS_PURGED_PER_SECOND;
        Estimate {
            gain: counted.gain(|size| purging::share_beyond_compression(counted, size, share_of), seconds),
            note: format!("Purges {} that all local users have left. No undo.", words::count(rooms, "room")),
            purged_rooms: self.left_at.clone(),
            ..Estimate::default()
        }
    }
}

impl Purging {
    fn advance(&mut self, batch: &Batch) -> Result<Next, Outcome> {
        if self.requester.is_idle(batch) {
            return Ok(Next::Done);
        }
        let synapse = batch.synapse()?;
        let purges = Purges::open(synapse)?;
        if let Some(next) = self.follow_requests(batch, &purges) {
            return Ok(next);
        }

        let criteria = search::criteria(&purges)?;
        if self.queue.is_none() {
            self.search(batch, &purges, &criteria);
            let kept = batch.request.room.as_ref().filter(|_| self.search.found.is_empty());
            self.why_kept = kept.map(|room| search::why_kept(synapse, &purges, &criteria, room));
            if !self.search.is_done {
                return Ok(Next::More);
            }
            let mut rooms = std::mem::take(&mut self.search.found);
            self.left_at = rooms.iter().map(|room| (room.id.clone(), room.left_at)).collect();
            self.requester.leave_out_failed(batch, &mut rooms, |room| &room.id);
            search::measure(synapse, &batch.request.samples, &mut rooms);
            self.queue = Some(rooms.into());
        }
        let Some(queue) = self.queue.as_mut().filter(|queue| !queue.is_empty() && !batch.request.is_dry_run()) else {
            return Ok(Next::Done);
        };
        if let Some(next) = self.requester.meet_scheduler(batch, &purges)? {
            return Ok(next);
        }
        let Room { id: room, events, bytes, .. } = &queue.pop_front().expect("the queue is not empty");
        let is_abandoned = || search::abandoned_since(&purges, &criteria, room).is_some();
        let request =
            || NewRequest { name: synapse.room_name(room), events: *events, bytes: *bytes, ..Default::default() };
        self.requester.request(batch, &purges, room, is_abandoned, request);
        Ok(Next::Supervise(Duration::ZERO))
    }

    fn search(&mut self, batch: &Batch, purges: &Purges, criteria: &Criteria) {
        if let Some(room) = &batch.request.room {
            self.search.consider(purges, criteria, room);
            self.search.is_done = true;
        } else {
            self.search.advance(purges, criteria, batch.size("looking at rooms", 500, 10_000));
        }
    }

    fn follow_requests(&mut self, batch: &Batch, purges: &Purges) -> Option<Next> {
        let has_changed = |request: &Request| purges.left_at(&request.room).is_none_or(|at| at > request.made_at - DAY);
        self.requester.follow(batch, purges, has_changed, |request, end| match end {
            End::Purged => {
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
            }
            // A local user has returned, and Synapse was right to refuse.
            End::Failed(_) if purges.left_at(&request.room).is_none() => {}
            End::Failed(error) => batch.report(purging::failure(&request.room, request.made_at, &error)),
            End::Withdrawn => {}
        })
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
        if next.awaits_process() {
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
