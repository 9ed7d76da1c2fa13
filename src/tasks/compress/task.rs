//! A run that writes: survey, then room after room, as many windows as fit in a batch.

use super::plan::{Candidate, Plan, Reader, SkipReason, Window, base_ids, bases};
use super::queue::{self, Room};
use super::revisit::{self, Until};
use super::rewrite::{self, Attempt};
use super::survey::Survey;
use super::tables::Tables;
use super::verify::ReadBack;
use super::{adds_bases, backfill, max_hops};
use crate::contract::{self, Batch, Next, Progress};
use crate::outcome::{Item, Outcome, reasons};
use crate::pg::{hooks, server};
use crate::storage::space;
use crate::synapse::groups::GROUPS;
use crate::synapse::{Synapse, preconditions};
use crate::words::{count, number};

/// Batch sizes, in rows read. The largest bounds memory.
pub const FIRST_ROWS: i64 = 10_000;
pub const MAX_ROWS: i64 = 200_000;
/// The statements of any window cost about as much as this many rows.
pub const WINDOW_COST: i64 = 400;
const BYTES_PER_ROW: i64 = 400;
const MAX_TRIES: u32 = 2;
const MAX_POSTPONED_ROOMS: usize = 100;

#[derive(Default)]
pub struct Compression {
    /// Groups created after the run began are left to the next run.
    survey_to: Option<i64>,
    survey: Survey,
    is_prepared: bool,
    has_checked_watched: bool,
    remaining: Option<i64>,
    visit: Option<Visit>,
    has_visited: bool,
    next_rooms: Vec<String>,
    /// Rooms that stay in the queue for a later run.
    postponed: Vec<String>,
}

/// Groups rewritten and rows saved in the run so far.
#[derive(Clone, Copy, Default)]
struct RunCounts {
    rewritten: i64,
    saved: i64,
}

struct Visit {
    room: Room,
    reader: Reader,
    read_back: ReadBack,
    is_head_checked: bool,
    /// The windows are done, and the candidates for bases come next.
    is_at_bases: bool,
    failures: u32,
}

enum WindowEnd {
    More,
    /// The same window must be read again.
    Retry,
    RoomDone,
    Postponed(&'static str),
    LeaveAlone(Outcome),
}

impl Compression {
    pub fn step(&mut self, batch: &Batch, synapse: &Synapse) -> Result<Progress, Outcome> {
        contract::check_isolation("isolation_check")?;
        super::check_no_other_compressor(synapse)?;
        let saved_before = batch.counts::<RunCounts>().saved;
        let Some(highest) = synapse.state().highest_id() else { return Ok(self.progress(batch, 0, false)) };
        // If the stored id has not been assigned yet, Synapse's tables have been replaced by an older copy.
        let is_assigned = |&id: &i64| id <= highest || Some(id) <= synapse.state().last_id_drawn();
        let surveyed = queue::surveyed_through().filter(is_assigned).unwrap_or_else(|| {
            *self = Self::default();
            queue::start_again()
        });
        if batch.request.room.is_none() && surveyed < *self.survey_to.get_or_insert(highest) {
            self.prepare(synapse)?;
            let size = batch.size("surveying", 5000, 200_000);
            let (last, groups) = self.survey.read(synapse, surveyed, size);
            let has_more = groups == size && Some(last) < self.survey_to;
            // A call with a budget may end after any batch.
            let goes_on = has_more && (batch.request.runs_to_its_end || batch.request.by_worker());
            if !goes_on || self.survey.has_much_unsaved() {
                self.survey.save(synapse);
            }
            if has_more {
                let detail =
                    format!("Looking for rooms to compress: at state group {} of {}.", number(last), number(highest));
                return Ok(Progress { rows_removed: 0, remaining: None, detail, next: Next::More });
            }
            (self.survey_to, self.survey) = (Some(last), Survey::default());
        }

        if !std::mem::replace(&mut self.has_checked_watched, true) {
            revisit::queue_changed_rooms(synapse);
        }

        let size = batch.size("compressing", FIRST_ROWS, MAX_ROWS);
        let (mut used, mut has_more) = (0, self.choose_room(batch));
        if has_more {
            self.prepare(synapse)?;
            synapse.state().keep_outside_compressor_from_starting()?;
            super::check_no_other_compressor(synapse)?;
        }
        // A retry is not left to the next batch: a run that is one batch long would never get past it.
        while has_more && (used < size || self.visit.as_ref().is_some_and(|visit| visit.failures > 0)) {
            server::check_for_interrupts();
            used += self.advance(batch, synapse, (size - used).max(size / 4))?;
            has_more = self.choose_room(batch);
        }
        batch.used(used);
        Ok(self.progress(batch, batch.counts::<RunCounts>().saved - saved_before, has_more))
    }

