//! One run of one task, advanced a batch at a time by a driver.

use std::time::{Duration, Instant};

use super::record::Record;
use super::{Outcome, Status, gates, pace};
use crate::pg::lock::{Lock, Until};
use crate::pg::report::Code;
use crate::pg::server;
use crate::pg::transaction::{self, Caught, Commits};
use crate::settings;
use crate::tasks::{self, Batch, Halt, Mode, Next, Request, Spec, Tally, Task, space};

/// Long enough for the worker to finish a batch and give the task up to a SQL call.
const WAIT_FOR_RUNNER: Duration = Duration::from_secs(1);
const TRIES_UNDER_CONTENTION: u32 = 4;
const REST_UNDER_CONTENTION: Duration = Duration::from_millis(100);
/// A batch that removes nothing is recorded only this often.
const RECORD_EVERY: Duration = Duration::from_secs(5);

/// What the driver does next.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    /// Ask again, after at least this rest.
    Again(Duration),
    /// See [`Next::Poll`].
    Poll(Duration),
    Finished,
}

pub struct Run {
    pub spec: &'static Spec,
    pub outcome: Outcome,
    /// Keep the next batch far shorter than `batch_time`, for the sake of other writers.
    pub is_brief: bool,
    /// See [`Batch::hurry`].
    pub is_urgent: bool,
    request: Request,
    task: Option<Box<dyn Task>>,
    runner_lock: Option<Lock>,
    sizes: Tally,
    counts: Tally,
    record: Record,
    recorded_at: Instant,
    contended: u32,
}

impl Run {
    pub fn new(spec: &'static Spec, request: Request) -> Self {
        Self {
            spec,
            outcome: Outcome::new(spec.name, Status::More, ""),
            is_brief: false,
            is_urgent: false,
            request,
            task: None,
            runner_lock: None,
            sizes: Tally::new(),
            counts: Tally::new(),
            record: Record::begin(),
            recorded_at: Instant::now(),
            contended: 0,
        }
    }

    pub fn mode(&self) -> Mode {
        self.request.mode
    }

    pub fn is_news(&self) -> bool {
        self.record.is_news
    }

    /// Whether another runner is waiting for this task.
    pub fn is_wanted(&self) -> bool {
        self.runner_lock.is_some_and(Lock::has_waiters)
    }

    /// Runs one batch, in one transaction.
    pub fn advance(&mut self) -> Step {
        server::check_for_interrupts();
        let start = Instant::now();
        let step = self.request.commits.transaction(|| {
            if let Err(halt) = self.enter() {
                // Not ours to record: we may not write, or another runner has the task.
                return self.halt(halt);
            }
            let step = self.batch().unwrap_or_else(|halt| {
                let step = self.halt(halt);
                if step == Step::Finished {
                    self.save();
                }
                step
            });
            // The run's last commit flushes this one too. Meanwhile Synapse need not wait on our locks for the disk.
            if step != Step::Finished && self.request.commits != Commits::Caller {
                transaction::commit_without_flush();
            }
            step
        });
        self.outcome.elapsed += start.elapsed();
        step
    }

    /// Ends the run, finished or not.
    pub fn end(mut self) -> Outcome {
        self.task = None;
        if let Some(lock) = self.runner_lock {
            if self.outcome.status == Status::More {
                self.request.commits.transaction(|| gates::check_install().map(|()| self.save()).is_ok());
            }
            if self.request.commits != Commits::Caller {
                lock.release();
            }
        }
        self.outcome
    }

    fn enter(&mut self) -> Result<(), Halt> {
        gates::check_install()?;
        if self.request.is_dry_run() || self.runner_lock.is_some() {
            return Ok(());
        }
        gates::check_may_write()?;
        let lock = tasks::runner_lock(self.spec.name);
        // The caller's uncommitted work must keep others out too.
        let until = if self.request.commits == Commits::Caller { Until::TransactionEnds } else { Until::Released };
        let patient = !self.request.by_worker() && self.request.mode == Mode::Prune;
        if !(lock.try_acquire(until) || (patient && tasks::wait_for_runner(lock, until, WAIT_FOR_RUNNER))) {
            let detail = "Another runner is working on this task: a prune_all(), the background worker, \
                          or a prune_now() whose transaction is still open.";
            return Err(Halt::Waiting { detail: detail.into(), until: None });
        }
        self.runner_lock = Some(lock);
        Ok(())
    }

