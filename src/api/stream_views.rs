//! The views of the streams.
#![allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]

use pgrx::prelude::*;

use crate::contract::{self, Access};
use crate::outcome::OrRaise;
use crate::pg::Sql;
use crate::settings;
use crate::synapse::streams::consumers::CONSUMERS;
use crate::synapse::streams::{INBOUND_LOGS, STREAMS, Stream, TABLES};
use crate::tasks::streams::history::SequenceHistory;
use crate::tasks::streams::pruned;

#[pg_extern(sql = false)]
fn stream_summary() -> TableIterator<
    'static,
    (
        name!(stream, &'static str),
        name!(last_id, i64),
        name!(ids_per_day, Option<i64>),
        name!(pruned_up_to, Option<i64>),
        name!(samples, i64),
        name!(sampled_since, Option<TimestampWithTimeZone>),
    ),
> {
    let synapse = super::synapse();
    let row = |&stream: &&'static Stream| {
        let history = SequenceHistory::load(&synapse, stream)?;
        // One refused table must not hide the other streams.
        let lost = pruned::highest(&synapse, stream, None).unwrap_or_else(|_| pruned::recorded(stream, None));
        let lost = lost.map(|lost| stream.id(lost));
        let since = history.samples.first().and_then(|first| first.at.into_timestamp());
        Some((
            stream.name,
            stream.id(history.last_value),
            history.ids_per_day(),
            lost,
            history.samples.len() as i64,
            since,
        ))
    };
    TableIterator::new(STREAMS.iter().filter_map(row).collect::<Vec<_>>())
}

#[pg_extern(sql = false)]
fn stream_consumers() -> TableIterator<
    'static,
    (
        name!(consumer, String),
        name!(stream, &'static str),
        name!(position, Option<i64>),
        name!(behind, Option<i64>),
        name!(reads, &'static str),
        name!(limits_task, Option<&'static str>),
    ),
> {
    let (synapse, mut rows) = (super::synapse(), Vec::new());
    for consumer in CONSUMERS {
        let last_value = Stream::named(consumer.stream).and_then(|stream| synapse.sequence_value(stream.sequence));
        let task = contract::task_with(Access::Prune, consumer.reads).map(|task| task.name());
        for reader in consumer.readers(&synapse).or_raise() {
            let behind = last_value
                .zip(reader.position)
                .map(|(last_value, position)| last_value.saturating_sub(position).max(0));
            rows.push((reader.name, consumer.stream, reader.position, behind, consumer.reads, task));
        }
    }
    TableIterator::new(rows)
}

#[pg_extern(sql = false)]
fn stream_tables() -> TableIterator<
    'static,
    (
        name!(table_name, &'static str),
        name!(stream, Option<String>),
        name!(bytes, Option<i64>),
        name!(estimated_rows, Option<i64>),
        name!(policy, &'static str),
        name!(task, Option<&'static str>),
        name!(task_is_on, Option<bool>),
        name!(reason, &'static str),
    ),
> {
    let synapse = super::synapse();
    let streams = TABLES.chunk_by(|a, b| a.name == b.name).map(|parts| {
        let (table, streams) = (&parts[0], parts.iter().map(|part| part.stream.name).collect::<Vec<_>>().join(", "));
        (table.name, Some(streams), table.policy.name(), table.rule().map(|rule| rule.task), table.reason)
    });
    let logs = INBOUND_LOGS.iter().map(|log| (log.name, None, "by age", Some(log.name), log.reason));
    let rows = streams.chain(logs).map(|(name, stream, policy, task, reason)| {
        let text = "SELECT pg_total_relation_size(oid), nullif(reltuples, -1)::bigint FROM pg_class WHERE oid = $1";
        match synapse.table(name).and_then(|table| Sql::as_extension_owner().optional(text, &[&table.oid])) {
            Some((bytes, rows)) => (name, stream, bytes, rows, policy, task, task.map(settings::task_is_on), reason),
            None => (name, stream, None, None, "absent", None, None, "This release of Synapse has no such table."),
        }
    });
    TableIterator::new(rows.collect::<Vec<_>>())
}
