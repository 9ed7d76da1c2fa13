//! Empties the end of a table's file, a few pages at a time, into free space nearer its start.
//!
//! A batch is rolled back if anyone waits for it, and commits only when [`retries`] allows.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::job::{Context, MORE, Step};
use super::long_values::Owners;
use super::retries::{self, EarlierTransactions};
use crate::contract::{self, Next, TableUse};
use crate::outcome::{Outcome, Status, reasons};
use crate::pg::lock::Until;
use crate::pg::maintenance::{PAGE_BYTES, placement};
use crate::pg::transaction::{self, Caught};
use crate::pg::{Sql, activity, hooks};
use crate::storage::parts::{Kind, Part};
use crate::storage::space;
use crate::storage::survey::Survey;
use crate::synapse::Synapse;
use crate::synapse::moves::MovableTable;

/// Pages emptied in one subtransaction, between two looks at the clock and at who waits.
const PAGES_AT_ONCE: u32 = 32;
/// That many take several times as long as a brief batch should.
const PAGES_AT_ONCE_WHEN_BRIEF: u32 = 4;
/// Beyond 64 of them, every snapshot in the server gets slower.
const MAX_SUBTRANSACTIONS: u32 = 48;
const TRY_LATER: Step = Step::Again(Next::Rest(Duration::from_millis(250)));
const LOOK_AGAIN: Step = Step::Again(Next::Poll(Duration::from_millis(10)));

/// Why a pass ended.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum End {
    Packed,
    /// The indexes have grown by half the room that there was: vacuum must give some back first.
    RoomIsShort,
    /// Moves that were rolled back may have used up the free space, until the next vacuum.
    Disturbed,
}

/// How far one pass over a file has come, in pages.
#[derive(Clone, Copy)]
pub struct Pass {
    pub length_before: u32,
    pub emptied_from: u32,
    pub end: End,
}

pub struct Mover {
    pub pass: Pass,
    /// The length that the file should end with.
    target: u32,
    /// For a TOAST table.
    owners: Option<Owners>,
    least_headroom: i64,
    earlier: EarlierTransactions,
    /// How long the last batch took to move its rows. The next may begin that long before it may commit.
    time_to_move: Duration,
    held_up_since: Option<Instant>,
}

impl Mover {
    /// The first step must come in a later transaction.
    pub fn begin(part: &Part, survey: &Survey) -> Self {
        placement::fill_from_the_front(part.oid);
        let (length, packed) = (survey.pages(), (survey.packed() / PAGE_BYTES) as u32);
        // Some room must stay for the rows that Synapse adds meanwhile, or they go to a new last page and keep the file long.
        // The larger the file, the longer that is.
        let spare = (packed / 50 + 2).max((length / 100).min(256));
        Self {
            pass: Pass { length_before: length, emptied_from: length, end: End::Packed },
            target: packed + spare,
            owners: (part.kind == Kind::Toast).then(|| Owners::new(length)),
            least_headroom: space::headroom() / 2,
            earlier: EarlierTransactions::default(),
            time_to_move: Duration::ZERO,
            held_up_since: None,
        }
    }

    pub fn bytes_left(&self) -> i64 {
        i64::from(self.pass.emptied_from.saturating_sub(self.target)) * PAGE_BYTES
    }

    pub fn step(&mut self, part: &Part, context: &Context) -> Result<Step, Outcome> {
        if self.pass.emptied_from <= self.target {
            return Ok(Step::Finished);
        }
        if let Err(shortage) = space::ensure(0) {
            return Ok(Step::LacksRoom(shortage));
        }
        if space::headroom() < self.least_headroom {
            self.pass.end = End::RoomIsShort;
            return Ok(Step::Finished);
        }
        let began = Instant::now();
        if let Some(owners) = &mut self.owners {
            if owners.are_found() && self.pass.emptied_from == owners.first_page {
                *owners = Owners::new(self.pass.emptied_from);
            }
            if !owners.are_found() {
                owners.search(part, self.target, began + context.batch.time);
                return Ok(MORE);
            }
        }
        if let Some(pid) = self.earlier.still_open() {
            let has_waited_enough = self.held_up_since.get_or_insert(began).elapsed() >= context.patience();
            return if has_waited_enough { Err(retries::stays_open(&part.table_name, pid)) } else { Ok(LOOK_AGAIN) };
        }
        let rest = self.time_for_retries(context).saturating_sub(self.time_to_move);
        if !rest.is_zero() {
            return Ok(Step::Again(Next::Rest(rest)));
        }
        let moved = transaction::attempt(|| self.batch(part, context));
        self.earlier = EarlierTransactions::default();
        let hindrance = match moved {
            Ok(()) => return Ok(MORE),
            Err(outcome) if outcome.is_contention() => {
                reasons::move_gave_way(&part.table_name, "another transaction holds a lock on it or on its last rows")
            }
            Err(outcome) if outcome.status == Status::Waiting => outcome,
            Err(outcome) => return Err(outcome),
        };
        if self.held_up_since.get_or_insert(began).elapsed() >= context.patience() {
            return Err(hindrance);
        }
        Ok(TRY_LATER)
    }

