//! Reads rewritten groups back from the tables, and compares their state with what it was.

use std::collections::BTreeMap;

use super::plan::{Forest, Group, checksums};
use super::tables::Tables;
use crate::outcome::{Outcome, reasons};

/// A group is cached only if it had at least this many rows.
const MIN_ROWS_TO_CACHE: usize = 500;
/// Bounds memory, at about 200 bytes each.
const MAX_CACHED_ROWS: usize = 50_000;

/// A cache of former snapshots, as they were read back. Until a vacuum, reading one again would scan the index entries
/// of all its old rows, and a chain can have a hundred such groups.
#[derive(Default)]
pub struct ReadBack(BTreeMap<i64, Stored>);

struct Stored {
    parent: Option<i64>,
    rows: Vec<[Vec<u8>; 3]>,
}

impl ReadBack {
    /// Resolves each of `ids` in one snapshot. That covers a new base too, since one of them is an empty delta on it.
    pub fn verify(&mut self, tables: &Tables, forest: &mut Forest, ids: &[i64]) -> Result<(), Outcome> {
        let (view, mut stored, mut unknown) = (tables.synapse.state().view(), BTreeMap::<i64, Group>::new(), None);
        let chains = view.ancestors(ids, usize::MAX, |id, parent| stored.entry(id).or_default().add_parent(id, parent));
        for &id in &chains {
            stored.entry(id).or_default();
        }
        // Nobody changes a group's state, so with the same parent it has the same rows.
        let is_unchanged = |id: &i64, old: &Stored| stored.get(id).is_some_and(|group| group.parent == old.parent);
        self.0.retain(|id, old| is_unchanged(id, old) && ids.binary_search(id).is_err());

        let mut add_row = |id: i64, row: [&[u8]; 3]| {
            match forest.known_entry(row) {
                Some(entry) => stored.entry(id).or_default().rows.push(entry),
                None => unknown = Some(id),
            }
            unknown.is_none()
        };
        for (&id, old) in &self.0 {
            old.rows.iter().all(|row| add_row(id, row.each_ref().map(Vec::as_slice)));
        }
        let unread: Vec<_> = chains.into_iter().filter(|id| !self.0.contains_key(id)).collect();
        view.for_each_row(&unread, |id, row| add_row(id, row.entry().each_ref().map(AsRef::as_ref)));

        let (before, after) = (checksums(&forest.groups, ids), checksums(&stored, ids));
        let differs = (0..ids.len()).find(|&at| before[at].is_none() || before[at] != after[at]);
        if let Some(id) = unknown.or(differs.map(|at| ids[at])) {
            return Err(reasons::state_read_back_wrong(&tables.room.id, id).about(tables.item()));
        }
        self.add_to_cache(forest, &stored, ids);
        Ok(())
    }

    fn add_to_cache(&mut self, forest: &Forest, stored: &BTreeMap<i64, Group>, ids: &[i64]) {
        let mut rows: usize = self.0.values().map(|group| group.rows.len()).sum();
        for id in ids {
            let (old_rows, group) = (forest.groups[id].rows.len(), &stored[id]);
            if old_rows >= MIN_ROWS_TO_CACHE.max(2 * group.rows.len()) && rows + group.rows.len() <= MAX_CACHED_ROWS {
                rows += group.rows.len();
                let rows = group.rows.iter().map(|&entry| forest.text(entry).map(<[u8]>::to_vec)).collect();
                self.0.insert(*id, Stored { parent: group.parent, rows });
            }
        }
    }
}
