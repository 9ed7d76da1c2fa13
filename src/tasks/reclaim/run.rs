//! One run of the task: plans, works through the jobs, and says what came of them.

use std::time::{Duration, Instant};

use super::forecast::{Forecast, NOTHING};
use super::job::{Context, Job, Step};
use super::leftovers::DropLeftovers;
use super::orphans::RemoveOrphans;
use super::plan::{Candidate, Plan, Planner};
use super::rebuild::Rebuild;
use super::shrink::Shrink;
use super::vacuum_full::VacuumFull;
use super::{back_off, mover};
use crate::contract::{self, Batch, Counted, Estimate, Mode, Next, Progress, Run, Totals};
use crate::outcome::{Outcome, reasons};
use crate::pg::Timestamp;
use crate::pg::report::{self, Code};
use crate::pg::transaction::{self, Commits};
use crate::storage::parts::{Kind, Part};
use crate::storage::sizes::Measured;
use crate::storage::space;
use crate::synapse::Synapse;
use crate::words;

const RETRY_AFTER_PURGE: Duration = Duration::from_secs(60);
/// Plans in one run. A further one is made when a job lacked room and others have made some.
const MAX_PLANS: u32 = 8;

#[derive(Default)]
pub struct Jobs {
    forecast: Forecast,
    /// Until it has made the plan.
    planner: Option<Planner>,
    plan: Option<Plan>,
    current: Option<Current>,
    has_removed_orphans: bool,
    has_dropped_leftovers: bool,
    met_old_snapshot: bool,
    lacks_slot: bool,
    /// A rewrite has run out of room, so the run moves rows instead.
    avoids_rewrites: bool,
    plans: u32,
    given_back_before_plan: i64,
    /// Dead space that this plan has had to leave.
    bytes_left_out: i64,
    /// Not reported until the end, since another job may yet make room.
    no_room: Option<Outcome>,
}

struct Current {
    job: Box<dyn Job>,
    /// What it works on, and the size of that table when it began.
    subject: Option<(Candidate, i64)>,
    /// It has come as far as a vacuum or a rebuild.
    has_tried: bool,
}

impl Current {
    fn new(job: Box<dyn Job>, subject: Option<(Candidate, i64)>) -> Self {
        Self { job, subject, has_tried: false }
    }
}

impl Run for Jobs {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let (synapse, request) = (batch.synapse()?, batch.request);
        if request.commits == Commits::Caller {
            return Ok(progress(self.only_forecast(batch, synapse), Next::Done));
        }
        if self.current.is_none() {
            self.current = self.next_clean_up(synapse).map(|job| Current::new(job, None));
        }
        let progress = match self.current.take() {
            Some(current) => self.work(current, batch, synapse),
            None if request.mode != Mode::Prune => progress(String::new(), Next::Done),
            None => self.begin_next_job(batch, synapse),
        };
        batch.count(|totals: &mut Totals| totals.bytes_remaining = Some(self.bytes_to_go()));
        Ok(progress)
    }

    fn estimate(&self, _: &Counted) -> Estimate {
        let Forecast { gain, notes } = &self.forecast;
        let note = words::sentences([if gain.bytes > 0 { "Left by rows that are already gone." } else { "" }, notes]);
        Estimate { gain: *gain, note, ..Estimate::default() }
    }
}

impl Jobs {
    /// All that can be done inside the caller's transaction. Only a dry run takes the time to sample every table.
    fn only_forecast(&mut self, batch: &Batch, synapse: &Synapse) -> String {
        self.forecast = match batch.request.mode {
            Mode::DryRun => Forecast::new(synapse, batch.request.samples.tables(synapse)),
            Mode::Prune => Forecast::new(synapse, &Measured::default()),
            Mode::Upkeep | Mode::StandDown => return String::new(),
        };
        batch.count(|totals: &mut Totals| totals.has_notes = !self.forecast.notes.is_empty());
        self.forecast.sentences()
    }

    /// What a crash or a cancel has left comes first: it needs no room, and it makes some.
    fn next_clean_up(&mut self, synapse: &Synapse) -> Option<Box<dyn Job>> {
        if !std::mem::replace(&mut self.has_dropped_leftovers, true)
            && let Some(job) = DropLeftovers::if_needed(synapse)
        {
            return Some(Box::new(job));
        }
        if std::mem::replace(&mut self.has_removed_orphans, true) {
            return None;
        }
        Some(Box::new(RemoveOrphans::if_needed()?))
    }

    fn bytes_to_go(&self) -> i64 {
        let waiting = self.plan.iter().flat_map(|plan| &plan.candidates);
        let begun = self.current.iter().flat_map(|current| &current.subject).map(|(candidate, _)| candidate);
        waiting.chain(begun).map(|candidate| candidate.gain).sum::<i64>() + self.bytes_left_out
    }

