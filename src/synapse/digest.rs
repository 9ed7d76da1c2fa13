//! Checksums of the state that groups resolve to. They do not depend on how that state is stored.
//!
//! They are the proof that the tasks keep every state, so they use plain SQL and none of the tasks' code.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::groups::{EDGES, GROUPS, REFERENCES, ROWS, STATE_TABLES};
use super::lookup::Lookup;
use super::{Synapse, preconditions};
use crate::outcome::{Outcome, reasons};
use crate::pg::{RawText, Timestamp, server};

/// These three bound memory, together with the size of one state.
const GROUPS_LISTED_AT_ONCE: i64 = 500_000;
pub const GROUPS_AT_ONCE: usize = 10_000;
const ROWS_AT_ONCE: i64 = 50_000;

/// A group's checksum, or `None` if it has two parents, lies on a cycle, or descends from such a group.
pub type Checksums = BTreeMap<i64, Option<u128>>;

pub struct StateReader<'a>(&'a Synapse);

impl<'a> StateReader<'a> {
    pub fn open(synapse: &'a Synapse) -> Result<Self, Outcome> {
        preconditions::check_stores(synapse)?;
        for (table, column) in [(GROUPS, "room_id"), (ROWS, "state_group"), (EDGES, "state_group")] {
            synapse.require(table)?.require_index(&[column])?;
        }
        for table in [REFERENCES, "events"] {
            synapse.main().synapse.require(table)?;
        }
        Ok(Self(synapse))
    }

    /// The room with groups that comes next by its id.
    pub fn room_after(&self, room: &str) -> Option<String> {
        let query = "SELECT room_id FROM $schema.state_groups WHERE room_id > $1 ORDER BY room_id LIMIT 1";
        self.0.sql.optional(query, &[&room])
    }

