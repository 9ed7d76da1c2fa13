//! One run of one task, advanced a batch at a time by a driver.

use std::rc::Rc;
use std::time::{Duration, Instant};

use super::pace::Pace;
use super::record::Record;
use super::{Report, gates};
use crate::contract::{self, Batch, Counts, Mode, Next, Request, Run, Task};
use crate::outcome::{Item, Outcome, Outcomes, Status, reasons};
use crate::pg::link::{self, KeepOpen};
use crate::pg::lock::{Lock, Until};
use crate::pg::{guc, hooks, maintenance, server, transaction};
use crate::settings;
use crate::storage::space;

/// Long enough for the worker to finish a batch and give the task up to a SQL call.
const WAIT_FOR_RUNNER: Duration = Duration::from_secs(1);
const TRIES_UNDER_CONTENTION: u32 = 4;
/// A task that starts afresh can succeed in its first batches each time, and then meet the same lock.
const MOST_RETRIES_IN_VAIN: u32 = 30;
const REST_UNDER_CONTENTION: Duration = Duration::from_millis(100);
/// After this many batches were rolled back, each for another item, the cause is not in the items.
const MOST_ROLLBACKS: u32 = 100;
/// In the caller's transaction a batch may take this fraction of the run so far. Short ones free no lock there, and
/// each leaves versions of our own rows that every later one has to pass over.
const LONG_RUN_DIVISOR: u32 = 50;
/// A batch that removes nothing is recorded only this often.
const RECORD_EVERY: Duration = Duration::from_secs(5);

pub struct Runner {
    task: &'static dyn Task,
    pub report: Report,
    /// Keep the next batch far shorter than `batch_time`, for the sake of other writers.
    pub is_brief: bool,
    request: Request,
    run: Option<Box<dyn Run>>,
    runner_lock: Option<Lock>,
    pace: Pace,
    counts: Counts,
    /// As in `report`, with every item that has been set aside.
    outcomes: Outcomes,
    record: Record,
    began: Instant,
    recorded_at: Instant,
    contended: u32,
    /// Batches that were tried again since the run last freed something. Each starts the task afresh.
    retries: u32,
    rollbacks: u32,
    link: KeepOpen,
}

impl Runner {
    pub fn new(task: &'static dyn Task, request: Request) -> Self {
        Self {
            task,
            report: Report::new(task.name(), Status::More),
            is_brief: false,
            request,
            run: None,
            runner_lock: None,
            pace: Pace::default(),
            counts: Counts::new(),
            outcomes: Outcomes::default(),
            record: Record::begin(),
            began: Instant::now(),
            recorded_at: Instant::now(),
            contended: 0,
            retries: 0,
            rollbacks: 0,
            link: KeepOpen::new(),
        }
    }

    pub fn mode(&self) -> Mode {
        self.request.mode
    }

    pub fn is_worth_telling(&self) -> bool {
        self.record.is_worth_telling
    }

    /// Whether another runner is waiting for this task.
    pub fn is_wanted(&self) -> bool {
        self.runner_lock.is_some_and(Lock::has_waiters)
    }

    /// An aborted transaction has taken the runner lock with it, so the next batch must ask again.
    pub fn forget_lock(&mut self) {
        self.runner_lock = None;
    }

    /// Runs one batch, in one transaction.
    pub fn advance(&mut self) -> Next {
        let start = Instant::now();
        let next = self.request.commits.transaction(|| {
            if let Err(outcome) = self.enter() {
                // Not recorded: we may not write, or another runner has the task.
                self.add(outcome);
                self.report.finish();
                return Next::Done;
            }
            let next = loop {
                server::check_for_interrupts();
                let batch = transaction::in_scratch_memory(|| {
                    guc::with_settings(maintenance::low_overhead_settings(true), || self.batch())
                });
                if let Some(next) = batch.map_or_else(|outcome| self.recover(outcome), Some) {
                    break next;
                }
            };
            // The run's last commit flushes this one too. Meanwhile Synapse need not wait on our locks for the disk.
            if next != Next::Done && self.request.commits.each_batch() {
                transaction::skip_flush_at_commit();
            }
            next
        });
        self.report.elapsed += start.elapsed();
        next
    }

    /// Ends the run, finished or not.
    pub fn end(mut self) -> Report {
        self.report.dry_run = self.run.take().filter(|_| self.request.is_dry_run()).map(Rc::from);
        if let Some(lock) = self.runner_lock {
            if self.report.status == Status::More {
                self.request.commits.transaction(|| gates::check_install().map(|()| self.save()).is_ok());
            }
            if self.request.commits.each_batch() {
                lock.release();
            }
        }
        drop(self.link);
        if link::is_open() {
            self.request.commits.transaction(link::close_unless_kept);
        }
        self.report
    }

    fn enter(&mut self) -> Result<(), Outcome> {
        gates::check_install()?;
        if self.request.is_dry_run() || self.runner_lock.is_some() {
            return Ok(());
        }
        gates::check_may_write()?;
        let lock = contract::runner_lock(self.task.name());
        // The caller's uncommitted work must keep others out too.
        let until = if self.request.commits.each_batch() { Until::Released } else { Until::TransactionEnds };
        let is_patient = !self.request.by_worker() && self.request.mode == Mode::Prune;
        if !(lock.try_acquire(until) || (is_patient && gates::wait_for_runner(lock, until, WAIT_FOR_RUNNER))) {
            return Err(reasons::other_runner());
        }
        self.runner_lock = Some(lock);
        Ok(())
    }

