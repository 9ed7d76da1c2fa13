//! Keeps chains short, for as few rows as it can.
//!
//! A group stays on its lineage parent while its depth allows. Otherwise it becomes a *checkpoint*: a delta on an
//! ancestor, which repeats the changes in between and frees the depth that they took. Checkpoints pile up in turn, and
//! are folded together in the same way when they take up half the depth. The rule looks only at the sizes of the deltas
//! in one chain, so it needs no record of levels, and carries on from any layout.

use std::borrow::Cow;

use super::lineage::{Change, EMPTY, Node};
use super::{Entry, Rewrite, Window, head_depth};

/// A larger delta ends a run of ordinary ones.
const ORDINARY_ROWS: usize = 8;
/// A checkpoint takes one more row if that takes this many out of its chain.
const SPARED_PER_ROW: f64 = 3.25;

/// A node as it will be stored.
struct Placed<'a> {
    parent: usize,
    /// The groups in its chain, itself included. That is also the depth of a child.
    length: usize,
    changes: Cow<'a, [Change]>,
}

/// An ancestor that a node could be based on.
#[derive(Clone, Copy)]
struct Rung {
    base: usize,
    /// The node's depth on it.
    depth: usize,
    /// The node's rows on it, at most.
    rows: usize,
    /// The rows of the one delta that this rung takes in, beyond the rung before.
    step: usize,
    is_usable: bool,
}

impl Rung {
    fn fits(&self, max_depth: usize) -> bool {
        self.is_usable && self.depth <= max_depth
    }
}

/// What hangs below a node in the lineage.
#[derive(Clone, Copy, Default)]
struct Below {
    height: usize,
    /// The height of the second tallest branch.
    fork: usize,
    has_tip: bool,
    /// The hops to the farthest head.
    head: Option<usize>,
}

struct Layout<'a> {
    nodes: &'a [Node],
    placed: Vec<Placed<'a>>,
    max_hops: usize,
    /// We are catching up on history, so we can see where it ends and need not fold more than it takes to get there.
    is_backlog: bool,
    /// For each key, the last count of rows that met it.
    seen: Vec<u32>,
    count: u32,
}

pub fn arrange(nodes: &[Node], keys: usize, window: &Window, max_hops: usize) -> Vec<Rewrite> {
    let mut below = vec![Below::default(); nodes.len()];
    for (at, node) in nodes.iter().enumerate().skip(1).rev() {
        below[at].has_tip |= node.standing.is_tip;
        below[at].head = below[at].head.or(node.standing.is_head.then_some(0));
        let (own, parent) = (below[at], &mut below[node.parent]);
        parent.fork = parent.fork.max(parent.height.min(own.height + 1));
        parent.height = parent.height.max(own.height + 1);
        parent.has_tip |= own.has_tip;
        parent.head = parent.head.max(own.head.map(|hops| hops + 1));
    }

    let empty = Placed { parent: EMPTY, length: 0, changes: Cow::default() };
    let mut layout =
        Layout { nodes, placed: vec![empty], max_hops, is_backlog: window.is_backlog, seen: vec![0; keys], count: 0 };
    let mut rewrites = Vec::new();
    for (at, node) in nodes.iter().enumerate().skip(1) {
        let future = window.groups_ahead + nodes.len() - at;
        let parent = if node.standing.is_open { layout.choose_base(at, below[at], future) } else { node.parent };
        let changes = if parent == node.parent { Cow::from(&node.changes) } else { layout.fold(at, parent).into() };
        if parent != node.stored_parent {
            let Node { standing, .. } = &nodes[parent];
            rewrites.push(Rewrite {
                id: node.standing.id,
                base: (parent != EMPTY).then_some(standing.id),
                witnesses: [node.standing.witness, standing.witness].into_iter().flatten().collect(),
                rows: changes.iter().map(|change| Entry { key: change.key, event: change.new }).collect(),
            });
        }
        layout.placed.push(Placed { parent, length: layout.placed[parent].length + 1, changes });
    }
    rewrites
}

