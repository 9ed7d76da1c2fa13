//! Before a sweep, reads every reference and edge from the tables themselves. An index that has lost an entry makes a
//! live group look dead, and no query through that index can tell.
//!
//! A row that moves during the scan gets new index entries, so the scan may miss it.

use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

use super::Synapse;
use super::groups::{EDGES, GROUPS, REFERENCES, ROWS, UPWARDS};
use super::lookup::Lookup;
use super::state_store::ascending;
use crate::outcome::{Outcome, reasons};
use crate::pg::hooks;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Source {
    References,
    Edges,
}

impl Source {
    /// The table, its column that keeps a group alive, and the column that tells such rows apart.
    fn table_and_columns(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::References => (REFERENCES, "state_group", "state_group"),
            Self::Edges => (EDGES, "prev_state_group", "state_group"),
        }
    }

    fn database(self, synapse: &Synapse) -> &Synapse {
        if self == Self::References { synapse.main().synapse } else { synapse }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Cursor {
    source: Source,
    block: i64,
}

/// A row that is in its table, but that the index does not lead to.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct HiddenRow {
    source: Source,
    blocks: (i64, i64),
    group: i64,
    row: i64,
}

pub enum Scanned {
    UpTo(Cursor),
    All,
    Found(HiddenRow),
}

impl Cursor {
    pub const START: Self = Self { source: Source::References, block: 0 };

    pub fn activity(self) -> &'static str {
        match self.source {
            Source::References => "reading references",
            Source::Edges => "reading edges",
        }
    }

    /// Scans up to `size` blocks for rows that need a group but are not in the index. Also returns how many blocks
    /// there were.
    pub fn scan(self, synapse: &Synapse, size: i64, is_due: impl Fn(i64) -> bool) -> Result<(Scanned, i64), Outcome> {
        if !hooks::guard("audit") {
            return Ok((Scanned::All, 0));
        }
        let length = self.source.database(synapse).require(self.source.table_and_columns().0)?.blocks();
        let blocks = (self.block, self.block + size);
        let mut rows = self.source.in_table(synapse, blocks);
        rows.retain(|&(group, _)| is_due(group));
        let mut hidden = (self.source.missed_by_index(synapse, rows).into_iter()).map(|(group, row)| HiddenRow {
            source: self.source,
            blocks,
            group,
            row,
        });
        // A row may simply have been deleted since.
        let scanned = match hidden.find(|hidden| hidden.is_still_hidden(synapse)) {
            Some(hidden) => Scanned::Found(hidden),
            None if blocks.1 < length => Scanned::UpTo(Self { block: blocks.1, ..self }),
            None if self.source == Source::References => Scanned::UpTo(Self { source: Source::Edges, block: 0 }),
            None => Scanned::All,
        };
        Ok((scanned, size.min(length - self.block)))
    }
}

impl Source {
    /// The rows of these blocks, each as the group that it keeps alive and what tells it from others.
    fn in_table(self, synapse: &Synapse, (from, to): (i64, i64)) -> Vec<(i64, i64)> {
        let (table, group, row) = self.table_and_columns();
        let (groups, rows): (Option<Vec<i64>>, Option<Vec<i64>>) = self.database(synapse).sql.one(
            &format!(
                "SELECT array_agg({group}), array_agg({row}) FROM $schema.{table} WHERE ctid >= $1::tid AND ctid < $2::tid"
            ),
            &[&format!("({from},0)"), &format!("({to},0)")],
        );
        std::iter::zip(groups.unwrap_or_default(), rows.unwrap_or_default()).collect()
    }

    /// Uses the same calls as the sweep, and so the same indexes.
    fn missed_by_index(self, synapse: &Synapse, mut rows: Vec<(i64, i64)>) -> Vec<(i64, i64)> {
        let ids = ascending(rows.iter().map(|(group, _)| *group));
        match self {
            Self::References => {
                let seen = synapse.main().referenced(&ids);
                rows.retain(|(group, _)| seen.binary_search(group).is_err());
            }
            Self::Edges => {
                let seen = synapse.state().view().children(&ids);
                let seen: FxHashSet<_> =
                    seen.iter().flat_map(|(id, all)| all.iter().map(|child| (*id, *child))).collect();
                rows.retain(|edge| !seen.contains(edge));
            }
        }
        rows
    }
}

impl HiddenRow {
    /// Asks the index first. If the row is in its blocks after that, as it was before, it was there meanwhile.
    pub fn is_still_hidden(&self, synapse: &Synapse) -> bool {
        let row = (self.group, self.row);
        !self.source.missed_by_index(synapse, vec![row]).is_empty()
            && self.source.in_table(synapse, self.blocks).contains(&row)
    }

    pub fn outcome(&self, synapse: &Synapse) -> Outcome {
        let (table, column, _) = self.source.table_and_columns();
        let evidence = format!("that on ({column}) hides a row that needs state group {}", self.group);
        reasons::damaged_index(self.source.database(synapse).qualified(table), evidence)
    }
}

impl Synapse {
    /// Compares the indexes by which groups are read with each other, from this id up. With `against_table` it also
    /// reads the whole tables, and so finds damage where a column has only one index.
    pub fn damaged_index(&self, lowest: i64, against_table: bool) -> Option<Outcome> {
        let keys = [
            (GROUPS, "id"),
            (ROWS, "state_group"),
            (EDGES, UPWARDS[0]),
            (EDGES, UPWARDS[1]),
            (REFERENCES, "state_group"),
        ];
        let lookup = Lookup::new(self, &keys.map(|(table, _)| table));
        let mut here = keys.into_iter().filter(|(table, _)| *table != REFERENCES || !self.is_split());
        here.find_map(|(table, column)| lookup.compare_indexes(table, column, lowest, against_table))
    }
}
