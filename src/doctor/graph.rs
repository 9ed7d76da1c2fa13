//! Findings from the rows of the state tables.

use std::time::Duration;

use super::{catching, cycles};
use crate::outcome::{Finding, Severity};
use crate::pg::Timestamp;
use crate::synapse::faults::{self, Fault};
use crate::synapse::groups::REFERENCES;
use crate::synapse::inventory::EVENTS;
use crate::synapse::{Synapse, preconditions};
use crate::words;

/// What is read unless the caller asks for everything.
const NEWEST_IDS: i64 = 500_000;
const MOST_ROOMS: i64 = 5000;
/// Synapse deletes a marked group after ten minutes, and no persist takes this long.
const OVERDUE: Duration = Duration::from_secs(3600);

const RESTORE: &str = "Try SELECT prune_undo('-infinity'). Failing that, restore a backup, \
                       or purge the room with Synapse's admin API and join it again.";

/// One kind of faulty group, and what to say of it.
struct Check {
    name: &'static str,
    severity: Severity,
    what: &'static str,
    hint: &'static str,
    /// How many there are from an id up, and one of them.
    count: fn(&Synapse, i64) -> (i64, Option<i64>),
}

const CHECKS: [Check; 5] = [
    Check {
        name: "missing_groups",
        severity: Severity::Error,
        what: "State groups that an event uses, but that do not exist",
        hint: RESTORE,
        count: faults::count_missing_groups,
    },
    Check {
        name: "dangling_edges",
        severity: Severity::Error,
        what: "State groups whose parent does not exist",
        hint: RESTORE,
        count: |synapse, lowest| faults::count(synapse, Fault::DanglingEdge, lowest),
    },
    Check {
        name: "duplicate_edges",
        severity: Severity::Error,
        what: "State groups with more than one edge",
        hint: "Look at them in state_group_edges. If the rows are the same, delete all but one and REINDEX the table; \
               if not, restore a backup or purge the room.",
        count: |synapse, lowest| faults::count(synapse, Fault::DuplicateEdge, lowest),
    },
    Check {
        name: "cycles",
        severity: Severity::Error,
        what: "Cycles, in which a state group is its own ancestor",
        hint: "Synapse never finishes reading such a group. Restore a backup, or purge the room with Synapse's admin API.",
        count: cycles::count,
    },
    Check {
        name: "orphaned_references",
        severity: Severity::Warning,
        what: "State groups with references from events that are gone",
        hint: "They only cost space. With Synapse stopped and a backup made: DELETE FROM $references r \
               WHERE NOT EXISTS (SELECT FROM $events e WHERE e.event_id = r.event_id).",
        count: |synapse, lowest| faults::count(synapse, Fault::OrphanedReference, lowest),
    },
];

pub fn examine(synapse: &Synapse, thorough: bool) -> Vec<Finding> {
    if preconditions::check_schema(synapse).is_err() {
        let hint = "Mend what the other findings say of Synapse's schema, and try again.";
        return vec![Finding::warning("state", "The rows of the state tables were not looked at.", hint)];
    }
    let lowest = if thorough { None } else { faults::nth_newest_group(synapse, NEWEST_IDS) };
    let mut findings = Vec::new();
    // That one joins two whole tables of the main store, which is too much to ask over a link.
    for check in CHECKS.iter().filter(|check| !(synapse.is_split() && check.name == "orphaned_references")) {
        findings.extend(catching(check.name, || [check.examine(synapse, lowest)]));
    }
    findings.extend(catching("damaged_indexes", || [damaged_indexes(synapse, lowest, thorough)]));
    findings.extend(catching("contents", || [contents(synapse)]));
    findings.extend(catching("damaged_rooms", || [damaged_rooms(synapse, thorough)]));
    findings.extend(catching("synapse_cleanup", || [stalled_deleter(synapse)]));
    findings.extend(catching("stale_persisting", || [stale_persisting(synapse)]));
    findings
}