    fn batch_time(&self) -> Duration {
        let grows = !self.request.commits.each_batch() && hooks::guard("long_run_batches");
        settings::BATCH_TIME.duration().max(if grows {
            self.began.elapsed() / LONG_RUN_DIVISOR
        } else {
            Duration::ZERO
        })
    }

    /// Has the task do a batch, and records it, in one subtransaction.
    fn batch(&mut self) -> Result<Next, Outcome> {
        let (task, request, batch_time) = (self.task, &self.request, self.batch_time());
        let batch = Batch::new(
            task.name(),
            request,
            batch_time,
            self.is_brief,
            &self.pace.sizes,
            self.counts.clone(),
            &self.outcomes,
        );
        let (mut report, mut record) = (self.report.clone(), None);
        let meter = space::Meter::start();
        let attempt = transaction::attempt(|| {
            if request.is_dry_run() {
                transaction::forbid_writes();
            }
            if self.run.is_none() && matches!(request.mode, Mode::Prune | Mode::DryRun) {
                gates::check_settings()?;
            }
            gates::check_offline(request)?;
            let start = Instant::now();
            let progress = self.run.get_or_insert_with(|| task.start()).step(&batch)?;
            let ended = Instant::now();
            batch.work_on(None);

            report.rows_removed += progress.rows_removed;
            report.remaining = progress.remaining;
            report.totals = batch.counts();
            report.totals.bytes_given_back = report.totals.bytes_given_back.max(0);
            report.summary = progress.detail;
            if request.by_worker()
                && progress.next != Next::Done
                && let Some(left) = report.time_left(self.began.elapsed())
            {
                report.summary += &format!(" About {left} left.");
            }
            batch.reported().into_iter().for_each(|outcome| report.outcomes.add(outcome));
            if progress.next == Next::Done {
                report.finish();
            }
            let has_changed = progress.next == Next::Done
                || progress.rows_removed != 0
                || report.totals.bytes_given_back != self.report.totals.bytes_given_back;
            if (has_changed || self.recorded_at.elapsed() > RECORD_EVERY) && is_recorded(request, &report) {
                let so_far = Report { elapsed: report.elapsed + (ended - start), ..report.clone() };
                record = Some(self.record.save(&so_far, request.commits));
            }
            Ok((progress.next, ended))
        });
        let (next, ended) = attempt.map_err(|outcome| attribute_to_item(outcome, batch.item()))?;

        let reported = batch.reported();
        let (counts, work) = batch.finish();
        if let Some(work) = work {
            self.pace.learn(work, ended - work.began, batch_time, self.is_brief, meter.fitting(work.used));
        }
        if let Some(record) = record {
            (self.record, self.recorded_at) = (record, Instant::now());
        }
        if (report.rows_removed, report.totals.bytes_given_back)
            != (self.report.rows_removed, self.report.totals.bytes_given_back)
        {
            self.retries = 0;
        }
        (self.report, self.counts, self.contended) = (report, counts, 0);
        reported.into_iter().for_each(|outcome| self.add(outcome));
        Ok(next)
    }

    /// Decides what follows a batch that was rolled back. `None` means another at once, without the item at fault.
    fn recover(&mut self, mut outcome: Outcome) -> Option<Next> {
        // What it remembers may have been rolled back.
        self.run = None;
        if outcome.is_contention() {
            (self.contended, self.retries) = (self.contended + 1, self.retries + 1);
            if self.contended < TRIES_UNDER_CONTENTION
                && self.retries < MOST_RETRIES_IN_VAIN
                && self.request.commits.each_batch()
            {
                return Some(Next::Rest(REST_UNDER_CONTENTION * self.contended));
            }
            outcome = gates::name_lock_holder(outcome);
        }
        self.rollbacks += 1;
        let is_new_item = outcome.item.as_ref().is_some_and(|item| !self.outcomes.is_set_aside(item));
        self.add(outcome);
        if is_new_item && self.rollbacks < MOST_ROLLBACKS {
            return None;
        }
        self.report.summary.clear();
        self.report.finish();
        self.save();
        Some(Next::Done)
    }

    fn add(&mut self, outcome: Outcome) {
        self.outcomes.add(outcome);
        self.report.outcomes = self.outcomes.abridged();
    }

    fn save(&mut self) {
        if is_recorded(&self.request, &self.report) {
            self.record = self.record.try_save(&self.report, self.request.commits);
        }
    }
}

/// Upkeep leaves the task's status as it is, unless it fails.
fn is_recorded(request: &Request, report: &Report) -> bool {
    request.mode == Mode::Prune || (!request.is_dry_run() && report.status == Status::Failed)
}

/// Attributes an error of the server's to the item that was being worked on, unless it could hit any other item too.
fn attribute_to_item(outcome: Outcome, item: Option<Item>) -> Outcome {
    let is_at_fault = match (&outcome.error, &item) {
        (Some(error), Some(Item::Table(_))) => error.is_about_rows() || error.is_contention(),
        (Some(_), Some(Item::Room(_) | Item::Stream(_))) => outcome.is_about_rows(),
        _ => false,
    };
    match item.filter(|_| is_at_fault) {
        Some(item) => outcome.blamed_on(item),
        None => outcome,
    }
}
