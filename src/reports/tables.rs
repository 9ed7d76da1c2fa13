//! The rows of `prune_report()`.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{counted, dry_run};
use crate::contract;
use crate::engine::Report;
use crate::outcome::Status;
use crate::pg::server;
use crate::settings::how_to_switch_on;
use crate::storage::sizes::{self, Measured, Size, Unmeasured};
use crate::storage::survey;
use crate::synapse::Synapse;
use crate::synapse::groups::ROWS;
use crate::tasks::reclaim::{self, choice};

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
    pub sentences: Vec<String>,
}

pub fn report(synapse: &Synapse, budget: Duration) -> Vec<Line> {
    let deadline = Instant::now() + budget;
    let Measured { sizes, unmeasured } = sizes::measure(synapse);
    let mut rows_of_task: HashMap<&str, i64> = HashMap::new();
    for size in &sizes {
        if let Some(task) = task_of(&size.relation) {
            *rows_of_task.entry(task).or_default() += size.live_rows;
        }
    }
    let names: Vec<_> = rows_of_task.keys().copied().chain(["compress"]).collect();
    let runs = dry_run(&names, None, deadline);
    let run_of = |task: &str| runs.iter().find(|run| run.task == task);
    let covered = Vec::from_iter(choice::covered_tables(synapse).into_iter().map(|(_, name)| name));

    let line = |size: Size| {
        let task = task_of(&size.relation);
        let pruning = task.and_then(run_of);
        let compression = run_of("compress").filter(|_| size.relation == ROWS);
        // A task counts the rows of all its tables together.
        let weight = task.map_or(0.0, |task| size.live_rows as f64 / rows_of_task[task].max(1) as f64);
        let prunable_rows = pruning.and_then(counted).map(|rows| (rows as f64 * weight).round() as i64);
        let bytes_of = |rows| sizes::bytes_of_rows(std::slice::from_ref(&size), &[&size.relation], rows);
        let shares_cause =
            |run: &&Report| run.needs_attention() && pruning.is_some_and(|first| first.has_same_cause(run));
        let caveats = pruning.into_iter().chain(compression.filter(|run| !shares_cause(run))).filter_map(caveat);
        let mut sentences: Vec<_> = caveats.collect();
        sentences.extend(about_dead_space(synapse, &size, &covered).filter(|why| !sentences.concat().contains(why)));
        Line {
            total_bytes: Some(size.total_bytes),
            index_bytes: Some(size.index_bytes),
            live_rows: Some(size.live_rows),
            dead_bytes: Some(size.dead_bytes),
            task,
            prunable_rows,
            prunable_bytes: prunable_rows.map(bytes_of),
            compressible_bytes: compression.and_then(counted).map(bytes_of),
            sentences,
            relation: size.relation,
        }
    };
    let mut lines: Vec<_> = sizes.into_iter().map(line).chain(unmeasured.into_iter().map(without_sample)).collect();
    lines.sort_by_key(|line| Reverse(line.total_bytes));
    lines
}

fn without_sample(table: Unmeasured) -> Line {
    let (total_bytes, index_bytes) = table.bytes.unzip();
    let (task, sentences) = (task_of(&table.relation), vec![format!("Not looked into: {}.", table.why)]);
    Line { relation: table.relation, total_bytes, index_bytes, task, sentences, ..Line::default() }
}

/// The task that removes rows of this table.
fn task_of(table: &str) -> Option<&'static str> {
    contract::specs().map(|spec| spec.name).find(|task| sizes::removes_from(task, table))
}

fn caveat(run: &Report) -> Option<String> {
    let task = run.task;
    match run.status {
        Status::Refused | Status::Failed => Some(run.sentence()),
        _ if run.rows_removed > 0 && !contract::is_on(task) => Some(format!("{task}: {}", Report::off(task).detail())),
        Status::More => Some(format!("The budget cut the count of {task} short.")),
        _ => None,
    }
}

fn about_dead_space(synapse: &Synapse, size: &Size, covered: &[String]) -> Option<String> {
    if size.heap.is_ours {
        return None;
    }
    let is_covered = covered.contains(&size.relation);
    if !is_covered && synapse.check_owns(size.heap.table).is_err() {
        return Some(format!("It belongs to {}, and is left alone.", server::role_name(size.heap.owner)));
    }
    if let Some(refusal) = size.heap.refusal(synapse) {
        return Some(refusal);
    }
    if !survey::is_worth(size.dead_bytes, size.total_bytes) {
        return None;
    }
    Some(match size.heap.obstacle() {
        _ if !is_covered => "To have dead space given back, add the table to synapse_prune.reclaim_tables.".into(),
        _ if !contract::is_on(reclaim::NAME) => format!("The task reclaim is off. {}", how_to_switch_on(reclaim::NAME)),
        Some(obstacle) => format!("The task reclaim can rebuild its indexes, but not move its rows: {obstacle}."),
        None => "CALL prune_all() gives dead space back.".into(),
    })
}
