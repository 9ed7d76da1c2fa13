//! The contract between a task and the engine.
//!
//! A task does one bounded batch when asked, and says what is left. The engine runs each batch in a subtransaction,
//! holds the task's runner lock for the whole run, and sizes batches by their time. Any batch may be the last, so a
//! task keeps its progress in the database. After a batch that was rolled back, the engine starts a new task object.
//!
//! Whatever hinders a task is an [`Outcome`], and the worst of a run gives its status. A task can [`Batch::report`] one
//! and go on, or return it to roll the batch back. If it is about an [`Item`], the engine sets that item aside for the
//! rest of the run and starts another batch; otherwise the run ends.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use crate::outcome::{Item, Outcome, Outcomes, Status};
use crate::pg::transaction::Commits;
use crate::pg::{Oid, bgworker};
use crate::synapse::{Store, Synapse};

/// A brief batch aims for this fraction of `batch_time`.
pub const BRIEF_DIVISOR: u32 = 10;
/// The [`Batch::count`] by which a task says that it has left state groups unused.
pub const LEFT_GARBAGE: &str = "left_garbage";

/// A task counts this to have `prune_all()` show its summary, even though it has removed nothing.
pub const NOTES: &str = "notes";

/// Counts of a task that shrinks files, which each batch brings up to date.
pub const BYTES_GIVEN_BACK: &str = "bytes given back";
pub const BYTES_TO_GO: &str = "bytes still to give back";

pub struct Spec {
    pub name: &'static str,
    pub subject: Subject,
    pub timing: Timing,
    pub on_by_default: bool,
    /// It honours [`Request::room`].
    pub per_room: bool,
    /// It honours [`Mode::Upkeep`] and [`Mode::StandDown`]; other tasks never see those.
    pub has_upkeep: bool,
    /// Says who does the job instead, if the task is to stay off even though `synapse_prune.tasks` has it.
    pub done_by_another: fn(&Synapse) -> Option<&'static str>,
    pub start: fn(&'static Spec) -> Box<dyn Run>,
}

/// What a task works on. For any of Synapse's tables, the caller needs their owner's rights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Store(Store),
    AllTables,
    Publications,
}

/// When the worker runs a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    EveryRound,
    /// And only while the standbys keep up.
    WorkHours,
    /// As `WorkHours`, once the tasks before it have no backlog.
    AfterBacklog,
}

impl Spec {
    pub const fn new(name: &'static str, subject: Subject, start: fn(&'static Spec) -> Box<dyn Run>) -> Self {
        Self {
            name,
            subject,
            timing: Timing::WorkHours,
            on_by_default: true,
            per_room: false,
            has_upkeep: false,
            done_by_another: |_| None,
            start,
        }
    }

    /// It takes room for marks, copies or new rows before it frees any. On a tight disk, `reclaim` goes first.
    pub fn adds_rows(&self) -> bool {
        self.subject == Subject::Store(Store::State)
    }
}

pub trait Run {
    /// A batch with nothing to do must write nothing.
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome>;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    Prune,
    /// Count what would go once any waiting is over. A write is an error. There is no runner lock.
    DryRun,
    /// Heavy work must wait: do only what cannot wait.
    Upkeep,
    /// The task is off: do the upkeep, and take back what it has begun.
    StandDown,
}

#[derive(Clone)]
pub struct Request {
    pub mode: Mode,
    pub commits: Commits,
    /// Synapse is stopped. The engine looks for other clients before each batch.
    pub offline: bool,
    pub room: Option<String>,
    /// No budget and no end of `work_hours` will cut the run short.
    pub runs_to_its_end: bool,
    /// The call is for this task alone.
    pub is_only_task: bool,
    /// Whose rights the work is done under. The worker is a superuser.
    pub caller: Oid,
}

impl Request {
    pub fn is_dry_run(&self) -> bool {
        self.mode == Mode::DryRun
    }

    pub fn by_worker(&self) -> bool {
        self.commits == Commits::Worker
    }
}

/// What a batch that commits has done, and what comes next.
pub struct Progress {
    /// By this batch alone.
    pub rows_removed: i64,
    /// An estimate, in the same unit. If the budget cuts a dry run short, it is added to the count.
    pub remaining: Option<i64>,
    /// Sentences for a person, about what the whole run has done so far. The engine adds what has hindered it.
    pub detail: String,
    pub next: Next,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    More,
    /// More, after leaving others this long. Resting helps nobody in `prune_now()`, so there it ends the run.
    Rest(Duration),
    /// Another process works for us: ask again after this long. Meanwhile other tasks do only their upkeep.
    Poll(Duration),
    /// As `Poll`, for a vacuum or reindex of our own. Its work would be lost, so no budget stops it.
    Supervise(Duration),
    /// The run has ended.
    Done,
}

