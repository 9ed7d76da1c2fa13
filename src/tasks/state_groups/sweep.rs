//! One batch of the sweep: lock, check again, and remove what is still dead. `docs/safety.md` has the protocol.

use std::collections::HashSet;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::graph::{self, CheckedGroup, GroupSet, Obstacle, Verdict};
use super::ledger::{Chunk, Entry, Ledger};
use super::other_writers::OtherWriters;
use super::{quarantine, unrestorable};
use crate::contract::Batch;
use crate::outcome::{Item, Outcome};
use crate::pg::scan::Strength;
use crate::pg::{hooks, transaction};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::state_store::{Removed, StateView, ascending};
use crate::tasks::state_groups::room_health::RoomHealth;

/// A batch is sized in state rows. The rest of the work on a group costs about as much as this many.
const ROWS_PER_GROUP: i64 = 12;
/// Bounds memory, unless a single group is larger.
pub const MAX_ROWS: i64 = 50_000;

/// The next entry of the ledger to look at.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    chunk: i64,
    group: i64,
}

impl Cursor {
    pub const START: Self = Self { chunk: 0, group: i64::MAX };
}

pub struct Sweep<'a> {
    pub batch: &'a Batch<'a>,
    pub synapse: &'a Synapse,
    pub ledger: Ledger,
    /// All the groups in the ledger.
    pub ledger_groups: &'a mut GroupSet,
    pub health: &'a mut RoomHealth,
}

pub struct Swept {
    pub next: Option<Cursor>,
    pub verdicts: Vec<Verdict>,
    pub removed: Removed,
}

struct Candidate {
    entry: Entry,
    chunk: i64,
    /// Synapse has stored an event here since the group was marked.
    has_later_event: bool,
    /// `None` if only its rows, edges or mark are left.
    room: Option<String>,
    must_stay: bool,
    obstacle: Option<Obstacle>,
}

/// The groups on whose rows we hold locks.
struct Locks {
    groups: FxHashSet<i64>,
    marks: FxHashSet<i64>,
    parents: FxHashSet<i64>,
}

