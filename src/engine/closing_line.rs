//! The last line of `CALL prune_all()`: what came back, and what is left to do.

use super::Report;
use crate::outcome::Status;
use crate::pg::disk;
use crate::storage::sizes;
use crate::{contract, words};

/// Growth of `pg_wal` is named if it takes this fraction of what came back.
const NOTICEABLE_WAL_DIVISOR: i64 = 10;

pub struct DiskUse {
    database: i64,
    /// 0 if it is on another disk.
    wal: i64,
}

impl DiskUse {
    pub fn measure() -> Self {
        Self { database: disk::database_bytes(), wal: if disk::wal_is_beside_data() { disk::wal_bytes() } else { 0 } }
    }
}

pub fn closing_line(reports: &[Report], is_of_one_room: bool, at_start: &DiskUse, at_end: &DiskUse) -> String {
    let (before, after) = (words::bytes(at_start.database), words::bytes(at_end.database));
    let mut sentences = vec![match before == after {
        true => format!("The database has {after}."),
        false => format!("The database went from {before} to {after}."),
    }];
    let (given_back, wal_growth) = (at_start.database - at_end.database, at_end.wal - at_start.wal);
    if given_back > 0 && wal_growth > given_back / NOTICEABLE_WAL_DIVISOR {
        sentences.push(format!("pg_wal grew by {}, which PostgreSQL will reuse.", words::bytes(wal_growth)));
    }

    let has_removed_rows = reports.iter().any(|report| report.rows_removed > 0);
    let shrinker = contract::shrinker().spec().name;
    let has_reclaimed = reports.iter().any(|report| report.task == shrinker && report.status != Status::Off);
    if has_removed_rows && !has_reclaimed {
        sentences.push(format!("To shrink its files, CALL prune_all('{{{shrinker}}}')."));
    }
    // The task's own line has said until when.
    let waiting = reports.iter().filter(|report| report.status == Status::Waiting);
    sentences.extend(waiting.map(|report| format!("Task {} waits.", report.task)));
    if reports.iter().any(|report| report.status == Status::Waiting) {
        sentences.push("Call again later, or leave it to the worker.".into());
    }
    if reports.iter().any(|report| report.status == Status::More) {
        sentences.push("The budget ran out; the next call goes on.".into());
    }
    let has_ended = reports.iter().all(|report| report.status <= Status::Done) && (has_reclaimed || !has_removed_rows);
    if has_ended && !is_of_one_room {
        sentences.push(what_is_left(reports));
    }
    if !is_of_one_room {
        sentences.extend(sizes::pointer_to_explain(at_end.database).map(String::from));
    }
    sentences.join(" ")
}

/// When every task is done or off.
fn what_is_left(reports: &[Report]) -> String {
    let ran: Vec<_> = reports.iter().filter(|report| report.status == Status::Done).collect();
    let has_left_something = |report: &&&Report| report.totals.has_notes || report.outcomes.worst().is_some();
    let unfinished: Vec<_> = ran.iter().filter(has_left_something).map(|report| report.task).collect();
    let has_run = |name| ran.iter().any(|report| report.task == name);
    if ran.is_empty() {
        "No task is on; prune_status says why.".into()
    } else if !unfinished.is_empty() {
        format!("For what stays, see above under {}.", unfinished.join(", "))
    } else if contract::tasks().all(|task| !task.spec().on_by_default || has_run(task.name())) {
        "Nothing is left to do.".into()
    } else {
        "The tasks that ran have finished.".into()
    }
}
