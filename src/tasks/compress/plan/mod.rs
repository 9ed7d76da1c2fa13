//! Decides how a room's groups are stored. Nothing here needs a server.
//!
//! A room is taken in order of ids, a window at a time, so that memory depends on the size of one state and not on
//! the room's history. Groups before the window are never changed again. For each window:
//!
//! 1. [`window`] reads its groups, their descendants and their ancestors into a [`Forest`].
//! 2. [`live`] finds which are live, which may be changed, and the greatest depth of each.
//! 3. [`lineage`] gives each the earlier group that it differs least from, whatever the depth.
//! 4. [`layout`] shortens those chains with merged deltas.
//!
//! [`bases`] then handles the groups that differ much from every earlier one.
//!
//! A window's rewrites keep the layout valid if they are applied together.

pub mod base_ids;
pub mod bases;
mod forest;
mod layout;
mod lineage;
mod live;
mod names;
mod window;

#[cfg(test)]
mod tests;

pub use bases::Candidate;
pub use forest::{Entry, Forest, Group, SkipReason, checksums};
pub use window::{GroupHeader, Reader, Source, Window};

/// A group's new parent and rows, or a new base.
pub struct Rewrite {
    pub id: i64,
    pub parent: Option<i64>,
    pub rows: Vec<Entry>,
    /// Groups that events use, and that keep this group and its parent live.
    pub used_descendants: Vec<i64>,
}

#[derive(Default)]
pub struct Plan {
    /// In order of ids.
    pub rewrites: Vec<Rewrite>,
    /// State rows saved. Negative if shortening chains or removing bases adds rows.
    pub saving: i64,
    pub candidates: Vec<Candidate>,
    /// Live groups that were skipped because they are marked.
    pub marked: Vec<i64>,
    /// Snapshots that were skipped as garbage, and their children.
    pub unused: Vec<i64>,
}

impl Plan {
    fn of(forest: &Forest, rewrites: Vec<Rewrite>) -> Self {
        let stored = |id| forest.groups.get(&id).map_or(0, |group| group.rows.len() as i64);
        let saving = rewrites.iter().map(|rewrite| stored(rewrite.id) - rewrite.rows.len() as i64).sum();
        Self { rewrites, saving, ..Self::default() }
    }
}

/// Plans a window in `forest`. `heads` are the groups of the forward extremities, which new events build on.
pub fn plan(forest: &Forest, window: &Window, heads: &[i64], max_hops: usize) -> Result<Plan, SkipReason> {
    let depths = live::depths(forest, max_hops);
    let nodes = lineage::find_parents(forest, live::groups(forest, &depths, window, heads, max_hops))?;
    let mut plan = Plan::of(forest, layout::arrange(&nodes, forest.key_count(), window, max_hops));

    let justifies_more_rows = |node: &lineage::Node| {
        let group = &node.live;
        // A shallow head saves Synapse from storing the room's next snapshot.
        let allowed_rows = window.extra_rows.min(node.size as i64);
        let avoids_snapshot = group.is_head && group.old_depth > head_depth(max_hops) && -plan.saving <= allowed_rows;
        group.may_change && (group.old_depth > max_hops || group.must_leave_base || avoids_snapshot)
    };
    if plan.saving <= 0 && !nodes.iter().any(justifies_more_rows) {
        plan = Plan::default();
    }

    let is_unused_snapshot =
        |plan: &Plan, id| plan.unused.binary_search(&id).is_ok() && forest.groups[&id].parent.is_none();
    for &id in &window.range {
        let group = &forest.groups[&id];
        match nodes[1..].binary_search_by_key(&id, |node| node.live.id).map(|at| &nodes[1 + at]) {
            Ok(_) if group.is_marked => plan.marked.push(id),
            Ok(node) if node.changes.len() >= bases::MIN_ROWS => {
                plan.candidates.push(Candidate { id, size: node.size })
            }
            Err(_) if group.parent.is_none_or(|parent| is_unused_snapshot(&plan, parent)) => plan.unused.push(id),
            _ => {}
        }
    }
    Ok(plan)
}

/// Synapse adds deltas to a head until the chain has 99 hops, and then stores a snapshot.
pub fn head_depth(max_hops: usize) -> usize {
    max_hops.min(49)
}