    /// The checks that an idle round skips.
    fn prepare(&mut self, synapse: &Synapse) -> Result<(), Outcome> {
        if !std::mem::replace(&mut self.is_prepared, true) {
            preconditions::check_writable(synapse)?;
            preconditions::check_contents(synapse)?;
        }
        space::ensure_leaving_room_for_reclaim(0)
    }

    /// Returns whether there is a room to work on.
    fn choose_room(&mut self, batch: &Batch) -> bool {
        while self.visit.is_none() && self.postponed.len() < MAX_POSTPONED_ROOMS {
            let id = match &batch.request.room {
                Some(named) => (!self.has_visited).then(|| named.clone()),
                None => {
                    self.remaining.get_or_insert_with(|| queue::backlog().0);
                    if self.next_rooms.is_empty() {
                        self.next_rooms = queue::best(self.postponed.clone());
                    }
                    self.next_rooms.pop()
                }
            };
            self.has_visited = true;
            match id {
                Some(id) if batch.is_set_aside(&Item::Room(id.clone())) => self.postponed.push(id),
                Some(id) => match Room::load(&id) {
                    room if room.has_little_to_gain() && batch.request.room.is_none() => {
                        self.remaining = self.remaining.map(|remaining| remaining - room.gain);
                        Room { is_queued: false, ..room }.save();
                    }
                    room => self.visit = Some(Visit::new(room)),
                },
                None => break,
            }
        }
        self.visit.is_some()
    }

    /// Does one window of the chosen room. Returns its cost, in rows.
    fn advance(&mut self, batch: &Batch, synapse: &Synapse, mut work: i64) -> Result<i64, Outcome> {
        let Some(mut visit) = self.visit.take() else { return Ok(0) };
        let before = visit.room.clone();
        let item = Item::Room(before.id.clone());
        batch.work_on(Some(item.clone()));
        let end = match visit.is_at_bases {
            false => visit.window(batch, synapse, &mut work)?,
            true => visit.add_bases(batch, synapse, &mut work)?,
        };
        batch.work_on(None);
        let room = &mut visit.room;
        match &end {
            WindowEnd::More => room.is_queued = true,
            WindowEnd::Retry => {}
            WindowEnd::Postponed(why) => {
                batch.report(reasons::room_busy(&room.id, why).about(item));
                room.is_queued |= visit.is_at_bases;
            }
            WindowEnd::RoomDone => (room.is_queued, room.new_groups, room.gain, room.problem) = (false, 0, 0, None),
            WindowEnd::LeaveAlone(outcome) => {
                batch.report(outcome.clone().about(item));
                (room.is_queued, room.new_groups, room.gain, room.problem) = (false, 0, 0, Some(outcome.cause.clone()));
            }
        }
        if *room != before {
            room.save();
        }
        self.remaining = self.remaining.map(|remaining| remaining - (before.gain - room.gain));
        self.visit = matches!(end, WindowEnd::More | WindowEnd::Retry).then_some(visit);
        Ok(work + WINDOW_COST)
    }

