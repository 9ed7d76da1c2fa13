//! The task: removes expired shapes, then brings each table of each managed publication in line with its shapes.
//! A batch alters at most one table, and a busy table is passed over.

use std::collections::VecDeque;
use std::time::Duration;

use super::publication::{self, Publication};
use super::store;
use super::summary::Summary;
use super::visit::{self, Visit, relock};
use crate::pg::{Moment, Oid, Sql, server, transaction};
use crate::settings;
use crate::tasks::{Batch, Halt, Next, Progress, Task, space};

const RETRY_BUSY_TABLE: Duration = Duration::from_secs(10);

enum Job {
    Expire(Publication),
    Visit(Publication, Oid),
}

#[derive(Default)]
pub struct Reconcile {
    jobs: Option<VecDeque<Job>>,
    tables: i64,
    summary: Summary,
}

impl Task for Reconcile {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Halt> {
        let before = self.summary.rows_removed();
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
        let next = if jobs.is_empty() { self.summary.ending() } else { Next::More };
        let remaining = jobs.is_empty().then_some(self.summary.remaining());
        self.jobs = Some(jobs);
        let detail = self.summary.describe(batch.request.is_dry_run());
        Ok(Progress { rows_removed: self.summary.rows_removed() - before, remaining, detail, next })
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
                self.summary.not_ours.push(publication.quoted());
                continue;
            }
            if let Err(refusal) = publication.check_kind() {
                self.summary.refusals.push(refusal.sentence());
                continue;
            }
            if !request.is_dry_run() {
                publication::check_isolation()?;
                if !publication.is_bound && relock(&publication).is_some() {
                    publication.bind();
                    // A restore creates a publication first and adds its tables later: leave it time to.
                    if request.by_worker() {
                        self.summary.come_back_at(Moment::now() + settings::PUBLICATION_LINGER.duration());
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
            self.summary.expired += due;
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
        self.summary.expired += removed;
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
        let work = || visit::table(&publication, oid, batch.request.is_dry_run(), &mut has_locked);
        // The frame is for its lock_timeout.
        let visit = transaction::attempt(|| Sql::as_role(batch.request.caller).in_frame(work));
        let name = || {
            let table: String = Sql::private().one("SELECT $1::regclass::text", &[&oid]);
            format!("{table} in {}", publication.quoted())
        };
        match visit {
            Ok(Visit::Left) => {}
            Ok(Visit::Lingers(until)) => {
                self.summary.lingering += 1;
                self.summary.come_back_at(until);
            }
            Ok(Visit::Dropped) => self.summary.dropped += 1,
            Ok(Visit::Withdrawn(reason)) => {
                self.summary.dropped += 1;
                self.summary.refusals.push(reason);
            }
            Ok(Visit::Narrowed) => self.summary.narrowed += 1,
            Ok(Visit::Widened) => {
                self.summary.widened += 1;
                // Some of what it kept may be due to linger.
                if has_locked && self.summary.widened <= self.tables {
                    jobs.push_back(Job::Visit(publication, oid));
                }
            }
            Ok(Visit::Blocked(refusal)) => self.summary.refusals.push(refusal.sentence()),
            Err(Halt::Error(error)) if error.is_contention() => {
                self.summary.busy.push(name());
                self.summary.come_back_at(Moment::now() + RETRY_BUSY_TABLE);
            }
            Err(Halt::Error(error)) => {
                self.summary.failures.push(format!("Could not alter {}: {}.", name(), error.message))
            }
            Err(halt) => return Err(halt),
        }
        Ok(has_locked)
    }
}
