//! Reads groups by their ids, all in one snapshot.

use std::borrow::Cow;

use rustc_hash::FxHashMap;

use super::{PIN, StateStore};
use crate::pg::Fields;
use crate::synapse::groups::{DOWNWARDS, EDGES, GROUPS, MARKS, PERSISTING, ROW_COLUMNS, ROWS, UPWARDS};
use crate::synapse::lookup::{Keys, Lookup};

pub struct StateView<'a>(pub(super) Lookup<'a>);

/// One row of a group's state, read in place.
#[derive(Clone, Copy)]
pub struct StateRow<'a>(pub(super) Fields<'a>);

impl<'a> StateRow<'a> {
    pub fn room(self) -> Cow<'a, [u8]> {
        self.0.bytes(1)
    }

    /// The type, the state key and the event id.
    pub fn entry(self) -> [Cow<'a, [u8]>; 3] {
        [self.0.bytes(2), self.0.bytes(3), self.0.bytes(4)]
    }
}

impl<'a> StateStore<'a> {
    /// The store as it is now, with all that this transaction has done so far.
    pub fn view(&self) -> StateView<'a> {
        StateView(Lookup::new(self.synapse, &[GROUPS, ROWS, EDGES, MARKS, PERSISTING]))
    }
}

impl StateView<'_> {
    pub fn existing(&self, ids: &[i64]) -> Vec<i64> {
        self.0.present(GROUPS, "id", ids)
    }

    pub fn having_rows(&self, ids: &[i64]) -> Vec<i64> {
        self.0.present(ROWS, "state_group", ids)
    }

    pub fn having_parent(&self, ids: &[i64]) -> Vec<i64> {
        self.0.present(EDGES, UPWARDS[0], ids)
    }

    pub fn marked(&self, ids: &[i64]) -> Vec<i64> {
        self.0.present(MARKS, "state_group", ids)
    }

    /// Those on which Synapse is storing an event.
    pub fn persisting(&self, ids: &[i64]) -> Vec<i64> {
        let mut found = Vec::new();
        self.0.rows(PERSISTING, &["state_group", "instance_name"], Keys::Each(ids), |id, row| {
            found.extend((*row.bytes(1) != *PIN.as_bytes()).then_some(id));
            true
        });
        found
    }

    pub fn for_each_room(&self, ids: &[i64], mut visit: impl FnMut(i64, &str)) {
        self.0.rows(GROUPS, &["id", "room_id"], Keys::Each(ids), |id, row| {
            visit(id, &row.text(1));
            true
        });
    }

    pub fn rooms(&self, ids: &[i64]) -> FxHashMap<i64, String> {
        let mut rooms = FxHashMap::default();
        self.for_each_room(ids, |id, room| drop(rooms.insert(id, room.to_owned())));
        rooms
    }

    /// Each of these groups that exists, with the event for which it was made.
    pub fn labels(&self, ids: &[i64]) -> Vec<(i64, String)> {
        let mut labels = Vec::new();
        self.0.rows(GROUPS, &["id", "event_id"], Keys::Each(ids), |id, row| {
            labels.push((id, row.text(1).into_owned()));
            true
        });
        labels
    }

    /// The first `limit` groups above `after`, with their rooms.
    pub fn groups_after(&self, after: i64, limit: usize) -> Vec<(i64, String)> {
        let mut groups = Vec::new();
        self.0.rows(GROUPS, &["id", "room_id"], Keys::Between(after.saturating_add(1), i64::MAX), |id, row| {
            groups.push((id, row.text(1).into_owned()));
            groups.len() < limit
        });
        groups
    }

    /// The edges from these groups, as child and parent.
    pub fn edges(&self, ids: &[i64]) -> Vec<(i64, i64)> {
        self.pairs(EDGES, UPWARDS, ids)
    }

    /// Visits the edges to these groups, as child and parent, until `visit` returns false.
    pub fn for_each_child(&self, ids: &[i64], mut visit: impl FnMut(i64, i64) -> bool) {
        self.0.rows(EDGES, &DOWNWARDS, Keys::Each(ids), |parent, row| visit(row.get(1), parent));
    }

    pub fn children(&self, ids: &[i64]) -> FxHashMap<i64, Vec<i64>> {
        let mut children = FxHashMap::<_, Vec<_>>::default();
        for (parent, child) in self.pairs(EDGES, DOWNWARDS, ids) {
            children.entry(parent).or_default().push(child);
        }
        children
    }

    /// The `sequence_number` of each mark.
    pub fn marks(&self, ids: &[i64]) -> FxHashMap<i64, i64> {
        self.pairs(MARKS, ["state_group", "sequence_number"], ids).into_iter().collect()
    }

    /// These groups, in any order, and their ancestors, up to `limit` in all. Visits each edge as child and parent.
    pub fn ancestors(&self, ids: &[i64], limit: usize, visit: impl FnMut(i64, i64)) -> Vec<i64> {
        self.0.follow(EDGES, UPWARDS, ids, limit, visit)
    }

    /// These groups, in any order, and their descendants, up to `limit` in all.
    pub fn descendants(&self, ids: &[i64], limit: usize) -> Vec<i64> {
        self.0.follow(EDGES, DOWNWARDS, ids, limit, |_, _| {})
    }

    /// Visits the rows of these groups until `visit` returns false.
    pub fn for_each_row(&self, ids: &[i64], mut visit: impl FnMut(i64, StateRow) -> bool) {
        self.0.rows(ROWS, &ROW_COLUMNS, Keys::InHeapOrder(ids), |id, row| visit(id, StateRow(row)));
    }

    /// How many of the first of these groups, in any order, have at most about `rows` rows together.
    pub fn fitting(&self, ids: &[i64], rows: i64) -> usize {
        self.0.fitting(ROWS, "state_group", ids, rows)
    }

    fn pairs(&self, table: &str, columns: [&str; 2], ids: &[i64]) -> Vec<(i64, i64)> {
        let mut pairs = Vec::new();
        self.0.rows(table, &columns, Keys::Each(ids), |id, row| {
            pairs.push((id, row.get(1)));
            true
        });
        pairs
    }
}
