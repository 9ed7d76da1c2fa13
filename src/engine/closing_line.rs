//! The last line of `CALL prune_all()`: what came back, and what is left to do.

use super::Report;
use crate::outcome::Status;
use crate::tasks::reclaim;
use crate::words;

pub fn closing_line(reports: &[Report], size_before: i64, size_after: i64) -> String {
    let (before, after) = (words::bytes(size_before), words::bytes(size_after));
    let mut sentences = vec![match before == after {
        true => format!("The database has {after}."),
        false => format!("The database went from {before} to {after}."),
    }];

    let has_removed_rows = reports.iter().any(|report| report.rows_removed > 0);
    let has_reclaimed = reports.iter().any(|report| report.task == reclaim::NAME && report.status != Status::Off);
    if has_removed_rows && !has_reclaimed {
        sentences.push("To shrink its files, CALL prune_all('{reclaim}').".into());
    }
    for report in reports.iter().filter(|report| report.status == Status::Waiting) {
        sentences.push(match report.outcomes.until() {
            Some(time) => format!("Task {} waits until {time}.", report.task),
            None => format!("Task {} waits.", report.task),
        });
    }
    if reports.iter().any(|report| report.status == Status::More) {
        sentences.push("The budget ran out; the next call goes on.".into());
    }
    if reports.iter().all(|report| report.status <= Status::Done) && (has_reclaimed || !has_removed_rows) {
        sentences.push("Nothing is left to do.".into());
    }
    sentences.join(" ")
}
