//! The task: removes expired shapes, then brings each table of each managed publication in line with its shapes.
//! A batch alters at most one table, and a busy table is passed over.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::notes::Notes;
use super::plan::{Plan, Verdict};
use super::publication::{self, Publication};
use super::store;
use super::table::Table;
use crate::pg::publishing::locks::{self, Access};
use crate::pg::{Moment, Oid, Sql, hooks, server, transaction};
use crate::synapse::Refusal;
use crate::tasks::{Batch, Halt, Next, Progress, Task, space};
use crate::{settings, words};

const PATIENCE: Duration = Duration::from_millis(50);
const RETRY_BUSY_TABLE: Duration = Duration::from_secs(10);
const MOST_NAMED: usize = 5;

enum Job {
    Expire(Publication),
    Visit(Publication, Oid),
}

#[derive(Default)]
pub struct Reconcile {
    jobs: Option<VecDeque<Job>>,
    tables: i64,
    expired: i64,
    dropped: i64,
    narrowed: i64,
    widened: i64,
    lingering: i64,
    busy: Vec<String>,
    not_ours: Vec<String>,
    refusals: Vec<String>,
    failures: Vec<String>,
    come_back: Option<Moment>,
}

/// What came of visiting a table.
enum Visit {
    Left,
    Lingers(Moment),
    Dropped,
    Withdrawn(String),
    Narrowed,
    Widened,
    Blocked(Refusal),
}

impl Task for Reconcile {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Halt> {
        let before = self.expired + self.dropped;
        let mut jobs = match self.jobs.take() {
            Some(jobs) => jobs,
            None => self.survey(batch)?,
        };
        let mut size = None;
        for done in 0.. {
            if matches!(jobs.front(), Some(Job::Visit(..)))
                && done >= *size.get_or_insert_with(|| batch.size("tables", 50, 1000))
            {
                break;
            }
            let has_written = match jobs.pop_front() {
                None => true,
                Some(Job::Expire(publication)) => self.expire(batch, publication, &mut jobs)?,
                Some(Job::Visit(publication, table)) => self.visit(batch, publication, table, &mut jobs)?,
            };
            if has_written {
                size.inspect(|_| batch.used(done + 1));
                break;
            }
        }
        let next = if jobs.is_empty() { self.ending() } else { Next::More };
        let remaining = jobs.is_empty().then_some(self.lingering + self.busy.len() as i64);
        self.jobs = Some(jobs);
        let detail = self.describe(batch.request.is_dry_run());
        Ok(Progress { rows_removed: self.expired + self.dropped - before, remaining, detail, next })
    }
}

impl Reconcile {
    fn survey(&mut self, batch: &Batch) -> Result<VecDeque<Job>, Halt> {
        let (request, mut expiries, mut visits) = (batch.request, VecDeque::new(), VecDeque::new());
        for orphan in publication::orphans().iter().filter(|orphan| orphan.was_dropped && !request.is_dry_run()) {
            space::ensure(0)?;
            store::forget(orphan.id);
        }
        for publication in Publication::all() {
            if !server::has_rights_of(request.caller, publication.owner) {
                self.not_ours.push(publication.quoted());
                continue;
            }
            if let Err(refusal) = publication.check_kind() {
                self.refusals.push(refusal.sentence());
                continue;
            }
            if !request.is_dry_run() {
                publication::check_isolation()?;
                if !publication.is_bound && relock(&publication).is_some() {
                    publication.bind();
                    // A restore creates a publication first and adds its tables later: leave it time to.
                    if request.by_worker() {
                        self.come_back_at(Moment::now() + settings::PUBLICATION_LINGER.duration());
                        continue;
                    }
                }
            }
            visits.extend(store::tables(&publication).into_iter().map(|table| Job::Visit(publication.clone(), table)));
            expiries.push_back(Job::Expire(publication));
        }
        self.tables = visits.len() as i64;
        expiries.append(&mut visits);
        Ok(expiries)
    }

