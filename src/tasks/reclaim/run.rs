//! One run of the task: plans, works through the jobs, and says what came of them.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::job::{Context, Job};
use super::mover;
use super::parts::{Kind, Part};
use super::plan::{Item, Plan};
use super::rebuild::{DropLeftovers, Rebuild};
use super::shrink::Shrink;
use crate::outcome::{Outcome, reasons};
use crate::pg::transaction::{self, Commits};
use crate::pg::{Moment, report};
use crate::synapse::Synapse;
use crate::tasks::{Batch, Mode, Next, Progress, Task, space};
use crate::words;

const GIVEN_BACK: &str = "bytes given back";
const RETRY_AFTER_PURGE: Duration = Duration::from_secs(60);
/// Plans in one run. A further one is made when a job lacked room and others have made some.
const MAX_LAPS: u32 = 8;
const NOTHING: &str = "No table or index would shrink by enough to be worth it.";

#[derive(Default)]
pub struct Reclaim {
    plan: Option<Plan>,
    /// `None` while the plan is being made.
    queue: Option<VecDeque<Item>>,
    current: Option<Current>,
    has_tidied: bool,
    held_back: bool,
    laps: u32,
    given_back_before_lap: i64,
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
            let detail = if request.mode == Mode::StandDown { String::new() } else { forecast(synapse) };
            return Ok(progress(detail, Next::Done));
        }
        if self.current.is_none() && !std::mem::replace(&mut self.has_tidied, true) && DropLeftovers::is_needed() {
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
        let Some(item) = queue.pop_front() else { return self.end_lap(batch) };
        if mover::is_purging(synapse) {
            batch.report(reasons::purge_under_way().until(Some(Moment::now() + RETRY_AFTER_PURGE)));
            return Ok(self.conclude(batch));
        }
        let subject = Some((item.part.clone(), item.part.table_bytes()));
        let job: Box<dyn Job> = match item.part.kind {
            Kind::Index => Box::new(Rebuild::new(item.part)),
            Kind::Heap | Kind::Toast => Box::new(Shrink::new(item.part, item.may_move)),
        };
        let detail = job.activity();
        self.current = Some(Current { job, subject });
        Ok(progress(detail, Next::More))
    }
}

impl Reclaim {
    /// Plans for the length of a batch. `None` if that was not enough.
    fn queue(&mut self, batch: &Batch, synapse: &Synapse) -> Option<&mut VecDeque<Item>> {
        if self.queue.is_none() {
            let (began, plan) =
                (Instant::now(), self.plan.get_or_insert_with(|| Plan::new(synapse, batch.request.commits)));
            while plan.advance(synapse) {
                if began.elapsed() > batch.time {
                    return None;
                }
            }
            self.queue = Some(plan.take_items());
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
        let turn = job.step(&mut context);
        let detail = [given_back(batch), Some(job.activity())].into_iter().flatten().collect::<Vec<_>>().join(" ");
        if let Ok(Some(next)) = turn {
            self.current = Some(Current { job, subject });
            return progress(detail, next);
        }
        // Stops its process, if it has one, before we ask for any lock.
        drop(job);
        if let Some((part, before)) = &subject {
            if turn.is_err() && part.kind == Kind::Index {
                self.has_tidied = false;
            } else if let Ok(after) = transaction::catching(|| part.table_bytes()) {
                batch.count(GIVEN_BACK, before - after);
            }
        }
        match turn {
            Ok(_) => {}
            Err(outcome) if subject.is_some() && ["no_room", "low_disk_space"].contains(&outcome.reason) => {
                self.no_room = Some(outcome);
            }
            Err(outcome) => {
                batch.report(outcome);
                // Whatever stopped this job would stop the table's others. Without tidying, leftovers would pile up.
                let queue = self.queue.get_or_insert_default();
                queue.retain(|item| subject.as_ref().is_some_and(|(part, _)| part.table != item.part.table));
            }
        }
        progress(detail, Next::More)
    }

    fn end_lap(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        self.laps += 1;
        let before = std::mem::replace(&mut self.given_back_before_lap, batch.total(GIVEN_BACK));
        // The first try may also have failed only for want of a checkpoint.
        let has_hope = self.laps == 1 || self.given_back_before_lap > before;
        if self.no_room.is_some() && has_hope && self.laps < MAX_LAPS && space::ensure(0).is_ok() {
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

/// All that can be done inside the caller's transaction.
fn forecast(synapse: &Synapse) -> String {
    let mut plan = Plan::new(synapse, Commits::Caller);
    while plan.advance(synapse) {}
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
