//! Keeps chains short, for as few rows as it can.
//!
//! A group keeps its lineage parent while its depth allows. Otherwise it becomes a *merged delta*: a delta on an
//! ancestor, which repeats the changes in between and so shortens the chain. Merged deltas accumulate too, and are
//! merged in the same way when they take up half the depth. The rule looks only at the sizes of the deltas in one
//! chain, so it needs no record of levels, and can continue from any layout.

use std::borrow::Cow;

use super::lineage::{Change, EMPTY, Node};
use super::{Entry, Rewrite, Window, head_depth};

/// A *run* is a series of deltas with at most this many rows each.
const SMALL_DELTA_ROWS: usize = 8;
/// A merged delta may grow by one row for every so many rows that this removes from its chain.
const SAVED_PER_ADDED_ROW: f64 = 3.25;

/// A node as it will be stored.
struct Placed<'a> {
    parent: usize,
    /// The groups in its chain, itself included. That is also the depth of a child.
    length: usize,
    changes: Cow<'a, [Change]>,
}

/// An ancestor that could become a node's parent.
#[derive(Clone, Copy)]
struct Ancestor {
    index: usize,
    /// The node's depth on it.
    depth: usize,
    /// The node's rows on it, at most.
    rows: usize,
    /// The rows of the one further delta that is merged, compared with the previous ancestor.
    step: usize,
    is_usable: bool,
}

impl Ancestor {
    fn fits(&self, max_depth: usize) -> bool {
        self.is_usable && self.depth <= max_depth
    }
}

/// A node's descendants in the lineage.
#[derive(Clone, Copy, Default)]
struct Subtree {
    height: usize,
    /// The height of the second tallest branch.
    fork: usize,
    is_continued: bool,
    /// The hops to the farthest head.
    head: Option<usize>,
}

struct Layout<'a> {
    nodes: &'a [Node],
    placed: Vec<Placed<'a>>,
    max_hops: usize,
    /// The greatest depth of a merged delta.
    merged_depth: usize,
    /// We are working through old history, so its end is known, and we merge no more than is needed to reach it.
    is_backlog: bool,
    /// For each key, the `call_number` of the last call of `ancestors` that counted it.
    seen: Vec<u32>,
    call_number: u32,
}

pub fn arrange(nodes: &[Node], keys: usize, window: &Window, max_hops: usize) -> Vec<Rewrite> {
    let mut below = vec![Subtree::default(); nodes.len()];
    for (at, node) in nodes.iter().enumerate().skip(1).rev() {
        below[at].is_continued |= node.live.is_continued;
        below[at].head = below[at].head.or(node.live.is_head.then_some(0));
        let (own, parent) = (below[at], &mut below[node.parent]);
        parent.fork = parent.fork.max(parent.height.min(own.height + 1));
        parent.height = parent.height.max(own.height + 1);
        parent.is_continued |= own.is_continued;
        parent.head = parent.head.max(own.head.map(|hops| hops + 1));
    }

    let empty = Placed { parent: EMPTY, length: 0, changes: Cow::default() };
    // Bases have no head to keep shallow, so there merged deltas may take up most of the depth.
    let merged_depth = if window.is_bases_only { max_hops * 7 / 8 } else { head_depth(max_hops).min(max_hops * 3 / 5) };
    let (placed, is_backlog) = (vec![empty], window.is_backlog);
    let mut layout = Layout { nodes, placed, max_hops, merged_depth, is_backlog, seen: vec![0; keys], call_number: 0 };
    let mut rewrites = Vec::new();
    for (at, node) in nodes.iter().enumerate().skip(1) {
        let groups_left = window.groups_ahead + nodes.len() - at;
        let parent = if node.live.may_change { layout.choose_parent(at, below[at], groups_left) } else { node.parent };
        let changes =
            if parent == node.parent { Cow::from(&node.changes) } else { layout.merge_deltas(at, parent).into() };
        if parent != node.stored_parent {
            let Node { live, .. } = &nodes[parent];
            rewrites.push(Rewrite {
                id: node.live.id,
                parent: (parent != EMPTY).then_some(live.id),
                used_descendants: [node.live.used_descendant, live.used_descendant].into_iter().flatten().collect(),
                rows: changes.iter().map(|change| Entry { key: change.key, event: change.new }).collect(),
            });
        }
        let depth = node.live.assumed_depth.unwrap_or(layout.placed[parent].length);
        layout.placed.push(Placed { parent, length: depth + 1, changes });
    }
    rewrites
}