    /// Returns whether it wrote.
    fn expire(&mut self, batch: &Batch, publication: Publication, jobs: &mut VecDeque<Job>) -> Result<bool, Halt> {
        let due = store::count_expired(publication.id);
        if due == 0 || batch.request.is_dry_run() {
            self.expired += due;
            return Ok(false);
        }
        space::ensure(0)?;
        let size = batch.size("expired shapes", 1000, 50_000);
        let remove = || relock(&publication).map_or(0, |_| store::remove_expired(publication.id, size));
        // Expired shapes count for nothing, so they can wait for the next run.
        let removed = match transaction::catching(remove) {
            Err(error) if error.is_contention() => 0,
            other => other?,
        };
        batch.used(removed);
        self.expired += removed;
        if removed == size {
            jobs.push_front(Job::Expire(publication));
        }
        Ok(true)
    }

    /// Returns whether it took locks, which end only with the batch.
    fn visit(
        &mut self,
        batch: &Batch,
        publication: Publication,
        oid: Oid,
        jobs: &mut VecDeque<Job>,
    ) -> Result<bool, Halt> {
        let mut has_locked = false;
        let visit = transaction::attempt(|| {
            // For its lock_timeout.
            Sql::as_role(batch.request.caller).in_frame(|| {
                let table = Table::load(&publication, oid);
                let plan = table.as_ref().map(Plan::make);
                if batch.request.is_dry_run() {
                    return Ok(plan.map_or(Visit::Left, foresee));
                }
                if let Some(visit) = plan.and_then(|plan| without_writing(&publication, oid, plan)) {
                    return Ok(visit);
                }
                has_locked = true;
                relock(&publication).map_or(Ok(Visit::Left), |publication| act(&publication, oid))
            })
        });
        let name = || {
            let table: String = Sql::private().one("SELECT $1::regclass::text", &[&oid]);
            format!("{table} in {}", publication.quoted())
        };
        match visit {
            Ok(Visit::Left) => {}
            Ok(Visit::Lingers(until)) => {
                self.lingering += 1;
                self.come_back_at(until);
            }
            Ok(Visit::Dropped) => self.dropped += 1,
            Ok(Visit::Withdrawn(reason)) => {
                self.dropped += 1;
                self.refusals.push(reason);
            }
            Ok(Visit::Narrowed) => self.narrowed += 1,
            Ok(Visit::Widened) => {
                self.widened += 1;
                // Some of what it kept may be due to linger.
                if has_locked && self.widened <= self.tables {
                    jobs.push_back(Job::Visit(publication, oid));
                }
            }
            Ok(Visit::Blocked(refusal)) => self.refusals.push(refusal.sentence()),
            Err(Halt::Error(error)) if error.is_contention() => {
                self.busy.push(name());
                self.come_back_at(Moment::now() + RETRY_BUSY_TABLE);
            }
            Err(Halt::Error(error)) => self.failures.push(format!("Could not alter {}: {}.", name(), error.message)),
            Err(halt) => return Err(halt),
        }
        Ok(has_locked)
    }

    fn come_back_at(&mut self, moment: Moment) {
        self.come_back = Some(self.come_back.map_or(moment, |earlier| earlier.min(moment)));
    }

    fn ending(&self) -> Next {
        match self.come_back {
            _ if !self.failures.is_empty() => Next::Failed,
            Some(until) => Next::Waiting { until: Some(until) },
            None if !self.refusals.is_empty() => Next::Refused,
            None => Next::Done,
        }
    }

    fn describe(&self, is_dry_run: bool) -> String {
        let mut sentences = Vec::new();
        for (count, noun, done, to_do) in [
            (self.expired, "expired shape", "Removed", "Would remove"),
            (self.dropped, "table", "Stopped publishing", "Would stop publishing"),
            (self.narrowed, "table", "Narrowed", "Would narrow"),
            (self.widened, "table", "Widened", "Would widen"),
        ] {
            let verb = if is_dry_run { to_do } else { done };
            sentences.extend((count > 0).then(|| format!("{verb} {}.", words::count(count, noun))));
        }
        if self.lingering > 0 {
            let tables = words::count(self.lingering, "table");
            sentences.push(format!("{tables} will shrink or go after synapse_prune.publication_linger."));
        }
        let some = |names: &[String]| {
            let more = if names.len() > MOST_NAMED { " and more" } else { "" };
            names[..names.len().min(MOST_NAMED)].join(", ") + more
        };
        if !self.busy.is_empty() {
            sentences.push(format!("Passed over {}: in use by another transaction.", some(&self.busy)));
        }
        if !self.not_ours.is_empty() {
            sentences.push(format!("Left {} alone: the caller lacks the owner's rights.", some(&self.not_ours)));
        }
        sentences.extend(self.failures.iter().chain(&self.refusals).take(MOST_NAMED).cloned());
        if sentences.is_empty() {
            return match self.come_back {
                Some(_) => "A restored or renamed publication is left alone for synapse_prune.publication_linger.",
                None => "No managed publication has more than its shapes use.",
            }
            .into();
        }
        sentences.join(" ")
    }
}

