//! The task that walks the stream tables that the catalogue assigns to it, and says where each walk stopped.

use std::time::Duration;

use super::age::{Age, Verdict};
use super::context::WalkContext;
use super::history::SequenceHistory;
use super::walk::{Stop, Walk};
use crate::contract::{Access, Batch, Counted, Estimate, Next, Progress, Run, Spec, Subject, TableUse, Task};
use crate::outcome::{Item, Outcome, reasons};
use crate::pg::Timestamp;
use crate::synapse::Store;
use crate::synapse::streams::{CACHE_TABLE, Dating, Row, Rows, Rule, SYNAPSE_CACHE_RETENTION, StreamTable, TABLES};
use crate::tasks::common::give_way;
use crate::words;

struct Walks {
    /// The last is the one being walked.
    tables: Vec<&'static StreamTable>,
    walk: Option<Walk>,
    /// Sentences for the `detail`, from the walks that have ended.
    notes: Vec<String>,
}

/// The streams whose walks have ended in this run.
#[derive(Clone, Default)]
struct Walked(Vec<&'static str>);

pub struct StreamTask(pub &'static Rule);

impl StreamTask {
    fn stream_tables(&self) -> impl DoubleEndedIterator<Item = &'static StreamTable> {
        TABLES.iter().filter(|table| table.rule().is_some_and(|rule| rule.task == self.0.task))
    }
}

impl Task for StreamTask {
    fn spec(&self) -> Spec {
        let frees_much = CACHE_TABLE.rule().is_some_and(|rule| rule.task == self.0.task);
        Spec { on_by_default: self.0.on_by_default, frees_much, ..Spec::new(self.0.task, Subject::Store(Store::Main)) }
    }

    fn tables(&self) -> Vec<TableUse> {
        let uses = |table: &'static StreamTable| {
            let indexes = [std::slice::from_ref(&table.id), table.rule().map_or(&[], |rule| rule.superseded_per)];
            indexes.map(|index| TableUse { table: table.name, access: Access::Prune, index })
        };
        self.stream_tables().flat_map(uses).collect()
    }

    fn plan_step(&self) -> Option<&'static str> {
        super::plan_step(self.0.task)
    }

    fn start(&self) -> Box<dyn Run> {
        Box::new(Walks { tables: self.stream_tables().rev().collect(), walk: None, notes: Vec::new() })
    }
}

impl Run for Walks {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let mut removed = 0;
        while let Some(&table) = self.tables.last() {
            // The engine starts a new run after it has set a stream aside.
            let (stream, is_resumed) = (table.stream.name, self.walk.is_some());
            if !batch.is_set_aside(&Item::Stream(stream)) && !batch.counts::<Walked>().0.contains(&stream) {
                batch.work_on(table.shares_task().then_some(Item::Stream(stream)));
                let (by_table, unfinished) = self.step_in(batch, table)?;
                removed += by_table;
                if let Some(progress) = unfinished {
                    return Ok(Progress { rows_removed: removed, ..progress });
                }
                batch.count(|walked: &mut Walked| walked.0.push(stream));
            }
            self.tables.pop();
            self.walk = None;
            // An error in the next stream must not undo the end of a long walk.
            if is_resumed && !self.tables.is_empty() {
                return Ok(Progress {
                    rows_removed: removed,
                    remaining: None,
                    detail: self.notes.join(" "),
                    next: Next::More,
                });
            }
        }
        self.notes.dedup();
        let remaining = (!batch.is_hindered()).then_some(0);
        Ok(Progress { rows_removed: removed, remaining, detail: self.notes.join(" "), next: Next::Done })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        super::estimate(counted)
    }
}

impl Walks {
    /// The rows removed, and what to report unless the walk has ended.
    fn step_in(&mut self, batch: &Batch, table: &'static StreamTable) -> Result<(i64, Option<Progress>), Outcome> {
        let (synapse, rule) = (batch.synapse()?, table.rule().expect("a task has only tables with a rule"));
        let (Some(rows), Some(mut history)) =
            (Rows::open(synapse, table)?, SequenceHistory::load(synapse, table.stream))
        else {
            self.notes.push(format!("Passed over {}: this Synapse lacks it, a column or its sequence.", table.name));
            return Ok((0, None));
        };
        rows.table.writable()?;
        let is_dry_run = batch.request.is_dry_run();
        if !is_dry_run {
            history.reset_if_went_backward();
        }
        let retention = rule.retention();
        let mut age = Age::new(rule.dating, retention, &history);
        let awaits_sample = !retention.is_zero() && history.drawn_by(Timestamp::now() - retention).is_none();
        let has_times = matches!(rule.dating, Dating::Column(_));
        let counts_unsampled = is_dry_run && awaits_sample && !has_times;
        if counts_unsampled {
            age.undated_old_to = history.samples.first().map_or(history.last_value, |first| first.ordinal);
        }

        let mut context = WalkContext { batch, rows: &rows, rule, history: &history, age };
        let walk = match &mut self.walk {
            Some(walk) => walk,
            none => none.insert(Walk::begin(&context)?),
        };
        let step = walk.step(&mut context)?;
        let Some(stop) = step.stop else {
            let (next, detail) = match step.rest {
                Some(rest) => (Next::Rest(rest), give_way::DETAIL.to_owned()),
                None => (Next::More, format!("Going through the rows older than {}.", words::duration(retention))),
            };
            let remaining = walk.remaining(&context)?;
            return Ok((step.removed, Some(Progress { rows_removed: 0, remaining, detail, next })));
        };

        // What a real run would stop at now.
        let stop = match walk.first_unsampled.take().filter(|_| counts_unsampled) {
            Some(row) => Stop::At(row, Verdict::Undated),
            None => stop,
        };
        match stop {
            Stop::Held(limit) => limit.outcome.into_iter().for_each(|outcome| batch.report(outcome)),
            Stop::At(row, verdict @ (Verdict::Undated | Verdict::FromTheFuture)) => {
                if !is_dry_run && history.first_covering(row.ordinal).is_none() {
                    history.sample();
                }
                let wait = describe_undated(table, &row, verdict, &history, retention);
                if awaits_sample || has_times { batch.report(wait) } else { self.notes.push(wait.sentence()) }
            }
            Stop::At(..) | Stop::End => self.notes.push(describe_rows_left(table, retention)),
        }
        if table.name == CACHE_TABLE.name && retention > SYNAPSE_CACHE_RETENTION {
            self.notes.push("Synapse itself removes these rows after 7d, whatever the retention.".into());
        }
        Ok((step.removed, None))
    }
}

fn describe_rows_left(table: &StreamTable, retention: Duration) -> String {
    let keys = table.rule().map_or(&[][..], |rule| rule.superseded_per);
    let per_key = if keys.is_empty() { String::new() } else { format!(" or for their {}", keys.join(" and ")) };
    format!(
        "The rows left are younger than {}, or the newest of their Synapse process{per_key}.",
        words::duration(retention)
    )
}

fn describe_undated(
    table: &StreamTable,
    row: &Row,
    verdict: Verdict,
    history: &SequenceHistory,
    retention: Duration,
) -> Outcome {
    let fault = if verdict == Verdict::Undated { "has no time" } else { "has a time in the future" };
    let subject = format!("Row {} of {} {fault}", table.stream.id(row.ordinal), table.name);
    if row.ordinal > history.last_value {
        return reasons::row_beyond_sequence(subject, table.stream.sequence);
    }
    let until = history.first_covering(row.ordinal).map_or_else(Timestamp::now, |sample| sample.at) + retention;
    reasons::undated_rows(subject, words::duration(retention)).until(Some(until))
}
