//! A copy in memory of some of a room's groups, as they are stored.

use std::collections::{BTreeMap, BTreeSet};

use rustc_hash::FxHashMap;

use super::Rewrite;
use super::names::Interner;

/// The memory limit for the forest and for planning it.
const MAX_BYTES: usize = 96 << 20;
const BYTES_PER_GROUP: usize = 400;
const BYTES_PER_ROW: usize = 32;
/// A snapshot's event ids are scattered in memory, so each is prefetched this many rows before it is expected.
const ROWS_AHEAD: u32 = 8;

/// One row of state, by the numbers that a [`Forest`] gave to its strings.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub key: u32,
    pub event: u32,
}

#[derive(Clone, Default)]
pub struct Group {
    pub parent: Option<i64>,
    pub rows: Vec<Entry>,
    /// An event refers to it.
    pub is_used: bool,
    /// It is marked for deletion, by us or by Synapse.
    pub is_marked: bool,
    /// It has several parents, or one whose id is not lower.
    pub has_bad_edge: bool,
}

impl Group {
    /// `id` is this group's own.
    pub fn add_parent(&mut self, id: i64, parent: i64) {
        self.has_bad_edge |= *self.parent.get_or_insert(parent) != parent || parent >= id;
    }
}

/// Why a room cannot be compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SkipReason {
    TooLarge,
    /// The state of this group is not well defined.
    Damaged(i64),
}

#[derive(Default)]
pub struct Forest {
    pub groups: BTreeMap<i64, Group>,
    /// A type and a state key, with a NUL between: PostgreSQL's text holds none.
    keys: Interner,
    events: Interner,
    scratch: Vec<u8>,
    guesses: Guesses,
    rows_read: usize,
}

/// A snapshot mostly repeats the one before, in the same order.
#[derive(Default)]
struct Guesses {
    key: u32,
    event_by_key: Vec<u32>,
}

impl Guesses {
    fn event(&self, key: u32) -> u32 {
        self.event_by_key.get(key as usize).copied().unwrap_or(u32::MAX)
    }

    fn learn(&mut self, entry: Entry) -> Entry {
        self.event_by_key.resize(self.event_by_key.len().max(entry.key as usize + 1), u32::MAX);
        (self.key, self.event_by_key[entry.key as usize]) = (entry.key + 1, entry.event);
        entry
    }
}

impl Forest {
    pub fn entry(&mut self, [kind, state_key, event]: [&[u8]; 3]) -> Result<Entry, SkipReason> {
        self.rows_read += 1;
        let names = self.keys.bytes() + self.events.bytes();
        if names + self.rows_read * BYTES_PER_ROW + self.groups.len() * BYTES_PER_GROUP > MAX_BYTES {
            return Err(SkipReason::TooLarge);
        }
        self.build_key(kind, state_key);
        let key = self.keys.number(&self.scratch, self.guesses.key);
        self.events.prefetch(self.guesses.event(key + ROWS_AHEAD));
        Ok(self.guesses.learn(Entry { key, event: self.events.number(event, self.guesses.event(key)) }))
    }

    /// `None` for a row that is in no group here.
    pub fn known_entry(&mut self, [kind, state_key, event]: [&[u8]; 3]) -> Option<Entry> {
        self.build_key(kind, state_key);
        let key = self.keys.find(&self.scratch, self.guesses.key).ok()?;
        self.events.prefetch(self.guesses.event(key + ROWS_AHEAD));
        Some(self.guesses.learn(Entry { key, event: self.events.find(event, self.guesses.event(key)).ok()? }))
    }

    fn build_key(&mut self, kind: &[u8], state_key: &[u8]) {
        self.scratch.clear();
        [kind, b"\0", state_key].into_iter().for_each(|part| self.scratch.extend_from_slice(part));
    }

    /// The type, state key and event id.
    pub fn text(&self, entry: Entry) -> [&[u8]; 3] {
        let key = self.keys.name(entry.key);
        let end_of_type = key.iter().position(|byte| *byte == 0).expect("entry() put one in");
        [&key[..end_of_type], &key[end_of_type + 1..], self.events.name(entry.event)]
    }

