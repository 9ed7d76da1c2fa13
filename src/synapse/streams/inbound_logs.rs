//! Reads and deletes the rows of an inbound log, by block. Times are in Unix milliseconds.

use std::ops::Range;

use super::InboundLog;
use crate::outcome::Outcome;
use crate::synapse::{Synapse, Table};

pub struct LogRows<'a> {
    pub table: Table,
    log: &'static InboundLog,
    synapse: &'a Synapse,
}

impl<'a> LogRows<'a> {
    /// `None` if this release of Synapse lacks the table, or its time.
    pub fn open(synapse: &'a Synapse, log: &'static InboundLog) -> Result<Option<Self>, Outcome> {
        let Some(table) = synapse.table(log.name).filter(|table| table.has_column(log.time)) else { return Ok(None) };
        table.readable()?;
        Ok(Some(Self { table, log, synapse }))
    }

    /// False only if it is cheap to tell that no row is from before `cutoff`.
    pub fn may_have_older(&self, cutoff: i64) -> bool {
        let InboundLog { name, time, .. } = self.log;
        if !self.table.has_index(&[time]) {
            return self.table.blocks() > 0;
        }
        self.synapse.sql.one(&format!("SELECT EXISTS (SELECT FROM $schema.{name} WHERE {time} < $1)"), &[&cutoff])
    }

    /// Deletes, or only counts, the rows in these blocks that are from before `cutoff`.
    pub fn delete_older(&self, blocks: Range<i64>, cutoff: i64, only_count: bool) -> i64 {
        let InboundLog { name, time, .. } = self.log;
        // Adding zero keeps the planner off any index on the time.
        let rows = format!("FROM $schema.{name} WHERE ctid >= $1::tid AND ctid < $2::tid AND {time} + 0 < $3");
        let (from, to) = (format!("({},0)", blocks.start), format!("({},0)", blocks.end));
        if only_count {
            self.synapse.sql.one(&format!("SELECT count(*) {rows}"), &[&from, &to, &cutoff])
        } else {
            self.synapse.sql.execute(&format!("DELETE {rows}"), &[&from, &to, &cutoff])
        }
    }
}
