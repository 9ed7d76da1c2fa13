//! A checksum of the state that a room's events resolve to. It does not depend on how that state is stored.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::groups::{REFERENCES, STATE_TABLES};
use super::lookup::Lookup;
use super::{Synapse, preconditions};
use crate::outcome::{Outcome, reasons};
use crate::pg::{RawText, Timestamp, server};
use crate::words;

/// Bounds memory, at about 100 bytes a group.
const MAX_GROUPS: i64 = 5_000_000;

enum Visit {
    Enter {
        group: i64,
        sum: u128,
    },
    /// Puts back the entries that a group has overridden.
    Leave(Vec<(u128, Option<(i64, u128)>)>),
}

/// Covers each group of the room that an event uses; with `before`, an event received before then.
pub fn of_room(synapse: &Synapse, room: &str, before: Option<Timestamp>) -> Result<String, Outcome> {
    preconditions::check_stores(synapse)?;
    for table in STATE_TABLES {
        synapse.require(table)?;
    }
    for table in [REFERENCES, "events"] {
        synapse.main().synapse.require(table)?;
    }
    let mut local_tables = STATE_TABLES.to_vec();
    if !synapse.main().synapse.is_remote() {
        local_tables.extend([REFERENCES, "events"]);
    }
    Lookup::new(synapse, &local_tables).lend_snapshot(|| in_active_snapshot(synapse, room, before))
}

fn in_active_snapshot(synapse: &Synapse, room: &str, before: Option<Timestamp>) -> Result<String, Outcome> {
    let sql = synapse.sql.in_one_snapshot();
    let size: i64 = sql.one(
        "SELECT count(*) FROM (SELECT FROM $schema.state_groups WHERE room_id = $1 LIMIT $2 + 1) g",
        &[&room, &MAX_GROUPS],
    );
    if size > MAX_GROUPS {
        return Err(reasons::room_too_large(words::count(MAX_GROUPS, "state group")));
    }
    let (mut groups, mut parent_of, mut with_two_parents) = (Vec::new(), HashMap::new(), None);
    sql.for_each(
        "SELECT g.id, e.prev_state_group FROM $schema.state_groups g
         LEFT JOIN LATERAL (SELECT DISTINCT prev_state_group FROM $schema.state_group_edges WHERE state_group = g.id) e ON true
         WHERE g.room_id = $1",
        &[&room],
        |(group, parent): (i64, Option<i64>)| {
            groups.push(group);
            if parent.is_some_and(|parent| parent_of.insert(group, parent).is_some()) {
                with_two_parents = Some(group);
            }
        },
    );
    let used = BTreeSet::from_iter(synapse.main().referenced_before(&groups, before));
    let (mut edges, mut tops) = (BTreeSet::new(), BTreeSet::new());
    for mut group in used.iter().copied() {
        loop {
            match parent_of.get(&group) {
                Some(&parent) if edges.insert((parent, group)) => group = parent,
                Some(_) => break,
                None => break tops.extend([group]),
            }
        }
    }

    // Walks each tree once, with the state at the current group and the sum of its entries' fingerprints.
    let (mut state, mut sums) = (HashMap::<u128, (i64, u128)>::new(), BTreeMap::new());
    let mut stack: Vec<_> = tops.into_iter().map(|group| Visit::Enter { group, sum: 0 }).collect();
    while let Some(visit) = stack.pop() {
        server::check_for_interrupts();
        match visit {
            Visit::Leave(overridden) => overridden.into_iter().rev().for_each(|(key, entry)| {
                match entry {
                    Some(entry) => state.insert(key, entry),
                    None => state.remove(&key),
                };
            }),
            Visit::Enter { group, mut sum } => {
                let mut overridden = Vec::new();
                let query = "SELECT type, state_key, event_id FROM $schema.state_groups_state WHERE state_group = $1";
                sql.for_each(
                    query,
                    &[&group],
                    |(RawText(kind), RawText(key), RawText(event)): (RawText, RawText, RawText)| {
                        let (name, entry) = (fingerprint(&[&kind, &key]), (group, fingerprint(&[&kind, &key, &event])));
                        // As in Synapse, the row of the highest group wins.
                        if state.get(&name).is_none_or(|old| *old < entry) {
                            let old = state.insert(name, entry);
                            sum = sum.wrapping_add(entry.1).wrapping_sub(old.map_or(0, |old| old.1));
                            overridden.push((name, old));
                        }
                    },
                );
                sums.extend(used.contains(&group).then_some((group, sum)));
                stack.push(Visit::Leave(overridden));
                stack.extend(
                    edges.range((group, i64::MIN)..=(group, i64::MAX)).map(|&(_, group)| Visit::Enter { group, sum }),
                );
            }
        }
    }
    if let Some(group) = with_two_parents.or_else(|| used.iter().copied().find(|group| !sums.contains_key(group))) {
        return Err(reasons::damaged_group(room, group, "has two parents, or lies on a cycle"));
    }
    let mut digest = blake3::Hasher::new();
    for (group, sum) in sums {
        digest.update(&group.to_le_bytes()).update(&sum.to_le_bytes());
    }
    Ok(digest.finalize().to_hex()[..32].to_owned())
}

fn fingerprint(parts: &[&[u8]]) -> u128 {
    let hash = blake3::hash(&parts.join(&0));
    u128::from_le_bytes(*hash.as_bytes().first_chunk().expect("a hash has 32 bytes"))
}
