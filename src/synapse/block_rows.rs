//! The rows of a table that may be removed, read and deleted a range of blocks at a time.

use std::ops::Range;

use super::{NEWEST_KNOWN_SCHEMA, Synapse, Table};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Arg, hooks};

/// That of Synapse 1.126.
const OLDEST_KNOWN_SCHEMA: i32 = 89;
pub(super) const IN_BLOCKS: &str = "ctid >= $1::tid AND ctid < $2::tid";

/// The rows `t` of a table that meet a condition.
pub struct BlockRows<'a> {
    pub name: &'static str,
    pub table: Table,
    pub(super) synapse: &'a Synapse,
    /// No index may be able to serve it. `$3` is `bound`.
    pub(super) condition: String,
    pub(super) bound: i64,
    /// A quick query that gives false if the table has none. `$1` is `bound`.
    pub(super) probe: Option<String>,
    /// What the rows belonged to, if they go because that is gone.
    pub(super) parent: Option<Parent>,
}

impl BlockRows<'_> {
    pub fn may_have_any(&self) -> bool {
        self.probe.as_ref().is_none_or(|probe| self.synapse.sql.one(probe, &[&self.bound]))
    }

    pub fn count(&self, blocks: Range<i64>) -> i64 {
        self.with_arguments(blocks, |rows, args| self.synapse.sql.one(&format!("SELECT count(*) {rows}"), args))
    }

    /// After `Err`, the caller must roll back.
    pub fn delete(&self, blocks: Range<i64>) -> Result<i64, Outcome> {
        self.with_arguments(blocks, |rows, args| {
            let Some(parent) = self.parent else {
                return Ok(self.synapse.sql.execute(&format!("DELETE {rows}"), args));
            };
            let statement = format!(
                "WITH gone(key) AS (DELETE {rows} RETURNING {})
                 SELECT count(*), coalesce(array_agg(DISTINCT key), '{{}}') FROM gone",
                parent.key_as_text()
            );
            let (deleted, keys) = self.synapse.sql.one(&statement, args);
            hooks::pause("leftovers_deleted");
            parent.check_gone(self.synapse, keys, &self.table).map(|()| deleted)
        })
    }

    fn with_arguments<T>(&self, blocks: Range<i64>, run: impl FnOnce(&str, &[&dyn Arg]) -> T) -> T {
        let rows = format!("FROM $schema.{} t WHERE {IN_BLOCKS} AND {}", self.name, self.condition);
        run(&rows, &[&format!("({},0)", blocks.start), &format!("({},0)", blocks.end), &self.bound])
    }
}

#[derive(Clone, Copy)]
pub(super) struct Parent {
    pub table: &'static str,
    pub key: &'static [&'static str],
}

impl Parent {
    fn key_as_text(self) -> String {
        format!("concat_ws(' ', {})", self.key.join(", "))
    }

    /// A condition on the row `t`.
    pub fn is_missing(self) -> String {
        let same_key: Vec<_> = self.key.iter().map(|column| format!("p.{column} = t.{column}")).collect();
        format!("NOT EXISTS (SELECT FROM $schema.{} p WHERE {} OFFSET 0)", self.table, same_key.join(" AND "))
    }

    /// In a new snapshot and without an index: a parent may be back, or hidden by a damaged index.
    fn check_gone(self, synapse: &Synapse, keys: Vec<String>, leftovers: &Table) -> Result<(), Outcome> {
        let (table, key) = (self.table, self.key_as_text());
        let present = format!("SELECT ctid::text FROM $schema.{table} WHERE {key} = ANY ($1) LIMIT 1");
        let place = synapse.sql.planned_freely().optional::<String>(&present, &[&keys]);
        let Some(place) = place.filter(|_| hooks::guard("leftover_parents")) else { return Ok(()) };
        let is_hidden =
            format!("SELECT EXISTS (SELECT FROM $schema.{table} t WHERE ctid = $1::tid AND {})", self.is_missing());
        Err(match synapse.sql.one(&is_hidden, &[&place]) {
            true => reasons::damaged_index(synapse.qualified(table), format!("it does not lead to the row at {place}")),
            false => reasons::leftovers_in_use(&leftovers.name),
        })
    }
}

impl Synapse {
    /// For work whose safety rests on who reads a table, which any release of Synapse can change.
    pub fn require_known_schema(&self) -> Result<(), Outcome> {
        let version = self.schema_version()?;
        let is_known = (OLDEST_KNOWN_SCHEMA..=NEWEST_KNOWN_SCHEMA).contains(&version);
        if is_known || !hooks::guard("known_schema") {
            return Ok(());
        }
        Err(reasons::unknown_schema(version, if version < OLDEST_KNOWN_SCHEMA { "Synapse" } else { "synapse_prune" }))
    }
}
