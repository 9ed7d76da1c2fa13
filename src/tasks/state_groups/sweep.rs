//! One batch of the sweep: lock, check again, and remove what is still dead.

use std::collections::HashSet;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::graph::{self, GroupSet, Obstacle, Suspect, Verdict};
use super::ledger::{self, Chunk, Entry, Ledger};
use super::remove;
use crate::outcome::Outcome;
use crate::pg::hooks;
use crate::pg::scan::Strength;
use crate::synapse::groups::{self, GROUPS, MARKS, ROWS};
use crate::synapse::lookup::Lookup;
use crate::synapse::rooms::{self, Health};
use crate::synapse::{Synapse, state};
use crate::tasks::Batch;

/// A batch is sized in state rows. The rest of the work on a group costs about as much as this many.
const ROWS_PER_GROUP: i64 = 12;
/// Bounds memory, unless a single group is larger.
pub const MOST_ROWS: i64 = 50_000;

/// The next entry to look at.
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
    pub members: &'a mut GroupSet,
    pub health: &'a mut Health,
}

pub struct Swept {
    pub next: Option<Cursor>,
    pub verdicts: Vec<Verdict>,
    pub removed: remove::Removed,
}

/// A ledger entry of this batch.
struct Candidate {
    entry: Entry,
    chunk: i64,
    witnessed: bool,
    room: Option<String>,
    keep: bool,
    obstacle: Option<Obstacle>,
}

#[derive(Default)]
struct Locks {
    groups: FxHashSet<i64>,
    marks: FxHashSet<i64>,
    parents: FxHashSet<i64>,
}

