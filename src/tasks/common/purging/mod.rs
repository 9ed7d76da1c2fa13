//! Has Synapse purge a room or its history, one request at a time.
//!
//! We delete nothing. A row in `scheduled_tasks` asks Synapse to, and its scheduler polls that table once a minute.
//! Synapse checks less than we do, so nothing may arrive in the room between our last check and the purge:
//!
//! 1. [`Requester::meet_scheduler`] locks the scheduler's table until the scheduler is waiting for that lock.
//! 2. [`Requester::request`] takes Synapse's own locks on the room, has the task check once more, and commits the
//!    request, which the scheduler's next statement reads. So a stopped Synapse leaves no request behind.
//! 3. [`watch`] gives the locks up when the purge alone is waiting for them, and follows the request to its end. If
//!    Synapse does not start on it, it is withdrawn.
//!
//! The race that remains: somebody who asks for a lock between our last look at the waiters and our commit, a fraction
//! of a millisecond later, may get it before the purge.

pub mod requests;
mod watch;

use std::time::{Duration, Instant};

use requests::{NewRequest, Request};
use watch::{Stage, Watch};

use crate::contract::{self, Access, Batch, Counted, Mode, Next};
use crate::outcome::{Item, Outcome, reasons};
use crate::pg::transaction::Commits;
use crate::pg::{DAY, Timestamp, activity, hooks, server};
use crate::storage::sizes::Size;
use crate::storage::space;
use crate::synapse::groups::{GROUPS, ROWS};
use crate::synapse::purges::{Purges, Waiter};
use crate::synapse::room_locks::RoomLock;
use crate::{settings, words};

pub const USUAL_WAIT_FOR_SCHEDULER: Duration = Duration::from_secs(30);
pub const EVENTS_PURGED_PER_SECOND: f64 = 2e3;
/// A purge cannot be undone, so a shorter age is refused as a mistake.
const MIN_AGE: Duration = DAY;
/// The scheduler polls once a minute, and a poll can fall between two of our transactions.
const WAIT_FOR_SCHEDULER: Duration = Duration::from_secs(130);
/// It also polls 100 ms after a task has ended. Being in time for that saves a minute for each request.
const WATCH_EVERY: Duration = Duration::from_millis(20);
/// After purging for this long without a pause, the worker lets its other tasks have their turn.
const LONGEST_TURN: Duration = Duration::from_secs(30);
const WAIT_FOR_LOCK: Duration = Duration::from_secs(2);
const MAX_LOCK_TIME: Duration = Duration::from_millis(250);
const POLL_EVERY: Duration = Duration::from_millis(5);
/// Synapse cleans up the table just as its scheduler polls, and either may reach the lock first.
const MAX_WAIT_OF_OTHERS: Duration = Duration::from_millis(30);
const RETRY_AFTER: Duration = DAY;
/// Of a room that has been compressed.
const STATE_ROWS_PER_GROUP: f64 = 1.5;

/// How a request has ended.
pub enum End {
    Purged,
    Failed(String),
    /// Synapse may have done part or all of it.
    Withdrawn,
}

pub struct Requester {
    task: &'static str,
    watch: Watch,
    waiting_since: Option<Instant>,
    locked_out_since: Option<Instant>,
    purging_since: Option<Instant>,
    has_requested: bool,
}

impl Requester {
    pub fn of(task: &'static str) -> Self {
        Self {
            task,
            watch: Watch::default(),
            waiting_since: None,
            locked_out_since: None,
            purging_since: None,
            has_requested: false,
        }
    }

    /// Whether the run is only to follow requests, and there are none.
    pub fn is_idle(&self, batch: &Batch) -> bool {
        only_watches(batch) && requests::unfinished(self.task).is_empty()
    }

    /// Follows the task's requests. Returns what comes next, unless the task may go on to make another: the scheduler
    /// has few slots, and needs them for other work too.
    pub fn follow(
        &mut self,
        batch: &Batch,
        purges: &Purges,
        is_unwanted: impl Fn(&Request) -> bool,
        mut ended: impl FnMut(&Request, End),
    ) -> Option<Next> {
        let mut next = None;
        for request in requests::unfinished(self.task).iter().filter(|_| !batch.request.is_dry_run()) {
            // Synapse would wait for the caller's commit. If nobody else gives the locks up, they expire.
            if batch.request.commits == Commits::Caller && purges.holds(RoomLock::NewEvents, &request.room, &request.id)
            {
                return Some(Next::Poll(WATCH_EVERY));
            }
            match self.watch.check(purges, request, &is_unwanted) {
                // We hold the room's locks, so no budget may end the run here.
                Stage::Locked => next = Some(Next::Supervise(Duration::ZERO)),
                Stage::Purging if only_watches(batch) => {}
                Stage::Starting | Stage::Purging => next = Some(Next::Poll(WATCH_EVERY)),
                Stage::Purged => {
                    ended(request, End::Purged);
                    let turn_is_over = self.purging_since.take_if(|since| since.elapsed() > LONGEST_TURN).is_some();
                    next = next.or(Some(if turn_is_over { Next::More } else { Next::Poll(Duration::ZERO) }));
                }
                Stage::Failed(error) => ended(request, End::Failed(error)),
                Stage::NotStarted => {
                    ended(request, End::Withdrawn);
                    if self.has_requested {
                        batch.report(reasons::purge_not_started(&request.room));
                        return Some(Next::Done);
                    }
                }
                Stage::Expired => {
                    ended(request, End::Withdrawn);
                    request.forget();
                }
                Stage::Ended => {}
            }
        }
        next.or(only_watches(batch).then_some(Next::Done))
    }

