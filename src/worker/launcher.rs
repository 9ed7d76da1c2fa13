//! Starts a worker for each database whose round is due, and backs off from one that keeps dying.
//!
//! Where it has the last slot of `max_worker_processes`, it does the round itself, and also the vacuums of a SQL call.
//! A process can connect only once, so to go to a database it exits, and the postmaster starts it again there. It then
//! stays until that database is wanted, or another is due.

use std::collections::HashMap;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use super::round;
use crate::outcome::reasons;
use crate::pg::bgworker::{self, Child, ChildState};
use crate::pg::lock::Lock;
use crate::pg::maintenance::utility_worker;
use crate::pg::shared_status::{self, Entry, Phase};
use crate::pg::transaction::Commits;
use crate::pg::{Oid, Sql, Timestamp, report, server};
use crate::{settings, words};

const TICK: Duration = Duration::from_secs(1);
/// Workers start one after another, unless one runs longer than this.
const HEAD_START: Duration = Duration::from_secs(5);
const REST_AFTER_FAILURE: Duration = Duration::from_secs(5);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(600);

#[derive(Default)]
struct Database {
    worker: Option<(Child, Instant)>,
    failures: u32,
}

pub fn main(_: Oid) {
    let shared = shared_status::attach();
    shared.is_registered.store(true, SeqCst);
    let has_failed = shared.pid.swap(server::process_id(), SeqCst) != 0;
    bgworker::connect(shared.next_database.swap(0, SeqCst).into());
    if has_failed {
        // Its workers may have died unseen.
        shared_status::keep_only(&[]);
        server::sleep(REST_AFTER_FAILURE);
    }
    let settings_at_start = database_settings();
    let mut known: HashMap<Oid, Database> = HashMap::new();
    loop {
        if server::database() != Oid::INVALID && !Lock::database().is_free() {
            start_again_in(Oid::INVALID);
        }
        match utility_worker::requested_database() {
            Some(database) if database == server::database() => utility_worker::run_request(),
            Some(database) => start_again_in(database),
            None => {}
        }

        let wanted = refresh(&mut known);
        let workers: Vec<_> = known.values().filter_map(|db| db.worker.as_ref()).map(|(_, since)| *since).collect();
        let one_is_fresh = workers.iter().any(|since| since.elapsed() < HEAD_START);
        let most_overdue = wanted
            .iter()
            .filter(|(id, _)| !one_is_fresh && known[id].worker.is_none())
            .filter_map(|(id, name)| Some((shared_status::read(*id)?.next_round, *id, name)))
            .min_by_key(|(due, id, _)| (*due, *id != server::database()));
        match most_overdue {
            Some((due, id, name)) if due <= Timestamp::now() => {
                let (database, before) = (known.entry(id).or_default(), shared_status::read(id).unwrap_or_default());
                if !database.start(id) {
                    if workers.is_empty() {
                        work_alone(before, &settings_at_start);
                    } else {
                        database.wait_for_slot(id, name);
                    }
                }
                server::check_for_interrupts();
            }
            Some((due, ..)) => server::nap(due.since(Timestamp::now()).min(TICK)),
            None => server::nap(TICK),
        }
    }
}

/// Takes up a reload and the workers that have ended. Returns the databases to serve, with their names.
fn refresh(known: &mut HashMap<Oid, Database>) -> Vec<(Oid, String)> {
    let reloaded = bgworker::reload_settings();
    let mut wanted = Commits::Worker.transaction(bgworker::databases);
    wanted.retain(|(_, name)| settings::worker_runs_in(name));
    let ids: Vec<_> = wanted.iter().map(|(id, _)| *id).collect();
    shared_status::keep_only(&ids);
    known.retain(|id, _| ids.contains(id));
    for (id, name) in &wanted {
        known.entry(*id).or_default().reap(*id, name);
        shared_status::update(*id, |entry| {
            if reloaded && entry.phase != Phase::NotInstalled {
                entry.next_round = Timestamp::default();
            }
        });
    }
    wanted
}

/// Does the round that no worker could be started for. `before` is the database's entry from before that attempt.
fn work_alone(before: Entry, settings_at_start: &Option<String>) {
    let id = before.database;
    // CREATE EXTENSION asks for a round, so it is not worth a restart to look again.
    if before.phase == Phase::NotInstalled && before.next_round != Timestamp::default() {
        return shared_status::update(id, |entry| entry.phase = Phase::NotInstalled);
    }
    if id != server::database() || database_settings() != *settings_at_start {
        shared_status::update(id, |entry| *entry = before);
        start_again_in(id);
    }
    round::run();
}

/// What ALTER DATABASE and ALTER ROLE have set, which a process reads only as it connects.
fn database_settings() -> Option<String> {
    let query = "SELECT string_agg(concat(setdatabase, setrole, setconfig), '' ORDER BY setdatabase, setrole)
                 FROM pg_db_role_setting WHERE setdatabase IN (0, $1)";
    let database = Some(server::database()).filter(|id| *id != Oid::INVALID)?;
    Commits::Worker.transaction(|| Sql::as_superuser().one(query, &[&database]))
}

fn start_again_in(database: Oid) -> ! {
    report::log(
        "no other worker slot is free, so the launcher restarts to change database; its exit code 1 is no error",
    );
    let shared = shared_status::attach();
    shared.next_database.store(database.into(), SeqCst);
    shared.pid.store(0, SeqCst);
    bgworker::exit_to_restart()
}

impl Database {
    /// Returns false if no slot is free.
    fn start(&mut self, id: Oid) -> bool {
        let (now, interval) = (Timestamp::now(), settings::INTERVAL.duration());
        shared_status::update(id, |entry| {
            (entry.phase, entry.next_round) = (Phase::Working, now + interval);
        });
        self.worker = Child::start(bgworker::describe("synapse_prune worker", "synapse_prune_worker", id))
            .map(|child| (child, Instant::now()));
        self.worker.is_some()
    }

    fn wait_for_slot(&mut self, id: Oid, name: &str) {
        let wait = words::duration(self.back_off(id, Phase::NoSlot));
        report::warn(
            format!("synapse_prune: no background worker slot is free for database \"{name}\"; next try in {wait}"),
            reasons::no_worker_slot(bgworker::slots() + 1).remedy,
        );
    }

    fn reap(&mut self, id: Oid, name: &str) {
        if self.worker.take_if(|(child, _)| matches!(child.state(), ChildState::Stopped)).is_none() {
            return;
        }
        if shared_status::read(id).is_some_and(|entry| entry.phase == Phase::Working) {
            let wait = words::duration(self.back_off(id, Phase::Crashed));
            report::log(&format!("the worker for database \"{name}\" ended early; next try in {wait}"));
        } else {
            self.failures = 0;
        }
    }

    fn back_off(&mut self, id: Oid, phase: Phase) -> Duration {
        let wait = Duration::from_secs(1 << self.failures.min(16)).min(LONGEST_BACK_OFF);
        self.failures = self.failures.saturating_add(1);
        let next_round = Timestamp::now() + wait;
        shared_status::update(id, |entry| (entry.phase, entry.next_round) = (phase, next_round));
        wait
    }
}