fn damaged_indexes(synapse: &Synapse, lowest: Option<i64>, thorough: bool) -> Finding {
    let name = "damaged_indexes";
    match synapse.damaged_index(lowest.unwrap_or(i64::MIN), thorough) {
        Some(damage) => Finding::refused(name, damage),
        None if thorough && synapse.is_split() => Finding::ok(
            name,
            "The indexes of the state tables match them. That in the main database was not looked at.",
        ),
        None if thorough => Finding::ok(name, "The indexes by which state groups are read match their tables."),
        None => Finding::ok(
            name,
            "Where two indexes serve state groups, they agree. \
             Only prune_check(thorough => true) compares each with its table.",
        ),
    }
}

fn contents(synapse: &Synapse) -> Finding {
    match preconditions::check_contents(synapse) {
        Ok(()) => Finding::ok("contents", "The newest events and a sample of the rooms fit the state tables."),
        Err(refusal) => Finding::refused("contents", refusal),
    }
}

const PARTIAL: &str = "prune_check(thorough => true) reads all.";

impl Check {
    fn examine(&self, synapse: &Synapse, lowest: Option<i64>) -> Finding {
        let (count, example) = (self.count)(synapse, lowest.unwrap_or(i64::MIN));
        let scope =
            lowest.map(|_| format!(" Only the newest {} were read; {PARTIAL}", words::count(NEWEST_IDS, "group")));
        let (what, scope) = (self.what, scope.unwrap_or_default());
        let Some(example) = example else { return Finding::ok(self.name, format!("{what}: none.{scope}")) };
        let room = faults::room_of(synapse, example).map(|room| format!(" in room {room}")).unwrap_or_default();
        let detail = format!("{what}: {}, such as {example}{room}.{scope}", words::number(count));
        let hint = self.hint.replace("$references", &synapse.qualified(REFERENCES));
        let hint = hint.replace("$events", &synapse.qualified(EVENTS));
        // In the middle of a restore, every reference may seem to have lost its event.
        let doubt = hint.contains("DELETE").then(|| preconditions::check_rows(synapse).err()).flatten();
        let hint = doubt.map_or(hint, |refusal| refusal.sentence());
        Finding { severity: self.severity, ..Finding::warning(self.name, detail, hint) }
    }
}

fn damaged_rooms(synapse: &Synapse, thorough: bool) -> Finding {
    let all = synapse.main().rooms_with_heads((!thorough).then_some(MOST_ROOMS));
    let scope =
        if !thorough && all.len() as i64 == MOST_ROOMS { format!(" There are more; {PARTIAL}") } else { String::new() };
    let damaged: Vec<_> = all.iter().map(String::as_str).filter(|room| synapse.is_damaged(room)).collect();
    let tried = words::count(all.len() as i64, "room");
    if damaged.is_empty() {
        return Finding::ok("damaged_rooms", format!("The latest state is whole in {tried}.{scope}"));
    }
    let (count, examples) = (damaged.len(), damaged[..damaged.len().min(5)].join(", "));
    let detail =
        format!("The latest state is incomplete in {count} of {tried}, which are left alone: {examples}.{scope}");
    Finding::error("damaged_rooms", detail, RESTORE)
}

fn stalled_deleter(synapse: &Synapse) -> Finding {
    match faults::oldest_mark(synapse, Timestamp::now() - OVERDUE) {
        None => Finding::ok("synapse_cleanup", "Synapse's own deleter of state groups has nothing overdue."),
        Some(oldest) => Finding::warning(
            "synapse_cleanup",
            format!("Synapse has not acted on state groups that have been marked for deletion since {oldest}."),
            "See that the process that runs Synapse's background tasks is up, and look for _delete_state_groups_loop in its log.",
        ),
    }
}

fn stale_persisting(synapse: &Synapse) -> Finding {
    let (rows, instances) = faults::stale_persisting(synapse, Timestamp::now() - OVERDUE);
    match instances {
        None if !synapse.state().pins_have_dates() => {
            Finding::ok("stale_persisting", "state_groups_persisting has few rows. This Synapse does not date them.")
        }
        None => Finding::ok("stale_persisting", "No stale row in state_groups_persisting keeps a group alive."),
        Some(instances) => Finding::warning(
            "stale_persisting",
            format!("state_groups_persisting has {}, left by: {instances}.", words::count(rows, "stale row")),
            "Restart those Synapse processes. For one that no longer exists, delete its rows from that table.",
        ),
    }
}
