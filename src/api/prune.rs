//! `prune_now()` and `prune_all()`.

use std::time::Duration;

use pgrx::AnyElement;
use pgrx::prelude::*;

use crate::contract::{self, Mode, Request, Subject};
use crate::engine::drivers::{self, Choice};
use crate::engine::trouble;
use crate::pg::as_text;
use crate::pg::report::{self, bad_argument, required};
use crate::pg::transaction::Commits;
use crate::settings::{self, TaskList};
use crate::synapse::Synapse;

/// Short, because the locks of `prune_now()` last until the caller commits.
const DEFAULT_BUDGET: Duration = Duration::from_secs(3);
/// A dry run locks no rows.
const DEFAULT_DRY_RUN_BUDGET: Duration = Duration::from_secs(15);
const MAX_TASK_NAMES: usize = 100;

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn prune_now(
    tasks: Option<AnyElement>,
    dry_run: Option<bool>,
    offline: Option<bool>,
    budget: Option<Interval>,
    room: Option<&str>,
) -> TableIterator<
    'static,
    (
        name!(task, &'static str),
        name!(status, &'static str),
        name!(rows_removed, i64),
        name!(remaining, Option<i64>),
        name!(elapsed, Interval),
        name!(detail, String),
    ),
> {
    let (mode, default_budget) = match required("dry_run", dry_run, "Give true or false.") {
        true => (Mode::DryRun, DEFAULT_DRY_RUN_BUDGET),
        false => (Mode::Prune, DEFAULT_BUDGET),
    };
    let budget = budget.map_or(default_budget, |budget| super::duration("budget", budget, "10 seconds"));
    let (choices, request) = prepare(tasks, mode, Commits::Caller, offline, room);
    let reports = drivers::within_budget(&choices, &request, budget);
    trouble::warn(&reports);
    TableIterator::new(reports.into_iter().map(|report| {
        let elapsed = super::interval(report.elapsed);
        (report.task, report.status.name(), report.rows_removed, report.remaining, elapsed, report.detail())
    }))
}

#[pg_extern(sql = false)]
fn prune_all(
    tasks: Option<AnyElement>,
    offline: Option<bool>,
    room: Option<&str>,
    budget: Option<Interval>,
    wait: Option<bool>,
    fcinfo: pg_sys::FunctionCallInfo,
) {
    super::require_current_install();
    let wait = required("wait", wait, "Give true or false.");
    let budget = budget.map_or(Duration::MAX, |budget| super::duration("budget", budget, "1 hour"));
    let (choices, request) = prepare(tasks, Mode::Prune, Commits::Procedure, offline, room);
    let hint = "Send CALL prune_all() on its own, with autocommit on; or use SELECT prune_now().";
    let error =
        super::as_procedure(fcinfo, "prune_all()", hint, || drivers::to_the_end(&choices, &request, budget, wait));
    // All is committed by now, so the error loses nothing.
    if let Some(error) = error {
        error.raise();
    }
}

/// Checks the arguments and the caller's rights before anything is changed.
fn prepare(
    names: Option<AnyElement>,
    mode: Mode,
    commits: Commits,
    offline: Option<bool>,
    room: Option<&str>,
) -> (Vec<Choice>, Request) {
    let offline = required("offline", offline, "Give true or false.");
    super::require_current_install();
    let list = names.map(|names| task_list(&as_text(names)));
    let is_named = |task| list.as_ref().is_some_and(|list| list.names(task));
    let mut choices: Vec<_> = contract::tasks()
        .filter(|task| list.as_ref().is_none_or(|list| list.contains(task.name())))
        .map(|task| Choice { task, on: is_named(task.name()) || task.is_on() })
        .collect();
    choices.retain(|choice| room.is_none() || choice.task.spec().per_room);
    if room.is_some() && choices.is_empty() {
        let able: Vec<_> = contract::tasks().filter(|task| task.spec().per_room).map(|task| task.name()).collect();
        bad_argument("none of these tasks works on one room", format!("room goes with {}.", able.join(", ")));
    }
    let mut room = room.map(str::to_owned);
    // Without Synapse's tables, each task says so itself.
    if let Ok(synapse) = Synapse::locate()
        && choices.iter().any(|choice| choice.task.spec().subject != Subject::Catalogue)
    {
        super::require_owner(&synapse);
        room = room.map(|typed| super::room_id(&synapse, &typed));
        if let Some(room) = room.as_ref().filter(|room| synapse.is_room_gone(room).unwrap_or(false)) {
            report::warn(
                format!("room {room} has been purged, and what it has left behind cannot be found by its id"),
                "To remove that, run without room.",
            );
        }
    }
    (choices, Request { offline, room, ..Request::new(mode, commits) })
}

/// `typed` is an array or a list with commas: `'{compress, reclaim}'` or `'compress, reclaim'`.
fn task_list(typed: &str) -> TaskList {
    let hint = settings::known_tasks_hint();
    let list = typed.replace(['{', '}', '[', ']'], "");
    let items: Vec<_> = settings::items(&list).take(MAX_TASK_NAMES + 1).collect();
    if !(1..=MAX_TASK_NAMES).contains(&items.len()) {
        bad_argument(format!("tasks must have from 1 to {MAX_TASK_NAMES} names, or be NULL for the usual ones"), hint);
    }
    let items = items.into_iter().map(|name| required("a task's name", (name != "NULL").then_some(name), &hint));
    settings::tasks_of_call(items.collect())
        .unwrap_or_else(|typed| bad_argument(format!("there is no task \"{typed}\""), &hint))
}
