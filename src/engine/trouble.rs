//! The warnings and the error of a SQL call. A cause that several tasks share is given once.

use super::Report;
use crate::contract::{self, Subject};
use crate::outcome::Status;
use crate::pg::report::{self, Code};
use crate::pg::transaction::Caught;
use crate::words;

/// Of those that need attention.
pub fn warn<'a>(reports: impl IntoIterator<Item = &'a Report>) {
    for alike in by_cause(reports.into_iter().filter(|report| report.needs_attention())) {
        report::warn(sentence(&alike), "");
    }
}

/// The error, if every task that had something to work on was refused before it began.
pub fn nothing_could_run(reports: &[Report]) -> Option<Caught> {
    // A task that needs no Synapse is done wherever it has nothing to do.
    let is_idle = |report: &Report| {
        contract::task(report.task).spec().subject == Subject::Catalogue && !report.is_worth_telling()
    };
    let tried: Vec<_> = reports.iter().filter(|report| report.status != Status::Off && !is_idle(report)).collect();
    let could_not_begin = |report: &&Report| {
        let is_of_whole_task = report.outcomes.worst().is_some_and(|worst| worst.item.is_none());
        report.status == Status::Refused && is_of_whole_task && !report.has_freed_something()
    };
    if !tried.iter().all(could_not_begin) {
        return None;
    }
    let causes = by_cause(tried);
    let first = causes.first()?[0].outcomes.worst()?;
    let (message, detail, hint) = match causes.len() {
        1 => (format!("no task could run: {}", first.cause), None, Some(first.remedy.clone())),
        _ => ("no task could run".into(), Some(words::sentences(causes.iter().map(|alike| sentence(alike)))), None),
    };
    Some(Caught { code: Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, message, detail, hint })
}

/// The error, if a task has failed.
pub fn failure(reports: &[Report]) -> Option<Caught> {
    let failed: Vec<_> = reports.iter().filter(|report| report.status == Status::Failed).collect();
    let first = failed.first()?.outcomes.worst()?;
    Some(Caught {
        code: first.error.as_ref().map_or(Code::ERRCODE_DATA_EXCEPTION, |error| error.code),
        message: format!("{} {} failed", if failed.len() == 1 { "task" } else { "tasks" }, names(&failed)),
        detail: Some(words::sentences(by_cause(failed).iter().map(|alike| sentence(alike)))),
        hint: Some("All other work is committed. Mend the cause, and call again.".into()),
    })
}

fn by_cause<'a>(reports: impl IntoIterator<Item = &'a Report>) -> Vec<Vec<&'a Report>> {
    let mut groups: Vec<Vec<&Report>> = Vec::new();
    for report in reports {
        match groups.iter_mut().find(|alike| alike[0].has_same_cause(report)) {
            Some(alike) => alike.push(report),
            None => groups.push(vec![report]),
        }
    }
    groups
}

fn sentence(alike: &[&Report]) -> String {
    if let [only] = alike {
        return only.sentence();
    }
    let shared = format!("{}: {}. {}", names(alike), alike[0].status.name(), alike[0].outcomes.sentences());
    let worked = alike.iter().filter(|report| report.has_freed_something() && !report.summary.is_empty());
    words::sentences([shared].into_iter().chain(worked.map(|report| format!("{}: {}", report.task, report.summary))))
}

fn names(reports: &[&Report]) -> String {
    reports.iter().map(|report| report.task).collect::<Vec<_>>().join(", ")
}
