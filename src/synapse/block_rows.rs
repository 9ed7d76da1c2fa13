//! The rows of a table that may be removed, read and deleted a range of blocks at a time.

use std::ops::Range;

use super::{NEWEST_KNOWN_SCHEMA, Synapse, Table};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Arg, Row, hooks};

/// That of Synapse 1.126.
const OLDEST_KNOWN_SCHEMA: i32 = 89;
pub(super) const IN_BLOCKS: &str = "ctid >= $1::tid AND ctid < $2::tid";

pub trait BlockRows {
    fn name(&self) -> &'static str;
    fn table(&self) -> &Table;
    /// False only if it is cheap to tell that the table has none.
    fn may_have_any(&self) -> bool {
        true
    }
    fn count(&self, blocks: Range<i64>) -> i64;
    /// After `Err`, the caller must roll back.
    fn delete(&self, blocks: Range<i64>) -> Result<i64, Outcome>;
}

/// The rows `t` of a table that meet a condition, in which `$3` is `bound`. It must be one that no index can serve.
pub(super) struct Matching<'a> {
    pub synapse: &'a Synapse,
    pub name: &'static str,
    pub condition: String,
    pub bound: i64,
}

impl Matching<'_> {
    pub fn count(&self, blocks: Range<i64>) -> i64 {
        self.query(&format!("SELECT count(*) {}", self.rows()), blocks)
    }

    pub fn delete(&self, blocks: Range<i64>) -> i64 {
        self.with_arguments(blocks, |args| self.synapse.sql.execute(&format!("DELETE {}", self.rows()), args))
    }

    /// Also returns the different values that this text had in the rows.
    pub fn delete_returning(&self, text: &str, blocks: Range<i64>) -> (i64, Vec<String>) {
        let statement = format!(
            "WITH gone(key) AS (DELETE {} RETURNING {text})
             SELECT count(*), coalesce(array_agg(DISTINCT key), '{{}}') FROM gone",
            self.rows()
        );
        self.query(&statement, blocks)
    }

    fn rows(&self) -> String {
        format!("FROM $schema.{} t WHERE {IN_BLOCKS} AND {}", self.name, self.condition)
    }

    fn query<R: Row>(&self, text: &str, blocks: Range<i64>) -> R {
        self.with_arguments(blocks, |args| self.synapse.sql.one(text, args))
    }

    fn with_arguments<T>(&self, blocks: Range<i64>, run: impl FnOnce(&[&dyn Arg]) -> T) -> T {
        run(&[&format!("({},0)", blocks.start), &format!("({},0)", blocks.end), &self.bound])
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
