//! The sequences that Synapse compares with their tables when it starts.

use super::Synapse;
use super::streams::{STREAMS, Stream};
use crate::outcome::Outcome;

/// Those that belong to no stream, with their table and column.
const OTHERS: [(&str, &str, &str); 3] = [
    ("state_group_id_seq", "state_groups", "id"),
    ("event_auth_chain_id", "event_auth_chains", "chain_id"),
    ("application_services_txn_id_seq", "application_services_txns", "txn_id"),
];
/// Not a table of its stream, but Synapse checks it like one.
const DEVICE_LIST_SENDER: (&str, &str) = ("device_lists_changes_converted_stream_position", "stream_id");

pub struct Sequence {
    pub name: &'static str,
    stream: Option<&'static Stream>,
    /// The tables that hold its values, each with the column.
    columns: Vec<(&'static str, &'static str)>,
}

pub enum Verdict {
    /// This release of Synapse has neither the sequence nor its tables.
    Unused,
    Missing,
    Ahead,
    /// `highest` is in `table`. Synapse advances the sequence itself unless it `stops_synapse` from starting.
    Behind {
        last_value: i64,
        highest: i64,
        table: &'static str,
        stops_synapse: bool,
    },
}

pub fn all() -> Vec<Sequence> {
    let mut all = Vec::new();
    for (name, table, column) in OTHERS {
        all.push(Sequence { name, stream: None, columns: vec![(table, column)] });
    }
    for &stream in STREAMS {
        let mut columns: Vec<_> = stream.tables().map(|table| (table.name, table.id)).collect();
        if stream.name == "device_lists_stream" {
            columns.push(DEVICE_LIST_SENDER);
        }
        all.push(Sequence { name: stream.sequence, stream: Some(stream), columns });
    }
    all
}

impl Sequence {
    /// Like Synapse, this reads a whole table if it has no index on the id.
    pub fn check(&self, synapse: &Synapse) -> Result<Verdict, Outcome> {
        let is_downward = self.stream.is_some_and(|stream| stream.downward);
        let furthest = if is_downward { "-min" } else { "max" };
        let mut in_tables = Vec::new();
        for &(name, column) in &self.columns {
            let Some(table) = synapse.table(name).filter(|table| table.has_column(column)) else { continue };
            table.readable()?;
            let text = format!("SELECT coalesce({furthest}({column}), 0)::bigint FROM $schema.{name}");
            in_tables.push((synapse.sql.planned_freely().one::<i64>(&text, &[]), name));
        }
        let Some(in_table) = in_tables.into_iter().max() else { return Ok(Verdict::Unused) };
        let mut position = 0;
        if let Some(stream) = self.stream {
            synapse.require("stream_positions")?;
            let text = format!(
                "SELECT coalesce({furthest}(stream_id), 0) FROM $schema.stream_positions WHERE stream_name = $1"
            );
            position = synapse.sql.one(&text, &[&stream.name]);
        }

        // The sequence last: it may advance between the reads.
        let Some(last_value) = synapse.sequence_value(self.name) else { return Ok(Verdict::Missing) };
        let (highest, table) = in_table.max((position, "stream_positions"));
        if highest <= last_value {
            return Ok(Verdict::Ahead);
        }
        Ok(Verdict::Behind { last_value, highest, table, stops_synapse: position > last_value && !is_downward })
    }
}
