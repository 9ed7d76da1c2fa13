//! Finds faults in the state tables, for `prune_check()`. These statements may read whole tables.

use super::Synapse;
use super::state_store::{PIN, ascending};
use crate::pg::Timestamp;

/// Before schema 94 the rows of `state_groups_persisting` have no time, and only their number hints at a crash.
const MANY_PERSISTING: i64 = 1000;

#[derive(Clone, Copy)]
pub enum Fault {
    DanglingEdge,
    DuplicateEdge,
    OrphanedReference,
}

impl Fault {
    /// The ids of the faulty groups from `$1` up.
    fn query(self) -> &'static str {
        match self {
            Self::DanglingEdge => {
                "SELECT state_group FROM $schema.state_group_edges e JOIN $schema.state_groups g ON g.id = e.state_group
                 WHERE state_group >= $1 AND NOT EXISTS (SELECT FROM $schema.state_groups WHERE id = e.prev_state_group)"
            }
            Self::DuplicateEdge => {
                "SELECT state_group FROM $schema.state_group_edges WHERE state_group >= $1 GROUP BY 1 HAVING count(*) > 1"
            }
            Self::OrphanedReference => {
                "SELECT state_group FROM $schema.event_to_state_groups r
                 WHERE state_group >= $1 AND NOT EXISTS (SELECT FROM $schema.events WHERE event_id = r.event_id)"
            }
        }
    }
}

/// The number of groups from `lowest` up that have the fault, and the highest of them.
pub fn count(synapse: &Synapse, fault: Fault, lowest: i64) -> (i64, Option<i64>) {
    let text = format!("SELECT count(DISTINCT id), max(id) FROM ({}) fault(id)", fault.query());
    synapse.sql.planned_freely().one(&text, &[&lowest])
}

/// The same for groups that an event uses, but that do not exist.
pub fn count_missing_groups(synapse: &Synapse, lowest: i64) -> (i64, Option<i64>) {
    let (mut count, mut highest, mut next) = (0, None, Some(lowest));
    while let Some(from) = next {
        let mut used = synapse.main().referenced_from(from, 20_000);
        next = used.last().and_then(|last| last.checked_add(1));
        let query = "SELECT id FROM unnest($1) used(id)
                     WHERE NOT EXISTS (SELECT FROM $schema.state_groups g WHERE g.id = used.id OFFSET 0)";
        used = synapse.sql.rows(query, &[&used]);
        // A purge may have deleted both the group and its references since.
        let missing = ascending(synapse.main().referenced_by_any_index(&used));
        count += missing.len() as i64;
        highest = missing.last().copied().or(highest);
    }
    (count, highest)
}

/// The id of the group that has this many newer ones.
pub fn nth_newest_group(synapse: &Synapse, newer: i64) -> Option<i64> {
    synapse.sql.optional("SELECT id FROM $schema.state_groups ORDER BY id DESC OFFSET $1 LIMIT 1", &[&newer])
}

pub fn room_of(synapse: &Synapse, group: i64) -> Option<String> {
    synapse.sql.optional("SELECT room_id FROM $schema.state_groups WHERE id = $1 LIMIT 1", &[&group])
}

/// The first `limit` groups from `lowest` up that have a parent whose id is not lower than their own.
pub fn groups_not_after_parent(synapse: &Synapse, lowest: i64, limit: i64) -> Vec<i64> {
    synapse.sql.rows(
        "SELECT state_group FROM $schema.state_group_edges
         WHERE state_group >= $1 AND prev_state_group >= state_group ORDER BY state_group LIMIT $2",
        &[&lowest, &limit],
    )
}

pub fn parents(synapse: &Synapse, group: i64) -> Vec<i64> {
    synapse.sql.rows("SELECT prev_state_group FROM $schema.state_group_edges WHERE state_group = $1", &[&group])
}

/// The time of the oldest mark from before `cutoff` on a group that exists and is not pinned.
pub fn oldest_mark(synapse: &Synapse, cutoff: Timestamp) -> Option<Timestamp> {
    let oldest = synapse.sql.optional(
        "SELECT insertion_ts FROM $schema.state_groups_pending_deletion m
         WHERE insertion_ts < $1 AND EXISTS (SELECT FROM $schema.state_groups WHERE id = m.state_group OFFSET 0)
           AND NOT EXISTS (SELECT FROM $schema.state_groups_persisting
                           WHERE state_group = m.state_group AND instance_name || '' = $2 OFFSET 0)
         ORDER BY insertion_ts LIMIT 1",
        &[&cutoff.unix_ms(), &PIN],
    );
    oldest.map(Timestamp::from_unix_ms)
}

/// The number of Synapse's rows in `state_groups_persisting` that seem to be from before `cutoff`, and who left them.
pub fn stale_persisting(synapse: &Synapse, cutoff: Timestamp) -> (i64, Option<String>) {
    // Unlike <>, this can skip millions of pins by the index.
    let rows = "$schema.state_groups_persisting WHERE (instance_name < $2 OR instance_name > $2)";
    let is_stale = match synapse.state().pins_have_dates() {
        true => "inserted_ts < $1".to_owned(),
        false => format!("(SELECT count(*) FROM {rows}) > {MANY_PERSISTING}"),
    };
    let text = format!("SELECT count(*), string_agg(DISTINCT instance_name, ', ') FROM {rows} AND {is_stale}");
    synapse.sql.planned_freely().one(&text, &[&cutoff.unix_ms(), &PIN])
}