    fn batch(&mut self) -> Result<Step, Halt> {
        let spec = self.spec;
        let batch_time = settings::BATCH_TIME.duration();
        let batch = Batch::new(spec.name, &self.request, self.is_brief, &self.sizes, self.counts.clone());
        let (mut outcome, mut record) = (self.outcome.clone(), None);
        let meter = space::Meter::start();
        let (step, ended) = transaction::attempt(|| {
            if self.request.is_dry_run() {
                transaction::forbid_writes();
            }
            gates::check_offline(&self.request)?;
            let start = Instant::now();
            let progress = self.task.get_or_insert_with(|| (spec.start)(spec)).step(&batch)?;
            let ended = Instant::now();
            let (step, status, until) = match progress.next {
                Next::More => (Step::Again(Duration::ZERO), Status::More, None),
                Next::Rest(rest) => (Step::Again(rest), Status::More, None),
                Next::Poll(wait) => (Step::Poll(wait), Status::More, None),
                Next::Done => (Step::Finished, Status::Done, None),
                Next::Refused => (Step::Finished, Status::Refused, None),
                Next::Failed => (Step::Finished, Status::Failed, None),
                Next::Waiting { until } => (Step::Finished, Status::Waiting, until),
            };
            outcome.rows_removed += progress.rows_removed;
            (outcome.status, outcome.until) = (status, until);
            (outcome.remaining, outcome.detail) = (progress.remaining, progress.detail);
            let is_due =
                step == Step::Finished || progress.rows_removed != 0 || self.recorded_at.elapsed() > RECORD_EVERY;
            if is_due && self.request.mode == Mode::Prune {
                let so_far = Outcome { elapsed: outcome.elapsed + (ended - start), ..outcome.clone() };
                record = Some(self.record.save(&so_far, self.request.commits));
            }
            Ok::<_, Halt>((step, ended))
        })?;
        self.is_urgent = batch.is_urgent();
        let (counts, work) = batch.finish();
        if let Some(work) = work {
            let took = ended - work.began;
            let in_time = match self.is_brief {
                true => pace::next_brief_size(work, took, batch_time),
                false => pace::next_size(work.size, work.used, took, batch_time),
            };
            self.sizes.insert(work.kind, in_time.min(meter.fitting(work.used)));
        }
        if let Some(record) = record {
            (self.record, self.recorded_at) = (record, Instant::now());
        }
        (self.outcome, self.counts, self.contended) = (outcome, counts, 0);
        Ok(step)
    }

    fn halt(&mut self, halt: Halt) -> Step {
        // What it remembers may have been rolled back.
        self.task = None;
        (self.outcome.status, self.outcome.detail, self.outcome.until) = match halt {
            Halt::Refused(refusal) => (Status::Refused, refusal.sentence(), None),
            Halt::Waiting { detail, until } => (Status::Waiting, detail, until),
            Halt::Failed(detail) => (Status::Failed, detail, None),
            Halt::Error(error) if error.is_contention() => {
                self.contended += 1;
                if self.contended < TRIES_UNDER_CONTENTION && self.request.commits != Commits::Caller {
                    return Step::Again(REST_UNDER_CONTENTION * self.contended);
                }
                (Status::Waiting, gates::describe_contention(), None)
            }
            Halt::Error(error) => (Status::Failed, describe_error(&error), None),
        };
        Step::Finished
    }

    fn save(&mut self) {
        if self.request.mode == Mode::Prune {
            self.record = self.record.try_save(&self.outcome, self.request.commits);
        }
    }
}

fn describe_error(error: &Caught) -> String {
    let advice = match error.code {
        Code::ERRCODE_DISK_FULL => Some("Free some space; the next run goes on from the last commit."),
        _ => error.hint.as_deref(),
    };
    let message = format!("The batch was rolled back: {}.", error.message);
    [Some(message.as_str()), error.detail.as_deref(), advice].into_iter().flatten().collect::<Vec<_>>().join(" ")
}
