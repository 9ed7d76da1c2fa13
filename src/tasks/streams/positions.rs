//! The task `positions`: samples each stream's sequence and each writer's position, and writes only what has moved.

use super::history::SequenceHistory;
use crate::contract::{Access, Batch, Counted, Estimate, Next, Progress, Run, Spec, Subject, TableUse, Task, Timing};
use crate::outcome::{Finding, Item, Outcome};
use crate::pg::{Sql, transaction};
use crate::synapse::streams::positions::{self, Positions};
use crate::synapse::streams::{STREAMS, Stream, TABLES};
use crate::synapse::{Store, Synapse};
use crate::words;

pub struct Sampler;

impl Task for Sampler {
    fn spec(&self) -> Spec {
        Spec { timing: Timing::EveryRound, ..Spec::new("positions", Subject::Store(Store::Main)) }
    }

    fn tables(&self) -> Vec<TableUse> {
        let read = TABLES.iter().filter(|table| table.rule().is_none() && !table.stream.has_positions);
        read.map(|table| TableUse { table: table.name, access: Access::Read, index: std::slice::from_ref(&table.id) })
            .collect()
    }

    fn plan_step(&self) -> Option<&'static str> {
        None
    }

    /// For all the stream tasks.
    fn findings(&self) -> Vec<Finding> {
        super::findings::findings()
    }

    fn start(&self) -> Box<dyn Run> {
        Box::new(Self)
    }
}

impl Run for Sampler {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let (synapse, writes) = (batch.synapse()?, !batch.request.is_dry_run());
        if writes {
            crate::tasks::common::holds::forget_expired();
        }
        let (mut lacking, mut writers) = (Vec::new(), 0);
        for &stream in STREAMS {
            let Some(history) = attempt(batch, stream, || Ok(SequenceHistory::load(synapse, stream))) else { continue };
            let Some(mut history) = history else {
                lacking.push(stream.name);
                continue;
            };
            if writes {
                history.sample();
            }
            if let Some(now) = attempt(batch, stream, || positions::read(synapse, stream)) {
                writers += now.len() as i64;
                if writes {
                    record(stream, now);
                }
            }
        }
        let streams = words::count((STREAMS.len() - lacking.len()) as i64, "stream");
        let mut detail = format!("Following {} in {streams}.", words::count(writers, "position"));
        if !lacking.is_empty() {
            detail += &format!(" Passed over what this Synapse lacks: {}.", lacking.join(", "));
        }
        Ok(Progress { rows_removed: 0, remaining: Some(0), detail, next: Next::Done })
    }

    fn estimate(&self, _: &Counted) -> Estimate {
        Estimate::default()
    }
}

/// An error in one stream must not keep the others from being sampled.
fn attempt<T>(batch: &Batch, stream: &Stream, read: impl FnOnce() -> Result<T, Outcome>) -> Option<T> {
    match transaction::attempt(read) {
        Ok(value) => return Some(value),
        Err(outcome) if outcome.error.is_some() => batch.report(outcome.blamed_on(Item::Stream(stream.name))),
        Err(refusal) => batch.report(refusal),
    }
    None
}

fn recorded(stream: &Stream) -> Positions {
    let text = "SELECT writer, position FROM synapse_prune.stream_writers WHERE stream = $1";
    Sql::as_extension_owner().rows(text, &[&stream.name]).into_iter().collect()
}

fn record(stream: &Stream, now: Positions) {
    let before = recorded(stream);
    if now.iter().all(|(writer, position)| before.get(writer) == Some(position)) {
        return;
    }
    let (writers, positions): (Vec<_>, Vec<_>) = now.into_iter().unzip();
    Sql::as_extension_owner().execute(
        "WITH retired AS (DELETE FROM synapse_prune.stream_writers
                          WHERE stream = $1 AND writer <> ALL($2) AND observed_at < now() - interval '30 days')
         INSERT INTO synapse_prune.stream_writers AS known SELECT $1, unnest($2), unnest($3), clock_timestamp()
         ON CONFLICT (stream, writer) DO UPDATE SET position = excluded.position, observed_at = excluded.observed_at
         WHERE known.position <> excluded.position",
        &[&stream.name, &writers, &positions],
    );
}

/// Each writer's position now, or the last one seen if Synapse has dropped the writer.
pub fn known(synapse: &Synapse, stream: &Stream) -> Result<Positions, Outcome> {
    let mut known = recorded(stream);
    let text = "SELECT writer, max(ordinal) FROM synapse_prune.stream_losses
                WHERE stream = $1 AND writer <> '' GROUP BY writer";
    for (writer, ordinal) in Sql::as_extension_owner().rows(text, &[&stream.name]) {
        known.entry(writer).or_insert(stream.id(ordinal));
    }
    known.extend(positions::read(synapse, stream)?);
    Ok(known)
}
