//! The task: removes expired shapes, then brings each table of each managed publication in line with its shapes. A
//! batch alters at most one table, and a busy table is skipped.

use std::collections::VecDeque;
use std::time::Duration;

use super::publication::{self, Publication};
use super::store;
use super::summary::Summary;
use super::visit::{self, Visit, lock_and_reload};
use crate::contract::{Batch, Counted, Estimate, Next, Progress, Run};
use crate::outcome::{Item, Outcome, reasons};
use crate::pg::{Oid, Sql, Timestamp, server, transaction};
use crate::storage::space;
use crate::{settings, words};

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

impl Run for Reconcile {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let before = self.summary.rows_removed();
        let mut jobs = match self.jobs.take() {
            Some(jobs) => jobs,
            None => self.list_jobs(batch)?,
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
        let next = if jobs.is_empty() { Next::Done } else { Next::More };
        if jobs.is_empty() && self.summary.lingering > 0 {
            let tables = words::count(self.summary.lingering, "table");
            batch.report(reasons::lingering(tables).until(self.summary.first_linger_ends));
        }
        let remaining = jobs.is_empty().then_some(self.summary.remaining());
        self.jobs = Some(jobs);
        let detail = self.summary.describe(batch.request.is_dry_run(), batch.is_hindered());
        Ok(Progress { rows_removed: self.summary.rows_removed() - before, remaining, detail, next })
    }

    fn estimate(&self, _: &Counted) -> Estimate {
        Estimate::default()
    }
}

impl Reconcile {
    fn list_jobs(&mut self, batch: &Batch) -> Result<VecDeque<Job>, Outcome> {
        let (request, mut expiries, mut visits) = (batch.request, VecDeque::new(), VecDeque::new());
        for orphan in publication::orphans().iter().filter(|orphan| orphan.was_dropped && !request.is_dry_run()) {
            space::ensure(0)?;
            store::forget(orphan.id);
        }
        for publication in Publication::all() {
            if !server::has_rights_of(request.caller, publication.owner) {
                self.summary.lacking_rights.push(publication.quoted());
                continue;
            }
            if let Err(refusal) = publication.check_kind() {
                batch.report(refusal);
                continue;
            }
            if !request.is_dry_run() {
                publication::check_isolation()?;
                if !publication.is_oid_recorded && lock_and_reload(&publication).is_some() {
                    publication::record_oid(publication.id, publication.oid, &publication.name);
                    // A restore creates a publication first and adds its tables later: leave it time to.
                    if request.by_worker() {
                        let until = Timestamp::now() + settings::PUBLICATION_LINGER.duration();
                        batch.report(reasons::restored_publication(publication.quoted()).until(Some(until)));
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
    fn expire(&mut self, batch: &Batch, publication: Publication, jobs: &mut VecDeque<Job>) -> Result<bool, Outcome> {
        let due = store::count_expired(publication.id);
        if due == 0 || batch.request.is_dry_run() {
            self.summary.expired += due;
            return Ok(false);
        }
        space::ensure(0)?;
        let size = batch.size("expired shapes", 1000, 50_000);
        let remove = || lock_and_reload(&publication).map_or(0, |_| store::remove_expired(publication.id, size));
        // Expired shapes are ignored, so they can wait for the next run.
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
    ) -> Result<bool, Outcome> {
        let mut has_locked = false;
        let work = || visit::table(&publication, oid, batch.request.is_dry_run(), &mut has_locked);
        // The frame is for its lock_timeout.
        #[allow(clippy::disallowed_methods, reason = "it runs no statement")]
        let visit = transaction::attempt(|| Sql::as_role(batch.request.caller).in_frame(work));
        let name = || -> String { Sql::as_extension_owner().one("SELECT $1::regclass::text", &[&oid]) };
        match visit {
            Ok(Visit::Unchanged) => {}
            Ok(Visit::Lingers(until)) => {
                self.summary.lingering += 1;
                let first = self.summary.first_linger_ends.get_or_insert(until);
                *first = until.min(*first);
            }
            Ok(Visit::Dropped) => self.summary.dropped += 1,
            Ok(Visit::DroppedInUse(reason)) => {
                self.summary.dropped += 1;
                batch.report(reason);
            }
            Ok(Visit::Narrowed) => self.summary.narrowed += 1,
            Ok(Visit::Widened) => {
                self.summary.widened += 1;
                // Some of what it kept may be due to linger.
                if has_locked && self.summary.widened <= self.tables {
                    jobs.push_back(Job::Visit(publication, oid));
                }
            }
            Ok(Visit::Blocked(refusal)) => batch.report(refusal),
            Err(outcome) if outcome.is_contention() => {
                self.summary.busy += 1;
                let until = Timestamp::now() + RETRY_BUSY_TABLE;
                batch.report(reasons::published_table_busy(name(), publication.quoted()).until(Some(until)));
            }
            Err(outcome) if outcome.error.is_some() => batch.report(outcome.blamed_on(Item::Table(name()))),
            Err(outcome) => return Err(outcome),
        }
        Ok(has_locked)
    }
}
