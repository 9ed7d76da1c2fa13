//! The two drivers that a SQL call uses. The third is the background worker.

use std::time::{Duration, Instant};

use super::closing_line::{DiskUse, closing_line};
use super::progress::ProgressNotices;
use super::{Report, Runner, gates, trouble};
use crate::contract::{Mode, Next, Request, Task};
use crate::outcome::Status;
use crate::pg::transaction::{Caught, Commits};
use crate::pg::{Timestamp, report, server};
use crate::storage::{growth, space};
use crate::words;

/// A procedure is always in a transaction. This keeps it too short for a timeout or a monitor to object.
const COMMIT_WHILE_WAITING_EVERY: Duration = Duration::from_secs(1);

/// A task of a call, and whether it is on.
#[derive(Clone, Copy)]
pub struct Choice {
    pub task: &'static dyn Task,
    pub on: bool,
}

/// Works until the budget is spent. Each task gets one batch at least, so that each has a status of its own.
pub fn within_budget(choices: &[Choice], request: &Request, budget: Duration) -> Vec<Report> {
    let start = Instant::now();
    let mut tasks_left = choices.iter().filter(|choice| choice.on).count() as u32;
    let run_one = |choice: &Choice| {
        let left = budget.saturating_sub(start.elapsed());
        // A dry run cannot go on next time, so it leaves the later tasks enough to estimate from.
        let allowed = if request.is_dry_run() && tasks_left > 1 { left / 2 } else { left };
        tasks_left = tasks_left.saturating_sub(choice.on.into());
        let began = Instant::now();
        let mut report = drive(*choice, request, |_, next| next == Next::More && began.elapsed() < allowed);
        if request.is_dry_run() && report.status == Status::More {
            report.rows_removed += report.remaining.unwrap_or(0);
            report.summary +=
                " The budget ran out, so rows_removed is an estimate; a larger budget gives the exact count.";
        }
        report
    };
    in_order(choices, run_one)
}

/// Works until nothing is left that can be done now or the budget is spent, and tells the client how it is going. With
/// `wait`, it then sits out the grace period and does so once more.
/// Returns the error that the call is to end in, if a task has failed or none could run.
pub fn to_the_end(choices: &[Choice], request: &Request, budget: Duration, wait: bool) -> Option<Caught> {
    let is_only_task = choices.iter().filter(|choice| choice.on).count() == 1;
    let request = &Request { runs_to_its_end: budget == Duration::MAX, is_only_task, ..request.clone() };
    if wait && !request.offline {
        choices
            .iter()
            .filter(|choice| choice.on)
            .filter_map(|choice| choice.task.about_grace())
            .for_each(report::notice);
    }
    let (start, at_start) = (Instant::now(), request.commits.transaction(DiskUse::measure));
    record_sizes(request.commits);
    let mut reports = each_to_its_end(choices, request, start, budget);
    let is_hindered = trouble::nothing_could_run(&reports).is_some() || trouble::failure(&reports).is_some();
    if wait && !is_hindered && sit_out_grace(&reports, request, budget.saturating_sub(start.elapsed())) {
        reports = each_to_its_end(choices, request, start, budget);
    }
    if let Some(refusal) = trouble::nothing_could_run(&reports) {
        return Some(refusal);
    }
    trouble::warn(reports.iter().filter(|report| report.status != Status::Failed));
    let at_end = request.commits.transaction(DiskUse::measure);
    report::notice(closing_line(&reports, request.room.is_some(), &at_start, &at_end));
    trouble::failure(&reports)
}

/// Once a day, before any work, so that the sizes show what the work has given back.
pub fn record_sizes(commits: Commits) {
    growth::record_today(commits, || gates::check_install().and_then(|()| gates::check_may_write()).is_ok());
}

/// Holds no lock and no snapshot meanwhile. Returns whether it has waited.
fn sit_out_grace(reports: &[Report], request: &Request, budget: Duration) -> bool {
    let Some(end) = reports.iter().filter_map(|report| report.totals.grace_ends).max() else { return false };
    let left = || end.since(Timestamp::now());
    if left().is_zero() {
        return false;
    }
    if left() >= budget {
        report::notice(format!("Not waiting: the budget ends before {end}."));
        return false;
    }
    report::notice(format!("Waiting {}, until {end}. A cancel loses nothing.", words::duration(left())));
    while !left().is_zero() {
        server::sleep(left().min(COMMIT_WHILE_WAITING_EVERY));
        request.commits.transaction(|| ());
    }
    true
}

fn each_to_its_end(choices: &[Choice], request: &Request, start: Instant, budget: Duration) -> Vec<Report> {
    let run_one = |choice: &Choice| {
        let mut progress = ProgressNotices::new(request.commits);
        drive(*choice, request, |so_far, next| {
            if start.elapsed() >= budget && !matches!(next, Next::Supervise(_)) {
                return false;
            }
            progress.tell(so_far);
            if let Next::Rest(rest) | Next::Poll(rest) | Next::Supervise(rest) = next {
                server::sleep(rest);
            }
            true
        })
    };
    let mut shrinker = choices.iter().find(|choice| choice.on && choice.task.as_shrinker().is_some());
    let mut reports = Vec::new();
    // What the tasks that add rows have done is told together, since one of them may run twice.
    for group in choices.chunk_by(|a, b| a.task.spec().adds_rows && b.task.spec().adds_rows) {
        let takes_room = group.iter().any(|choice| choice.on && choice.task.spec().adds_rows);
        if let Some(shrinker) = shrinker.take_if(|_| takes_room && space::must_reclaim_first()) {
            // It runs again in its turn, and says then what is still in its way.
            let early = run_one(shrinker);
            if early.has_freed_something() {
                report::notice(format!("{}: {}", early.task, early.summary));
            }
        }
        for ended in in_order(group, run_one) {
            let is_of_named_room = request.room.is_some() && ended.status != Status::Off;
            if !ended.needs_attention() && (ended.is_worth_telling() || is_of_named_room) {
                report::notice(ended.sentence());
            }
            reports.push(ended);
        }
    }
    reports
}

/// If a task leaves garbage for an earlier one, that runs once more, so that one call is enough.
fn in_order(choices: &[Choice], mut run_one: impl FnMut(&Choice) -> Report) -> Vec<Report> {
    let mut reports: Vec<Report> = Vec::new();
    for choice in choices {
        let report = run_one(choice);
        let has_ended = |ran: &Report| matches!(ran.status, Status::Done | Status::Waiting);
        if let Some(at) =
            reports.iter().position(|ran| Some(ran.task) == report.totals.left_garbage_for && has_ended(ran))
        {
            let mut again = run_one(&choices[at]);
            again.rows_removed += reports[at].rows_removed;
            again.elapsed += reports[at].elapsed;
            again.summary = words::sentences([&reports[at].summary, &again.summary]);
            reports[at] = again;
        }
        reports.push(report);
    }
    reports
}

fn drive(choice: Choice, request: &Request, mut go_on: impl FnMut(&Report, Next) -> bool) -> Report {
    let off = || request.commits.transaction(|| Report::off(choice.task.name()));
    let stands_down = choice.task.spec().has_upkeep && !request.is_dry_run();
    if !choice.on && !stands_down {
        return off();
    }
    let mode = if choice.on { request.mode } else { Mode::StandDown };
    let mut run = Runner::new(choice.task, Request { mode, ..request.clone() });
    loop {
        let next = run.advance();
        if next == Next::Done || !go_on(&run.report, next) {
            break;
        }
    }
    let report = run.end();
    if choice.on || report.status == Status::Failed { report } else { off() }
}
