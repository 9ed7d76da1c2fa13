//! The findings of `prune_check()`, which writes nothing, and the comparison of `prune_verify()`.

pub mod baseline;
mod cycles;
mod graph;
mod growth;
mod schema;
mod sequences;

use crate::engine::{self, record};
use crate::outcome::{Finding, Outcome, Status};
use crate::pg::transaction;
use crate::synapse::{Store, Synapse};
use crate::{contract, settings};

/// `thorough` reads all of the state tables, not only their newest rows.
pub fn examine(thorough: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    match Synapse::locate() {
        Ok(synapse) => {
            findings.extend(catching("schema", || schema::examine(&synapse)));
            findings.extend(catching("growth", || growth::examine(&synapse)));
            findings.extend(sequences::examine(&synapse));
            if !synapse.is_elsewhere(Store::State) {
                findings.extend(catching("state", || graph::examine(&synapse, thorough)));
            }
        }
        Err(none) => findings.push(Finding::warning("schema", format!("{}.", none.cause), none.remedy)),
    }
    findings.extend(catching("tasks", failures));
    findings.push(main_tasks());
    findings.extend(engine::check_settings().err().map(|refusal| Finding::refused("settings", refusal)));
    findings.extend(contract::tasks().flat_map(|task| catching(task.name(), || task.findings())));
    without_repeats(findings)
}

/// One cause can stop many checks. It stays with the first finding that has it.
fn without_repeats(findings: Vec<Finding>) -> Vec<Finding> {
    let mut kept: Vec<Finding> = Vec::new();
    for finding in findings {
        let cause = finding.detail.trim_end_matches('.');
        let is_same = |earlier: &&mut Finding| earlier.hint == finding.hint && earlier.detail.starts_with(cause);
        match kept.iter_mut().filter(|earlier| earlier.hint.is_some()).find(is_same) {
            Some(earlier) => earlier.severity = earlier.severity.min(finding.severity),
            None => kept.push(finding),
        }
    }
    kept
}

/// A damaged database is what the doctor is for, so one check's error must not hide the other findings.
fn catching<F: IntoIterator<Item = Finding>>(name: &'static str, check: impl FnOnce() -> F) -> Vec<Finding> {
    transaction::catching(|| Vec::from_iter(check())).unwrap_or_else(|error| {
        let outcome = Outcome::from(error.clone());
        vec![match outcome.reason {
            _ if outcome.is_contention() => {
                let cause = engine::name_lock_holder(outcome).cause;
                Finding::warning(name, format!("Not everything was checked. {cause}."), "Try again later.")
            }
            "server_error" => {
                let hint = error.hint.unwrap_or_else(|| "Mend the cause, and try again.".into());
                Finding::error(name, format!("The check failed: {}.", error.message), hint)
            }
            _ => Finding::refused(name, outcome),
        }]
    })
}

/// The tasks whose last run failed, whether they are on or were only named.
fn failures() -> Vec<Finding> {
    let last_runs = contract::tasks().filter_map(|task| Some((task.name(), record::last(task.name())?)));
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

/// Whoever sets `tasks` to one name, in order to add that task, has switched all the others off.
fn main_tasks() -> Finding {
    const NAME: &str = "main_tasks";
    let mut lost: Vec<_> = contract::tasks().filter(|task| task.spec().frees_much).map(|task| task.name()).collect();
    let list = settings::tasks();
    lost.retain(|task| !list.contains(task) && !list.excludes(task));
    if lost.is_empty() {
        return Finding::ok(NAME, "synapse_prune.tasks has lost none of the tasks that free the most space.");
    }
    Finding::warning(
        NAME,
        format!("synapse_prune.tasks leaves out {}.", lost.join(", ")),
        format!("Begin the list with default. To keep a task off, name it with a minus sign, as -{}.", lost[0]),
    )
}