    fn time_for_retries(&self, context: &Context) -> Duration {
        let is_alone = !context.batch.request.by_worker() && activity::other_clients().is_empty();
        if is_alone { Duration::ZERO } else { self.earlier.time_for_retries() }
    }

    fn batch(&mut self, part: &Part, context: &Context) -> Result<(), Outcome> {
        let began = Instant::now();
        let table = context.synapse.lock_for_moves(&part.table_name)?;
        check_no_purge(context.synapse, part)?;
        keep_other_tasks_out(part)?;

        // In case this batch is rolled back.
        let end = std::mem::replace(&mut self.pass.end, End::Disturbed);
        let emptied_from = table.without_triggers(|| self.empty_last_pages(&table, part, context, began))?;
        self.time_to_move = began.elapsed();
        retries::await_turn_to_commit(&part.table_name, self.time_for_retries(context), context.patience(), || {
            check_no_purge(context.synapse, part).and_then(|()| check_nobody_waits(part))
        })?;
        self.pass = Pass { emptied_from, end, ..self.pass };
        self.held_up_since = None;
        Ok(())
    }

    /// Returns the first page of the empty end.
    fn empty_last_pages(
        &mut self,
        table: &MovableTable,
        part: &Part,
        context: &Context,
        began: Instant,
    ) -> Result<u32, Outcome> {
        let meter = space::Meter::start();
        let most_pages = if context.batch.is_brief { PAGES_AT_ONCE_WHEN_BRIEF } else { PAGES_AT_ONCE };
        let (mut emptied_from, mut subtransactions) = (self.pass.emptied_from, 0);
        let first_page = self.owners.as_ref().map_or(self.target, |owners| owners.first_page);
        while emptied_from > first_page && subtransactions < MAX_SUBTRANSACTIONS {
            // Ever fewer toward the target, which is an estimate: the subtransaction that finds no room is lost.
            let count = ((emptied_from - first_page) / 4).clamp(1, most_pages);
            let pages = emptied_from - count..emptied_from;
            placement::mark_pages_full(part.oid, pages.clone());
            let empty_pages = || match &self.owners {
                Some(owners) => owners.move_values(table, part, &pages),
                None => move_rows(table, &pages),
            };
            match transaction::attempt::<_, Option<Caught>>(|| empty_pages().ok_or(None)) {
                Ok(moved) => subtransactions += u32::from(moved > 0),
                Err(Some(error)) => return Err(error.into()),
                Err(None) => {
                    self.target = emptied_from;
                    break;
                }
            }
            emptied_from = pages.start;
            if subtransactions > 0 {
                hooks::pause("rows_moved");
                check_nobody_waits(part)?;
            }
            if began.elapsed() >= context.batch.time || meter.is_spent() {
                break;
            }
        }
        Ok(emptied_from)
    }
}

/// Returns how many rows were in these pages, or `None` if one found no room nearer the start.
///
/// The server keeps a new version in the old one's page while there is room, so the UPDATE is repeated. Each round
/// leaves a version behind that nothing can remove before we commit, so the page fills and this ends.
fn move_rows(table: &MovableTable, pages: &Range<u32>) -> Option<usize> {
    let mut rows = table.rewrite_pages(pages);
    let moved = rows.len();
    loop {
        if rows.iter().any(|row| row.page >= pages.end) {
            return None;
        }
        rows.retain(|row| pages.contains(&row.page));
        if rows.is_empty() {
            return Some(moved);
        }
        let expected = rows.len();
        rows = table.rewrite_rows(&rows);
        assert_eq!(rows.len(), expected, "rows that this transaction had just written could not be found again");
    }
}

pub fn is_purging(synapse: &Synapse) -> bool {
    synapse.can_see_purges() && !synapse.main().rooms_under_purge().is_empty()
}

fn check_no_purge(synapse: &Synapse, part: &Part) -> Result<(), Outcome> {
    if is_purging(synapse) {
        return Err(reasons::move_gave_way(&part.table_name, "Synapse is purging a room"));
    }
    Ok(())
}

/// A task may work through a table by TID, and would miss a row that moves to a page that it has passed.
fn keep_other_tasks_out(part: &Part) -> Result<(), Outcome> {
    for task in contract::tasks().filter(|task| task.tables().iter().any(TableUse::is_changed)) {
        if !contract::runner_lock(task.name()).try_acquire(Until::TransactionEnds) {
            let why = format!("another process is working on the task {}", task.name());
            return Err(reasons::move_gave_way(&part.table_name, why));
        }
    }
    Ok(())
}

fn check_nobody_waits(part: &Part) -> Result<(), Outcome> {
    if !hooks::guard("move_gives_way") {
        return Ok(());
    }
    let waiter: Option<i32> = Sql::as_extension_owner().optional(
        "SELECT pid FROM pg_locks WHERE CASE WHEN NOT granted THEN pg_backend_pid() = ANY (pg_blocking_pids(pid)) END",
        &[],
    );
    let Some(pid) = waiter else { return Ok(()) };
    Err(reasons::move_gave_way(&part.table_name, format!("process {pid} needed the same rows")))
}
