//! Adds bases, for history that was backfilled from new to old.
//!
//! Synapse takes each key from the highest group in a chain, so a parent needs a lower id than its child. Backfilled
//! snapshots have the opposite order. The state of such a snapshot is therefore moved to a new group with a negative
//! id, and the snapshot becomes an empty delta on it.
//!
//! The id of a base rises with the number of keys in its state. A delta cannot remove a key, so in that order bases can
//! build on each other, however they arrive. They are laid out like any room, but within [`max_depth`]. All other
//! groups assume that every base is that deep, so a base can be moved without reading its descendants.

use std::collections::{BTreeMap, BTreeSet};

use super::base_ids::{ID_BOUND, LOWEST_ID, base_id, is_base, max_depth};
use super::lineage::{self, ABSENT, Node};
use super::live::{self, LiveGroup};
use super::{Entry, Forest, Group, Plan, Rewrite, SkipReason, Window, layout};

/// A group that differs from an earlier one by fewer rows than this needs no base.
pub const MIN_ROWS: usize = 8;

/// A group that differs from every earlier group by at least [`MIN_ROWS`] rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Candidate {
    pub id: i64,
    /// The number of keys in its state.
    pub size: usize,
}

/// A base that is too deep because `max_hops` has been lowered.
pub fn too_deep(forest: &Forest, max_hops: usize) -> Option<i64> {
    let mut depths = BTreeMap::new();
    for (&id, group) in forest.groups.range(LOWEST_ID..ID_BOUND) {
        let depth = group.parent.and_then(|parent| depths.get(&parent)).map_or(0, |depth| depth + 1);
        if depth > max_depth(max_hops) {
            return Some(id);
        }
        depths.insert(id, depth);
    }
    None
}

/// Gives bases to those of `window.range` for which that saves rows. `numbers` has an unused number for each.
/// The forest holds all the room's bases, none of them marked, and is left as it was.
pub fn plan(
    forest: &mut Forest,
    window: &Window,
    numbers: &[i64],
    heads: &[i64],
    max_hops: usize,
) -> Result<Plan, SkipReason> {
    let numbers: BTreeMap<_, _> = window.range.iter().copied().zip(numbers.iter().copied()).collect();
    let mut live = live::groups(forest, &live::depths(forest, max_hops), window, heads, max_hops);
    let mut chosen = BTreeMap::new();
    for group in &mut live {
        if group.may_change && numbers.contains_key(&group.id) {
            let state = state_of(forest, group.id);
            let used_descendant = group.used_descendant.expect("a group that may change is live");
            let base = base_id(state.len(), numbers[&group.id]);
            chosen.insert(base, Chosen { id: group.id, used_descendant, state });
        }
        group.may_change = false;
    }
    // Only for its checks: a new base would hide damage to the groups that it replaces.
    lineage::find_parents(forest, live)?;
    chosen.retain(|base, _| !forest.groups.contains_key(base));

    let must_move = too_deep(forest, max_hops).is_some();
    let stored = forest.groups.clone();
    let rewrites = loop {
        let attempt = arrange(forest, window, &chosen, heads, max_hops);
        forest.groups.clone_from(&stored);
        match attempt? {
            Arranged::Done(rewrites) => break rewrites,
            Arranged::RetryWithout(bases) => chosen.retain(|base, _| !bases.contains(base)),
        }
    };
    let plan = Plan::of(forest, rewrites);
    Ok(if plan.saving > 0 || must_move { plan } else { Plan::default() })
}

/// A group that is to get a base.
struct Chosen {
    id: i64,
    used_descendant: i64,
    state: Vec<Entry>,
}

enum Arranged {
    Done(Vec<Rewrite>),
    /// Try again without these new bases, which save nothing or have lost their group.
    RetryWithout(BTreeSet<i64>),
}