    pub fn key_count(&self) -> usize {
        self.keys.count()
    }

    pub fn row_count(&self) -> usize {
        self.groups.values().map(|group| group.rows.len()).sum()
    }

    pub fn apply(&mut self, rewrites: Vec<Rewrite>) {
        for Rewrite { id, parent, rows, .. } in rewrites {
            let group = self.groups.entry(id).or_default();
            (group.parent, group.rows) = (parent, rows);
        }
    }

    /// Adds `id` and those of its ancestors that are here to `chains`. Returns the number of rows added.
    pub fn add_chain(&self, id: i64, chains: &mut BTreeSet<i64>) -> usize {
        let (mut next, mut rows) = (Some(id), 0);
        while let Some((&id, group)) = next.and_then(|id| self.groups.get_key_value(&id))
            && chains.insert(id)
        {
            (next, rows) = (group.parent, rows + group.rows.len());
        }
        rows
    }

    /// Drops all other groups, and now and then the strings that only they used.
    pub fn keep(&mut self, ids: &BTreeSet<i64>) {
        self.groups.retain(|id, _| ids.contains(id));
        self.rows_read = self.row_count();
        if self.events.count().max(self.keys.count()) > self.rows_read + self.rows_read / 8 + 20_000 {
            let (keys, events) = (std::mem::take(&mut self.keys), std::mem::take(&mut self.events));
            for entry in self.groups.values_mut().flat_map(|group| &mut group.rows) {
                entry.key = self.keys.number(keys.name(entry.key), entry.key);
                entry.event = self.events.number(events.name(entry.event), entry.event);
            }
        }
    }
}

/// A checksum of the resolved state of each of `wanted`; `None` where its chain is incomplete in `groups`.
/// This is what a plan is checked with, so it shares no code with the planner.
pub fn checksums(groups: &BTreeMap<i64, Group>, wanted: &[i64]) -> Vec<Option<u128>> {
    enum Step {
        Enter(i64, u128),
        Leave(Vec<(u32, Option<u32>)>),
    }
    let mut children: FxHashMap<Option<i64>, Vec<i64>> = FxHashMap::default();
    let mut sums: FxHashMap<i64, Option<u128>> = FxHashMap::default();
    for &id in wanted {
        let mut next = Some(id);
        // With ids that fall along the chain, the nearest row for a key is the one that Synapse takes.
        while let Some(id) = next
            && let Some(group) = groups.get(&id).filter(|group| !group.has_bad_edge && group.parent < Some(id))
            && sums.insert(id, None).is_none()
        {
            children.entry(group.parent).or_default().push(id);
            next = group.parent;
        }
    }
    let mut state: Vec<Option<u32>> = Vec::new();
    let mut steps: Vec<_> = children.remove(&None).into_iter().flatten().map(|id| Step::Enter(id, 0)).collect();
    while let Some(step) = steps.pop() {
        match step {
            Step::Leave(undo) => undo.into_iter().rev().for_each(|(key, event)| state[key as usize] = event),
            Step::Enter(id, mut sum) => {
                let mut undo = Vec::new();
                for &Entry { key, event } in &groups[&id].rows {
                    state.resize(state.len().max(key as usize + 1), None);
                    let old = state[key as usize].replace(event);
                    sum ^= old.map_or(0, |old| hash_entry(key, old)) ^ hash_entry(key, event);
                    undo.push((key, old));
                }
                sums.insert(id, Some(sum));
                steps.push(Step::Leave(undo));
                steps.extend(children.remove(&Some(id)).into_iter().flatten().map(|child| Step::Enter(child, sum)));
            }
        }
    }
    wanted.iter().map(|id| sums.get(id).copied().flatten()).collect()
}

/// One to one, and never zero.
fn hash_entry(key: u32, event: u32) -> u128 {
    const ODD: u128 = 0x9e37_79b9_7f4a_7c15_f39c_c060_5ced_c835;
    let start = 1 << 64 | u128::from(key) << 32 | u128::from(event);
    (0..3).fold(start, |bits, _| (bits ^ bits >> 61).wrapping_mul(ODD))
}
