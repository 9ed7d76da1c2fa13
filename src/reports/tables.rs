//! The rows of `prune_report()`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{DryRuns, counted, has_access};
use crate::contract::{self, Access, Counted, Task};
use crate::engine::Report;
use crate::outcome::Status;
use crate::settings;
use crate::storage::sizes::{self, Measured, Unmeasured};
use crate::synapse::Synapse;

#[derive(Default)]
pub struct Line {
    pub relation: String,
    pub total_bytes: Option<i64>,
    pub index_bytes: Option<i64>,
    pub live_rows: Option<i64>,
    pub dead_bytes: Option<i64>,
    pub task: Option<&'static str>,
    pub prunable_rows: Option<i64>,
    pub prunable_bytes: Option<i64>,
    pub compressible_bytes: Option<i64>,
    /// Sentences on the tasks that have work here, but are switched off.
    pub tasks_off: Vec<String>,
    pub sentences: Vec<String>,
}

pub fn report(synapse: &Synapse, budget: Duration) -> Vec<Line> {
    lines(&DryRuns::new(synapse), Instant::now() + budget)
}

pub(super) fn lines(dry_runs: &DryRuns, deadline: Instant) -> Vec<Line> {
    let synapse = dry_runs.synapse;
    let Measured { sizes, unmeasured } = dry_runs.measured();
    let counts_rows = |task: &dyn Task| has_access(task, Access::Prune) || has_access(task, Access::Compress);
    let reports = dry_runs.run(counts_rows, None, deadline.saturating_duration_since(Instant::now()));
    let report_on = |access, table| {
        contract::task_with(access, table).and_then(|task| reports.iter().find(|report| report.task == task.name()))
    };

    let mut rows_by_table = HashMap::new();
    for report in &reports {
        let counts = dry_runs.estimate(report).rows_by_table;
        rows_by_table.extend(counts.into_iter().map(|(table, rows)| ((report.task, table), rows)));
    }

    let mut lines = Vec::new();
    for (size, advice) in sizes.iter().zip(contract::shrinker().about_dead_space(synapse, sizes)) {
        let (pruning, compression) =
            (report_on(Access::Prune, &size.relation), report_on(Access::Compress, &size.relation));
        let rows_here = |report: &Report| {
            let all = Counted {
                synapse,
                sizes,
                samples: &dry_runs.samples,
                task: contract::task(report.task),
                rows: counted(report)?,
            };
            let own_count = rows_by_table.get(&(report.task, size.relation.as_str())).copied();
            own_count.or(Some((all.rows as f64 * size.live_rows as f64 / all.live_rows()).round() as i64))
        };
        let bytes_of = |rows| sizes::bytes_of_rows(sizes, &[&size.relation], rows);
        let shares_cause =
            |run: &&Report| run.needs_attention() && pruning.is_some_and(|first| first.has_same_cause(run));
        let runs = pruning.into_iter().chain(compression.filter(|run| !shares_cause(run)));
        let is_off =
            |run: &&Report| run.status < Status::Refused && run.rows_removed > 0 && !settings::task_is_on(run.task);
        let (off, others): (Vec<_>, Vec<_>) = runs.partition(is_off);
        let mut sentences: Vec<_> = others.into_iter().filter_map(caveat).collect();
        sentences.extend(advice.filter(|why| !sentences.concat().contains(why)));
        lines.push(Line {
            relation: size.relation.clone(),
            total_bytes: Some(size.total_bytes),
            index_bytes: Some(size.index_bytes),
            live_rows: Some(size.live_rows),
            dead_bytes: Some(size.dead_bytes),
            task: pruning_task(&size.relation),
            prunable_rows: pruning.and_then(rows_here),
            prunable_bytes: pruning.and_then(rows_here).map(bytes_of),
            compressible_bytes: compression.and_then(rows_here).map(bytes_of),
            tasks_off: off.into_iter().filter_map(caveat).collect(),
            sentences,
        });
    }
    lines.extend(unmeasured.iter().map(without_sample));
    lines.sort_by_key(|line| Reverse(line.total_bytes));
    lines
}

fn without_sample(table: &Unmeasured) -> Line {
    let (total_bytes, index_bytes) = table.bytes.unzip();
    let (task, sentences) = (pruning_task(&table.relation), vec![format!("Not looked into: {}.", table.why)]);
    Line { relation: table.relation.clone(), total_bytes, index_bytes, task, sentences, ..Line::default() }
}

fn pruning_task(table: &str) -> Option<&'static str> {
    contract::task_with(Access::Prune, table).map(|task| task.name())
}

fn caveat(run: &Report) -> Option<String> {
    let task = run.task;
    match run.status {
        Status::Refused | Status::Failed => Some(run.sentence()),
        _ if run.rows_removed > 0 && !contract::task(task).is_on() => {
            Some(format!("{task}: {}", Report::off(task).detail()))
        }
        Status::More => Some(format!("The budget cut the count of {task} short.")),
        _ => None,
    }
}
