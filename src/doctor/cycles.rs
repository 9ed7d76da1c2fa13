//! Finds cycles among the edges of state groups, by a depth-first search that reads each group's edges once.

use roaring::RoaringTreemap;

use crate::synapse::{Synapse, faults};

const STARTS_AT_ONCE: i64 = 10_000;

/// The number of cycles that can be reached from the groups from `lowest` up, and a group on one of them.
pub fn count(synapse: &Synapse, mut lowest: i64) -> (i64, Option<i64>) {
    let mut search = Search::default();
    loop {
        // Every cycle has an edge that does not lead to a lower id.
        let starts = faults::groups_not_after_parent(synapse, lowest, STARTS_AT_ONCE);
        for &start in &starts {
            search.explore(start, |group| faults::parents(synapse, group));
        }
        match starts.last().and_then(|last| last.checked_add(1)) {
            Some(next) if starts.len() as i64 == STARTS_AT_ONCE => lowest = next,
            _ => return (search.on_cycles.len() as i64, search.on_cycles.max().map(|group| group as i64)),
        }
    }
}

#[derive(Default)]
struct Search {
    seen: RoaringTreemap,
    /// One group of each cycle.
    on_cycles: RoaringTreemap,
}

enum Visit {
    Enter(i64),
    Leave(i64),
}

impl Search {
    fn explore(&mut self, start: i64, parents: impl Fn(i64) -> Vec<i64>) {
        let mut on_path = RoaringTreemap::new();
        let mut visits = vec![Visit::Enter(start)];
        while let Some(visit) = visits.pop() {
            match visit {
                Visit::Leave(group) => {
                    on_path.remove(group as u64);
                }
                Visit::Enter(group) if on_path.contains(group as u64) => {
                    self.on_cycles.insert(group as u64);
                }
                Visit::Enter(group) if self.seen.contains(group as u64) => {}
                Visit::Enter(group) => {
                    self.seen.insert(group as u64);
                    on_path.insert(group as u64);
                    visits.push(Visit::Leave(group));
                    visits.extend(parents(group).into_iter().map(Visit::Enter));
                }
            }
        }
    }
}
