//! What Synapse's tables say of some groups. Ids ascend.

use rustc_hash::FxHashMap;

use super::lookup::{Keys, Lookup};

pub const GROUPS: &str = "state_groups";
pub const ROWS: &str = "state_groups_state";
pub const EDGES: &str = "state_group_edges";
pub const MARKS: &str = "state_groups_pending_deletion";
pub const REFERENCES: &str = "event_to_state_groups";

/// The tables that store state groups.
pub const STATE_TABLES: [&str; 3] = [ROWS, GROUPS, EDGES];

pub const ROW_COLUMNS: [&str; 5] = ["state_group", "room_id", "type", "state_key", "event_id"];
/// The columns of an edge, from child to parent and the other way.
pub const UPWARDS: [&str; 2] = ["state_group", "prev_state_group"];
pub const DOWNWARDS: [&str; 2] = ["prev_state_group", "state_group"];

/// The room of each group that exists.
pub fn rooms(lookup: &Lookup, ids: &[i64]) -> FxHashMap<i64, String> {
    let mut rooms = FxHashMap::default();
    lookup.rows(GROUPS, &["id", "room_id"], Keys::Each(ids), |id, row| {
        rooms.insert(id, row.text(1).into_owned());
        true
    });
    rooms
}

pub fn children(lookup: &Lookup, ids: &[i64]) -> FxHashMap<i64, Vec<i64>> {
    let mut children = FxHashMap::<_, Vec<_>>::default();
    for (parent, child) in pairs(lookup, EDGES, DOWNWARDS, ids) {
        children.entry(parent).or_default().push(child);
    }
    children
}

/// Each edge, as child and parent.
pub fn edges(lookup: &Lookup, ids: &[i64]) -> Vec<(i64, i64)> {
    pairs(lookup, EDGES, UPWARDS, ids)
}

/// The `sequence_number` of each mark.
pub fn marks(lookup: &Lookup, ids: &[i64]) -> FxHashMap<i64, i64> {
    pairs(lookup, MARKS, ["state_group", "sequence_number"], ids).into_iter().collect()
}

fn pairs(lookup: &Lookup, table: &str, columns: [&str; 2], ids: &[i64]) -> Vec<(i64, i64)> {
    let mut pairs = Vec::new();
    lookup.rows(table, &columns, Keys::Each(ids), |id, row| {
        pairs.push((id, row.get(1)));
        true
    });
    pairs
}

pub fn ascending(ids: impl Iterator<Item = i64>) -> Vec<i64> {
    let mut ids: Vec<_> = ids.collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
