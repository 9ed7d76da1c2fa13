//! Rooms to test on.

use proptest::prelude::*;

use super::tables::{State, Stored, Tables};

#[derive(Clone, Debug)]
pub struct NewGroup {
    /// It follows the group this many places before the last.
    back: usize,
    /// Keys and events. Both are few, so that values come back.
    changes: Vec<(u8, u8)>,
    is_snapshot: bool,
    /// A snapshot may lack a key that its predecessor had.
    drops_key: bool,
    is_used: bool,
    is_marked: bool,
    is_head: bool,
}

pub fn history(with_marks: bool) -> impl Strategy<Value = Vec<NewGroup>> {
    let chance = prop::bool::weighted;
    let back = prop_oneof![40 => Just(0), 4 => 1..4_usize, 1 => 4..200_usize];
    let change = || (0..60_u8, 0..4_u8);
    let changes = prop_oneof![20 => prop::collection::vec(change(), 0..3), 1 => prop::collection::vec(change(), 5..40)];
    let one = (back, changes, chance(0.03), chance(0.3), chance(0.8), chance(0.05), chance(0.01)).prop_map(
        move |(back, changes, is_snapshot, drops_key, is_used, is_marked, is_head)| NewGroup {
            back,
            changes,
            is_snapshot,
            drops_key,
            is_used,
            is_marked: is_marked && with_marks,
            is_head,
        },
    );
    prop::collection::vec(one, 1..400)
}

pub fn build_room(history: &[NewGroup]) -> Tables {
    let mut tables = Tables::default();
    for (id, step) in (1..).zip(history) {
        let mut parent = Some(id - 1 - step.back as i64).filter(|&parent| parent > 0);
        let mut rows = State::new();
        if let Some(source) = parent.take_if(|_| step.is_snapshot) {
            rows = tables.state(source);
            if step.drops_key {
                rows.pop_last();
            }
        }
        rows.extend(step.changes.iter().map(|(key, event)| (format!("@{key}"), format!("${event}"))));
        let NewGroup { is_used, is_marked, .. } = *step;
        tables.groups.insert(id, Stored { parent, rows: rows.into_iter().collect(), is_used, is_marked });
        tables.heads.extend((step.is_head && is_used).then_some(id));
    }
    tables
}

/// One new member in each group, and a snapshot in every `period`.
pub fn linear_room(groups: i64, period: i64) -> Tables {
    let row = |n| (format!("@{n}"), format!("${n}"));
    let group = |id: i64| {
        let parent = ((id - 1) % period > 0).then_some(id - 1);
        let rows = (parent.unwrap_or(0) + 1..=id).map(row).collect();
        (id, Stored { parent, rows, is_used: true, is_marked: false })
    };
    Tables { groups: (1..=groups).map(group).collect(), heads: vec![groups], ..Tables::default() }
}
