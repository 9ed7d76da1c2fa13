//! Our rows in Synapse's table of pending deletions.

use rustc_hash::FxHashMap;

use super::StateStore;
use crate::pg::Moment;

/// A group's mark, as we last saw it.
#[derive(Clone, Copy)]
pub struct Mark {
    pub group: i64,
    /// Synapse changes it when it takes the group up again.
    pub sequence_number: i64,
}

impl StateStore<'_> {
    /// Gives each of these groups, in any order, a mark with this lease unless it has one. Returns the
    /// `sequence_number` of each group's mark.
    pub fn mark(&self, ids: &[i64], lease_ms: i64) -> FxHashMap<i64, i64> {
        let new: Vec<(i64, i64)> = self.sql().rows(
            "INSERT INTO $schema.state_groups_pending_deletion (state_group, insertion_ts)
             SELECT unnest($1), $2 ON CONFLICT (state_group) DO NOTHING RETURNING state_group, sequence_number",
            &[&ids.to_vec(), &lease_ms],
        );
        let mut marks = FxHashMap::from_iter(new);
        let marked_before = super::ascending(ids.iter().copied().filter(|id| !marks.contains_key(id)));
        marks.extend(self.view().marks(&marked_before));
        marks
    }

    /// Deletes those of these marks that are still ours. One that is locked is being made Synapse's.
    pub fn release(&self, marks: &[Mark]) {
        let (ids, numbers): (Vec<_>, Vec<_>) = marks.iter().map(|mark| (mark.group, mark.sequence_number)).unzip();
        self.sql().execute(
            "DELETE FROM $schema.state_groups_pending_deletion WHERE ctid = ANY (ARRAY(
               SELECT ours.ctid FROM (SELECT unnest($1), unnest($2)) entry(id, mark), LATERAL (
                 SELECT ctid FROM $schema.state_groups_pending_deletion
                 WHERE state_group = entry.id AND sequence_number = entry.mark AND insertion_ts + 0 > $3
                 FOR UPDATE SKIP LOCKED) ours))",
            &[&ids, &numbers, &Moment::now().unix_ms()],
        );
    }
}
