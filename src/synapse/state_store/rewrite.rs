//! Replaces the rows and edges of groups that stay.

use super::StateStore;
use crate::pg::RawText;
use crate::synapse::groups::{EDGES, ROW_COLUMNS, ROWS, UPWARDS};
use crate::synapse::lookup::Keys;

const ROWS_PER_INSERT: usize = 10_000;

/// What [`StateStore::clear`] has found.
pub struct Cleared {
    /// Each group that had rows, with their number.
    pub rows: Vec<(i64, usize)>,
    /// As child and parent.
    pub edges: Vec<(i64, i64)>,
    /// Otherwise another transaction deleted some of them first.
    pub deleted_all: bool,
}

impl StateStore<'_> {
    /// Deletes the rows of these groups, and their edges to their parents.
    pub fn clear(&self, ids: &[i64]) -> Cleared {
        let (lookup, mut rows, mut edges) = (self.view().0, Vec::<(i64, usize)>::new(), Vec::new());
        let deleted_rows = lookup.delete(ROWS, &ROW_COLUMNS[..1], Keys::InHeapOrder(ids), |id, _| {
            match rows.last_mut() {
                Some((group, count)) if *group == id => *count += 1,
                _ => rows.push((id, 1)),
            }
            true
        });
        let deleted_edges = lookup.delete(EDGES, &UPWARDS, Keys::Each(ids), |id, row| {
            edges.push((id, row.get(1)));
            true
        });
        let rows_found: usize = rows.iter().map(|(_, count)| count).sum();
        let deleted_all = deleted_rows == Ok(rows_found as i64) && deleted_edges == Ok(edges.len() as i64);
        Cleared { rows, edges, deleted_all }
    }

    /// Each as child and parent. Returns how many were inserted.
    pub fn insert_edges(&self, edges: impl Iterator<Item = (i64, i64)>) -> i64 {
        let (children, parents): (Vec<_>, Vec<_>) = edges.unzip();
        self.sql().execute(
            "INSERT INTO $schema.state_group_edges (state_group, prev_state_group) SELECT unnest($1), unnest($2)",
            &[&children, &parents],
        )
    }

    /// Each as its group, with its type, state key and event id. Returns how many were inserted.
    pub fn insert_rows<'r>(&self, room: &[u8], rows: impl Iterator<Item = (i64, [&'r [u8]; 3])>) -> i64 {
        let (mut rows, mut inserted) = (rows.peekable(), 0);
        while rows.peek().is_some() {
            let chunk = rows
                .by_ref()
                .take(ROWS_PER_INSERT)
                .map(|(id, [kind, key, event])| (id, RawText(kind), RawText(key), RawText(event)));
            let (ids, kinds, state_keys, events): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = chunk.collect();
            inserted += self.sql().execute(
                "INSERT INTO $schema.state_groups_state (room_id, state_group, type, state_key, event_id)
                 SELECT $1, * FROM unnest($2, $3, $4, $5)",
                &[&RawText(room), &ids, &kinds, &state_keys, &events],
            );
        }
        inserted
    }
}
