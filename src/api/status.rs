//! The view `prune_status`.

use pgrx::prelude::*;

use crate::engine::record::{self, LastRun};
use crate::engine::{self, Install, Report};
use crate::outcome::{Outcome, Status};
use crate::pg::Timestamp;
use crate::worker::state;
use crate::{contract, words};

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn task_status() -> TableIterator<
    'static,
    (
        name!(task, &'static str),
        name!(status, String),
        name!(detail, String),
        name!(last_run, Option<TimestampWithTimeZone>),
        name!(next_run, Option<TimestampWithTimeZone>),
        name!(rows_removed, i64),
        name!(remaining, Option<i64>),
        name!(waits_until, Option<TimestampWithTimeZone>),
        name!(total_rows_removed, i64),
        name!(last_progress, Option<TimestampWithTimeZone>),
    ),
> {
    let worker = state::current();
    let timestamp = |moment: Option<Timestamp>| moment.and_then(Timestamp::into_timestamp);
    let outdated = match engine::installed() {
        Install::Outdated(refusal) => Some(refusal),
        _ => None,
    };
    let rows: Vec<_> = contract::tasks()
        .map(|task| {
            let on = task.is_on();
            let last = outdated.is_none().then(|| record::last(task.name())).flatten();
            let (status, detail) = describe(task.name(), outdated.as_ref(), last.as_ref(), worker.problem.as_ref());
            // A round that found nothing new is not written down.
            let last_run = last.as_ref().map(|last| worker.last_round.filter(|_| on).unwrap_or_default().max(last.at));
            let is_done = status == Status::Done.name();
            let last_progress = if is_done { last_run } else { last.as_ref().map(|last| last.last_progress) };
            (
                task.name(),
                status,
                detail,
                timestamp(last_run),
                timestamp(worker.next_round.filter(|_| on)),
                last.as_ref().map_or(0, |last| last.rows_removed),
                last.as_ref().and_then(|last| last.remaining),
                timestamp(last.as_ref().and_then(|last| last.waits_until)),
                last.as_ref().map_or(0, |last| last.total_rows_removed),
                timestamp(last_progress),
            )
        })
        .collect();
    TableIterator::new(rows)
}

/// A task's status and detail.
fn describe(
    task: &'static str,
    outdated: Option<&Outcome>,
    last: Option<&LastRun>,
    worker_problem: Option<&Outcome>,
) -> (String, String) {
    let recorded = |last: &LastRun| (last.status.clone(), last.detail.clone());
    if let Some(outdated) = outdated {
        return (Status::Waiting.name().into(), outdated.sentence());
    }
    // Also of a task that is off, and ran only because it was named.
    if let Some(failure) = last.filter(|last| last.status == Status::Failed.name()) {
        return recorded(failure);
    }
    if !contract::task(task).is_on() {
        return (Status::Off.name().into(), Report::off(task).detail());
    }
    if let Some(refusal) = worker_problem.filter(|problem| problem.status == Status::Refused) {
        return (refusal.status.name().into(), refusal.sentence());
    }
    last.map(recorded).unwrap_or_else(|| {
        let why = worker_problem.map(Outcome::sentence).unwrap_or_default();
        (Status::Waiting.name().into(), words::sentences(["It has not run yet.", &why]))
    })
}

/// The install and upgrade scripts call this, so that the first round does not wait for `interval`.
#[pg_extern(sql = false)]
fn wake_worker() {
    state::wake_after_commit();
}
