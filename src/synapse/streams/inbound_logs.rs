//! The old rows of an inbound log.

use super::InboundLog;
use crate::outcome::Outcome;
use crate::pg::Timestamp;
use crate::synapse::{BlockRows, Synapse};

impl InboundLog {
    /// `None` if this release of Synapse lacks the table, or its time.
    pub fn rows_before<'a>(&self, cutoff: Timestamp, synapse: &'a Synapse) -> Result<Option<BlockRows<'a>>, Outcome> {
        let Self { name, time, .. } = *self;
        let Some(table) = synapse.table(name).filter(|table| table.has_column(time)) else { return Ok(None) };
        table.readable()?;
        let probe =
            table.has_index(&[time]).then(|| format!("SELECT EXISTS (SELECT FROM $schema.{name} WHERE {time} < $1)"));
        let (condition, bound) = (format!("{time} + 0 < $3"), cutoff.unix_ms());
        Ok(Some(BlockRows { name, table, synapse, condition, bound, probe, parent: None }))
    }
}
