//! One run of a task, and what the engine lends it for each batch.
//!
//! A task does one bounded batch when asked, and says what is left. The engine runs each batch in a subtransaction,
//! holds the task's runner lock for the whole run, and sizes batches by their time. Any batch may be the last, so a
//! task keeps its progress in the database. After a batch that was rolled back, the engine starts a new [`Run`].
//!
//! Whatever hinders a task is an [`Outcome`], and the worst of a run gives its status. A task can [`Batch::report`] one
//! and go on, or return it to roll the batch back. If it is about an [`Item`], the engine sets that item aside for the
//! rest of the run and starts another batch; otherwise the run ends.

use std::any::{Any, TypeId};
use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::{Access, Counted, Estimate};
use crate::outcome::{Item, Outcome, Outcomes, Status, reasons};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Oid, Timestamp, bgworker, hooks, server};
use crate::storage::Samples;
use crate::synapse::Synapse;

/// A brief batch aims for this fraction of `batch_time`.
pub const BRIEF_DIVISOR: u32 = 10;

pub trait Run {
    /// A batch with nothing to do must write nothing.
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome>;
    /// Asked of a dry run that has ended, for the plan and the reports.
    fn estimate(&self, counted: &Counted) -> Estimate;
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
    pub samples: Rc<Samples>,
}

impl Request {
    pub fn new(mode: Mode, commits: Commits) -> Self {
        let (offline, room, runs_to_its_end, is_only_task, samples) = Default::default();
        Self { mode, commits, offline, room, runs_to_its_end, is_only_task, caller: server::current_role(), samples }
    }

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
    /// An estimate, in the same unit. If the budget cuts a dry run short, it is added to the count; without
    /// one, the plan then has no figure.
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
    /// As `Poll`, but no budget stops it: a vacuum or reindex of ours would be lost, or a room would stay locked.
    Supervise(Duration),
    /// The run has ended.
    Done,
}

impl Next {
    pub fn awaits_process(self) -> bool {
        matches!(self, Self::Poll(_) | Self::Supervise(_))
    }
}

/// The counts of a run that the engine reads.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    /// To the file system.
    pub bytes_given_back: i64,
    /// Dead space that is still in the files.
    pub bytes_remaining: Option<i64>,
    /// The summary is worth reading even though nothing was removed.
    pub has_notes: bool,
    /// The name of the task that has garbage to find again.
    pub left_garbage_for: Option<&'static str>,
    /// When the grace period of all that the task has marked is over.
    pub grace_ends: Option<Timestamp>,
}

/// One value of each type, which the engine keeps for the length of a run, also across a rollback.
pub type Counts = HashMap<TypeId, Rc<dyn Any>>;
/// The next batch's size for each kind of work.
pub type BatchSizes = HashMap<&'static str, i64>;

/// The work of one batch, in a task's own units.
#[derive(Clone, Copy)]
pub struct Work {
    pub kind: &'static str,
    pub size: i64,
    pub used: i64,
    /// Enough to be worth a transaction.
    pub least: i64,
    /// When the size was asked for. The batch's time before that does not depend on the size, so it is not timed.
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
    sizes: &'a BatchSizes,
    counts: RefCell<Counts>,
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
        sizes: &'a BatchSizes,
        counts: Counts,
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

    /// The run's counts so far: [`Totals`], or a type of the task's own.
    pub fn counts<T: Clone + Default + 'static>(&self) -> T {
        self.counts
            .borrow()
            .get(&TypeId::of::<T>())
            .and_then(|counts| counts.downcast_ref())
            .cloned()
            .unwrap_or_default()
    }

    /// Changes them, unless the batch is rolled back.
    pub fn count<T: Clone + Default + 'static>(&self, change: impl FnOnce(&mut T)) {
        let mut counts = self.counts();
        change(&mut counts);
        self.counts.borrow_mut().insert(TypeId::of::<T>(), Rc::new(counts));
    }

    /// Says that rows of this table have become garbage, so that the task which prunes it looks again.
    pub fn leave_garbage_in(&self, table: &str) {
        let task = super::task_with(Access::Prune, table).expect("a task prunes that table");
        task.search_again();
        self.count(|totals: &mut Totals| totals.left_garbage_for = Some(task.name()));
    }

    /// The run's counts, and the work that was timed.
    pub fn finish(self) -> (Counts, Option<Work>) {
        (self.counts.into_inner(), self.work.get())
    }
}

/// A check under locks must see what committed while we waited for them. `guard` is the name by which tests know it.
pub fn check_isolation(guard: &str) -> Result<(), Outcome> {
    if transaction::is_read_committed() || !hooks::guard(guard) { Ok(()) } else { Err(reasons::isolation_level()) }
}