impl Sweep<'_> {
    /// Sweeps from `cursor` on, within the chunks up to `through`.
    pub fn run(mut self, cursor: Cursor, through: i64) -> Result<Swept, Outcome> {
        let (chunks, mut candidates, next) = self.choose(cursor, through);
        self.screen(&mut candidates)?;
        hooks::pause("sweep_chosen");
        let locks = self.lock(&candidates);
        let suspects = self.check_again(&candidates, &locks)?;
        let verdicts = graph::judge(&suspects, self.members);
        hooks::pause("sweep_checked");

        let with = |wanted: fn(Verdict) -> bool| {
            candidates
                .iter()
                .zip(&verdicts)
                .filter(move |(_, verdict)| wanted(**verdict))
                .map(|(candidate, _)| candidate)
        };
        let doomed =
            with(|verdict| verdict == Verdict::Remove).map(|doomed| (doomed.entry.id, doomed.room.clone())).collect();
        let removed = remove::groups(self.synapse, doomed)?;
        let released: Vec<_> = with(|verdict| verdict >= Verdict::Restart).map(|released| released.entry).collect();
        ledger::release_marks(self.synapse, &released);
        let gone: GroupSet = with(|verdict| !matches!(verdict, Verdict::Defer(_))).map(|gone| gone.entry.id).collect();
        chunks.iter().for_each(|chunk| chunk.drop_entries(&gone));
        self.members.remove_all(&gone);
        Ok(Swept { next, verdicts, removed })
    }

    /// The next entries, as many as have about a batch's worth of rows, and where the batch after them starts.
    fn choose(&self, cursor: Cursor, through: i64) -> (Vec<Chunk>, Vec<Candidate>, Option<Cursor>) {
        let size = self.batch.size("removing groups", 4000, MOST_ROWS);
        let most = (size / ROWS_PER_GROUP).max(1) as usize;
        let newest_witness = if hooks::guard("ceiling") { state::newest_witness(self.synapse) } else { i64::MAX };
        let (mut chunks, mut candidates, mut seen) = (Vec::new(), Vec::new(), FxHashSet::default());
        let mut from = cursor.chunk;
        while candidates.len() <= most
            && let Some(chunk) = self.ledger.first_chunk(from, through)
        {
            let witnessed = chunk.witness.unwrap_or(i64::MAX - 1) < newest_witness;
            // Offline, a group can be in two chunks: one with marks and one without.
            let ahead = |entry: &&Entry| (chunk.id > cursor.chunk || entry.id <= cursor.group) && seen.insert(entry.id);
            candidates.extend(chunk.entries.iter().filter(ahead).map(|&entry| Candidate {
                entry,
                chunk: chunk.id,
                witnessed,
                room: None,
                keep: false,
                obstacle: None,
            }));
            from = chunk.id + 1;
            chunks.push(chunk);
        }
        let ids: Vec<_> = candidates.iter().take(most).map(|candidate| candidate.entry.id).collect();
        let fitting = Lookup::new(self.synapse).fitting(ROWS, "state_group", &ids, size);
        let taken = fitting.max(1).min(ids.len());
        if fitting == ids.len() {
            self.batch.used(size * taken as i64 / most as i64);
        }
        let rest_of_ledger =
            || self.ledger.first_chunk(from, through).map(|chunk| Cursor { chunk: chunk.id, ..Cursor::START });
        let next = candidates
            .get(taken)
            .map(|next| Cursor { chunk: next.chunk, group: next.entry.id })
            .or_else(rest_of_ledger);
        candidates.truncate(taken);
        (chunks, candidates, next)
    }

    /// Sorts out, before any lock is taken, the groups that cannot go: a lock on a live group would stall its room.
    fn screen(&mut self, candidates: &mut [Candidate]) -> Result<(), Outcome> {
        let (lookup, ids) = (Lookup::new(self.synapse), ids(candidates.iter()));
        let roots = if self.ledger.offline { FxHashSet::default() } else { state::roots(self.synapse, &lookup, &ids)? };
        let mut rooms = groups::rooms(&lookup, &ids);
        self.health.examine(self.synapse, rooms.values().map(String::as_str));
        let (purging, ceiling): (HashSet<_>, _) = (rooms::under_purge(self.synapse), state::ceiling(self.synapse));
        let only_room = self.batch.request.room.as_ref();
        for candidate in candidates {
            let room = rooms.remove(&candidate.entry.id);
            candidate.keep =
                roots.contains(&candidate.entry.id) || room.as_ref().is_some_and(|room| self.health.is_damaged(room));
            candidate.obstacle = match &room {
                _ if only_room.is_some() && room.as_ref() != only_room => Some(Obstacle::OtherRoom),
                Some(room) if purging.contains(room) => Some(Obstacle::Purge),
                Some(_) if !candidate.witnessed && candidate.entry.id > ceiling => Some(Obstacle::Ceiling),
                _ => None,
            };
            candidate.room = room;
        }
        Ok(())
    }

    /// Groups first and then marks, the order that Synapse uses. Whatever somebody holds is left out.
    fn lock(&self, candidates: &[Candidate]) -> Locks {
        let wanted = ids(candidates.iter().filter(|candidate| !candidate.keep && candidate.obstacle.is_none()));
        let lookup = Lookup::new(self.synapse);
        let lock = |guard, table, column, ids: &[i64], strength| -> FxHashSet<i64> {
            let locked = if hooks::guard(guard) { lookup.lock(table, column, ids, strength) } else { ids.to_vec() };
            locked.into_iter().collect()
        };
        let groups = lock("lock_group", GROUPS, "id", &wanted, Strength::Update);
        let marks = lock("lock_mark", MARKS, "state_group", &wanted, Strength::Update);
        // Synapse's deleter locks a parent before it rewrites the children. A stronger lock would stall a live room.
        let parents =
            groups::edges(&lookup, &wanted).into_iter().map(|(_, parent)| parent).filter(|id| !groups.contains(id));
        let parents = lock("lock_parent", GROUPS, "id", &groups::ascending(parents), Strength::KeyShare);
        Locks { groups, marks, parents }
    }

    /// In one new snapshot, taken after the locks.
    fn check_again(&self, candidates: &[Candidate], locks: &Locks) -> Result<Vec<Suspect>, Outcome> {
        let (lookup, ids) = (Lookup::new(self.synapse), ids(candidates.iter()));
        let roots =
            if hooks::guard("recheck") { state::roots(self.synapse, &lookup, &ids)? } else { FxHashSet::default() };
        let mut children =
            if hooks::guard("child_check") { groups::children(&lookup, &ids) } else { FxHashMap::default() };
        let (marks, checks_marks) =
            (groups::marks(&lookup, &ids), hooks::guard("sequence_number") && !self.ledger.offline);
        let mut unlocked = groups::edges(&lookup, &ids);
        unlocked.retain(|(_, parent)| !locks.groups.contains(parent) && !locks.parents.contains(parent));
        let busy_parents = lookup.present(GROUPS, "id", &groups::ascending(unlocked.iter().map(|edge| edge.1)));
        unlocked.retain(|(_, parent)| busy_parents.binary_search(parent).is_ok());

        let reappeared =
            lookup.present(GROUPS, "id", &self::ids(candidates.iter().filter(|candidate| candidate.room.is_none())));

        let suspect = |candidate: &Candidate| {
            let (id, exists) = (candidate.entry.id, candidate.room.is_some());
            let mark = marks.get(&id).copied();
            Suspect {
                id,
                exists,
                is_root: roots.contains(&id) || candidate.keep,
                mark_holds: !checks_marks || (mark.is_some() && mark == candidate.entry.mark),
                locked: if exists { locks.groups.contains(&id) } else { reappeared.binary_search(&id).is_err() }
                    && (mark.is_none() || locks.marks.contains(&id))
                    && unlocked.binary_search_by_key(&id, |edge| edge.0).is_err(),
                obstacle: candidate.obstacle,
                children: children.remove(&id).unwrap_or_default(),
            }
        };
        Ok(candidates.iter().map(suspect).collect())
    }
}

fn ids<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> Vec<i64> {
    groups::ascending(candidates.map(|candidate| candidate.entry.id))
}
