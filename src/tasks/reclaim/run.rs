//! One run of the task: plans, works through the jobs, and says what came of them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::job::{Context, Job, Step};
use super::mover;
use super::parts::{Kind, Part};
use super::plan::{Candidate, Plan};
use super::rebuild::{DropLeftovers, Rebuild};
use super::shrink::Shrink;
use crate::outcome::{Outcome, reasons};
use crate::pg::report::Code;
use crate::pg::transaction::{self, Commits};
use crate::pg::{Moment, report};
use crate::synapse::Synapse;
use crate::tasks::{Batch, Mode, Next, Progress, Task, space};
use crate::words;

const GIVEN_BACK: &str = "bytes given back";
const RETRY_AFTER_PURGE: Duration = Duration::from_secs(60);
/// Plans in one run. A further one is made when a job lacked room and others have made some.
const MAX_PLANS: u32 = 8;
const NOTHING: &str = "No table or index would shrink by enough to be worth it.";

#[derive(Default)]
pub struct Reclaim {
    plan: Option<Plan>,
    /// `None` while the plan is being made.
    queue: Option<VecDeque<Candidate>>,
    current: Option<Current>,
    has_dropped_leftovers: bool,
    held_back: bool,
    plans: u32,
    given_back_before_plan: i64,
    /// Not reported until the end, since another job may yet make room.
    no_room: Option<Outcome>,
}

struct Current {
    job: Box<dyn Job>,
    /// What it works on, and the size of that table when it began.
    subject: Option<(Part, i64)>,
}

impl Task for Reclaim {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let (synapse, request) = (batch.synapse()?, batch.request);
        if request.commits == Commits::Caller {
            let detail = if request.mode == Mode::StandDown { String::new() } else { forecast(batch, synapse) };
            return Ok(progress(detail, Next::Done));
        }
        if self.current.is_none()
            && !std::mem::replace(&mut self.has_dropped_leftovers, true)
            && DropLeftovers::is_needed()
        {
            self.current = Some(Current { job: Box::new(DropLeftovers::default()), subject: None });
        }
        if self.current.is_some() {
            return Ok(self.work(batch, synapse));
        }
        if request.mode != Mode::Prune {
            return Ok(progress(String::new(), Next::Done));
        }
        let Some(queue) = self.queue(batch, synapse) else {
            return Ok(progress("Measuring the tables and indexes.".into(), Next::More));
        };
        queue.retain(|candidate| !batch.is_set_aside(&candidate.part.item()));
        let Some(Candidate { part, may_move, .. }) = queue.pop_front() else { return self.end_plan(batch) };
        if mover::is_purging(synapse) {
            batch.report(reasons::purge_under_way().until(Some(Moment::now() + RETRY_AFTER_PURGE)));
            return Ok(self.conclude(batch));
        }
        batch.work_on(Some(part.item()));
        let subject = Some((part.clone(), part.table_bytes()));
        let job: Box<dyn Job> = match part.kind {
            Kind::Index => Box::new(Rebuild::new(part)),
            Kind::Heap | Kind::Toast => Box::new(Shrink::new(part, may_move)),
        };
        let detail = job.activity();
        self.current = Some(Current { job, subject });
        Ok(progress(detail, Next::More))
    }
}

impl Reclaim {
    /// Plans for the length of a batch. `None` if that was not enough.
    fn queue(&mut self, batch: &Batch, synapse: &Synapse) -> Option<&mut VecDeque<Candidate>> {
        if self.queue.is_none() {
            let (began, plan) =
                (Instant::now(), self.plan.get_or_insert_with(|| Plan::new(synapse, batch.request.commits)));
            while plan.advance(batch, synapse) {
                if began.elapsed() > batch.time {
                    return None;
                }
            }
            self.queue = Some(plan.take_candidates());
        }
        self.queue.as_mut()
    }

