//! Moves the rows at the end of a table into free space nearer its start.
//!
//! A row is moved by an UPDATE that changes nothing. Unlike a DELETE and INSERT, that leaves a link from the old
//! version to the new: a READ COMMITTED writer follows it, `FOR KEY SHARE` neither waits nor fails, no foreign key
//! acts, and long values stay where they are. Rows are found by position, never through an index. The server keeps a
//! new version in the old one's page while there is room, so the UPDATE is repeated until the page is full.
//!
//! What remains is that a REPEATABLE READ transaction which changes a row that we moved after its snapshot must start
//! again, and Synapse tries only five times. So a batch is rolled back if anyone waits for it, none starts while a
//! slow transaction writes to the table, and commits are spaced so that a quick one cannot meet five.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::job::{Context, StepResult};
use super::parts::Part;
use super::survey::Survey;
use crate::outcome::reasons;
use crate::pg::lock::Until;
use crate::pg::maintenance::PAGE_BYTES;
use crate::pg::maintenance::placement::{self, Tid};
use crate::pg::transaction::{self, Caught};
use crate::pg::{Sql, hooks, server};
use crate::synapse::Synapse;
use crate::tasks::{self, Next, compress, space, state_groups, streams};

/// Pages emptied between two looks at the clock and at who waits.
const STRIDE: u32 = 32;
/// A whole stride takes several times as long as a brief batch should.
const BRIEF_STRIDE: u32 = 4;
/// Each stride is a subtransaction, and beyond 64 of them every snapshot in the server gets slower.
const MAX_STRIDES: u32 = 48;
/// A transaction older than this is slow. Five quick ones fit between five commits that are `SPACING` apart.
const SLOW: Duration = Duration::from_millis(100);
const SPACING: Duration = Duration::from_millis(130);
const STAND_BACK: Duration = Duration::from_millis(250);

/// Why a pass ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Packed,
    /// The indexes have grown by half the room that there was: vacuum must give some back first.
    RoomIsShort,
    /// Moves that were rolled back may have used up the free space, until the next vacuum.
    Disturbed,
}

pub struct Mover {
    /// The pages from here on have been emptied.
    pub emptied_from: u32,
    pub end: End,
    goal: u32,
    least_headroom: i64,
    /// After standing back: one clear look could fall between two tries of the same transaction.
    must_look_twice: bool,
    held_up_since: Option<Instant>,
}

/// Why a batch was rolled back.
enum Undo {
    InTheWay(String),
    Error(Caught),
}

impl From<Caught> for Undo {
    fn from(error: Caught) -> Self {
        if error.is_contention() {
            Self::InTheWay("another transaction holds a lock on it or on its last rows".into())
        } else {
            Self::Error(error)
        }
    }
}

/// Why one stride was rolled back.
enum Stuck {
    /// A row found no room nearer the start. The strides before it stand.
    Full,
    Error(Caught),
}

impl From<Caught> for Stuck {
    fn from(error: Caught) -> Self {
        Self::Error(error)
    }
}

impl Mover {
    /// The first step must come in a later transaction.
    pub fn begin(part: &Part, survey: &Survey) -> Self {
        placement::fill_from_the_front(part.oid);
        let packed = (survey.packed() / PAGE_BYTES) as u32;
        Self {
            emptied_from: survey.pages(),
            end: End::Packed,
            // Some room must stay for the rows that Synapse adds meanwhile, or they go to a new page and pin the end.
            // The larger the file, the longer that is.
            goal: packed + (packed / 50 + 2).max((survey.pages() / 100).min(256)),
            least_headroom: space::headroom() / 2,
            must_look_twice: false,
            held_up_since: None,
        }
    }

    pub fn bytes_left(&self) -> i64 {
        i64::from(self.emptied_from.saturating_sub(self.goal)) * PAGE_BYTES
    }

    pub fn step(&mut self, part: &Part, context: &Context) -> StepResult {
        if self.emptied_from <= self.goal {
            return Ok(None);
        }
        space::ensure(0)?;
        if space::headroom() < self.least_headroom {
            self.end = End::RoomIsShort;
            return Ok(None);
        }
        let began = Instant::now();
        match transaction::attempt(|| self.batch(part, context)) {
            Ok(None) => {
                self.must_look_twice = false;
                Ok(Some(Next::Rest(STAND_BACK)))
            }
            Ok(Some(emptied_from)) => {
                (self.emptied_from, self.held_up_since) = (emptied_from, None);
                let is_alone = !context.by_worker && server::other_clients().is_empty();
                Ok(Some(if is_alone { Next::More } else { Next::Rest(SPACING.saturating_sub(began.elapsed())) }))
            }
            Err(Undo::InTheWay(_)) if self.held_up_since.get_or_insert(began).elapsed() < context.patience() => {
                self.must_look_twice = true;
                Ok(Some(Next::Rest(STAND_BACK)))
            }
            Err(Undo::InTheWay(cause)) => Err(reasons::move_gave_way(&part.table_name, cause)),
            Err(Undo::Error(error)) => error.raise(),
        }
    }

