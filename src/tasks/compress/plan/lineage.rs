//! Finds the earlier group that each group differs least from. These parents form a tree, the *lineage*.
//!
//! Synapse does not record which group a snapshot was made from. The search finds it from the rows alone, so it follows
//! forks, places backfilled state, and undoes the merged deltas of another tool.

use rustc_hash::FxHashMap;

use super::live::LiveGroup;
use super::{Forest, SkipReason};

/// The node of the empty state. A snapshot is a delta on it.
pub const EMPTY: usize = 0;
/// In place of an event: the state lacks this key.
pub const ABSENT: u32 = u32::MAX;

/// A new parent must save this many rows, and a quarter of the group's.
const MIN_GAIN: usize = 4;
/// A search looks at this many rows for each that it could save, so time is linear in rows.
const EFFORT_PER_ROW: usize = 16;
const MIN_EFFORT: usize = 8192;

#[derive(Clone, Copy)]
pub struct Change {
    pub key: u32,
    pub old: u32,
    pub new: u32,
}

/// A live group. Nodes are in order of ids, and refer to each other by position.
#[derive(Default)]
pub struct Node {
    pub live: LiveGroup,
    pub stored_parent: usize,
    pub parent: usize,
    pub children: Vec<usize>,
    /// From the state of `parent`.
    pub changes: Vec<Change>,
    /// The number of keys in its state.
    pub size: usize,
}

pub fn find_parents(forest: &Forest, live_groups: Vec<LiveGroup>) -> Result<Vec<Node>, SkipReason> {
    let mut nodes = vec![Node::default()];
    let mut positions = FxHashMap::default();
    let (mut target, mut of_nearest) = (Walker::new(forest.key_count()), Walker::new(forest.key_count()));
    for live in live_groups {
        let (group, damaged) = (&forest.groups[&live.id], SkipReason::Damaged(live.id));
        let stored_parent = group.parent.map_or(Some(EMPTY), |id| positions.get(&id).copied()).ok_or(damaged)?;
        target.go_to(&nodes, stored_parent);
        let mut changes = Vec::new();
        for row in &group.rows {
            let old = std::mem::replace(&mut target.state[row.key as usize], row.event);
            if old != row.event {
                changes.push(Change { key: row.key, old, new: row.event });
            }
        }
        target.at = nodes.len();
        let has_conflicting_rows = group.rows.iter().any(|row| target.state[row.key as usize] != row.event);
        if group.has_bad_edge || has_conflicting_rows {
            return Err(damaged);
        }

        let size = nodes[stored_parent].size + changes.iter().filter(|change| change.old == ABSENT).count();
        let mut parent = stored_parent;
        if live.must_leave_base {
            let state = (0..).zip(&target.state).filter(|(_, event)| **event != ABSENT);
            changes = state.map(|(key, &new)| Change { key, old: ABSENT, new }).collect();
            parent = EMPTY;
        }
        if live.may_change
            && let Some(nearest) = search(&nodes, parent, changes.len(), &target.state)
        {
            of_nearest.go_to(&nodes, nearest);
            let between = std::iter::successors(Some(nearest), |&at| Some(nodes[at].parent))
                .take_while(|&at| at != parent)
                .flat_map(|at| &nodes[at].changes);
            changes = (changes.iter().chain(between))
                .map(|&Change { key, .. }| Change {
                    key,
                    old: of_nearest.state[key as usize],
                    new: target.state[key as usize],
                })
                .filter(|change| change.old != change.new)
                .collect();
            changes.sort_unstable_by_key(|change| change.key);
            changes.dedup_by_key(|change| change.key);
            parent = nearest;
        }
        positions.insert(live.id, target.at);
        nodes[parent].children.push(target.at);
        nodes.push(Node { live, stored_parent, parent, children: Vec::new(), changes, size });
    }
    Ok(nodes)
}

/// The descendant of `top` that is nearest to `target`, if it is enough nearer than `top`'s `distance` rows.
fn search(nodes: &[Node], top: usize, distance: usize, target: &[u32]) -> Option<usize> {
    let mut max_distance = distance.checked_sub(MIN_GAIN.max(distance / 4))?;
    let mut effort = MIN_EFFORT + EFFORT_PER_ROW * distance;
    let mut nearest = None;
    let mut stack = vec![(nodes[top].children.iter().rev(), distance)];
    while let Some((children, distance)) = stack.last_mut() {
        let Some(&at) = children.next() else {
            stack.pop();
            continue;
        };
        let node = &nodes[at];
        let Some(left) = effort.checked_sub(node.changes.len() + 1) else { break };
        effort = left;
        // A delta cannot remove a key, so a key that the target lacks rules out the node and all below it.
        let distance = node.changes.iter().try_fold(*distance, |distance, change| {
            let wanted = target[change.key as usize];
            (wanted != ABSENT).then(|| distance + usize::from(change.old == wanted) - usize::from(change.new == wanted))
        });
        if let Some(distance) = distance {
            if distance <= max_distance && node.live.used_descendant.is_some() {
                nearest = Some(at);
                let Some(less) = distance.checked_sub(1) else { break };
                max_distance = less;
            }
            stack.push((node.children.iter().rev(), distance));
        }
    }
    nearest
}

/// Holds the whole state of one node, and moves to another by undoing and redoing changes.
struct Walker {
    at: usize,
    state: Vec<u32>,
}

impl Walker {
    fn new(keys: usize) -> Self {
        Self { at: EMPTY, state: vec![ABSENT; keys] }
    }

    fn go_to(&mut self, nodes: &[Node], goal: usize) {
        let (mut common_ancestor, mut descent) = (goal, Vec::new());
        while self.at != common_ancestor {
            if self.at > common_ancestor {
                nodes[self.at].changes.iter().for_each(|change| self.state[change.key as usize] = change.old);
                self.at = nodes[self.at].parent;
            } else {
                descent.push(common_ancestor);
                common_ancestor = nodes[common_ancestor].parent;
            }
        }
        for change in descent.into_iter().rev().flat_map(|at| &nodes[at].changes) {
            self.state[change.key as usize] = change.new;
        }
        self.at = goal;
    }
}
