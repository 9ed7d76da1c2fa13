//! The old rows of an inbound log.

use std::ops::Range;

use super::InboundLog;
use crate::outcome::Outcome;
use crate::pg::Timestamp;
use crate::synapse::block_rows::Matching;
use crate::synapse::{BlockRows, Synapse, Table};

pub struct LogRows<'a> {
    table: Table,
    log: &'static InboundLog,
    old: Matching<'a>,
}

impl<'a> LogRows<'a> {
    /// `None` if this release of Synapse lacks the table, or its time.
    pub fn before(cutoff: Timestamp, synapse: &'a Synapse, log: &'static InboundLog) -> Result<Option<Self>, Outcome> {
        let Some(table) = synapse.table(log.name).filter(|table| table.has_column(log.time)) else { return Ok(None) };
        table.readable()?;
        let condition = format!("{} + 0 < $3", log.time);
        Ok(Some(Self { table, log, old: Matching { synapse, name: log.name, condition, bound: cutoff.unix_ms() } }))
    }
}

impl BlockRows for LogRows<'_> {
    fn name(&self) -> &'static str {
        self.log.name
    }

    fn table(&self) -> &Table {
        &self.table
    }

    fn may_have_any(&self) -> bool {
        let InboundLog { name, time, .. } = self.log;
        let query = format!("SELECT EXISTS (SELECT FROM $schema.{name} WHERE {time} < $1)");
        !self.table.has_index(&[time]) || self.old.synapse.sql.one(&query, &[&self.old.bound])
    }

    fn count(&self, blocks: Range<i64>) -> i64 {
        self.old.count(blocks)
    }

    fn delete(&self, blocks: Range<i64>) -> Result<i64, Outcome> {
        Ok(self.old.delete(blocks))
    }
}
