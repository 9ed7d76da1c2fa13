//! Decides how a room's groups are stored. Plain Rust over plain data: nothing here knows of a server.
//!
//! A room is taken in order of ids, a window at a time, so that memory follows the size of one state and not the
//! room's history. Groups before the window are never changed again. For each window:
//!
//! 1. [`window`] reads its groups, their descendants and their ancestors into a [`Forest`].
//! 2. [`live`] finds which are live, which may be changed, and how deep each may lie.
//! 3. [`lineage`] gives each the earlier group that it differs least from, whatever the depth.
//! 4. [`layout`] shortens those chains with merged deltas.
//!
//! Applying one window's rewrites together takes a valid layout to a valid layout.

mod forest;
mod layout;
mod lineage;
mod live;
mod names;
mod window;

#[cfg(test)]
mod tests;

pub use forest::{Entry, Forest, Group, Unfit, checksums};
pub use window::{Facts, Reader, Source, Window};

/// A group's new parent and rows.
pub struct Rewrite {
    pub id: i64,
    pub base: Option<i64>,
    pub rows: Vec<Entry>,
    /// Groups that events use, and that keep this group and its base alive.
    pub used_descendants: Vec<i64>,
}

pub struct Plan {
    /// In order of ids.
    pub rewrites: Vec<Rewrite>,
    /// State rows; negative when chains had to be shortened at a price.
    pub saving: i64,
}

/// Plans a window whose groups are in `forest`. `heads` are the groups that new events will build on.
pub fn plan(forest: &Forest, window: &Window, heads: &[i64], max_hops: usize) -> Result<Plan, Unfit> {
    let live_groups = live::groups(forest, window, heads, max_hops);
    let nodes = lineage::trace(forest, live_groups)?;
    let rewrites = layout::arrange(&nodes, forest.key_count(), window, max_hops);
    let stored = |rewrite: &Rewrite| forest.groups[&rewrite.id].rows.len() as i64;
    let saving: i64 = rewrites.iter().map(|rewrite| stored(rewrite) - rewrite.rows.len() as i64).sum();

    let pays = |node: &lineage::Node| {
        let group = &node.live;
        // A shallow head spares the room its next snapshot. A room that is new to us may never get that far.
        let worth = if window.is_first { node.size / 4 } else { node.size };
        let spares_snapshot = group.is_head && group.old_depth > head_depth(max_hops) && -saving <= worth as i64;
        group.may_change && (group.old_depth > max_hops || spares_snapshot)
    };
    Ok(if saving > 0 || nodes.iter().any(pays) {
        Plan { rewrites, saving }
    } else {
        Plan { rewrites: vec![], saving: 0 }
    })
}

/// Synapse adds deltas to a head until the chain has 99 hops, and then stores a snapshot.
pub fn head_depth(max_hops: usize) -> usize {
    max_hops.min(49)
}
