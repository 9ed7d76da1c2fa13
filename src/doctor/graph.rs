//! Findings from the rows of the state tables.

use std::time::Duration;

use crate::pg::Moment;
use crate::synapse::{Synapse, state};
use crate::tasks::{Finding, Severity};
use crate::words;

/// What is read unless the caller asks for everything.
const NEWEST_IDS: i64 = 500_000;
const MOST_ROOMS: i64 = 5000;
/// Synapse deletes a marked group after ten minutes, and no persist takes this long.
const OVERDUE: Duration = Duration::from_secs(3600);

const RESTORE: &str = "Try SELECT prune_undo('-infinity'). Failing that, restore a backup, \
                       or purge the room with Synapse's admin API and join it again.";

/// A query for the ids of faulty groups from `$1` up, and what to say of them.
struct Fault {
    name: &'static str,
    severity: Severity,
    what: &'static str,
    hint: &'static str,
    query: &'static str,
}

const FAULTS: [Fault; 5] = [
    Fault {
        name: "missing_groups",
        severity: Severity::Error,
        what: "State groups that an event uses, but that do not exist",
        hint: RESTORE,
        query: "SELECT state_group FROM $schema.event_to_state_groups r
                WHERE state_group >= $1 AND NOT EXISTS (SELECT FROM $schema.state_groups WHERE id = r.state_group)",
    },
    Fault {
        name: "dangling_edges",
        severity: Severity::Error,
        what: "State groups whose parent does not exist",
        hint: RESTORE,
        query:
            "SELECT state_group FROM $schema.state_group_edges e JOIN $schema.state_groups g ON g.id = e.state_group
                WHERE state_group >= $1 AND NOT EXISTS (SELECT FROM $schema.state_groups WHERE id = e.prev_state_group)",
    },
    Fault {
        name: "duplicate_edges",
        severity: Severity::Error,
        what: "State groups with more than one edge",
        hint: "Look at them in state_group_edges. If the rows are the same, delete all but one and REINDEX the table; \
               if not, restore a backup or purge the room.",
        query: "SELECT state_group FROM $schema.state_group_edges WHERE state_group >= $1 GROUP BY 1 HAVING count(*) > 1",
    },
    Fault {
        name: "cycles",
        severity: Severity::Error,
        what: "State groups that are their own ancestors",
        hint: "Synapse never finishes reading such a group. Restore a backup, or purge the room with Synapse's admin API.",
        // Every cycle has an edge that does not lead to a lower id.
        query: "WITH RECURSIVE walk(start, id) AS (
                    SELECT state_group, prev_state_group FROM $schema.state_group_edges
                    WHERE state_group >= $1 AND prev_state_group >= state_group
                  UNION
                    SELECT start, parent FROM walk, LATERAL (
                      SELECT prev_state_group FROM $schema.state_group_edges WHERE state_group = walk.id OFFSET 0
                    ) edge(parent))
                SELECT start FROM walk WHERE id = start",
    },
    Fault {
        name: "orphaned_references",
        severity: Severity::Warning,
        what: "State groups with references from events that are gone",
        hint: "They only cost space. With Synapse stopped and a backup made: DELETE FROM event_to_state_groups r \
               WHERE NOT EXISTS (SELECT FROM events e WHERE e.event_id = r.event_id).",
        query: "SELECT state_group FROM $schema.event_to_state_groups r
                WHERE state_group >= $1 AND NOT EXISTS (SELECT FROM $schema.events WHERE event_id = r.event_id)",
    },
];