    /// Plans for the length of a batch.
    fn go_on_planning(&mut self, batch: &Batch, synapse: &Synapse) {
        let began = Instant::now();
        let mut planner = self.planner.take().unwrap_or_else(|| Planner::new(synapse, batch.request.commits));
        while let Some((table, item)) = planner.next_table() {
            if !batch.is_set_aside(&item) {
                batch.work_on(Some(item));
                planner.look_at(table, synapse);
                batch.work_on(None);
            }
            if began.elapsed() > batch.time {
                self.planner = Some(planner);
                return;
            }
        }
        let plan = self.plan.insert(planner.finish(synapse));
        if batch.request.runs_to_its_end && !batch.request.offline {
            plan.rebuild_early();
        }
    }

    fn begin_next_job(&mut self, batch: &Batch, synapse: &Synapse) -> Progress {
        if self.plan.is_none() {
            self.go_on_planning(batch, synapse);
        }
        let Some(plan) = &mut self.plan else {
            return progress("Measuring the tables and indexes.".into(), Next::More);
        };
        plan.candidates.retain(|candidate| !batch.is_set_aside(&candidate.part.item()));
        let Some(candidate) = plan.candidates.pop_front() else { return self.end_plan(batch) };
        if let Some(due) = back_off::next_try(&candidate.part).filter(|_| batch.request.by_worker()) {
            let Candidate { part, gain, .. } = candidate;
            // These were planned only because its moves would have bloated them.
            plan.candidates.retain(|later| later.part.table != part.table || later.gain > 0);
            if gain > 0 {
                self.bytes_left_out += gain;
                batch.report(reasons::tried_in_vain(&part.name, words::bytes(gain)).until(Some(due)));
            }
            return progress(String::new(), Next::More);
        }
        if candidate.gain > 0 && is_about_to_lose_rows(&candidate.part, batch, synapse) {
            let of_table = plan.candidates.iter().filter(|later| later.part.table == candidate.part.table);
            let gain = candidate.gain + of_table.map(|later| later.gain).sum::<i64>();
            self.bytes_left_out += gain;
            batch.report(
                reasons::rows_about_to_go(words::bytes(gain), &candidate.part.table_name).about(candidate.part.item()),
            );
            return progress(String::new(), Next::More);
        }
        if mover::is_purging(synapse) {
            batch.report(reasons::purge_under_way().until(Some(Timestamp::now() + RETRY_AFTER_PURGE)));
            return self.conclude(batch);
        }
        let part = candidate.part.clone();
        batch.work_on(Some(part.item()));
        let size_before = part.table_bytes();
        let may_rewrite = batch.request.offline && candidate.may_move && !self.avoids_rewrites;
        let job: Box<dyn Job> = match (may_rewrite.then(|| VacuumFull::of_table_with(&part)).flatten(), part.kind) {
            (Some(rewrite), _) => Box::new(rewrite),
            (None, Kind::Index) => Box::new(Rebuild::new(part, plan.least_gain, candidate.is_early)),
            (None, Kind::Heap | Kind::Toast) => Box::new(Shrink::new(part, candidate.may_move, plan.least_gain)),
        };
        let detail = describe(batch, job.as_ref());
        self.current = Some(Current::new(job, Some((candidate, size_before))));
        progress(detail, Next::More)
    }

    fn work(&mut self, current: Current, batch: &Batch, synapse: &Synapse) -> Progress {
        let Current { mut job, subject, mut has_tried } = current;
        batch.work_on(subject.as_ref().map(|(candidate, _)| candidate.part.item()));
        let step = job.step(&mut Context {
            synapse,
            batch,
            met_old_snapshot: &mut self.met_old_snapshot,
            lacks_slot: &mut self.lacks_slot,
        });
        let detail = describe(batch, job.as_ref());
        if let Ok(Step::Again(next)) = step {
            if let (Next::Supervise(_), false, Some((candidate, _))) = (next, has_tried, &subject) {
                has_tried = true;
                if batch.request.by_worker() {
                    back_off::count_try(&candidate.part);
                }
            }
            self.current = Some(Current { job, subject, has_tried });
            return progress(detail, next);
        }
        let was_whole_table = job.does_whole_table();
        // Stops its process, if it has one, before we ask for any lock.
        drop(job);
        if was_whole_table && let (Some(plan), Some((begun, _))) = (&mut self.plan, &subject) {
            match step {
                Ok(Step::LacksRoom(_)) => self.avoids_rewrites = true,
                _ => plan.candidates.retain(|candidate| candidate.part.table != begun.part.table),
            }
        }
        let Some((Candidate { part, gain, is_early, .. }, size_before)) = subject else {
            let (Err(outcome) | Ok(Step::LacksRoom(outcome))) = step else { return progress(detail, Next::More) };
            // Further work could pile up more of what was to be cleaned up.
            batch.report(outcome);
            return self.conclude(batch);
        };
        if has_tried {
            back_off::end_try(&part);
        }
        if part.kind == Kind::Index && !matches!(step, Ok(Step::Finished)) {
            self.has_dropped_leftovers = false;
        } else if let Ok(size) = transaction::catching(|| part.table_bytes()) {
            batch.count(|totals: &mut Totals| totals.bytes_given_back += size_before - size);
        }
        if is_early {
            // A failure is reported when the index comes up again, so that the table is not set aside before its vacuum.
            return progress(detail, Next::More);
        }
        if !matches!(step, Ok(Step::Finished)) {
            self.bytes_left_out += gain;
        }
        match step {
            Ok(Step::LacksRoom(shortage)) => self.no_room = Some(shortage),
            Ok(_) => {}
            Err(outcome) => batch.report(explained(outcome, &part)),
        }
        progress(detail, Next::More)
    }

