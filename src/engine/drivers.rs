//! The two drivers that a SQL call uses. The third is the background worker.

use std::time::{Duration, Instant};

use super::{Report, Run};
use crate::outcome::Status;
use crate::pg::{report, server};
use crate::tasks::{Mode, Next, Request, Spec, state_groups};
use crate::words;

const NOTICE_EVERY: Duration = Duration::from_secs(3);

/// A task of a call, and whether it is on.
#[derive(Clone, Copy)]
pub struct Choice {
    pub spec: &'static Spec,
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

/// Works until nothing is left that can be done now, and tells the client how it is going.
pub fn to_the_end(choices: &[Choice], request: &Request) -> Vec<Report> {
    let run_one = |choice: &Choice| {
        let (began, mut told) = (Instant::now(), Instant::now());
        let ended = drive(*choice, request, |so_far, next| {
            if told.elapsed() >= NOTICE_EVERY {
                report::notice(progress_sentence(so_far, began.elapsed()));
                told = Instant::now();
            }
            if let Next::Rest(rest) | Next::Poll(rest) = next {
                server::sleep(rest);
            }
            true
        });
        if ended.needs_attention() {
            ended.warn();
        } else if choice.on {
            report::notice(ended.sentence());
        }
        ended
    };
    in_order(choices, run_one)
}

/// If a task leaves state groups unused, `state_groups` runs once more, so that one call settles.
fn in_order(choices: &[Choice], mut run_one: impl FnMut(&Choice) -> Report) -> Vec<Report> {
    let mut reports: Vec<Report> = Vec::new();
    for choice in choices {
        let report = run_one(choice);
        let has_ended = |ran: &Report| matches!(ran.status, Status::Done | Status::Waiting);
        if report.left_garbage
            && let Some(at) = reports.iter().position(|ran| ran.task == state_groups::NAME && has_ended(ran))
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
    let stands_down = choice.spec.has_upkeep && !request.is_dry_run();
    if !choice.on && !stands_down {
        return Report::off(choice.spec.name);
    }
    let mode = if choice.on { request.mode } else { Mode::StandDown };
    let mut run = Run::new(choice.spec, Request { mode, ..request.clone() });
    loop {
        let next = run.advance();
        if next == Next::Done || !go_on(&run.report, next) {
            break;
        }
    }
    let report = run.end();
    if choice.on || report.status == Status::Failed { report } else { Report::off(choice.spec.name) }
}

fn progress_sentence(report: &Report, elapsed: Duration) -> String {
    if report.rows_removed == 0 {
        return format!("{}: {}", report.task, report.detail());
    }
    let rate = report.rows_removed as f64 / elapsed.as_secs_f64();
    let time_left = report
        .remaining
        .and_then(|remaining| Duration::try_from_secs_f64(remaining as f64 / rate).ok())
        .map_or_else(|| "time left not yet known".to_owned(), |left| format!("about {} left", words::duration(left)));
    let (removed, rate) = (words::count(report.rows_removed, "row"), words::number(rate as i64));
    format!("{}: {removed} removed, {rate} a second, {time_left}. {}", report.task, report.detail())
}
