//! Before a sweep, reads every reference and edge from the tables themselves. An index that has lost an entry makes a
//! live group look dead, and no query through that index can tell.
//!
//! A row that moves during the scan gets new index entries, so the scan may miss it.

use serde::{Deserialize, Serialize};

use super::graph::GroupSet;
use crate::outcome::{Outcome, reasons};
use crate::synapse::Synapse;
use crate::synapse::groups;
use crate::synapse::lookup::Lookup;
use crate::tasks::Batch;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Source {
    References,
    Edges,
}

impl Source {
    /// The table, its column that keeps a group alive, and the column that tells such rows apart.
    fn names(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::References => ("event_to_state_groups", "state_group", "state_group"),
            Self::Edges => ("state_group_edges", "prev_state_group", "state_group"),
        }
    }
}

/// How far the scan has come.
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

    /// Scans some blocks for rows that keep one of `due` alive unseen.
    pub fn scan(self, batch: &Batch, synapse: &Synapse, due: &GroupSet) -> Result<Scanned, Outcome> {
        let (table, group, row) = self.source.names();
        let length = synapse.require(table)?.blocks();
        let size =
            batch.size(if self.source == Source::Edges { "reading edges" } else { "reading references" }, 256, 2048);
        let blocks = (self.block, self.block + size);
        batch.used(size.min(length - self.block));
        let (from, to) = tids(blocks);
        let (groups, rows): (Option<Vec<i64>>, Option<Vec<i64>>) = synapse.one(
            &format!(
                "SELECT array_agg({group}), array_agg({row}) FROM $schema.{table} WHERE ctid >= $1::tid AND ctid < $2::tid"
            ),
            &[&from, &to],
        );
        let mut hits: Vec<_> = groups
            .into_iter()
            .flatten()
            .zip(rows.into_iter().flatten())
            .filter(|(group, _)| due.contains(*group))
            .collect();
        let (lookup, ids) = (Lookup::new(synapse), groups::ascending(hits.iter().map(|hit| hit.0)));
        match self.source {
            Source::References => {
                let seen = lookup.present(table, group, &ids);
                hits.retain(|(group, _)| seen.binary_search(group).is_err());
            }
            Source::Edges => {
                let seen = groups::children(&lookup, &ids);
                hits.retain(|(parent, child)| seen.get(parent).is_none_or(|children| !children.contains(child)));
            }
        }
        // A row may simply have been deleted since.
        let mut hidden = hits.into_iter().map(|(group, row)| HiddenRow { source: self.source, blocks, group, row });
        Ok(match hidden.find(|hidden| hidden.is_still_hidden(synapse)) {
            Some(hidden) => Scanned::Found(hidden),
            None if blocks.1 < length => Scanned::UpTo(Self { block: blocks.1, ..self }),
            None if self.source == Source::References => Scanned::UpTo(Self { source: Source::Edges, block: 0 }),
            None => Scanned::All,
        })
    }
}

impl Source {
    /// SQL for the lookup that the sweep relies on. `+ 0` keeps the planner from the table's other index.
    fn index_finds(self, group_value: &str, row_value: &str) -> String {
        let (table, group, row) = self.names();
        format!(
            "EXISTS (SELECT FROM $schema.{table} WHERE {group} = {group_value} AND {row} + 0 = {row_value} OFFSET 0)"
        )
    }
}

impl HiddenRow {
    /// Asks the table and the index in one snapshot.
    pub fn is_still_hidden(&self, synapse: &Synapse) -> bool {
        let ((table, group, row), (from, to)) = (self.source.names(), tids(self.blocks));
        synapse.one(
            &format!(
                "SELECT NOT {} AND EXISTS (SELECT FROM $schema.{table} WHERE ctid >= $3::tid AND ctid < $4::tid
                                           AND {group} + 0 = $1 AND {row} + 0 = $2)",
                self.source.index_finds("$1", "$2")
            ),
            &[&self.group, &self.row, &from, &to],
        )
    }

    pub fn outcome(&self, synapse: &Synapse) -> Outcome {
        let (table, column, _) = self.source.names();
        let evidence = format!("that on ({column}) hides a row that needs state group {}", self.group);
        reasons::damaged_index(synapse.qualified(table), evidence)
    }
}

fn tids((from, to): (i64, i64)) -> (String, String) {
    (format!("({from},0)"), format!("({to},0)"))
}