    fn work(&mut self, batch: &Batch, synapse: &Synapse) -> Progress {
        let Current { mut job, subject } = self.current.take().expect("checked by the caller");
        let mut context = Context {
            synapse,
            by_worker: batch.request.by_worker(),
            is_brief: batch.is_brief,
            batch_time: batch.time,
            held_back: &mut self.held_back,
        };
        batch.work_on(subject.as_ref().map(|(part, _)| part.item()));
        let step = job.step(&mut context);
        let detail = words::sentences([given_back(batch).unwrap_or_default(), job.activity()]);
        if let Ok(Step::Again(next)) = step {
            self.current = Some(Current { job, subject });
            return progress(detail, next);
        }
        // Stops its process, if it has one, before we ask for any lock.
        drop(job);
        let Some((part, size_before)) = subject else {
            if let Err(outcome) | Ok(Step::LacksRoom(outcome)) = step {
                batch.report(outcome);
                // Further rebuilds could pile up more leftovers.
                self.queue = Some(VecDeque::new());
            }
            return progress(detail, Next::More);
        };
        if part.kind == Kind::Index && !matches!(step, Ok(Step::Finished)) {
            self.has_dropped_leftovers = false;
        } else if let Ok(size) = transaction::catching(|| part.table_bytes()) {
            batch.count(GIVEN_BACK, size_before - size);
        }
        match step {
            Ok(Step::LacksRoom(shortage)) => self.no_room = Some(shortage),
            Ok(_) => {}
            Err(outcome) => batch.report(explained(outcome, &part)),
        }
        progress(detail, Next::More)
    }

    fn end_plan(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        self.plans += 1;
        let before = std::mem::replace(&mut self.given_back_before_plan, batch.total(GIVEN_BACK));
        // The first try may also have failed only for want of a checkpoint.
        let has_hope = self.plans == 1 || self.given_back_before_plan > before;
        if self.no_room.is_some() && has_hope && self.plans < MAX_PLANS && space::ensure(0).is_ok() {
            (self.plan, self.queue, self.no_room) = (None, None, None);
            return Ok(progress("Trying again what lacked room.".into(), Next::More));
        }
        Ok(self.conclude(batch))
    }

    fn conclude(&mut self, batch: &Batch) -> Progress {
        self.no_room.take().into_iter().for_each(|outcome| batch.report(outcome));
        let is_done = !batch.is_hindered();
        let result = given_back(batch);
        if let Some(result) = result.as_ref().filter(|_| batch.request.by_worker()) {
            report::log(&format!("reclaim: {result}"));
        }
        let result = result.or_else(|| is_done.then(|| NOTHING.into()));
        let notes = self.plan.iter().flat_map(|plan| &plan.notes);
        Progress {
            remaining: is_done.then_some(0),
            ..progress(words::sentences(result.iter().chain(notes)), Next::Done)
        }
    }
}

/// Names the table, and gives the remedy for an error of the server's whose cause we know.
fn explained(outcome: Outcome, part: &Part) -> Outcome {
    let (item, table) = (part.item(), &part.qualified_table);
    let Some(error) = &outcome.error else { return outcome.about(item) };
    let (message, sqlstate) = (&error.message, error.sqlstate());
    let known = match error.code {
        Code::ERRCODE_UNIQUE_VIOLATION => reasons::duplicate_rows(table, message, sqlstate),
        Code::ERRCODE_CHECK_VIOLATION | Code::ERRCODE_NOT_NULL_VIOLATION => {
            reasons::row_breaks_constraint(table, message, sqlstate)
        }
        Code::ERRCODE_INDEX_CORRUPTED => reasons::damaged_index(table, format!("{message} (SQLSTATE {sqlstate})")),
        _ => return outcome.blamed_on(item),
    };
    Outcome { error: outcome.error, ..known }.about(item)
}

/// All that can be done inside the caller's transaction.
fn forecast(batch: &Batch, synapse: &Synapse) -> String {
    let mut plan = Plan::new(synapse, Commits::Caller);
    while plan.advance(batch, synapse) {}
    let verdict = match plan.bytes {
        0 => format!("{NOTHING} Giving space back is for prune_all() and the worker: prune_now() cannot."),
        bytes => format!(
            "CALL prune_all() would give about {} back to the file system. prune_now() cannot, \
             because vacuum does not run inside a transaction.",
            words::bytes(bytes)
        ),
    };
    words::sentences([&verdict].into_iter().chain(&plan.notes))
}

fn given_back(batch: &Batch) -> Option<String> {
    let bytes = batch.total(GIVEN_BACK);
    (bytes > 0).then(|| format!("Gave {} back to the file system.", words::bytes(bytes)))
}

fn progress(detail: String, next: Next) -> Progress {
    Progress { rows_removed: 0, remaining: (next == Next::Done).then_some(0), detail, next }
}
