//! `prune_plan()`, `prune_explain()`, `prune_report()` and `prune_rooms()`. All sample, write nothing, and leave out
//! what the budget does not reach.

use std::time::Duration;

use pgrx::prelude::*;

use crate::pg::DAY;
use crate::pg::report::{bad_argument, required};
use crate::reports::{explain, plan, rooms, tables};
use crate::words;

const MAX_ROOMS: i32 = 100_000;

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn prune_plan(
    budget: Option<Interval>,
) -> TableIterator<
    'static,
    (
        name!(step, &'static str),
        name!(bytes, Option<i64>),
        name!(size, Option<String>),
        name!(takes, Option<Interval>),
        name!(note, String),
    ),
> {
    let budget = checked_budget(budget);
    TableIterator::new(plan::plan(&super::synapse_of_caller(), budget).into_iter().map(|step| {
        let whole_seconds = step.takes.map(|takes| Duration::from_secs_f64(takes.as_secs_f64().ceil()));
        (step.name, step.bytes, step.bytes.map(words::bytes), whole_seconds.map(super::interval), step.note)
    }))
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn prune_explain(
    budget: Option<Interval>,
) -> TableIterator<
    'static,
    (
        name!(kind, &'static str),
        name!(subject, String),
        name!(bytes, i64),
        name!(size, String),
        name!(bytes_per_day, Option<i64>),
        name!(advice, String),
    ),
> {
    let budget = checked_budget(budget);
    let rows = explain::explain(&super::synapse_of_caller(), budget).into_iter();
    TableIterator::new(
        rows.map(|row| (row.kind, row.subject, row.bytes, words::bytes(row.bytes), row.bytes_per_day, row.advice)),
    )
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn prune_report(
    budget: Option<Interval>,
) -> TableIterator<
    'static,
    (
        name!(relation, String),
        name!(total_bytes, Option<i64>),
        name!(table_bytes, Option<i64>),
        name!(index_bytes, Option<i64>),
        name!(live_rows, Option<i64>),
        name!(dead_bytes, Option<i64>),
        name!(task, Option<&'static str>),
        name!(prunable_rows, Option<i64>),
        name!(prunable_bytes, Option<i64>),
        name!(compressible_bytes, Option<i64>),
        name!(detail, Option<String>),
    ),
> {
    let budget = checked_budget(budget);
    TableIterator::new(tables::report(&super::synapse_of_caller(), budget).into_iter().map(|line| {
        (
            line.relation,
            line.total_bytes,
            line.total_bytes.zip(line.index_bytes).map(|(total, indexes)| total - indexes),
            line.index_bytes,
            line.live_rows,
            line.dead_bytes,
            line.task,
            line.prunable_rows,
            line.prunable_bytes,
            line.compressible_bytes,
            Some(words::sentences([line.tasks_off, line.sentences].concat())).filter(|detail| !detail.is_empty()),
        )
    }))
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn prune_rooms(
    max_rooms: Option<i32>,
    budget: Option<Interval>,
) -> TableIterator<
    'static,
    (
        name!(room_id, String),
        name!(name, Option<String>),
        name!(no_local_users, Option<bool>),
        name!(total_bytes, i64),
        name!(state_bytes, i64),
        name!(state_rows, i64),
        name!(events, i64),
        name!(prunable_rows, Option<i64>),
        name!(prunable_bytes, Option<i64>),
        name!(compressible_bytes, Option<i64>),
        name!(abandoned_since, Option<TimestampWithTimeZone>),
        name!(oldest_event, Option<TimestampWithTimeZone>),
        name!(members, Option<i64>),
        name!(servers, Option<i64>),
        name!(remote_history_bytes, Option<i64>),
    ),
> {
    let hint = "Give the number of rooms to list, as 20.";
    let max_rooms = required("max_rooms", max_rooms, hint);
    if !(1..=MAX_ROOMS).contains(&max_rooms) {
        bad_argument(format!("max_rooms must be from 1 to {MAX_ROOMS}"), hint);
    }
    let budget = checked_budget(budget);
    TableIterator::new(rooms::report(&super::synapse_of_caller(), max_rooms as usize, budget).into_iter().map(|room| {
        (
            room.id,
            room.name,
            room.no_local_users,
            room.size.total_bytes,
            room.size.state_bytes,
            room.size.state_rows,
            room.size.events,
            room.prunable_rows,
            room.prunable_bytes,
            room.compressible_bytes,
            room.abandoned_since.and_then(|time| time.into_timestamp()),
            room.facts.as_ref().and_then(|facts| facts.oldest_event?.into_timestamp()),
            room.facts.as_ref().map(|facts| facts.members),
            room.facts.as_ref().map(|facts| facts.servers),
            room.remote_history_bytes,
        )
    }))
}

fn checked_budget(budget: Option<Interval>) -> Duration {
    super::limited_duration("budget", budget, "10 seconds", DAY)
}
