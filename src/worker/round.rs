//! The worker of one database: runs the tasks in turn, rests between batches, and exits when none has more to do.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::permit;
use super::rest::{Rest, Start};
use crate::engine::{self, Install, Run};
use crate::outcome::{Outcome, Status, reasons};
use crate::pg::lock::Lock;
use crate::pg::maintenance::{in_process, utility_worker};
use crate::pg::shared_status::{self, Phase};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Oid, Sql, Timestamp, bgworker, hooks, report, server};
use crate::settings;
use crate::tasks::{self, Mode, Next, Request, Spec, Timing, space};

/// A task with a backlog lets the others have a turn after this long, or after `interval` if that is shorter.
const LONGEST_TURN: Duration = Duration::from_secs(30);
/// How often a resting worker looks whether it is in somebody's way.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// DROP DATABASE and its like wait five seconds for us to go. Stay away at least as long as they need to start.
const STAY_AWAY: Duration = Duration::from_secs(1);

/// One task's place in the worker's schedule.
struct Slot {
    spec: &'static Spec,
    run: Option<Run>,
    due: Timestamp,
    upkeep_due: Timestamp,
}

impl Slot {
    fn new(spec: &'static Spec) -> Self {
        Self { spec, run: None, due: Timestamp::default(), upkeep_due: Timestamp::default() }
    }

    fn start(&mut self, mode: Mode) {
        let caller = server::current_role();
        let request = Request {
            mode,
            commits: Commits::Worker,
            offline: false,
            room: None,
            runs_to_its_end: false,
            is_only_task: false,
            caller,
        };
        self.run = Some(Run::new(self.spec, request));
    }
}

struct Worker {
    slots: Vec<Slot>,
    news: Vec<String>,
    rest: Rest,
}

/// The worker must go now, for this reason.
type Leave = Phase;

pub fn main(database: Oid) {
    shared_status::attach();
    bgworker::connect(database);
    run();
}

/// One round in the database that this process is connected to.
pub fn run() {
    let database = server::database();
    let slots = tasks::all().map(Slot::new).collect();
    let mut worker = Worker { slots, news: Vec::new(), rest: Rest::default() };
    let result = worker.work();
    (0..worker.slots.len()).for_each(|index| worker.end_run(index));
    worker.log_news();

    let now = Timestamp::now();
    let next_round = match result {
        _ if !hooks::guard("interval") => now,
        Ok(()) => worker.slots.iter().map(|slot| slot.due).min().unwrap_or(now).max(now + worker.rest.owed),
        Err(Phase::Resting) => now + STAY_AWAY,
        Err(_) => now + settings::INTERVAL.duration(),
    };
    shared_status::update(database, |entry| {
        entry.phase = result.err().unwrap_or(Phase::Resting);
        // A reload or CREATE EXTENSION during the round has asked for another at once.
        if entry.next_round != Timestamp::default() {
            entry.next_round = next_round;
        }
    });
    bgworker::show_activity("resting", false);
}

impl Worker {
    fn work(&mut self) -> Result<(), Leave> {
        loop {
            may_stay()?;
            let mut backlog = false;
            let must_reclaim_first = space::must_reclaim_first();
            let must_wait_for_room = |spec: &Spec| must_reclaim_first && spec.adds_rows();
            let mut order: Vec<usize> = (0..self.slots.len()).collect();
            order.sort_by_key(|&index| must_wait_for_room(self.slots[index].spec));
            let mut room_is_coming = false;
            for index in order {
                let spec = self.slots[index].spec;
                if must_wait_for_room(spec) && room_is_coming {
                    self.end_run(index);
                    self.do_upkeep(index)?;
                } else if !(backlog && spec.timing == Timing::AfterBacklog) {
                    self.take_turn(index)?;
                }
                backlog |= self.slots[index].run.is_some();
                room_is_coming |= backlog && !spec.adds_rows();
            }
            let now = Timestamp::now();
            shared_status::update(server::database(), |entry| entry.last_round = Some(now));
            if !backlog {
                return Ok(());
            }
            self.log_news();
        }
    }

    fn take_turn(&mut self, index: usize) -> Result<(), Leave> {
        let (began, spec) = (Instant::now(), self.slots[index].spec);
        if self.slots[index].run.is_none() && self.slots[index].due > Timestamp::now() {
            return self.do_upkeep(index);
        }
        loop {
            let (mode, closed) = permit::mode_now(spec);
            if self.slots[index].run.as_ref().is_none_or(|run| run.mode() != mode) {
                self.end_run(index);
                self.begin_run(index, mode, closed);
            }
            let Some(run) = &mut self.slots[index].run else { return Ok(()) };
            bgworker::show_activity(spec.name, true);
            let start = Start::now();
            run.is_brief = self.rest.others_write();
            let next = run.advance();
            if !next.awaits_process() {
                self.rest.earn(start);
            }
            match next {
                Next::Done => {
                    self.end_run(index);
                    return Ok(());
                }
                Next::More => self.rest(Duration::ZERO)?,
                Next::Rest(rest) => self.rest(rest)?,
                Next::Supervise(_) if in_process::is_scheduled() => self.run_utility(index),
                // Watching another process costs next to nothing and must not be late, so what is owed can wait.
                Next::Poll(wait) | Next::Supervise(wait) => {
                    if self.rest.owed.is_zero() && hooks::guard("upkeep_beside_utility") {
                        (0..self.slots.len()).filter(|&other| other != index).for_each(|other| _ = self.tend(other));
                    }
                    let owed = std::mem::take(&mut self.rest.owed);
                    self.rest(wait)?;
                    self.rest.owed = owed.saturating_sub(wait);
                }
            }
            let turn_is_over = began.elapsed() >= LONGEST_TURN.min(settings::INTERVAL.duration());
            if self.slots[index].run.is_none() || (turn_is_over && !next.awaits_process()) {
                return Ok(());
            }
        }
    }