/// Locks the registry, and returns the publication if it is still ours to alter on the same terms.
fn relock(seen: &Publication) -> Option<Publication> {
    locks::registry(seen.oid, Access::Shared, PATIENCE);
    Publication::find(seen.oid).filter(|now| (now.id, now.owner) == (seen.id, seen.owner) && now.check_kind().is_ok())
}

fn foresee(plan: Plan) -> Visit {
    match plan.verdict {
        Verdict::Settled => Visit::Left,
        Verdict::Widen { .. } => Visit::Widened,
        Verdict::Shrink { to: Some(_) } => Visit::Narrowed,
        Verdict::Withdraw if plan.is_used => Visit::Withdrawn(plan.reasons.join(" ")),
        Verdict::Shrink { to: None } | Verdict::Withdraw => Visit::Dropped,
        Verdict::Blocked(refusal) => Visit::Blocked(refusal),
    }
}

/// `None` if there is something to write.
fn without_writing(publication: &Publication, table: Oid, plan: Plan) -> Option<Visit> {
    let has_stale_gap = || Notes { publication: publication.id, table }.gap_closed_at().is_some();
    match plan.verdict {
        Verdict::Shrink { .. } => plan.shrinks_at().filter(|at| *at > Moment::now()).map(Visit::Lingers),
        Verdict::Settled if !plan.is_used && has_stale_gap() => None,
        Verdict::Settled | Verdict::Blocked(_) if plan.lingering.is_none() => Some(foresee(plan)),
        _ => None,
    }
}

/// Decides again with adds locked out, and carries that out.
fn act(publication: &Publication, oid: Oid) -> Result<Visit, Halt> {
    let notes = Notes { publication: publication.id, table: oid };
    if hooks::guard("membership_lock") {
        locks::membership(publication.oid, oid, Access::Exclusive, PATIENCE);
    }
    let Some(table) = Table::load(publication, oid) else {
        store::mark_lost(publication.id, oid);
        notes.forget();
        return Ok(Visit::Left);
    };
    let plan = Plan::make(&table);
    match plan.verdict {
        Verdict::Settled | Verdict::Blocked(_) => {
            notes.settle(plan.is_used);
            return Ok(foresee(plan));
        }
        Verdict::Shrink { .. } => {
            space::ensure(0)?;
            let now = Moment::now();
            let due = plan.shrinks_at().unwrap_or_else(|| {
                notes.start_linger(now, !plan.is_used);
                now + settings::PUBLICATION_LINGER.duration()
            });
            if due > now {
                return Ok(Visit::Lingers(due));
            }
        }
        // A repair is small, and too urgent to wait for free space.
        Verdict::Widen { .. } | Verdict::Withdraw => {}
    }
    locks::definition(publication.oid, PATIENCE);
    let Some(table) = table.pin(PATIENCE) else { return Ok(Visit::Left) };
    // The table or the publication may have been altered before we had these locks.
    let plan = Plan::make(&table);
    Sql::private().with_lock_timeout(Duration::ZERO).in_frame(|| hooks::pause("before_alter_publication"));
    match &plan.verdict {
        Verdict::Settled | Verdict::Blocked(_) => {}
        Verdict::Shrink { .. } if plan.shrinks_at().is_none_or(|due| due > Moment::now()) => {
            return Ok(Visit::Lingers(Moment::now()));
        }
        Verdict::Shrink { to } => table.publish(true, to.as_ref()),
        Verdict::Withdraw => table.publish(true, None),
        Verdict::Widen { to, has_gap } => {
            table.raise_barrier(Instant::now() + PATIENCE);
            table.publish(plan.published.is_some(), Some(to));
            if *has_gap {
                notes.close_gap();
            }
        }
    }
    notes.settle(plan.is_used);
    Ok(foresee(plan))
}
