//! Which groups are live, which of them may be changed, and how deep each may lie.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Forest, Window, head_depth};

#[derive(Default)]
pub struct Standing {
    pub id: i64,
    /// It may be rewritten.
    pub is_open: bool,
    /// It is a head, or the room goes on from it after this window.
    pub is_tip: bool,
    pub is_head: bool,
    /// If it may become a base: a group at or below it that an event uses.
    pub witness: Option<i64>,
    pub old_depth: usize,
    /// Leaves room for the descendants that cannot be moved.
    pub max_depth: usize,
}

/// The live groups, in order of ids.
pub fn assess(forest: &Forest, window: &Window, heads: &[i64], max_hops: usize) -> Vec<Standing> {
    let heads: FxHashSet<_> = heads.iter().collect();
    let mut depths = FxHashMap::default();
    for (&id, group) in &forest.groups {
        depths.insert(id, group.parent.map_or(0, |parent| depths.get(&parent).map_or(max_hops, |depth| depth + 1)));
    }

    let mut witnesses: FxHashMap<i64, i64> = FxHashMap::default();
    let mut limits: FxHashMap<i64, usize> = FxHashMap::default();
    let mut live = Vec::new();
    for (&id, group) in forest.groups.iter().rev() {
        let witness = if group.is_used { Some(id) } else { witnesses.get(&id).copied() };
        let is_open = witness.is_some() && !group.is_marked && window.groups.contains(&id);
        let (old_depth, is_head) = (depths[&id], heads.contains(&id));
        let inherited = limits.get(&id).copied();
        let mut max_depth = inherited.unwrap_or(max_hops).min(max_hops);
        if is_head {
            max_depth = max_depth.min(head_depth(max_hops));
        }
        let is_pinned = window.pinned.contains(&id);
        if is_pinned {
            max_depth = max_depth.min(old_depth);
        }
        if let Some(parent) = group.parent {
            if let Some(witness) = witness {
                witnesses.entry(parent).or_insert(witness);
            }
            // A group that keeps its parent moves with it. Marked garbage may go deep: nobody will read it.
            if !is_open && (witness.is_some() || !group.is_marked || is_pinned || inherited.is_some()) {
                let limit = max_depth.max(old_depth).saturating_sub(1);
                limits.entry(parent).and_modify(|least| *least = limit.min(*least)).or_insert(limit);
            }
        }
        if witness.is_some() {
            let is_tip = is_head || is_pinned || (live.is_empty() && window.groups_ahead > 0);
            let witness = witness.filter(|_| !group.is_marked);
            live.push(Standing { id, is_open, is_tip, is_head, witness, old_depth, max_depth });
        }
    }
    live.reverse();
    live
}