    /// Returns what comes next, unless the scheduler is waiting for our lock. Then the caller must commit promptly.
    pub fn meet_scheduler(&mut self, batch: &Batch, purges: &Purges) -> Result<Option<Next>, Outcome> {
        let has_waited = self.waiting_since.get_or_insert_with(Instant::now).elapsed();
        if batch.request.commits == Commits::Caller {
            batch.report(reasons::purge_in_transaction(self.task));
            return Ok(Some(Next::Done));
        }
        if has_waited > WAIT_FOR_SCHEDULER || activity::other_clients().is_empty() {
            batch.report(reasons::scheduler_absent());
            return Ok(Some(Next::Done));
        }
        space::ensure(0)?;
        if hooks::guard("meet_scheduler") {
            if !purges.try_lock_scheduler() {
                let gives_up = self.locked_out_since.get_or_insert_with(Instant::now).elapsed() > WAIT_FOR_LOCK;
                if gives_up {
                    batch.report(reasons::scheduler_locked());
                }
                return Ok(Some(if gives_up { Next::Done } else { Next::Poll(WATCH_EVERY) }));
            }
            self.locked_out_since = None;
            if !await_waiter(MAX_WAIT_OF_OTHERS, || purges.waiter_for_scheduler()) {
                return Ok(Some(Next::Poll(Duration::ZERO)));
            }
        }
        self.waiting_since = None;
        Ok(None)
    }

    /// Makes the request if `is_safe` holds once nothing can arrive in the room. Returns whether it has.
    pub fn request(
        &mut self,
        batch: &Batch,
        purges: &Purges,
        room: &str,
        is_safe: impl FnOnce() -> bool,
        describe: impl FnOnce() -> NewRequest,
    ) -> bool {
        let id = purges.new_task_id();
        if hooks::guard("room_locks") && !lock_room(purges, room, &id) {
            batch.report(reasons::room_in_use(room).about(Item::Room(room.to_owned())));
            return false;
        }
        if !is_safe() && hooks::guard("room_recheck") {
            purges.unlock_room(&RoomLock::BOTH, room, &id);
            return false;
        }
        let new = describe();
        purges.schedule(&id, room, new.below_depth);
        requests::add(self.task, &id, room, &new);
        self.has_requested = true;
        self.purging_since.get_or_insert_with(Instant::now);
        true
    }

    /// The rooms that Synapse has failed to purge. They are tried again after a day, or when one is named.
    pub fn leave_out_failed<T>(&self, batch: &Batch, rooms: &mut Vec<T>, id: impl Fn(&T) -> &str) {
        let failed = requests::failed_since(self.task, Timestamp::now() - RETRY_AFTER);
        for (failed, at, error) in failed.into_iter().filter(|_| batch.request.room.is_none()) {
            if let Some(index) = rooms.iter().position(|room| id(room) == failed) {
                rooms.remove(index);
                batch.report(failure(&failed, at, &error));
            }
        }
    }
}

fn only_watches(batch: &Batch) -> bool {
    matches!(batch.request.mode, Mode::Upkeep | Mode::StandDown)
}

/// Whether the expected process comes to wait for us. Anybody else is kept waiting for `patience` at most.
fn await_waiter(patience: Duration, look: impl Fn() -> Waiter) -> bool {
    let mut deadline = Instant::now() + MAX_LOCK_TIME;
    loop {
        match look() {
            Waiter::Expected => return true,
            Waiter::Other => deadline = deadline.min(Instant::now() + patience),
            Waiter::Nobody => {}
        }
        if Instant::now() >= deadline {
            return false;
        }
        server::nap(POLL_EVERY);
    }
}

/// A busy room is free only between two events.
fn lock_room(purges: &Purges, room: &str, token: &str) -> bool {
    let deadline = Instant::now() + MAX_LOCK_TIME;
    while !purges.try_lock_room(room, token) {
        if Instant::now() >= deadline {
            return false;
        }
        server::nap(POLL_EVERY);
    }
    true
}

pub fn failure(room: &str, at: Timestamp, error: &str) -> Outcome {
    reasons::purge_failed(room, words::shortened(error)).about(Item::Room(room.into())).until(Some(at + RETRY_AFTER))
}

/// The settings that both purges obey, checked against the rooms that exist.
pub struct Criteria {
    pub age: Duration,
    exempt: Vec<String>,
}

impl Criteria {
    pub fn read(purges: &Purges, age_setting: &str, age: Duration) -> Result<Self, Outcome> {
        let exempt = settings::exempt_rooms();
        if age < MIN_AGE && hooks::guard("least_purge_age") {
            return Err(reasons::room_age_too_short(age_setting, words::duration(age)));
        }
        if let Some(unknown) = purges.unknown(&exempt).first()
            && hooks::guard("exempt_rooms_exist")
        {
            return Err(reasons::unknown_exempt_room(words::shortened(unknown)));
        }
        Ok(Self { age, exempt })
    }

    pub fn is_exempt(&self, room: &str) -> bool {
        self.exempt.iter().any(|exempt| exempt == room)
    }
}

/// The share of a table that a purge adds to the plan, where `share_of` gives the share of each that it removes.
/// Most state rows would go anyway, by compression, and are counted there.
pub fn share_beyond_compression(counted: &Counted, size: &Size, share_of: impl Fn(&str) -> f64) -> f64 {
    let share = share_of(&size.relation);
    let groups = counted.sizes.iter().find(|groups| groups.relation == GROUPS);
    match groups.filter(|_| {
        size.relation == ROWS && contract::task_with(Access::Compress, ROWS).is_some_and(|task| task.is_on())
    }) {
        Some(groups) => {
            share.min(share_of(GROUPS) * groups.live_rows as f64 * STATE_ROWS_PER_GROUP / size.live_rows.max(1) as f64)
        }
        None => share,
    }
}
