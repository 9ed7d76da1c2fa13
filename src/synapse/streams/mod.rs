//! Synapse's replication streams: what each table is for, who reads it, and how it is read.
//!
//! An *ordinal* is an id counted in its stream's direction, so that later is always greater. Only `backfill`, whose
//! ids are negative, has ordinals that differ from its ids.

mod catalogue;
pub mod consumers;
mod inbound_logs;
pub mod positions;
mod rewrite;
mod rows;

use std::time::Duration;

pub use catalogue::{CACHE_TABLE, INBOUND_LOGS, STREAMS, TABLES};
pub use rows::{Fetched, Row, Rows};

use crate::pg::DAY;
use crate::settings;

/// Synapse's own job removes cache invalidations of this age, regardless of our holds.
pub const SYNAPSE_CACHE_RETENTION: Duration = DAY.saturating_mul(7);

/// A regular expression for the statements of Synapse's own clean-up job on this table.
pub fn cleanup_statements(table: &str) -> String {
    format!(r"^\s*(SELECT stream_id|SELECT invalidation_ts|DELETE) FROM {table}\s+(WHERE|ORDER)")
}

pub struct Stream {
    /// As in `stream_positions`.
    pub name: &'static str,
    pub sequence: &'static str,
    pub downward: bool,
    /// Its writers keep their positions in `stream_positions`.
    pub has_positions: bool,
}

impl Stream {
    pub fn named(name: &str) -> Option<&'static Self> {
        STREAMS.iter().copied().find(|stream| stream.name == name)
    }

    pub fn ordinal(&self, id: i64) -> i64 {
        if self.downward { id.saturating_neg() } else { id }
    }

    pub fn id(&self, ordinal: i64) -> i64 {
        self.ordinal(ordinal)
    }

    pub fn tables(&self) -> impl Iterator<Item = &'static StreamTable> {
        TABLES.iter().filter(|table| table.stream.name == self.name)
    }
}

/// One table's part in one stream. Its writer is in `instance_name`, where NULL means `master`.
pub struct StreamTable {
    pub name: &'static str,
    pub stream: &'static Stream,
    pub id: &'static str,
    pub policy: Policy,
    /// Who reads it, and so why it has this policy.
    pub reason: &'static str,
}

impl StreamTable {
    pub fn rule(&self) -> Option<&Rule> {
        match &self.policy {
            Policy::Prune(rule) => Some(rule),
            _ => None,
        }
    }

    /// Whether its task also works on another stream.
    pub fn shares_task(&self) -> bool {
        let task = |table: &Self| table.rule().map(|rule| rule.task);
        TABLES.iter().any(|other| other.stream.name != self.stream.name && task(other) == task(self))
    }
}

pub enum Policy {
    Prune(Rule),
    /// Live data, or a log that is read from any point.
    Never,
    /// Synapse expires its rows, and its readers rely on how.
    LeftToSynapse,
}

impl Policy {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Prune(rule) if rule.superseded_per.is_empty() => "by age",
            Self::Prune(_) => "superseded rows",
            Self::Never => "never",
            Self::LeftToSynapse => "left to Synapse",
        }
    }
}

pub struct Rule {
    pub task: &'static str,
    pub on_by_default: bool,
    pub dating: Dating,
    /// If there are any, a row is removed only when a later one has the same values in these columns.
    pub superseded_per: &'static [&'static str],
    /// A lower `stream_retention` does not apply.
    min_retention: Duration,
}

impl Rule {
    pub fn retention(&self) -> Duration {
        settings::STREAM_RETENTION.duration().max(self.min_retention)
    }
}

/// How a row's age is known. Samples of the sequence serve wherever this gives no answer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dating {
    /// The writer's clock, in milliseconds.
    Column(&'static str),
    /// The id is one of the events' own, so the row is no younger than the event at or after it.
    Event,
    /// This column has the last event that the writer knew of, which may lag.
    EventAfter(&'static str),
    Samples,
}

/// Not a stream: a table of what other servers have sent, by which Synapse recognises a retry.
pub struct InboundLog {
    /// Also the name of its task.
    pub name: &'static str,
    time: &'static str,
    pub min_retention: Duration,
    pub reason: &'static str,
}
