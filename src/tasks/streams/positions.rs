//! The task `positions`: samples each stream's sequence and each writer's position, and writes only what has moved.

use std::time::Duration;

use super::history::History;
use crate::pg::{Sql, transaction};
use crate::synapse::Synapse;
use crate::synapse::streams::positions::{self, Positions};
use crate::synapse::streams::{STREAMS, Stream};
use crate::tasks::{Batch, Halt, Next, Progress, Spec, Task};
use crate::words;

#[derive(Default)]
struct Sampler {
    /// The first stream's trouble. A halt rolls its batch back, so it is reported by the batch after.
    trouble: Option<Halt>,
}

pub fn start(_: &'static Spec) -> Box<dyn Task> {
    Box::new(Sampler::default())
}

impl Task for Sampler {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Halt> {
        if let Some(halt) = self.trouble.take() {
            return Err(halt);
        }
        let (synapse, writes) = (batch.synapse()?, !batch.request.is_dry_run());
        let (mut lacking, mut writers) = (Vec::new(), 0);
        for &stream in STREAMS {
            let Some(history) = self.attempt(|| Ok(History::load(synapse, stream))) else { continue };
            let Some(mut history) = history else {
                lacking.push(stream.name);
                continue;
            };
            if writes {
                history.sample(Duration::ZERO);
            }
            if let Some(now) = self.attempt(|| Ok(positions::read(synapse, stream)?)) {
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
        let next = if self.trouble.is_some() { Next::More } else { Next::Done };
        Ok(Progress { rows_removed: 0, remaining: Some(0), detail, next })
    }
}

impl Sampler {
    fn attempt<T>(&mut self, read: impl FnOnce() -> Result<T, Halt>) -> Option<T> {
        match transaction::attempt(read) {
            Ok(value) => Some(value),
            Err(halt) => {
                self.trouble.get_or_insert(match halt {
                    // The engine would try a batch that met a lock again, and this one commits.
                    Halt::Error(error) if error.is_contention() => Halt::Waiting {
                        detail: "Another transaction has locked a stream's table. The other streams were sampled."
                            .into(),
                        until: None,
                    },
                    other => other,
                });
                None
            }
        }
    }
}

fn recorded(stream: &Stream) -> Positions {
    let text = "SELECT writer, position FROM synapse_prune.stream_writers WHERE stream = $1";
    Sql::private().rows(text, &[&stream.name]).into_iter().collect()
}

fn record(stream: &Stream, now: Positions) {
    let before = recorded(stream);
    if now.iter().all(|(writer, position)| before.get(writer) == Some(position)) {
        return;
    }
    let (writers, positions): (Vec<_>, Vec<_>) = now.into_iter().unzip();
    Sql::private().execute(
        "WITH retired AS (DELETE FROM synapse_prune.stream_writers
                          WHERE stream = $1 AND writer <> ALL($2) AND observed_at < now() - interval '30 days')
         INSERT INTO synapse_prune.stream_writers AS known SELECT $1, unnest($2), unnest($3), clock_timestamp()
         ON CONFLICT (stream, writer) DO UPDATE SET position = excluded.position, observed_at = excluded.observed_at
         WHERE known.position <> excluded.position",
        &[&stream.name, &writers, &positions],
    );
}

/// Each writer's position now, or the last one seen if Synapse has dropped the writer.
pub fn known(synapse: &Synapse, stream: &Stream) -> Result<Positions, Halt> {
    let mut known = recorded(stream);
    let text = "SELECT writer, max(ordinal) FROM synapse_prune.stream_losses
                WHERE stream = $1 AND writer <> '' GROUP BY writer";
    for (writer, ordinal) in Sql::private().rows(text, &[&stream.name]) {
        known.entry(writer).or_insert(stream.id(ordinal));
    }
    known.extend(positions::read(synapse, stream)?);
    Ok(known)
}
