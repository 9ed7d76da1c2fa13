//! The worker of one database: runs the tasks in turn, rests between batches, and exits when none has more to do.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::permit;
use crate::contract::{self, Mode, Next, Request, Spec, Task, Timing};
use crate::engine::pace::{Rest, Start};
use crate::engine::{self, Install, Runner};
use crate::outcome::{Outcome, Status, reasons};
use crate::pg::lock::Lock;
use crate::pg::maintenance::{in_process, utility_worker};
use crate::pg::shared_status::{self, Phase};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Oid, Sql, Timestamp, bgworker, hooks, report, server};
use crate::settings;
use crate::storage::space;

/// A task with a backlog lets the others have a turn after this long, or after `interval` if that is shorter.
const LONGEST_TURN: Duration = Duration::from_secs(30);
/// How often a resting worker looks whether it is in somebody's way.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// DROP DATABASE and its like wait five seconds for us to go. Do not reconnect before they have started.
const LEAST_PAUSE: Duration = Duration::from_secs(1);

/// One task's place in the worker's schedule.
struct Slot {
    task: &'static dyn Task,
    run: Option<Runner>,
    due: Timestamp,
    upkeep_due: Timestamp,
}

impl Slot {
    fn new(task: &'static dyn Task) -> Self {
        Self { task, run: None, due: Timestamp::default(), upkeep_due: Timestamp::default() }
    }

    fn start(&mut self, mode: Mode) {
        self.run = Some(Runner::new(self.task, Request::new(mode, Commits::Worker)));
    }
}

struct Worker {
    slots: Vec<Slot>,
    to_log: Vec<String>,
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
    let slots = contract::tasks().map(Slot::new).collect();
    let mut worker = Worker { slots, to_log: Vec::new(), rest: Rest::default() };
    let result = worker.work();
    (0..worker.slots.len()).for_each(|index| worker.end_run(index));
    worker.log_reports();

