//! Every index without which a task refuses to work.

use super::{preconditions, purges, streams};

#[derive(PartialEq)]
pub struct NeededIndex {
    pub task: &'static str,
    pub table: &'static str,
    /// Those that it must lead with.
    pub columns: Vec<&'static str>,
}

pub fn needed() -> Vec<NeededIndex> {
    let mut needed = Vec::new();
    let mut add = |task, table, columns: &[&'static str]| {
        let index = NeededIndex { task, table, columns: columns.to_vec() };
        if !columns.is_empty() && !needed.contains(&index) {
            needed.push(index);
        }
    };
    for need in &preconditions::NEEDS {
        for &column in need.indexed {
            add("state_groups", need.table, &[column]);
        }
    }
    add("compress", "state_groups", &["room_id"]);
    for (table, columns) in purges::NEEDS {
        add("abandoned_rooms", table, columns);
    }
    for table in streams::TABLES {
        if let Some(rule) = table.rule() {
            add(rule.task, table.name, &[table.id]);
            add(rule.task, table.name, rule.superseded_per);
        } else if !table.stream.has_positions {
            add("positions", table.name, &[table.id]);
        }
    }
    needed
}