    fn progress(&self, batch: &Batch, rows_removed: i64, has_more: bool) -> Progress {
        let is_done = !has_more && !batch.is_hindered();
        let RunCounts { rewritten, saved } = batch.counts();
        let detail = match (rewritten, saved) {
            (0, _) if is_done => "No state group needs rewriting.".to_owned(),
            (0, _) => "No state group has been rewritten so far.".to_owned(),
            (groups, saved) => format!("Rewrote {}, which {}.", count(groups, "state group"), describe_saving(saved)),
        };
        let remaining = if is_done { Some(0) } else { self.remaining };
        Progress { rows_removed, remaining, detail, next: if has_more { Next::More } else { Next::Done } }
    }
}

pub fn describe_saving(rows: i64) -> String {
    match rows {
        0.. => format!("saves {}", count(rows, "row")),
        _ => format!("adds {} to keep state quick to read, or to undo compress_backfill", count(-rows, "row")),
    }
}

impl Visit {
    fn new(room: Room) -> Self {
        Self {
            reader: room.reader(),
            read_back: ReadBack::default(),
            room,
            is_head_checked: false,
            is_at_bases: false,
            failures: 0,
        }
    }

    /// Reads, plans and rewrites one window, and moves `room` past it.
    fn window(&mut self, batch: &Batch, synapse: &Synapse, work: &mut i64) -> Result<WindowEnd, Outcome> {
        let (window, mut plan) = match (Tables { synapse, room: &self.room }).plan_next(&mut self.reader, *work) {
            Ok(planned) => planned,
            Err(reason) => return Ok(self.leave_alone(reason)),
        };
        *work = window.work as i64;
        if let Some(end) = self.write(batch, synapse, &window, &plan)? {
            return Ok(end);
        }
        if adds_bases() {
            // Adding any candidate makes the planner lay out all bases again.
            let too_deep = bases::too_deep(&self.reader.forest, max_hops());
            plan.candidates.extend(too_deep.map(|id| Candidate { id, size: base_ids::size(id) }));
            backfill::add_candidates(&self.room.id, &plan.candidates);
            self.watch_bases();
        }
        revisit::watch(&self.room.id, std::mem::take(&mut plan.marked), Until::Unmarked);
        let mut unused = std::mem::take(&mut plan.unused);
        self.reader.move_past(&window, plan);
        unused.retain(|&id| id <= self.reader.done_through);
        revisit::watch(&self.room.id, unused, Until::Used);

        let (room, groups) = (&mut self.room, window.range.len() as i64);
        if room.done_through != self.reader.done_through {
            (room.done_through, room.recent) = (self.reader.done_through, self.reader.recent.clone());
            room.done_groups += groups;
            room.new_groups = (room.new_groups - groups).max(0);
            room.gain = (room.gain - window.snapshot_rows as i64).max(0);
        }
        if window.groups_ahead > 0 {
            return Ok(WindowEnd::More);
        }
        self.reader = self.room.reader();
        self.is_at_bases = adds_bases() && !backfill::next(&self.room.id).is_empty();
        Ok(if self.is_at_bases { WindowEnd::More } else { WindowEnd::RoomDone })
    }

    fn add_bases(&mut self, batch: &Batch, synapse: &Synapse, work: &mut i64) -> Result<WindowEnd, Outcome> {
        let candidates = backfill::next(&self.room.id);
        if candidates.is_empty() || !adds_bases() {
            *work = 0;
            return Ok(WindowEnd::RoomDone);
        }
        let tables = Tables { synapse, room: &self.room };
        let numbers = |ids: &[i64]| synapse.state().draw_numbers(ids.len());
        let (window, plan, taken) = match tables.plan_bases(&mut self.reader, &candidates, *work, numbers) {
            Ok(Some(planned)) => planned,
            Ok(None) => {
                return Ok(WindowEnd::Postponed("state groups that compress_backfill added are marked for deletion"));
            }
            Err(reason) => return Ok(self.leave_alone(reason)),
        };
        *work = window.work as i64;
        if let Some(end) = self.write(batch, synapse, &window, &plan)? {
            return Ok(end);
        }
        self.reader.forest.apply(plan.rewrites);
        self.watch_bases();
        let tried = &candidates[..taken];
        let is_still_large = |tried: &&Candidate| {
            window.groups.contains(&tried.id) && self.reader.forest.groups[&tried.id].rows.len() > tried.size / 8
        };
        backfill::finish(&self.room.id, tried, tried.iter().filter(is_still_large).map(|tried| tried.id).collect());
        Ok(WindowEnd::More)
    }

