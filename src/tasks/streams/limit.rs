//! The highest ordinal that may be removed: nothing that a hold keeps, or that a consumer has yet to read.

use crate::outcome::{Outcome, reasons};
use crate::pg::hooks;
use crate::synapse::Synapse;
use crate::synapse::streams::StreamTable;
use crate::synapse::streams::consumers::{CONSUMERS, Reader};
use crate::tasks::common::holds;

#[derive(Clone)]
pub struct Limit {
    pub ordinal: i64,
    /// Names the hold or consumer that sets it.
    pub outcome: Option<Outcome>,
}

impl Limit {
    pub const NONE: Self = Self { ordinal: i64::MAX, outcome: None };

    pub fn lower(self, other: Self) -> Self {
        if other.ordinal < self.ordinal { other } else { self }
    }

    pub fn of_holds(table: &StreamTable) -> Self {
        let mut lowest = Self::NONE;
        if !hooks::guard("stream_holds") {
            return lowest;
        }
        for hold in holds::on(table.stream) {
            let held = reasons::held(hold.name, table.stream.name, hold.stream_id, hold.expires_at);
            let outcome = Some(held.until(Some(hold.expires_at)));
            lowest = lowest.lower(Self { ordinal: table.stream.ordinal(hold.stream_id), outcome });
        }
        lowest
    }

    /// Of the consumers that are `costly` to ask, or of the others.
    pub fn of_consumers(synapse: &Synapse, table: &StreamTable, costly: bool) -> Result<Self, Outcome> {
        let mut lowest = Self::NONE;
        if !hooks::guard("stream_consumers") {
            return Ok(lowest);
        }
        for consumer in CONSUMERS.iter().filter(|each| each.reads == table.name && each.is_costly() == costly) {
            for reader in consumer.readers(synapse)? {
                lowest = lowest.lower(Self::of_reader(reader));
            }
        }
        Ok(lowest)
    }

    fn of_reader(Reader { name, position }: Reader) -> Self {
        let state = position.map_or_else(|| "has not begun".into(), |id| format!("has read only up to {id}"));
        Self {
            // One id can stand for a batch of events, which the reader may be in the middle of.
            ordinal: position.map_or(0, |id| id.saturating_sub(1)),
            outcome: Some(reasons::slow_consumer(name, state)),
        }
    }
}
