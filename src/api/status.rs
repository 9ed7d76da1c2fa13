//! The view `prune_status`.

use pgrx::prelude::*;

use crate::engine::{self, Install, Outcome, Status, record};
use crate::pg::{Moment, transaction};
use crate::worker::state;
use crate::{settings, tasks};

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
    let timestamp = |moment: Option<Moment>| moment.and_then(Moment::into_timestamp);
    let outdated = match engine::installed() {
        Install::Outdated(refusal) => Some(refusal),
        _ => None,
    };
    let rows: Vec<_> = tasks::all()
        .map(|spec| {
            let on = settings::task_is_on(spec.name);
            let last = outdated.is_none().then(|| record::last(spec.name)).flatten();
            let (status, detail) = match (&outdated, &last, &worker.problem) {
                (Some(refusal), ..) => (Status::Waiting.name().to_owned(), refusal.sentence()),
                _ if !on => (Status::Off.name().to_owned(), Outcome::off(spec.name).detail),
                (_, Some(last), _) => (last.status.clone(), last.detail.clone()),
                (_, None, problem) => {
                    let why = problem.as_ref().map(|problem| format!(" {}", problem.sentence()));
                    (Status::Waiting.name().to_owned(), format!("It has not run yet.{}", why.unwrap_or_default()))
                }
            };
            // A round that found nothing new is not written down.
            let last_run = last.as_ref().map(|last| worker.last_round.filter(|_| on).unwrap_or_default().max(last.at));
            let is_done = status == Status::Done.name();
            let last_progress = if is_done { last_run } else { last.as_ref().map(|last| last.last_progress) };
            (
                spec.name,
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

/// The install and upgrade scripts call this, so that the first round does not wait for `interval`.
#[pg_extern(sql = false)]
fn wake_worker() {
    transaction::after_commit(state::wake);
}
