//! Which groups are live, which of them may be changed, and the greatest depth of each.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Forest, Window, base_ids, head_depth};

#[derive(Default)]
pub struct LiveGroup {
    pub id: i64,
    pub may_change: bool,
    /// It is a head, or groups after this window may build on it.
    pub is_continued: bool,
    pub is_head: bool,
    /// If it may become a parent: itself or a descendant, whichever an event uses.
    pub used_descendant: Option<i64>,
    /// Set for a base: all bases are assumed to be this deep.
    pub assumed_depth: Option<usize>,
    /// Its parent is a base, and bases are being removed.
    pub must_leave_base: bool,
    pub old_depth: usize,
    /// Leaves room for the descendants that cannot be moved.
    pub max_depth: usize,
}

pub type Depths = FxHashMap<i64, usize>;

fn assumed_depth(id: i64, max_hops: usize) -> Option<usize> {
    base_ids::is_base(id).then(|| base_ids::max_depth(max_hops))
}

pub fn depths(forest: &Forest, max_hops: usize) -> Depths {
    let mut depths = Depths::default();
    for (&id, group) in &forest.groups {
        let depth = group.parent.map_or(0, |parent| depths.get(&parent).map_or(max_hops, |depth| depth + 1));
        depths.insert(id, assumed_depth(id, max_hops).unwrap_or(depth));
    }
    depths
}

/// The live groups, in order of ids. `depths` are those in the tables, which lack a new base.
pub fn groups(forest: &Forest, depths: &Depths, window: &Window, heads: &[i64], max_hops: usize) -> Vec<LiveGroup> {
    let heads: FxHashSet<_> = heads.iter().collect();
    // Children come first, and pass up to their parent that it is live, and its greatest depth.
    let mut used_descendants: FxHashMap<i64, i64> = FxHashMap::default();
    let mut limits: FxHashMap<i64, usize> = FxHashMap::default();
    let mut live = Vec::new();
    for (&id, group) in forest.groups.iter().rev() {
        let used_descendant = if group.is_used { Some(id) } else { used_descendants.get(&id).copied() };
        let is_live = used_descendant.is_some();
        let may_change = is_live && !group.is_marked && window.groups.contains(&id);
        let has_unread_descendants = window.with_unread_descendants.contains(&id);
        let (old_depth, is_head) = (depths.get(&id).copied().unwrap_or_default(), heads.contains(&id));

        let mut max_depth = limits.get(&id).map_or(max_hops, |&limit| limit.min(max_hops));
        if is_head {
            max_depth = max_depth.min(head_depth(max_hops));
        }
        if has_unread_descendants {
            max_depth = max_depth.min(old_depth);
        }
        if let Some(parent) = group.parent {
            if let Some(used) = used_descendant {
                used_descendants.entry(parent).or_insert(used);
            }
            // A group that keeps its parent moves with it. Marked garbage may get deeper: nobody will read it.
            let may_be_read = is_live || !group.is_marked || has_unread_descendants || limits.contains_key(&id);
            if !may_change && may_be_read {
                let limit = max_depth.max(old_depth).saturating_sub(1);
                limits.entry(parent).and_modify(|least| *least = limit.min(*least)).or_insert(limit);
            }
        }
        if is_live {
            let leads_to_next_window = live.is_empty() && window.groups_ahead > 0;
            let is_continued = is_head || has_unread_descendants || leads_to_next_window;
            let will_be_deleted = group.is_marked || (window.removes_bases && base_ids::is_base(id));
            live.push(LiveGroup {
                id,
                may_change,
                is_continued,
                is_head,
                used_descendant: used_descendant.filter(|_| !will_be_deleted),
                assumed_depth: assumed_depth(id, max_hops),
                must_leave_base: may_change && window.removes_bases && group.parent.is_some_and(base_ids::is_base),
                old_depth,
                max_depth,
            });
        }
    }
    live.reverse();
    live
}