    /// Returns the new emptied_from, or `None` if it has only looked.
    fn batch(&mut self, part: &Part, context: &Context) -> Result<Option<u32>, Undo> {
        let (synapse, began, meter) = (context.synapse, Instant::now(), space::Meter::start());
        // From here on, nobody can add a trigger or a rule.
        synapse.planned_freely().execute(&format!("LOCK ONLY {} IN ROW EXCLUSIVE MODE", part.name), &[]);
        if let Some(obstacle) = part.obstacle() {
            return Err(Undo::InTheWay(format!("now {obstacle}")));
        }
        check_no_purge(synapse)?;
        keep_other_tasks_out()?;
        check_no_slow_writer(part)?;
        if self.must_look_twice {
            return Ok(None);
        }
        // In case this batch is rolled back.
        let end = std::mem::replace(&mut self.end, End::Disturbed);
        let (update, mut emptied_from, mut strides) = (idle_update(part), self.emptied_from, 0);
        let stride = if context.is_brief { BRIEF_STRIDE } else { STRIDE };
        while emptied_from > self.goal && strides < MAX_STRIDES {
            // Ever shorter toward the goal, which is an estimate: the stride that finds no room is lost.
            let pages = emptied_from - ((emptied_from - self.goal) / 4).clamp(1, stride)..emptied_from;
            placement::close_pages(part.oid, pages.clone());
            match transaction::attempt(|| empty_pages(synapse, &update, &pages)) {
                Ok(had_rows) => strides += u32::from(had_rows),
                Err(Stuck::Full) => {
                    self.goal = emptied_from;
                    break;
                }
                Err(Stuck::Error(error)) => return Err(error.into()),
            }
            emptied_from = pages.start;
            if strides > 0 {
                hooks::pause("rows_moved");
                check_nobody_waits()?;
            }
            if began.elapsed() >= context.batch_time || meter.is_spent() {
                break;
            }
        }
        check_no_purge(synapse)?;
        self.end = end;
        Ok(Some(emptied_from))
    }
}

pub fn is_purging(synapse: &Synapse) -> bool {
    synapse.require("worker_read_write_locks").is_ok() && !synapse.main().rooms_under_purge().is_empty()
}

fn check_no_purge(synapse: &Synapse) -> Result<(), Undo> {
    if is_purging(synapse) { Err(Undo::InTheWay("Synapse is purging a room".into())) } else { Ok(()) }
}

/// An UPDATE of this table that changes nothing, up to its WHERE.
fn idle_update(part: &Part) -> String {
    let column: String = Sql::private().one(
        "SELECT quote_ident(attname) FROM pg_attribute
         WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attidentity = '' AND attgenerated = ''
         ORDER BY attlen < 0, attnum LIMIT 1",
        &[&part.oid],
    );
    format!("UPDATE ONLY {} SET {column} = {column}", part.name)
}

/// Returns whether there were rows in them.
fn empty_pages(synapse: &Synapse, update: &str, pages: &Range<u32>) -> Result<bool, Stuck> {
    let mut tids: Vec<Tid> = synapse.rows(
        &format!("{update} WHERE ctid >= $1 AND ctid < $2 RETURNING ctid"),
        &[&Tid::start_of(pages.start), &Tid::start_of(pages.end)],
    );
    let had_rows = !tids.is_empty();
    let again = format!("{update} WHERE ctid = ANY ($1) RETURNING ctid");
    // Each round leaves a version behind that nothing can remove before we commit, so this ends.
    loop {
        if tids.iter().any(|tid| tid.page >= pages.end) {
            return Err(Stuck::Full);
        }
        tids.retain(|tid| pages.contains(&tid.page));
        if tids.is_empty() {
            return Ok(had_rows);
        }
        let expected = tids.len();
        tids = synapse.rows(&again, &[&tids]);
        assert_eq!(tids.len(), expected, "rows that this transaction had just written could not be found again");
    }
}

/// They may work through a table by position, and would miss a row that moves behind them.
fn keep_other_tasks_out() -> Result<(), Undo> {
    let mut others = [streams::TASKS, state_groups::TASKS, compress::TASKS].into_iter().flatten();
    match others.find(|spec| spec.heavy && !tasks::runner_lock(spec.name).try_acquire(Until::TransactionEnds)) {
        Some(spec) => Err(Undo::InTheWay(format!("another runner is working on the task {}", spec.name))),
        None => Ok(()),
    }
}

fn check_no_slow_writer(part: &Part) -> Result<(), Undo> {
    let writer: Option<i32> = Sql::private().optional(
        "SELECT pid FROM pg_locks l
         WHERE database = $1 AND relation = $2 AND mode IN ('RowExclusiveLock', 'RowShareLock')
           AND pid <> pg_backend_pid()
           AND (SELECT xact_start FROM pg_stat_get_activity(l.pid)) < clock_timestamp() - make_interval(secs => $3)",
        &[&server::database(), &part.oid, &SLOW.as_secs_f64()],
    );
    match writer.filter(|_| hooks::guard("slow_writer")) {
        Some(pid) => Err(Undo::InTheWay(format!("a long transaction of process {pid} is writing to it"))),
        None => Ok(()),
    }
}

fn check_nobody_waits() -> Result<(), Undo> {
    let waiter: Option<i32> = Sql::private().optional(
        "SELECT pid FROM pg_locks WHERE CASE WHEN NOT granted THEN pg_backend_pid() = ANY (pg_blocking_pids(pid)) END",
        &[],
    );
    match waiter.filter(|_| hooks::guard("move_gives_way")) {
        Some(pid) => Err(Undo::InTheWay(format!("process {pid} needed the same rows"))),
        None => Ok(()),
    }
}
