//! The rows of `prune_report()`.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::{counted, dry_run};
use crate::engine::Report;
use crate::outcome::Status;
use crate::synapse::Synapse;
use crate::synapse::groups::ROWS;
use crate::tasks;
use crate::tasks::reclaim::{choice, survey};
use crate::tasks::sizes::{self, Size};

pub struct Line {
    pub size: Size,
    pub task: Option<&'static str>,
    pub prunable_rows: Option<i64>,
    pub prunable_bytes: Option<i64>,
    pub compressible_bytes: Option<i64>,
    pub sentences: Vec<String>,
}

pub fn report(synapse: &Synapse, budget: Duration) -> Vec<Line> {
    let deadline = Instant::now() + budget;
    let sizes = sizes::measure(synapse);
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
        let caveats = pruning.into_iter().chain(compression).filter_map(caveat);
        Line {
            task,
            prunable_rows,
            prunable_bytes: prunable_rows.map(bytes_of),
            compressible_bytes: compression.and_then(counted).map(bytes_of),
            sentences: caveats.chain(about_dead_space(&size, &covered)).collect(),
            size,
        }
    };
    sizes.into_iter().map(line).collect()
}

/// The task that removes rows of this table.
fn task_of(table: &str) -> Option<&'static str> {
    tasks::all().map(|spec| spec.name).find(|task| sizes::removes_from(task, table))
}

fn caveat(run: &Report) -> Option<String> {
    let task = run.task;
    match run.status {
        Status::Refused | Status::Failed => Some(run.sentence()),
        _ if run.rows_removed > 0 && !tasks::is_on(task) => {
            Some(format!("The task {task} is not in synapse_prune.tasks."))
        }
        Status::More => Some(format!("The budget cut the count of {task} short.")),
        _ => None,
    }
}

fn about_dead_space(size: &Size, covered: &[String]) -> Option<String> {
    if size.heap.is_ours || !survey::is_worth(size.dead_bytes, size.total_bytes) {
        return None;
    }
    Some(match size.heap.obstacle() {
        Some(obstacle) => format!("The task reclaim can rebuild its indexes, but not move its rows: {obstacle}."),
        None if covered.contains(&size.relation) => "CALL prune_all() gives dead space back.".into(),
        None => "To have dead space given back, add the table to synapse_prune.reclaim_tables.".into(),
    })
}