impl Layout<'_> {
    /// `groups_left` is the number of groups from this one to the room's end, as far as we know.
    fn choose_parent(&mut self, at: usize, below: Subtree, groups_left: usize) -> usize {
        let node = &self.nodes[at];
        let (depth, max_depth) = (self.placed[node.parent].length, node.live.max_depth);
        if let Some(parent) = below.head.and_then(|hops| self.parent_for_shallow_head(at, depth, hops)) {
            return parent;
        }
        // One merged delta at a fork serves both branches.
        let short = self.max_hops / 4;
        if depth <= max_depth && depth + below.fork.min(short) <= self.max_hops {
            node.parent
        } else if !below.is_continued && below.height < short {
            // A branch that nothing will build on needs only as much depth as it has groups.
            let max_depth = max_depth.min(self.max_hops - below.height);
            let ancestors = self.ancestors(at, |ancestor, _| ancestor.fits(max_depth));
            ancestors[ancestors.len() - 1].index
        } else {
            self.parent_for_merge(at, groups_left)
        }
    }

    /// The start of the current run, if a merged delta on it is needed and enough to keep a head `hops` below shallow.
    /// The earlier that merged delta is, the fewer rows it repeats.
    fn parent_for_shallow_head(&mut self, at: usize, depth: usize, hops: usize) -> Option<usize> {
        let allowed = head_depth(self.max_hops).checked_sub(hops)?;
        if !self.is_backlog || depth <= allowed {
            return None;
        }
        let ancestors = self.ancestors(at, |_, above| above > SMALL_DELTA_ROWS);
        let start = ancestors.iter().rfind(|ancestor| ancestor.is_usable)?;
        (start.depth <= allowed.min(self.nodes[at].live.max_depth)).then_some(start.index)
    }

    /// Merges one level of deltas after another, until a run fits below the node. The last level is merged only in part
    /// if that is enough for the rest of the room, or if only this node's own limit requires the merge.
    fn parent_for_merge(&mut self, at: usize, groups_left: usize) -> usize {
        let merged_depth = self.merged_depth;
        let max_depth = self.nodes[at].live.max_depth.min(merged_depth);
        // Stops at a delta far larger than all below it: going further would read a whole state for each merged delta.
        let ancestors = self.ancestors(at, |ancestor, above| {
            ancestor.fits(max_depth) && above > 8 * (ancestor.rows + SMALL_DELTA_ROWS)
        });
        // The groups that fit below an ancestor with one merged delta for each run.
        let capacity =
            |ancestor: &Ancestor| (ancestor.depth + 1..=max_depth).map(|depth| self.max_hops - depth).sum::<usize>();
        let mut chosen = 0;
        while !ancestors[chosen].fits(max_depth) {
            let next = end_of_level(&ancestors, chosen);
            let suffices = |&at: &usize| {
                let is_own_limit = max_depth < merged_depth;
                let lasts_to_the_end = self.is_backlog && capacity(&ancestors[at]) >= groups_left;
                chosen > 0 && ancestors[at].fits(max_depth) && (is_own_limit || lasts_to_the_end)
            };
            chosen = (chosen..next).find(suffices).unwrap_or(next);
        }
        // Where the same keys change again and again, a few more rows here save every reader many. This also keeps
        // the rows of a chain within a few times those of its state.
        let (from, mut saved) = (ancestors[chosen], 0);
        let mut parent = from.index;
        for ancestor in &ancestors[chosen + 1..] {
            saved += ancestor.step.max(1);
            if ancestor.is_usable && (ancestor.rows - from.rows) as f64 * SAVED_PER_ADDED_ROW <= saved as f64 {
                parent = ancestor.index;
            }
        }
        parent
    }

    /// A node's ancestors, nearest first, until `is_last` holds for an ancestor and the size of its own delta.
    fn ancestors(&mut self, at: usize, is_last: impl Fn(&Ancestor, usize) -> bool) -> Vec<Ancestor> {
        let node = &self.nodes[at];
        let (mut index, mut changes, mut rows) = (node.parent, &node.changes[..], 0);
        let mut ancestors = Vec::new();
        self.call_number += 1;
        loop {
            for change in changes {
                let seen = &mut self.seen[change.key as usize];
                rows += usize::from(*seen != self.call_number);
                *seen = self.call_number;
            }
            let is_usable =
                index == EMPTY || index == node.stored_parent || self.nodes[index].live.used_descendant.is_some();
            let Placed { parent, length: depth, changes: above } = &self.placed[index];
            let ancestor = Ancestor { index, depth: *depth, rows, step: changes.len(), is_usable };
            ancestors.push(ancestor);
            if index == EMPTY || is_last(&ancestor, above.len()) {
                return ancestors;
            }
            (index, changes) = (*parent, above);
        }
    }

    /// The changes from an ancestor to a node.
    fn merge_deltas(&self, at: usize, ancestor: usize) -> Vec<Change> {
        let node = &self.nodes[at];
        let between = std::iter::successors(Some(node.parent), |&at| Some(self.placed[at].parent))
            .take_while(|&at| at != ancestor)
            .flat_map(|at| self.placed[at].changes.iter());
        let mut changes: Vec<_> = node.changes.iter().chain(between).copied().collect();
        // Stable, so each key's changes stay newest first.
        changes.sort_by_key(|change| change.key);
        changes.dedup_by(|older, newer| {
            let is_same_key = older.key == newer.key;
            if is_same_key {
                newer.old = older.old;
            }
            is_same_key
        });
        changes.retain(|change| change.old != change.new);
        changes.shrink_to_fit();
        changes
    }
}

/// The ancestor above `from` that saves the most hops per merged row. A run of deltas of similar size scores half its
/// length, and a larger delta above it adds rows but only one hop, so the best score is where a level ends.
fn end_of_level(ancestors: &[Ancestor], from: usize) -> usize {
    let (mut rows, mut row_hops) = (ancestors[from].rows + 1, 0);
    let (mut best, mut best_score) = (ancestors.len() - 1, 0.0);
    for (at, ancestor) in ancestors.iter().enumerate().skip(from + 1) {
        row_hops += rows;
        rows += ancestor.step.max(1);
        let score = row_hops as f64 / rows as f64;
        if ancestor.is_usable && score >= best_score {
            (best, best_score) = (at, score);
        }
    }
    best
}