impl Sweep<'_> {
    /// Sweeps from `cursor` on, within the chunks up to `through`.
    pub fn run(mut self, cursor: Cursor, through: i64) -> Result<Swept, Outcome> {
        self.synapse.state().keep_outside_compressor_from_starting()?;
        let (chunks, mut candidates, next) = self.choose(cursor, through);
        self.check_before_locking(&mut candidates);
        hooks::pause("sweep_chosen");

        let (verdicts, removed) = self.remove_dead(&mut candidates)?;

        // A deferred group keeps its mark, its pin and its entry, for a later sweep.
        let released =
            with_verdict(&candidates, &verdicts, |verdict| matches!(verdict, Verdict::Restart | Verdict::Live));
        self.synapse.state().release(&ids_of(released.into_iter()));
        let finished = with_verdict(&candidates, &verdicts, |verdict| !matches!(verdict, Verdict::Defer(_)));
        let finished: GroupSet = finished.iter().map(|candidate| candidate.entry.id).collect();
        for chunk in chunks {
            chunk.drop_entries(&finished);
        }
        self.ledger_groups.remove_all(&finished);
        Ok(Swept { next, verdicts, removed })
    }

    /// Locks, checks again and removes. If some rows make that fail, it sets their rooms aside and starts again.
    fn remove_dead(&self, candidates: &mut [Candidate]) -> Result<(Vec<Verdict>, Removed), Outcome> {
        loop {
            let mut verdicts = Vec::new();
            let attempt = transaction::attempt(|| {
                let locks = self.lock(candidates);
                let checked = self.check_again(candidates, &locks)?;
                verdicts = graph::judge(&checked, self.ledger_groups);
                hooks::pause("sweep_checked");
                self.remove(&with_verdict(candidates, &verdicts, |verdict| verdict == Verdict::Remove))
            });
            let failure = match attempt {
                Ok(removed) => return Ok((verdicts, removed)),
                Err(failure) => failure,
            };
            let to_remove = with_verdict(candidates, &verdicts, |verdict| verdict == Verdict::Remove);
            let failing = if failure.is_about_rows() { self.find_failing(to_remove)? } else { FxHashSet::default() };
            if failing.is_empty() {
                return Err(failure);
            }
            for candidate in candidates.iter_mut().filter(|candidate| failing.contains(&candidate.entry.id)) {
                candidate.obstacle = Some(Obstacle::SetAside);
            }
        }
    }

    /// Tries to remove each leftover by itself and, if none fails, each room, and rolls every try back. Reports those
    /// that fail, and returns their groups. Leftovers come first, since they can be what makes a room fail.
    fn find_failing(&self, mut to_remove: Vec<&Candidate>) -> Result<FxHashSet<i64>, Outcome> {
        to_remove.sort_by_key(|candidate| &candidate.room);
        let (mut failing, mut has_failing_leftover) = (FxHashSet::default(), false);
        for part in to_remove.chunk_by(|a, b| a.room.is_some() && a.room == b.room) {
            let room = part[0].room.clone();
            if room.is_some() && has_failing_leftover {
                break;
            }
            let trial = transaction::rolled_back(|| self.remove(part)).unwrap_or_else(|error| Err(error.into()));
            let Err(failure) = trial else { continue };
            if !failure.is_about_rows() {
                return Err(failure);
            }
            has_failing_leftover = room.is_none();
            self.batch.report(match room {
                Some(room) => failure.blamed_on(Item::Room(room)),
                None => Outcome { cause: format!("Kept what is left of deleted groups. {}", failure.cause), ..failure },
            });
            failing.extend(part.iter().map(|candidate| candidate.entry.id));
        }
        Ok(failing)
    }

    /// The next entries, as many as have about a batch's worth of rows, and where the batch after them starts.
    fn choose(&self, cursor: Cursor, through: i64) -> (Vec<Chunk>, Vec<Candidate>, Option<Cursor>) {
        let size = self.batch.size("removing groups", 4000, MAX_ROWS);
        let max_groups = (size / ROWS_PER_GROUP).max(1) as usize;
        let newest_event = self.synapse.newest_stored_position();

        let (mut chunks, mut candidates, mut seen) = (Vec::new(), Vec::new(), FxHashSet::default());
        let mut from = cursor.chunk;
        while candidates.len() <= max_groups
            && let Some(chunk) = self.ledger.first_chunk(from, through)
        {
            let has_later_event = chunk.event_position.is_some_and(|position| position < newest_event);
            for &entry in &chunk.entries {
                let is_ahead = chunk.id > cursor.chunk || entry.id <= cursor.group;
                // Offline, a group can be in two chunks: one with marks and one without.
                if is_ahead && seen.insert(entry.id) {
                    candidates.push(Candidate {
                        entry,
                        chunk: chunk.id,
                        has_later_event,
                        room: None,
                        must_stay: false,
                        obstacle: None,
                    });
                }
            }
            from = chunk.id + 1;
            chunks.push(chunk);
        }

        let ids: Vec<_> = candidates.iter().take(max_groups).map(|candidate| candidate.entry.id).collect();
        let fitting = self.synapse.state().view().fitting(&ids, size);
        let taken = fitting.max(1).min(ids.len());
        if fitting == ids.len() {
            self.batch.used(size * taken as i64 / max_groups as i64);
        }
        let next = match candidates.get(taken) {
            Some(next) => Some(Cursor { chunk: next.chunk, group: next.entry.id }),
            None => self.ledger.first_chunk(from, through).map(|chunk| Cursor { chunk: chunk.id, ..Cursor::START }),
        };
        candidates.truncate(taken);
        (chunks, candidates, next)
    }

    /// Finds the groups that must stay before any lock is taken: a lock on a live group would stall its room.
    fn check_before_locking(&mut self, candidates: &mut [Candidate]) {
        let (view, ids) = (self.synapse.state().view(), ids_of(candidates.iter()));
        let roots = if self.ledger.offline { FxHashSet::default() } else { self.synapse.roots(&view, &ids) };
        let mut rooms = view.rooms(&ids);
        let purging = self.synapse.main().rooms_under_purge();
        let newest_used_group = self.synapse.newest_used_group();
        for candidate in candidates {
            candidate.room = rooms.remove(&candidate.entry.id);
            candidate.obstacle = self.obstacle(candidate, &purging, newest_used_group);
            let examined_room = candidate.room.as_ref().filter(|_| candidate.obstacle.is_none());
            let is_damaged = examined_room.is_some_and(|room| self.health.is_damaged(self.batch, self.synapse, room));
            candidate.must_stay = is_damaged || roots.contains(&candidate.entry.id);
        }
    }

    fn obstacle(&self, candidate: &Candidate, purging: &HashSet<String>, newest_used_group: i64) -> Option<Obstacle> {
        let only_room = &self.batch.request.room;
        if only_room.is_some() && candidate.room != *only_room {
            return Some(Obstacle::OtherRoom);
        }
        let room = candidate.room.as_ref()?;
        if purging.contains(room) {
            return Some(Obstacle::Purge);
        }
        if self.batch.is_set_aside(&Item::Room(room.clone())) {
            return Some(Obstacle::SetAside);
        }
        let may_be_used_elsewhere = !candidate.has_later_event && candidate.entry.id > newest_used_group;
        if may_be_used_elsewhere && hooks::guard("newest_used_group") {
            return Some(Obstacle::NewerThanUsed);
        }
        None
    }

    /// Locks groups and then marks, in the same order as Synapse. Skips rows that another transaction has locked.
    fn lock(&self, candidates: &[Candidate]) -> Locks {
        let state = self.synapse.state();
        let wanted = ids_of(candidates.iter().filter(|candidate| !candidate.must_stay && candidate.obstacle.is_none()));
        let groups = locked("lock_group", &wanted, |ids| state.lock_groups(ids, Strength::Update));
        let marks = locked("lock_mark", &wanted, |ids| state.lock_marks(ids));

        // Synapse's deleter locks a parent before it rewrites the children. A stronger lock would stall a live room.
        let parents = state.view().edges(&wanted).into_iter().map(|(_, parent)| parent);
        let parents = ascending(parents.filter(|parent| !groups.contains(parent)));
        let parents = locked("lock_parent", &parents, |ids| state.lock_groups(ids, Strength::KeyShare));
        Locks { groups, marks, parents }
    }

    /// Reads everything that decides a removal again, in snapshots taken after the locks.
    fn check_again(&self, candidates: &[Candidate], locks: &Locks) -> Result<Vec<CheckedGroup>, Outcome> {
        let rooms = candidates.iter().filter_map(|candidate| candidate.room.as_ref());
        let writers = OtherWriters::read(self.synapse, rooms, self.ledger.offline)?;
        hooks::pause("sweep_read_writers");
        let (view, ids) = (self.synapse.state().view(), ids_of(candidates.iter()));
        let (mut roots, mut children) = (FxHashSet::default(), FxHashMap::default());
        if hooks::guard("recheck") {
            roots = self.synapse.roots(&view, &ids);
        }
        if hooks::guard("child_check") {
            children = view.children(&ids);
        }
        let needs_mark = !self.ledger.offline && hooks::guard("sequence_number");
        let marks = view.marks(&ids);
        let with_busy_parent = with_busy_parent(&view, &ids, locks);
        let reappeared = view.existing(&ids_of(candidates.iter().filter(|candidate| candidate.room.is_none())));

        let mut checked = Vec::with_capacity(candidates.len());
        for candidate in candidates {
            let (id, exists) = (candidate.entry.id, candidate.room.is_some());
            let mark = marks.get(&id).copied();
            let mark_is_unchanged = mark.is_some() && mark == candidate.entry.mark;
            let holds_group = if exists { locks.groups.contains(&id) } else { reappeared.binary_search(&id).is_err() };
            let holds_mark = mark.is_none() || locks.marks.contains(&id);
            let holds_parents = !with_busy_parent.contains(&id);
            let has_other_writer = candidate.room.as_ref().is_some_and(|room| writers.may_use(id, room));
            checked.push(CheckedGroup {
                id,
                exists,
                is_root: roots.contains(&id) || candidate.must_stay || has_other_writer,
                mark_is_valid: mark_is_unchanged || !needs_mark,
                locked: holds_group && holds_mark && holds_parents,
                obstacle: candidate.obstacle,
                children: children.remove(&id).unwrap_or_default(),
            });
        }
        Ok(checked)
    }

    /// Deletes the groups, and keeps them in quarantine.
    fn remove(&self, to_remove: &[&Candidate]) -> Result<Removed, Outcome> {
        if to_remove.is_empty() {
            return Ok(Removed::default());
        }
        let mut groups: Vec<_> =
            to_remove.iter().map(|candidate| (candidate.entry.id, candidate.room.as_deref())).collect();
        groups.sort_unstable();
        let keeps_copy = settings::QUARANTINE.get() > 0 && hooks::guard("quarantine");
        let mut removed = self.synapse.state().remove(&groups, keeps_copy)?;
        quarantine::store(unrestorable::in_existing_rooms(self.synapse, std::mem::take(&mut removed.copy)));
        Ok(removed)
    }
}

