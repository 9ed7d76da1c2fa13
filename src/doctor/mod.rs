//! The findings of `prune_check()`. Nothing here writes.

mod cycles;
mod graph;
mod schema;

use crate::engine::record;
use crate::outcome::Status;
use crate::pg::transaction;
use crate::synapse::{Synapse, state};
use crate::tasks::{self, Finding};

/// `thorough` reads all of the state tables, not only their newest rows.
pub fn examine(thorough: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    // A damaged database is what this is for, so one check's error must not hide the other findings.
    let mut check = |name, work: &dyn Fn() -> Vec<Finding>| {
        findings.extend(transaction::catching(work).unwrap_or_else(|error| {
            vec![Finding::error(
                name,
                format!("The check failed: {}.", error.message),
                "Mend the cause, and try again.",
            )]
        }));
    };
    match Synapse::locate() {
        Ok(synapse) => {
            check("schema", &|| schema::examine(&synapse));
            if state::check_schema(&synapse).is_ok() {
                check("state", &|| graph::examine(&synapse, thorough));
            }
        }
        Err(none) => check("schema", &|| vec![Finding::warning("schema", format!("{}.", none.cause), &none.remedy)]),
    }
    check("tasks", &failures);
    check("streams", &tasks::streams::findings);
    check("state_groups", &tasks::state_groups::findings);
    check("compress", &tasks::compress::findings);
    check("reclaim", &tasks::reclaim::findings);
    check("publications", &tasks::publications::findings);
    findings
}

/// The tasks whose last run failed, whether they are on or were only named.
fn failures() -> Vec<Finding> {
    let last_runs = tasks::all().filter_map(|spec| Some((spec.name, record::last(spec.name)?)));
    let mut findings = Vec::new();
    for (task, last) in last_runs.filter(|(_, last)| last.status == Status::Failed.name()) {
        let detail = format!("Task {task} failed at {}. {}", last.at, last.detail);
        findings.push(Finding::error("tasks", detail, format!("Mend the cause, then CALL prune_all('{{{task}}}').")));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("tasks", "No task failed in its last run."));
    }
    findings
}