    let now = Timestamp::now();
    let next_round = match result {
        _ if !hooks::guard("interval") => now,
        Ok(()) => worker.slots.iter().map(|slot| slot.due).min().unwrap_or(now).max(now + worker.rest.sleep_due),
        Err(Phase::Resting) => now + LEAST_PAUSE,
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
            check_may_continue()?;
            engine::drivers::record_sizes(Commits::Worker);
            let mut backlog = false;
            let must_reclaim_first = space::must_reclaim_first();
            let must_wait_for_room = |spec: Spec| must_reclaim_first && spec.adds_rows;
            let mut order: Vec<usize> = (0..self.slots.len()).collect();
            order.sort_by_key(|&index| must_wait_for_room(self.slots[index].task.spec()));
            let mut is_freeing_space = false;
            for index in order {
                let spec = self.slots[index].task.spec();
                if must_wait_for_room(spec) && is_freeing_space {
                    self.end_run(index);
                    self.do_upkeep(index)?;
                } else if !(backlog && spec.timing == Timing::AfterBacklog) {
                    self.take_turn(index)?;
                }
                backlog |= self.slots[index].run.is_some();
                is_freeing_space |= backlog && !spec.adds_rows;
            }
            let now = Timestamp::now();
            shared_status::update(server::database(), |entry| entry.last_round = Some(now));
            if !backlog {
                return Ok(());
            }
            self.log_reports();
        }
    }

    fn take_turn(&mut self, index: usize) -> Result<(), Leave> {
        let (began, task) = (Instant::now(), self.slots[index].task);
        if self.slots[index].run.is_none() && self.slots[index].due > Timestamp::now() {
            return self.do_upkeep(index);
        }
        loop {
            let (mode, wait) = permit::mode_now(task);
            if self.slots[index].run.as_ref().is_none_or(|run| run.mode() != mode) {
                self.end_run(index);
                self.begin_run(index, mode, wait);
            }
            let Some(run) = &mut self.slots[index].run else { return Ok(()) };
            bgworker::show_activity(task.name(), true);
            let start = Start::now();
            run.is_brief = self.rest.others_write();
            let next = run.advance();
            if !next.awaits_process() {
                self.rest.add_sleep_for_batch(start);
            }
            match next {
                Next::Done => {
                    self.end_run(index);
                    return Ok(());
                }
                Next::More => self.rest(Duration::ZERO)?,
                Next::Rest(rest) => self.rest(rest)?,
                Next::Supervise(_) if in_process::is_scheduled() => self.run_utility(index),
                // Watching another process costs next to nothing and must not be late, so the sleep that is due can wait.
                Next::Poll(wait) | Next::Supervise(wait) => {
                    if self.rest.sleep_due.is_zero() && hooks::guard("upkeep_beside_utility") {
                        (0..self.slots.len())
                            .filter(|&other| other != index)
                            .for_each(|other| _ = self.run_upkeep_batch(other));
                    }
                    let sleep_due = std::mem::take(&mut self.rest.sleep_due);
                    self.rest(wait)?;
                    self.rest.sleep_due = sleep_due.saturating_sub(wait);
                }
            }
            let turn_is_over = began.elapsed() >= LONGEST_TURN.min(settings::INTERVAL.duration());
            if self.slots[index].run.is_none() || (turn_is_over && !next.awaits_process()) {
                return Ok(());
            }
        }
    }

    fn do_upkeep(&mut self, index: usize) -> Result<(), Leave> {
        while self.run_upkeep_batch(index) {
            self.rest(Duration::ZERO)?;
        }
        Ok(())
    }

    /// No other task can go on meanwhile, so none keeps its lock.
    fn run_utility(&mut self, index: usize) {
        (0..self.slots.len()).filter(|&other| other != index).for_each(|other| self.end_run(other));
        if !in_process::run_scheduled() {
            self.slots[index].run.iter_mut().for_each(Runner::forget_lock);
        }
    }

    fn begin_run(&mut self, index: usize, mode: Mode, wait: Option<Outcome>) {
        let slot = &mut self.slots[index];
        slot.due = Timestamp::now() + settings::INTERVAL.duration();
        if let Some(wait) = wait {
            slot.due = slot.due.min(wait.until.unwrap_or(slot.due));
            permit::record_wait(slot.task.name(), wait);
        }
        if mode == Mode::Prune || slot.task.spec().has_upkeep {
            slot.start(mode);
        }
    }

    /// One brief batch of upkeep, out of turn: the quarantine cannot wait for a vacuum of hours.
    /// The task stays due for its real work. Returns whether there is more upkeep to do.
    fn run_upkeep_batch(&mut self, index: usize) -> bool {
        let (slot, start) = (&mut self.slots[index], Start::now());
        if slot.task.spec().has_upkeep && slot.run.is_none() && slot.upkeep_due <= Timestamp::now() {
            slot.start(if settings::task_is_on(slot.task.name()) { Mode::Upkeep } else { Mode::StandDown });
        }
        let Some(run) = slot.run.as_mut().filter(|run| run.mode() != Mode::Prune) else { return false };
        run.is_brief = true;
        if run.advance() == Next::Done {
            self.end_run(index);
        }
        self.rest.add_sleep_for_batch(start);
        self.slots[index].run.is_some()
    }

    fn end_run(&mut self, index: usize) {
        let slot = &mut self.slots[index];
        let Some(run) = slot.run.take() else { return };
        let (is_worth_telling, interval) = (run.is_worth_telling(), settings::INTERVAL.duration());
        slot.upkeep_due = Timestamp::now() + interval;
        let report = run.end();
        slot.due = slot.due.max(Timestamp::now() + LEAST_PAUSE);
        if let Some(until) = report.outcomes.until() {
            slot.due = slot.due.min(until.max(Timestamp::now() + LEAST_PAUSE));
        }
        // A first "done" changes prune_status, but is not worth a line in the log.
        if is_worth_telling && report.needs_attention() {
            report::warn(format!("synapse_prune: database \"{}\": {}", database_name(), report.sentence()), "");
        } else if is_worth_telling && (report.rows_removed != 0 || report.status != Status::Done) {
            self.to_log.push(report.sentence());
        }
    }

    /// Rests outside any transaction, and ends each run whose lock somebody else is waiting for.
    fn rest(&mut self, at_least: Duration) -> Result<(), Leave> {
        let start = Instant::now();
        bgworker::show_activity("resting", false);
        loop {
            check_may_continue()?;
            for index in 0..self.slots.len() {
                if self.slots[index].run.as_ref().is_some_and(Runner::is_wanted) {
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

    fn log_reports(&mut self) {
        if !self.to_log.is_empty() {
            report::log(&format!("database \"{}\": {}", database_name(), std::mem::take(&mut self.to_log).join(" | ")));
        }
    }
}

fn database_name() -> String {
    Commits::Worker.transaction(|| Sql::as_current_role().one("SELECT current_database()::text", &[]))
}

fn check_may_continue() -> Result<(), Leave> {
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
