//! Our rows in Synapse's table of pending deletions.

use std::time::Duration;

use rustc_hash::FxHashMap;

use super::StateStore;
use crate::pg::Timestamp;

/// Synapse dates a mark by the clock of its own machine.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

/// A group's mark, as we last saw it.
#[derive(Clone, Copy)]
pub struct Mark {
    pub group: i64,
    /// Synapse changes it when it takes the group up again.
    pub sequence_number: i64,
}

impl StateStore<'_> {
    /// Gives each of these groups, in any order, a mark with this lease. A mark of Synapse's own stays as it is.
    /// Returns the `sequence_number` of each group's mark.
    pub fn mark(&self, ids: &[i64], lease_ms: i64) -> FxHashMap<i64, i64> {
        let new: Vec<(i64, i64)> = self.sql().rows(
            "INSERT INTO $schema.state_groups_pending_deletion (state_group, insertion_ts)
             SELECT unnest($1), $2 ON CONFLICT (state_group) DO NOTHING RETURNING state_group, sequence_number",
            &[&ids.to_vec(), &lease_ms],
        );
        let mut marks = FxHashMap::from_iter(new);
        let older = self.view().marks(&super::ascending(ids.iter().copied().filter(|id| !marks.contains_key(id))));
        // After a dump and restore, some of those are ours.
        let seen: Vec<_> = older.iter().map(|(&group, &sequence_number)| Mark { group, sequence_number }).collect();
        self.lease(&seen, i64::MAX, lease_ms);
        marks.extend(older);
        marks
    }

    /// Gives a new lease to those of these marks that are ours.
    pub fn lease(&self, marks: &[Mark], old_lease_ms: i64, lease_ms: i64) {
        self.change_ours(
            "UPDATE $schema.state_groups_pending_deletion SET insertion_ts = $4",
            marks,
            old_lease_ms,
            lease_ms,
        );
    }

    /// Deletes those of these marks that are ours.
    pub fn release(&self, marks: &[Mark]) {
        self.change_ours("DELETE FROM $schema.state_groups_pending_deletion", marks, i64::MAX, 0);
    }

    /// A mark is ours if it has a lease, or if Synapse has bumped it: a bump keeps the row, but ends its lease.
    fn change_ours(&self, change: &str, marks: &[Mark], old_lease_ms: i64, lease_ms: i64) {
        if marks.is_empty() {
            return;
        }
        let (ids, numbers): (Vec<_>, Vec<_>) = marks.iter().map(|mark| (mark.group, mark.sequence_number)).unzip();
        let leased_from = old_lease_ms.min(Timestamp::now().unix_ms() + 1);
        let statement = format!(
            "{change} WHERE state_group = ANY (ARRAY(
               SELECT id FROM (SELECT unnest($1), unnest($2)) seen(id, number), LATERAL (
                 SELECT FROM $schema.state_groups_pending_deletion
                 WHERE state_group = seen.id AND (sequence_number <> seen.number OR insertion_ts + 0 >= $3) OFFSET 0) ours))"
        );
        self.sql().execute(&statement, &[&ids, &numbers, &leased_from, &lease_ms]);
    }

    /// The newest `limit` marks that Synapse has made or bumped since this time.
    pub fn marks_since(&self, since: Timestamp, limit: i64) -> FxHashMap<i64, i64> {
        let marks = self.sql().rows(
            "SELECT state_group, sequence_number FROM $schema.state_groups_pending_deletion
             WHERE insertion_ts BETWEEN $1 AND $2 ORDER BY insertion_ts DESC LIMIT $3",
            &[&(since - CLOCK_SKEW).unix_ms(), &(Timestamp::now() + CLOCK_SKEW).unix_ms(), &limit],
        );
        marks.into_iter().collect()
    }
}