    fn end_plan(&mut self, batch: &Batch) -> Progress {
        self.plans += 1;
        let before = std::mem::replace(&mut self.given_back_before_plan, bytes_given_back(batch));
        // The first try may also have failed only for want of a checkpoint.
        let may_succeed = self.plans == 1 || self.given_back_before_plan > before;
        if self.no_room.is_some() && may_succeed && self.plans < MAX_PLANS && space::ensure(0).is_ok() {
            (self.plan, self.no_room, self.bytes_left_out) = (None, None, 0);
            return progress("Trying again what lacked room.".into(), Next::More);
        }
        self.conclude(batch)
    }

    fn conclude(&mut self, batch: &Batch) -> Progress {
        if let Some(shortage) = self.no_room.take() {
            batch.report(shortage);
        }
        let is_done = !batch.is_hindered();
        let result = match bytes_given_back(batch) {
            bytes @ 1.. => format!("Gave {} back to the file system.", words::bytes(bytes)),
            _ if is_done && self.plan.iter().all(|plan| plan.kept.is_empty()) => NOTHING.into(),
            _ => String::new(),
        };
        if batch.request.by_worker() && bytes_given_back(batch) > 0 {
            report::log(&format!("reclaim: {result}"));
        }
        let notes = self.plan.as_ref().map(Plan::notes).unwrap_or_default();
        batch.count(|totals: &mut Totals| totals.has_notes |= !notes.is_empty());
        self.bytes_left_out += self.plan.iter().flat_map(|plan| &plan.kept).map(|kept| kept.bytes).sum::<i64>();
        Progress { remaining: is_done.then_some(0), ..progress(words::sentences([result, notes]), Next::Done) }
    }
}

/// Moving and indexing those rows would be in vain, and the table would have to be shrunk again. It is done all the
/// same on a nearly full disk, and in a call that names no other task.
fn is_about_to_lose_rows(part: &Part, batch: &Batch, synapse: &Synapse) -> bool {
    const LEAST_SHARE: f64 = 1.0 / 3.0;
    !(batch.request.is_only_task || batch.request.offline || space::must_reclaim_first())
        && contract::tasks().any(|task| task.share_about_to_go(synapse, &part.table_name) >= LEAST_SHARE)
}

/// Names the table, and gives the remedy for an error of the server's whose cause we know.
fn explained(outcome: Outcome, part: &Part) -> Outcome {
    let (item, table) = (part.item(), &part.qualified_table);
    let Some(error) = &outcome.error else { return outcome.about(item) };
    let (message, sqlstate) = (&error.message, error.sqlstate());
    let known = match error.code {
        Code::ERRCODE_UNIQUE_VIOLATION => reasons::duplicate_rows(table, message, sqlstate),
        Code::ERRCODE_INDEX_CORRUPTED => reasons::damaged_index(table, format!("{message} (SQLSTATE {sqlstate})")),
        _ => return outcome.blamed_on(item),
    };
    Outcome { error: outcome.error, ..known }.about(item)
}

fn bytes_given_back(batch: &Batch) -> i64 {
    batch.counts::<Totals>().bytes_given_back
}

fn describe(batch: &Batch, job: &dyn Job) -> String {
    let (given_back, to_go) = (bytes_given_back(batch), batch.counts::<Totals>().bytes_remaining.unwrap_or(0));
    if given_back <= 0 {
        return job.activity();
    }
    format!("Gave {} back so far, about {} to go. {}", words::bytes(given_back), words::bytes(to_go), job.activity())
}

fn progress(detail: String, next: Next) -> Progress {
    Progress { rows_removed: 0, remaining: (next == Next::Done).then_some(0), detail, next }
}