    /// Executes a plan. If it cannot, returns how the window ends.
    fn write(
        &mut self,
        batch: &Batch,
        synapse: &Synapse,
        window: &Window,
        plan: &Plan,
    ) -> Result<Option<WindowEnd>, Outcome> {
        let room = &self.room.id;
        if !plan.rewrites.is_empty() {
            if synapse.main().rooms_under_purge().contains(room) {
                return Ok(Some(WindowEnd::Postponed("Synapse is purging it")));
            }
            let was_checked = std::mem::replace(&mut self.is_head_checked, true);
            if !was_checked && hooks::guard("head_check") && synapse.is_damaged(room) {
                return Ok(Some(WindowEnd::LeaveAlone(reasons::damaged_room(room))));
            }
            // Synapse takes each key from the highest id in a chain, so a rewrite could change such a child's state.
            if let Some(child) = window.child_with_lower_id
                && hooks::guard("compress_order")
            {
                let fault = "has a parent there whose id is not lower, which Synapse never writes";
                return Ok(Some(WindowEnd::LeaveAlone(reasons::damaged_group(room, child, fault))));
            }
            space::ensure_leaving_room_for_reclaim(
                BYTES_PER_ROW * plan.rewrites.iter().map(|rewrite| rewrite.rows.len() as i64).sum::<i64>(),
            )?;
            let tables = Tables { synapse, room: &self.room };
            match rewrite::execute(&tables, &mut self.reader.forest, &plan.rewrites, &mut self.read_back)? {
                Attempt::Written { left_garbage } => {
                    if left_garbage {
                        batch.leave_garbage_in(GROUPS);
                    }
                }
                Attempt::Locked => {
                    return Ok(Some(self.retry(WindowEnd::Postponed("another transaction has locked its groups"))));
                }
                Attempt::Stale => return Ok(Some(self.retry(WindowEnd::Postponed("its groups keep changing")))),
            }
            batch.count(|done: &mut RunCounts| {
                done.rewritten += plan.rewrites.len() as i64;
                done.saved += plan.saving;
            });
        }
        self.failures = 0;
        Ok(None)
    }

    /// A history purge deletes a whole tree of bases, so it is enough to watch those without a parent.
    fn watch_bases(&self) {
        let groups = self.reader.forest.groups.range(..base_ids::ID_BOUND);
        let roots = groups.filter(|(_, group)| group.parent.is_none()).map(|(id, _)| *id);
        revisit::watch(&self.room.id, roots.collect(), Until::Gone);
    }

    fn leave_alone(&mut self, reason: SkipReason) -> WindowEnd {
        match reason {
            SkipReason::TooLarge => WindowEnd::LeaveAlone(reasons::state_too_large(&self.room.id)),
            // A chain that is deleted while we read it looks damaged too.
            SkipReason::Damaged(id) => {
                self.retry(WindowEnd::LeaveAlone(reasons::damaged_group(&self.room.id, id, "is damaged")))
            }
        }
    }

    /// Discards what was read, so that the window is planned again.
    fn retry(&mut self, after_last_try: WindowEnd) -> WindowEnd {
        (self.reader, self.read_back) = (self.room.reader(), ReadBack::default());
        self.failures += 1;
        if self.failures < MAX_TRIES { WindowEnd::Retry } else { after_last_try }
    }
}
