//! Starts a worker for each database whose round is due, and backs off from one that keeps dying.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::pg::bgworker::{self, Child, ChildState};
use crate::pg::shared_status::{self, Entry, Phase};
use crate::pg::transaction::Commits;
use crate::pg::{Oid, Timestamp, report, server};
use crate::{settings, words};

const TICK: Duration = Duration::from_secs(1);
/// Workers start one after another, unless one runs longer than this.
const HEAD_START: Duration = Duration::from_secs(5);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(600);

#[derive(Default)]
struct Database {
    worker: Option<(Child, Instant)>,
    failures: u32,
}

pub fn main(no_database: Oid) {
    bgworker::connect(no_database);
    let mut known: HashMap<Oid, Database> = HashMap::new();
    // The workers of an earlier launcher may have died unseen.
    shared_status::keep_only(&[]);
    loop {
        let reloaded = bgworker::reload_settings();
        let mut wanted = Commits::Worker.transaction(bgworker::databases);
        wanted.retain(|(_, name)| settings::worker_runs_in(name));
        let ids: Vec<_> = wanted.iter().map(|(id, _)| *id).collect();
        shared_status::keep_only(&ids);
        known.retain(|id, _| ids.contains(id));
        for (id, name) in &wanted {
            known.entry(*id).or_default().reap(*id, name);
            if reloaded {
                shared_status::update(*id, |entry| entry.next_round = Timestamp::default());
            }
        }

        let one_is_fresh = known.values().filter_map(|db| db.worker.as_ref()).any(|(_, at)| at.elapsed() < HEAD_START);
        let most_overdue = wanted
            .iter()
            .filter(|(id, _)| !one_is_fresh && known[id].worker.is_none())
            .filter_map(|(id, name)| Some((next_start(shared_status::read(*id)?), *id, name)))
            .min_by_key(|(due, ..)| *due);
        match most_overdue {
            Some((due, id, name)) if due <= Timestamp::now() => {
                known.entry(id).or_default().start(id, name);
                server::check_for_interrupts();
            }
            Some((due, ..)) => server::nap(due.since(Timestamp::now()).min(TICK)),
            None => server::nap(TICK),
        }
    }
}

fn next_start(entry: Entry) -> Timestamp {
    entry.next_upkeep.map_or(entry.next_round, |upkeep| upkeep.min(entry.next_round))
}

impl Database {
    fn start(&mut self, id: Oid, name: &str) {
        let (now, interval) = (Timestamp::now(), settings::INTERVAL.duration());
        shared_status::update(id, |entry| {
            (entry.phase, entry.next_upkeep, entry.is_round) = (Phase::Working, None, entry.next_round <= now);
            if entry.is_round {
                entry.next_round = now + interval;
            }
        });
        self.worker = Child::start(bgworker::describe("synapse_prune worker", "synapse_prune_worker", id))
            .map(|child| (child, Instant::now()));
        if self.worker.is_none() {
            let wait = words::duration(self.back_off(id, Phase::NoSlot));
            report::warn(
                format!("synapse_prune: no background worker slot is free for database \"{name}\"; next try in {wait}"),
                "Raise max_worker_processes and restart PostgreSQL.",
            );
        }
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