impl Next {
    pub fn awaits_process(self) -> bool {
        matches!(self, Self::Poll(_) | Self::Supervise(_))
    }
}

/// Numbers by name, which the engine keeps for the length of a run.
pub type Tally = BTreeMap<&'static str, i64>;

/// The work of one batch, in a task's own units.
#[derive(Clone, Copy)]
pub struct Work {
    pub kind: &'static str,
    pub size: i64,
    pub used: i64,
    /// Enough to be worth a transaction.
    pub least: i64,
    /// What came before does not depend on the size, and must not shrink it.
    pub began: Instant,
}

/// What the engine lends a task for one batch.
pub struct Batch<'a> {
    pub request: &'a Request,
    /// What it aims for, for work that watches the clock instead of asking for a [`Self::size`].
    pub time: Duration,
    /// Others are writing, and the worker keeps out of their way.
    pub is_brief: bool,
    task: &'static str,
    sizes: &'a Tally,
    counts: RefCell<Tally>,
    earlier: &'a Outcomes,
    reported: RefCell<Vec<Outcome>>,
    /// The items of `reported`.
    set_aside: RefCell<HashSet<Item>>,
    item: RefCell<Option<Item>>,
    work: Cell<Option<Work>>,
    synapse: OnceCell<Result<Synapse, Outcome>>,
}

impl<'a> Batch<'a> {
    pub fn new(
        task: &'static str,
        request: &'a Request,
        batch_time: Duration,
        is_brief: bool,
        sizes: &'a Tally,
        counts: Tally,
        earlier: &'a Outcomes,
    ) -> Self {
        Self {
            request,
            time: batch_time / if is_brief { BRIEF_DIVISOR } else { 1 },
            is_brief,
            task,
            sizes,
            counts: counts.into(),
            earlier,
            reported: RefCell::default(),
            set_aside: RefCell::default(),
            item: RefCell::default(),
            work: Cell::default(),
            synapse: OnceCell::new(),
        }
    }

    pub fn synapse(&self) -> Result<&Synapse, Outcome> {
        let locate =
            || Synapse::locate().and_then(|synapse| synapse.check_caller(self.request.caller).map(|()| synapse));
        self.synapse.get_or_init(locate).as_ref().map_err(Outcome::clone)
    }

    /// How many units of this kind of work fit in the batch: about `first` until one has been timed, and never
    /// above `most`, which bounds memory. `kind` shows in `pg_stat_activity`. The last kind asked for is the one timed.
    pub fn size(&self, kind: &'static str, first: i64, most: i64) -> i64 {
        if self.request.by_worker() {
            bgworker::show_activity(&format!("{}: {kind}", self.task), true);
        }
        let least = first / 4;
        let first = if self.is_brief { least } else { first };
        let size = self.sizes.get(kind).copied().unwrap_or(first).clamp(1, most);
        self.work.set(Some(Work { kind, size, used: size, least, began: Instant::now() }));
        size
    }

    /// Says how many units the batch really did, when that differs from [`Self::size`].
    pub fn used(&self, units: i64) {
        self.work.set(self.work.get().map(|work| Work { used: units, ..work }));
    }

    /// Says what is in the way, unless the batch is rolled back. Its item, if it has one, is set aside.
    pub fn report(&self, outcome: Outcome) {
        self.set_aside.borrow_mut().extend(outcome.item.clone());
        self.reported.borrow_mut().push(outcome);
    }

    pub fn reported(&self) -> Vec<Outcome> {
        self.reported.borrow().clone()
    }

    pub fn is_set_aside(&self, item: &Item) -> bool {
        self.earlier.is_set_aside(item) || self.set_aside.borrow().contains(item)
    }

    /// Whether anything has been reported that keeps the run from ending as `done`.
    pub fn is_hindered(&self) -> bool {
        self.reported.borrow().iter().chain(self.earlier.worst()).any(|outcome| outcome.status > Status::Done)
    }

    /// Says which item an error of the server's is about from here on.
    pub fn work_on(&self, item: Option<Item>) {
        self.item.replace(item);
    }

    pub fn item(&self) -> Option<Item> {
        self.item.borrow().clone()
    }

    /// Adds to a count of the run, unless the batch is rolled back. Returns the total.
    pub fn count(&self, name: &'static str, amount: i64) -> i64 {
        *self.counts.borrow_mut().entry(name).and_modify(|total| *total += amount).or_insert(amount)
    }

    pub fn total(&self, name: &'static str) -> i64 {
        self.count(name, 0)
    }

    /// `None` if the task keeps no such count.
    pub fn counted(&self, name: &'static str) -> Option<i64> {
        self.counts.borrow().get(name).copied()
    }

    /// The run's counts, and the work that was timed.
    pub fn finish(self) -> (Tally, Option<Work>) {
        (self.counts.into_inner(), self.work.get())
    }
}