    /// The room's next groups, in order. Empty at the end.
    pub fn groups_after(&self, room: &str, after: i64) -> Vec<i64> {
        let query = "SELECT ARRAY(SELECT id + 0 FROM $schema.state_groups
                                  WHERE room_id = $1 AND id + 0 > $2 ORDER BY 1 LIMIT $3)";
        self.0.sql.one(query, &[&room, &after, &GROUPS_LISTED_AT_ONCE])
    }

    /// Of those of `groups` that an event uses; with `before`, an event received before then. All in one snapshot.
    pub fn checksums(&self, groups: &[i64], before: Option<Timestamp>) -> Checksums {
        let mut local_tables = STATE_TABLES.to_vec();
        if !self.0.main().synapse.is_remote() {
            local_tables.extend([REFERENCES, "events"]);
        }
        Lookup::new(self.0, &local_tables).lend_snapshot(|| {
            let used = self.0.main().referenced_before(groups, before);
            let mut checksums = Checksums::from_iter(used.iter().map(|&group| (group, None)));
            let (order, mut state) = (self.depth_first(used), State::default());
            self.for_each_group(&order, |Place { group, depth }, rows| {
                let sum = state.enter(group, depth, rows);
                checksums.entry(group).and_modify(|checksum| *checksum = Some(sum));
            });
            checksums
        })
    }

    /// One checksum for all the room's groups that an event uses.
    pub fn digest(&self, room: &str, before: Option<Timestamp>) -> Result<String, Outcome> {
        let (mut digest, mut groups) = (blake3::Hasher::new(), self.groups_after(room, i64::MIN));
        while let Some(&last) = groups.last() {
            for (group, sum) in groups.chunks(GROUPS_AT_ONCE).flat_map(|groups| self.checksums(groups, before)) {
                let damage = || reasons::damaged_group(room, group, "has two parents, or lies on a cycle");
                digest.update(&group.to_le_bytes()).update(&sum.ok_or_else(damage)?.to_le_bytes());
            }
            groups = self.groups_after(room, last);
        }
        Ok(digest.finalize().to_hex()[..32].to_owned())
    }

    /// These groups and their ancestors, each right after its parent or a sibling's descendants.
    fn depth_first(&self, groups: Vec<i64>) -> Vec<Place> {
        let (mut edges, mut stack) = (BTreeSet::new(), Vec::new());
        self.0.sql.in_one_snapshot().for_each(
            "WITH RECURSIVE chains(id) AS (
                 SELECT unnest($1)
                 UNION SELECT prev_state_group FROM chains, LATERAL (
                     SELECT prev_state_group FROM $schema.state_group_edges WHERE state_group = id OFFSET 0) e)
             SELECT id, ARRAY(SELECT DISTINCT prev_state_group FROM $schema.state_group_edges WHERE state_group = id)
             FROM chains",
            &[&groups],
            |(group, parents): (i64, Vec<i64>)| match parents[..] {
                [] => stack.push(Place { group, depth: 0 }),
                [parent] => edges.extend([(parent, group)]),
                _ => {}
            },
        );
        let mut order = Vec::new();
        while let Some(place) = stack.pop() {
            order.push(place);
            let children = edges.range((place.group, i64::MIN)..=(place.group, i64::MAX));
            stack.extend(children.map(|&(_, group)| Place { group, depth: place.depth + 1 }));
        }
        order
    }

    fn for_each_group(&self, mut places: &[Place], mut visit: impl FnMut(Place, &[Entry])) {
        while !places.is_empty() {
            server::check_for_interrupts();
            let mut rows = self.rows_of(&places[..places.len().min(GROUPS_AT_ONCE / 4)], Some(ROWS_AT_ONCE));
            if rows.is_empty() {
                rows = self.rows_of(&places[..1], None);
            }
            places.iter().zip(&rows).for_each(|(place, rows)| visit(*place, rows));
            places = &places[rows.len()..];
        }
    }

    /// The rows of as many of the first groups as have fewer than `limit` together.
    fn rows_of(&self, places: &[Place], limit: Option<i64>) -> Vec<Vec<Entry>> {
        let (mut rows, mut last) = (vec![Vec::new(); places.len()], 0);
        let count = self.0.sql.in_one_snapshot().for_each(
            "SELECT place, r.* FROM unnest($1) WITH ORDINALITY wanted(id, place), LATERAL (
                 SELECT type, state_key, event_id FROM $schema.state_groups_state WHERE state_group = id OFFSET 0) r
             LIMIT $2",
            &[&Vec::from_iter(places.iter().map(|place| place.group)), &limit],
            |(place, RawText(kind), RawText(key), RawText(event)): (i64, RawText, RawText, RawText)| {
                last = place as usize - 1;
                rows[last].push(Entry { key: fingerprint(&[&kind, &key]), whole: fingerprint(&[&kind, &key, &event]) });
            },
        );
        if Some(count) == limit {
            rows.truncate(last);
        }
        rows
    }
}

#[derive(Clone, Copy)]
struct Place {
    group: i64,
    depth: usize,
}

/// Fingerprints of a row of state.
#[derive(Clone, Copy)]
struct Entry {
    key: u128,
    whole: u128,
}

/// The group that an entry comes from, and the fingerprint of the whole entry.
type Value = (i64, u128);

/// The state at the group that was entered last.
#[derive(Default)]
struct State {
    values: HashMap<u128, Value>,
    sum: u128,
    /// For each group of its chain, the values that the group has replaced.
    replaced: Vec<Vec<(u128, Option<Value>)>>,
}

impl State {
    /// Returns the sum of the fingerprints of the group's state.
    fn enter(&mut self, group: i64, depth: usize, rows: &[Entry]) -> u128 {
        for (key, value) in self.replaced.split_off(depth).into_iter().flatten().rev() {
            self.set(key, value);
        }
        let mut replaced = Vec::new();
        for &Entry { key, whole } in rows {
            // As in Synapse, the row of the highest group wins.
            if self.values.get(&key).is_none_or(|old| *old < (group, whole)) {
                replaced.push((key, self.set(key, Some((group, whole)))));
            }
        }
        self.replaced.push(replaced);
        self.sum
    }

    fn set(&mut self, key: u128, value: Option<Value>) -> Option<Value> {
        let old = match value {
            Some(value) => self.values.insert(key, value),
            None => self.values.remove(&key),
        };
        self.sum = self.sum.wrapping_add(value.map_or(0, |new| new.1)).wrapping_sub(old.map_or(0, |old| old.1));
        old
    }
}

fn fingerprint(parts: &[&[u8]]) -> u128 {
    let hash = blake3::hash(&parts.join(&0));
    u128::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}