    fn do_upkeep(&mut self, index: usize) -> Result<(), Leave> {
        while self.tend(index) {
            self.rest(Duration::ZERO)?;
        }
        Ok(())
    }

    /// No other task can go on meanwhile, so none keeps its lock.
    fn run_utility(&mut self, index: usize) {
        (0..self.slots.len()).filter(|&other| other != index).for_each(|other| self.end_run(other));
        if !in_process::run_scheduled() {
            self.slots[index].run.iter_mut().for_each(Run::forget_lock);
        }
    }

    fn begin_run(&mut self, index: usize, mode: Mode, closed: Option<Outcome>) {
        let slot = &mut self.slots[index];
        slot.due = Timestamp::now() + settings::INTERVAL.duration();
        if let Some(closed) = closed {
            slot.due = slot.due.min(closed.until.unwrap_or(slot.due));
            permit::record_wait(slot.spec, closed);
        }
        if mode == Mode::Prune || slot.spec.has_upkeep {
            slot.start(mode);
        }
    }

    /// One brief batch of upkeep, out of turn: the quarantine cannot wait for a vacuum of hours.
    /// The task stays due for its real work. Returns whether there is more upkeep to do.
    fn tend(&mut self, index: usize) -> bool {
        let (slot, start) = (&mut self.slots[index], Start::now());
        if slot.spec.has_upkeep && slot.run.is_none() && slot.upkeep_due <= Timestamp::now() {
            slot.start(if settings::task_is_on(slot.spec.name) { Mode::Upkeep } else { Mode::StandDown });
        }
        let Some(run) = slot.run.as_mut().filter(|run| run.mode() != Mode::Prune) else { return false };
        run.is_brief = true;
        if run.advance() == Next::Done {
            self.end_run(index);
        }
        self.rest.earn(start);
        self.slots[index].run.is_some()
    }

    fn end_run(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        let Some(run) = slot.run.take() else { return };
        let (is_news, interval) = (run.is_news(), settings::INTERVAL.duration());
        slot.upkeep_due = Timestamp::now() + interval;
        let report = run.end();
        slot.due = slot.due.max(Timestamp::now() + STAY_AWAY);
        if let Some(until) = report.outcomes.until() {
            slot.due = slot.due.min(until.max(Timestamp::now() + STAY_AWAY));
        }
        // A first "done" is news to prune_status, but not to a reader of the log.
        if is_news && report.needs_attention() {
            report::warn(format!("synapse_prune: database \"{}\": {}", database_name(), report.sentence()), "");
        } else if is_news && (report.rows_removed != 0 || report.status != Status::Done) {
            self.news.push(report.sentence());
        }
    }

    /// Rests outside any transaction, and gives up whatever somebody else is waiting for.
    fn rest(&mut self, at_least: Duration) -> Result<(), Leave> {
        let start = Instant::now();
        bgworker::show_activity("resting", false);
        loop {
            may_stay()?;
            for index in 0..self.slots.len() {
                if self.slots[index].run.as_ref().is_some_and(Run::is_wanted) {
                    self.end_run(index);
                }
            }
            let looked = Instant::now();
            while looked.elapsed() < LOOK_EVERY {
                if !self.rest.nap(at_least.saturating_sub(start.elapsed())) {
                    return Ok(());
                }
            }
        }
    }

    fn log_news(&mut self) {
        if !self.news.is_empty() {
            report::log(&format!("database \"{}\": {}", database_name(), std::mem::take(&mut self.news).join(" | ")));
        }
    }
}

fn database_name() -> String {
    Commits::Worker.transaction(|| Sql::as_role(server::current_role()).one("SELECT current_database()::text", &[]))
}

fn may_stay() -> Result<(), Leave> {
    bgworker::reload_settings();
    let is_launcher = shared_status::attach().pid.load(SeqCst) == server::process_id();
    if is_launcher && utility_worker::requested_database().is_some() {
        return Err(Phase::Resting);
    }
    if hooks::guard("leave_database") && !Lock::database().is_free() {
        return Err(Phase::Resting);
    }
    let (install, is_read_only) = Commits::Worker.transaction(|| (engine::installed(), transaction::is_read_only()));
    let (phase, outcome) = match install {
        Install::Absent => return Err(Phase::NotInstalled),
        Install::Outdated(outcome) => (Phase::NeedsUpdate, outcome),
        Install::Current if !settings::ENABLED.get() => return Err(Phase::Paused),
        Install::Current if is_read_only => (Phase::ReadOnly, reasons::read_only_database()),
        Install::Current => return Ok(()),
    };
    let database = database_name();
    report::warn(format!("synapse_prune: in \"{database}\" the worker waits. {}", outcome.cause), outcome.remedy);
    Err(phase)
}