/// Those of `ids` whose parent exists, but could not be locked.
fn with_busy_parent(view: &StateView, ids: &[i64], locks: &Locks) -> FxHashSet<i64> {
    let mut edges = view.edges(ids);
    edges.retain(|(_, parent)| !locks.groups.contains(parent) && !locks.parents.contains(parent));
    let busy = view.existing(&ascending(edges.iter().map(|(_, parent)| *parent)));
    edges.retain(|(_, parent)| busy.binary_search(parent).is_ok());
    edges.into_iter().map(|(child, _)| child).collect()
}

/// The ids that `lock` could lock. If a test has switched `guard` off, all count as locked.
fn locked(guard: &str, ids: &[i64], lock: impl FnOnce(&[i64]) -> Vec<i64>) -> FxHashSet<i64> {
    FxHashSet::from_iter(if hooks::guard(guard) { lock(ids) } else { ids.to_vec() })
}

fn with_verdict<'a>(
    candidates: &'a [Candidate],
    verdicts: &[Verdict],
    test: fn(Verdict) -> bool,
) -> Vec<&'a Candidate> {
    let passing = candidates.iter().zip(verdicts).filter(|(_, verdict)| test(**verdict));
    passing.map(|(candidate, _)| candidate).collect()
}

fn ids_of<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> Vec<i64> {
    ascending(candidates.map(|candidate| candidate.entry.id))
}