pub fn examine(synapse: &Synapse, thorough: bool) -> Vec<Finding> {
    let lowest: Option<i64> = synapse.optional(
        "SELECT id FROM $schema.state_groups WHERE NOT $2 ORDER BY id DESC OFFSET $1 LIMIT 1",
        &[&NEWEST_IDS, &thorough],
    );
    let mut findings: Vec<_> = FAULTS.iter().map(|fault| fault.examine(synapse, lowest)).collect();
    findings.push(match state::sequence_behind(synapse) {
        None => Finding::ok("sequences", "The sequences are ahead of their tables."),
        Some(sequence) => Finding::error(
            "sequences",
            format!("Sequence {} is missing, or behind its table.", synapse.qualified(sequence)),
            "Let any restore finish, then start Synapse, which moves it on or says how.",
        ),
    });
    findings.push(match synapse.damaged_index(lowest.unwrap_or(i64::MIN), thorough) {
        Some(damage) => Finding::refused("damaged_indexes", damage),
        None if thorough => {
            Finding::ok("damaged_indexes", "The indexes by which state groups are read match their tables.")
        }
        None => Finding::ok("damaged_indexes", format!("Where two indexes serve state groups, they agree. {PARTIAL}")),
    });
    findings.push(match state::check_contents(synapse) {
        Ok(()) => Finding::ok("contents", "The state tables belong to these events."),
        Err(refusal) => Finding::refused("contents", refusal),
    });
    findings.extend([damaged_rooms(synapse, thorough), stalled_deleter(synapse), stale_persisting(synapse)]);
    findings
}

const PARTIAL: &str = "prune_check(thorough => true) reads all.";

impl Fault {
    fn examine(&self, synapse: &Synapse, lowest: Option<i64>) -> Finding {
        let (count, example, room): (i64, Option<i64>, Option<String>) = synapse.planned_freely().one(
            &format!(
                "SELECT n, example, (SELECT room_id FROM $schema.state_groups WHERE id = example LIMIT 1)
                 FROM (SELECT count(DISTINCT id), max(id) FROM ({}) fault(id)) faults(n, example)",
                self.query
            ),
            &[&lowest.unwrap_or(i64::MIN)],
        );
        let scope =
            lowest.map(|_| format!(" Only the newest {} were read; {PARTIAL}", words::count(NEWEST_IDS, "group")));
        let (what, scope) = (self.what, scope.unwrap_or_default());
        let Some(example) = example else { return Finding::ok(self.name, format!("{what}: none.{scope}")) };
        let room = room.map(|room| format!(" in room {room}")).unwrap_or_default();
        let detail = format!("{what}: {}, such as {example}{room}.{scope}", words::number(count));
        Finding { severity: self.severity, ..Finding::warning(self.name, detail, self.hint) }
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
        format!("The latest state is incomplete in {count} of {tried}, which we leave alone: {examples}.{scope}");
    Finding::error("damaged_rooms", detail, RESTORE)
}

fn stalled_deleter(synapse: &Synapse) -> Finding {
    let oldest: Option<i64> = synapse.optional(
        "SELECT insertion_ts FROM $schema.state_groups_pending_deletion m
         WHERE insertion_ts < $1 AND EXISTS (SELECT FROM $schema.state_groups WHERE id = m.state_group OFFSET 0)
         ORDER BY insertion_ts LIMIT 1",
        &[&(Moment::now() - OVERDUE).unix_ms()],
    );
    match oldest.map(Moment::from_unix_ms) {
        None => Finding::ok("synapse_cleanup", "Synapse's own deleter of state groups has nothing overdue."),
        Some(oldest) => Finding::warning(
            "synapse_cleanup",
            format!("Synapse has not acted on state groups that have been marked for deletion since {oldest}."),
            "See that the process that runs Synapse's background tasks is up, and look for _delete_state_groups_loop in its log.",
        ),
    }
}

fn stale_persisting(synapse: &Synapse) -> Finding {
    // Before schema 94 the rows have no time, and only their number hints at a crash.
    let is_dated = synapse.table("state_groups_persisting").is_some_and(|table| table.has_column("inserted_ts"));
    let stale =
        if is_dated { "inserted_ts < $1" } else { "(SELECT count(*) FROM $schema.state_groups_persisting) > 1000" };
    let (rows, instances): (i64, Option<String>) = synapse.planned_freely().one(
        &format!("SELECT count(*), string_agg(DISTINCT instance_name, ', ') FROM $schema.state_groups_persisting WHERE {stale}"),
        &[&(Moment::now() - OVERDUE).unix_ms()],
    );
    match instances {
        None => Finding::ok("stale_persisting", "No stale row in state_groups_persisting keeps a group alive."),
        Some(instances) => Finding::warning(
            "stale_persisting",
            format!("state_groups_persisting has {}, left by: {instances}.", words::count(rows, "stale row")),
            "Restart those Synapse processes. For one that no longer exists, delete its rows from that table.",
        ),
    }
}
