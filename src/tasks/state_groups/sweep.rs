//! One batch of the sweep: lock, check again, and remove what is still dead.

use std::collections::HashSet;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::graph::{self, GroupSet, Obstacle, Suspect, Verdict};
use super::ledger::{self, Chunk, Entry, Ledger};
use super::remove;
use crate::pg::hooks;
use crate::synapse::rooms::{self, Health};
use crate::synapse::{Synapse, state};
use crate::tasks::{Batch, Halt};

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
    pub fn run(mut self, cursor: Cursor, through: i64) -> Result<Swept, Halt> {
        let (chunks, mut candidates, next) = self.choose(cursor, through);
        self.screen(&mut candidates);
        hooks::pause("sweep_chosen");
        let locks = self.lock(&candidates);
        let suspects = self.check_again(&candidates, &locks);
        let verdicts = graph::judge(&suspects, self.members);
        hooks::pause("sweep_checked");

        let with = |wanted: fn(Verdict) -> bool| {
            candidates
                .iter()
                .zip(&verdicts)
                .filter(move |(_, verdict)| wanted(**verdict))
                .map(|(candidate, _)| candidate)
        };
        let doomed: FxHashMap<_, _> =
            with(|verdict| verdict == Verdict::Remove).map(|doomed| (doomed.entry.id, doomed.room.clone())).collect();
        let removed = remove::groups(self.synapse, doomed)?;
        let released: Vec<_> = with(|verdict| verdict >= Verdict::Restart).map(|released| released.entry).collect();
        ledger::release_marks(self.synapse, &released);
        let gone: GroupSet = with(|verdict| !matches!(verdict, Verdict::Defer(_))).map(|gone| gone.entry.id).collect();
        chunks.iter().for_each(|chunk| chunk.drop_entries(&gone));
        gone.descending().into_iter().for_each(|id| self.members.remove(id));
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
        let first_too_many: Option<i64> = self.synapse.optional(
            "SELECT u.n - 1 FROM unnest($1) WITH ORDINALITY u(id, n),
                    LATERAL (SELECT FROM $schema.state_groups_state WHERE state_group = u.id OFFSET 0) state_row
             OFFSET $2 LIMIT 1",
            &[&ids, &size],
        );
        let taken = first_too_many.map_or(ids.len(), |at| at.max(1) as usize);
        if first_too_many.is_none() {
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
    fn screen(&mut self, candidates: &mut [Candidate]) {
        let is_root = if self.ledger.offline { "false".to_owned() } else { state::is_root_sql(self.synapse, "u.id") };
        let seen: Vec<(Option<String>, bool)> = self.synapse.rows(
            &format!(
                "SELECT (SELECT room_id FROM $schema.state_groups WHERE id = u.id LIMIT 1), {is_root}
                 FROM unnest($1) WITH ORDINALITY u(id, n) ORDER BY n"
            ),
            &[&ids(candidates.iter())],
        );
        self.health.examine(self.synapse, seen.iter().filter_map(|(room, _)| room.as_deref()));
        let (purging, ceiling): (HashSet<_>, _) = (rooms::under_purge(self.synapse), state::ceiling(self.synapse));
        let only_room = self.batch.request.room.as_ref();
        for (candidate, (room, is_root)) in candidates.iter_mut().zip(seen) {
            candidate.keep = is_root || room.as_ref().is_some_and(|room| self.health.is_damaged(room));
            candidate.obstacle = match &room {
                _ if only_room.is_some() && room.as_ref() != only_room => Some(Obstacle::OtherRoom),
                Some(room) if purging.contains(room) => Some(Obstacle::Purge),
                Some(_) if !candidate.witnessed && candidate.entry.id > ceiling => Some(Obstacle::Ceiling),
                _ => None,
            };
            candidate.room = room;
        }
    }

    /// Groups first and then marks, the order that Synapse uses. Whatever somebody holds is left out.
    fn lock(&self, candidates: &[Candidate]) -> Locks {
        let wanted = ids(candidates.iter().filter(|candidate| !candidate.keep && candidate.obstacle.is_none()));
        let skip = if hooks::guard("skip_locked") { "SKIP LOCKED" } else { "" };
        let lock = |guard: &str, query: &str, strength: &str| -> FxHashSet<i64> {
            let clause = if hooks::guard(guard) { format!("FOR {strength} {skip}") } else { String::new() };
            self.synapse.one::<Vec<i64>>(&format!("SELECT ARRAY({query} {clause})"), &[&wanted]).into_iter().collect()
        };
        Locks {
            groups: lock("lock_group", "SELECT id FROM $schema.state_groups WHERE id = ANY ($1)", "UPDATE"),
            marks: lock(
                "lock_mark",
                "SELECT state_group FROM $schema.state_groups_pending_deletion WHERE state_group = ANY ($1)",
                "UPDATE",
            ),
            // Synapse's deleter locks a parent before it rewrites the children. A stronger lock would stall a live room.
            parents: lock(
                "lock_parent",
                "SELECT id FROM $schema.state_groups
                 WHERE id = ANY (ARRAY(SELECT prev_state_group FROM $schema.state_group_edges WHERE state_group = ANY ($1)))",
                "KEY SHARE",
            ),
        }
    }

    /// One statement, so one snapshot, taken after the locks.
    fn check_again(&self, candidates: &[Candidate], locks: &Locks) -> Vec<Suspect> {
        let is_root =
            if hooks::guard("recheck") { state::is_root_sql(self.synapse, "u.id") } else { "false".to_owned() };
        let (checks_marks, checks_children) =
            (hooks::guard("sequence_number") && !self.ledger.offline, hooks::guard("child_check"));
        type Seen = (bool, bool, Option<i64>, Vec<i64>, Vec<i64>);
        let seen: Vec<Seen> = self.synapse.rows(
            &format!(
                "SELECT EXISTS (SELECT FROM $schema.state_groups WHERE id = u.id OFFSET 0), {is_root},
                        (SELECT sequence_number FROM $schema.state_groups_pending_deletion WHERE state_group = u.id),
                        ARRAY(SELECT state_group FROM $schema.state_group_edges WHERE prev_state_group = u.id),
                        ARRAY(SELECT prev_state_group FROM $schema.state_group_edges e WHERE state_group = u.id
                              AND EXISTS (SELECT FROM $schema.state_groups WHERE id = e.prev_state_group OFFSET 0))
                 FROM unnest($1) WITH ORDINALITY u(id, n) ORDER BY n"
            ),
            &[&ids(candidates.iter())],
        );
        let suspect = |(candidate, (exists, is_root, mark, children, parents)): (&Candidate, Seen)| {
            let id = candidate.entry.id;
            Suspect {
                id,
                exists,
                is_root: is_root || candidate.keep,
                mark_holds: !checks_marks || (mark.is_some() && mark == candidate.entry.mark),
                locked: exists == candidate.room.is_some()
                    && (!exists || locks.groups.contains(&id))
                    && (mark.is_none() || locks.marks.contains(&id))
                    && parents.iter().all(|parent| locks.parents.contains(parent)),
                obstacle: candidate.obstacle,
                children: if checks_children { children } else { Vec::new() },
            }
        };
        candidates.iter().zip(seen).map(suspect).collect()
    }
}

fn ids<'a>(candidates: impl Iterator<Item = &'a Candidate>) -> Vec<i64> {
    candidates.map(|candidate| candidate.entry.id).collect()
}
