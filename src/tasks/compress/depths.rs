//! The length of each surveyed group's chain, from the edges alone.

use rustc_hash::FxHashMap;

use crate::synapse::state_store::StateView;

/// Between this many and twice as many groups are remembered. A parent is nearly always among them.
const REMEMBERED: usize = 100_000;

#[derive(Default)]
pub struct Depths {
    newer: FxHashMap<i64, u32>,
    older: FxHashMap<i64, u32>,
}

impl Depths {
    /// Whether the chain of `group` has more than `max_hops` deltas. Ask in the order of the ids.
    pub fn is_too_deep(&mut self, view: &StateView, group: i64, parent: Option<i64>, max_hops: usize) -> bool {
        let depth = parent.map_or(0, |parent| 1 + self.known(parent).unwrap_or_else(|| walk(view, parent, max_hops)));
        if self.newer.len() >= REMEMBERED {
            self.older = std::mem::take(&mut self.newer);
        }
        self.newer.insert(group, depth);
        depth as usize > max_hops
    }

    fn known(&self, group: i64) -> Option<u32> {
        self.newer.get(&group).or_else(|| self.older.get(&group)).copied()
    }
}

/// Counts no further than `max_hops`.
fn walk(view: &StateView, group: i64, max_hops: usize) -> u32 {
    view.ancestors(&[group], max_hops + 1, |_, _| {}).len() as u32 - 1
}