/// Lays out the bases, and then the groups below the new ones. It changes the forest as it goes.
fn arrange(
    forest: &mut Forest,
    window: &Window,
    chosen: &BTreeMap<i64, Chosen>,
    heads: &[i64],
    max_hops: usize,
) -> Result<Arranged, SkipReason> {
    let depths = live::depths(forest, max_hops);
    for (&base, Chosen { state, .. }) in chosen {
        forest.groups.insert(base, Group { rows: state.clone(), ..Group::default() });
    }
    let limit = max_depth(max_hops);
    let as_live = |&id: &i64| LiveGroup {
        id,
        may_change: true,
        used_descendant: Some(id),
        max_depth: limit,
        ..LiveGroup::default()
    };
    let nodes = lineage::find_parents(forest, forest.groups.keys().filter(|id| is_base(**id)).map(as_live).collect())?;
    let without_saving = without_saving(forest, &nodes, chosen);
    if !without_saving.is_empty() {
        return Ok(Arranged::RetryWithout(without_saving));
    }

    // Each changed group, with the used groups that keep it live. A base needs none.
    let mut changed: BTreeMap<_, _> = chosen.keys().map(|&base| (base, Vec::new())).collect();
    let among_bases =
        Window { is_bases_only: true, is_backlog: true, groups_ahead: window.groups_ahead, ..Window::default() };
    let rewrites = layout::arrange(&nodes, forest.key_count(), &among_bases, limit);
    changed.extend(rewrites.iter().map(|rewrite| (rewrite.id, Vec::new())));
    forest.apply(rewrites);
    for (&base, &Chosen { id, used_descendant, .. }) in chosen {
        forest.apply(vec![Rewrite { id, parent: Some(base), rows: Vec::new(), used_descendants: Vec::new() }]);
        changed.insert(id, vec![used_descendant]);
    }

    let nodes = lineage::find_parents(forest, live::groups(forest, &depths, window, heads, max_hops))?;
    let rewrites = layout::arrange(&nodes, forest.key_count(), window, max_hops);
    changed.extend(rewrites.iter().map(|rewrite| (rewrite.id, rewrite.used_descendants.clone())));
    forest.apply(rewrites);
    // A group whose descendants cannot be moved may be too deep on its base, and then gets another parent.
    let is_childless = |base: &i64| forest.groups[&chosen[base].id].parent != Some(*base);
    let childless: BTreeSet<_> = chosen.keys().copied().filter(is_childless).collect();
    if !childless.is_empty() {
        return Ok(Arranged::RetryWithout(childless));
    }

    let as_rewrite = |(id, used_descendants)| {
        let Group { parent, rows, .. } = &forest.groups[&id];
        Rewrite { id, parent: *parent, rows: rows.clone(), used_descendants }
    };
    Ok(Arranged::Done(changed.into_iter().map(as_rewrite).collect()))
}

/// The new bases that save no rows, even with those that build on them.
fn without_saving(forest: &Forest, nodes: &[Node], chosen: &BTreeMap<i64, Chosen>) -> BTreeSet<i64> {
    let mut gains = vec![0; nodes.len()];
    let mut without_saving = BTreeSet::new();
    for (at, node) in nodes.iter().enumerate().skip(1).rev() {
        let new = chosen.get(&node.live.id);
        let replaced = &forest.groups[&new.map_or(node.live.id, |chosen| chosen.id)];
        let own_gain = replaced.rows.len() as i64 - node.changes.len() as i64;
        let gain = if new.is_some() { own_gain + gains[at] } else { own_gain };
        if gain > 0 {
            gains[node.parent] += gain;
        } else if new.is_some() {
            without_saving.insert(node.live.id);
        }
    }
    without_saving
}

fn state_of(forest: &Forest, id: i64) -> Vec<Entry> {
    let (mut chain, mut events) = (BTreeSet::new(), vec![ABSENT; forest.key_count()]);
    forest.add_chain(id, &mut chain);
    for row in chain.iter().flat_map(|id| &forest.groups[id].rows) {
        events[row.key as usize] = row.event;
    }
    (0..).zip(events).filter(|&(_, event)| event != ABSENT).map(|(key, event)| Entry { key, event }).collect()
}