impl Layout<'_> {
    /// `future` is the number of groups from this one to the room's end, as far as we know.
    fn choose_base(&mut self, at: usize, below: Below, future: usize) -> usize {
        let node = &self.nodes[at];
        let (depth, max_depth) = (self.placed[node.parent].length, node.standing.max_depth);
        if let Some(base) = below.head.and_then(|hops| self.last_checkpoint(at, depth, hops)) {
            return base;
        }
        // One checkpoint at a fork serves both branches.
        let short = self.max_hops / 4;
        if depth <= max_depth && depth + below.fork.min(short) <= self.max_hops {
            node.parent
        } else if !below.has_tip && below.height < short {
            // A dead end needs only as much depth as it has groups.
            let max_depth = max_depth.min(self.max_hops - below.height);
            let rungs = self.rungs(at, |rung, _| rung.fits(max_depth));
            rungs[rungs.len() - 1].base
        } else {
            self.checkpoint(at, future)
        }
    }

    /// The start of the current run, if a checkpoint on it is needed and enough to keep a head `hops` below shallow.
    /// The earlier that checkpoint is, the fewer rows it repeats.
    fn last_checkpoint(&mut self, at: usize, depth: usize, hops: usize) -> Option<usize> {
        let allowed =
            head_depth(self.max_hops).checked_sub(hops).filter(|&allowed| self.is_backlog && depth > allowed)?;
        let rungs = self.rungs(at, |_, above| above > ORDINARY_ROWS);
        let start = rungs.iter().rfind(|rung| rung.is_usable)?;
        (start.depth <= allowed.min(self.nodes[at].standing.max_depth)).then_some(start.base)
    }

    /// Folds one level of deltas after another, until the node leaves room for a run. The last level is folded only in
    /// part if that lasts to the room's end, or if it is only this node's own limit that asks for it.
    fn checkpoint(&mut self, at: usize, future: usize) -> usize {
        let ceiling = head_depth(self.max_hops).min(self.max_hops * 3 / 5);
        let max_depth = self.nodes[at].standing.max_depth.min(ceiling);
        // Looking past a delta that dwarfs all below it would cost a whole state for each checkpoint.
        let rungs = self.rungs(at, |rung, above| rung.fits(max_depth) && above > 8 * (rung.rows + ORDINARY_ROWS));
        // The groups that fit below a rung with one checkpoint for each run.
        let capacity = |rung: &Rung| (rung.depth + 1..=max_depth).map(|depth| self.max_hops - depth).sum::<usize>();
        let mut chosen = 0;
        while !rungs[chosen].fits(max_depth) {
            let next = end_of_level(&rungs, chosen);
            let suffices = |&at: &usize| {
                chosen > 0
                    && rungs[at].fits(max_depth)
                    && (max_depth < ceiling || (self.is_backlog && capacity(&rungs[at]) >= future))
            };
            chosen = (chosen..next).find(suffices).unwrap_or(next);
        }
        // Where the same keys change again and again, a few more rows here spare every reader many. This also keeps
        // the rows of a chain within a few times those of its state.
        let (from, mut spared) = (rungs[chosen], 0);
        let mut base = from.base;
        for rung in &rungs[chosen + 1..] {
            spared += rung.step.max(1);
            if rung.is_usable && (rung.rows - from.rows) as f64 * SPARED_PER_ROW <= spared as f64 {
                base = rung.base;
            }
        }
        base
    }

    /// The ancestors of a node, nearest first, until `is_last` says so of a rung and the size of its base's delta.
    fn rungs(&mut self, at: usize, is_last: impl Fn(&Rung, usize) -> bool) -> Vec<Rung> {
        let node = &self.nodes[at];
        let (mut base, mut changes, mut rows) = (node.parent, &node.changes[..], 0);
        let mut rungs = Vec::new();
        self.count += 1;
        loop {
            rows += changes
                .iter()
                .filter(|change| std::mem::replace(&mut self.seen[change.key as usize], self.count) != self.count)
                .count();
            let is_usable = base == EMPTY || base == node.stored_parent || self.nodes[base].standing.witness.is_some();
            let Placed { parent, length: depth, changes: above } = &self.placed[base];
            let rung = Rung { base, depth: *depth, rows, step: changes.len(), is_usable };
            rungs.push(rung);
            if base == EMPTY || is_last(&rung, above.len()) {
                return rungs;
            }
            (base, changes) = (*parent, above);
        }
    }

    /// The changes from an ancestor to a node.
    fn fold(&self, at: usize, base: usize) -> Vec<Change> {
        let node = &self.nodes[at];
        let between = std::iter::successors(Some(node.parent), |&at| Some(self.placed[at].parent))
            .take_while(|&at| at != base)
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

/// The rung above `from` that takes the most hops off the average row that it folds. A run of deltas of like size
/// scores half its length, and a larger delta on top brings rows but only one hop: so this is where a level ends.
fn end_of_level(rungs: &[Rung], from: usize) -> usize {
    let (mut rows, mut row_hops) = (rungs[from].rows + 1, 0);
    let (mut best, mut best_score) = (rungs.len() - 1, 0.0);
    for (at, rung) in rungs.iter().enumerate().skip(from + 1) {
        row_hops += rows;
        rows += rung.step.max(1);
        let score = row_hops as f64 / rows as f64;
        if rung.is_usable && score >= best_score {
            (best, best_score) = (at, score);
        }
    }
    best
}
