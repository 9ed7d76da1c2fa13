//! Our rows in Synapse's tables `state_groups_pending_deletion` (marks) and `state_groups_persisting` (pins).
//!
//! Synapse bumps a group's mark whenever it starts to use the group, which is how we learn of that. But its own deleter
//! removes any group whose mark is ten minutes old, keeps no copy, and turns the children into snapshots. It leaves
//! alone a group with a row in `state_groups_persisting`, so each group that we mark gets one.
//!
//! The marks are also dated far ahead, or the deleter's poll would read through all of them every minute.

use rustc_hash::FxHashMap;

use super::{StateStore, ascending};
use crate::pg::scan::Strength;
use crate::pg::{Timestamp, guc, hooks};
use crate::synapse::groups::PERSISTING;
use crate::synapse::lookup::Keys;

/// The `instance_name` of a pin.
pub const PIN: &str = "synapse_prune";
/// The date of our own marks, and of pins: as it starts, Synapse deletes rows of `state_groups_persisting` that are old.
pub(super) const FAR_FUTURE: i64 = i64::MAX;
/// Added to the date of a mark of Synapse's own while we hold it, so that we can give it back as it was.
const TAKEOVER_OFFSET: i64 = 1 << 62;

impl StateStore<'_> {
    /// Marks and pins these groups, which may be in any order. Returns the `sequence_number` of the mark of each that
    /// we now hold: all but those that Synapse is deleting or bumping at this moment.
    pub fn mark(&self, ids: &[i64]) -> FxHashMap<i64, i64> {
        let new: Vec<(i64, i64)> = self.sql().rows(
            "INSERT INTO $schema.state_groups_pending_deletion (state_group, insertion_ts)
             SELECT unnest($1), $2 ON CONFLICT (state_group) DO NOTHING RETURNING state_group, sequence_number",
            &[&ids.to_vec(), &FAR_FUTURE],
        );
        let mut marks = FxHashMap::from_iter(new);
        marks.extend(self.take_over(&ascending(ids.iter().copied().filter(|id| !marks.contains_key(id)))));
        self.insert_pins(ascending(marks.keys().copied()));
        marks
    }

    /// Pins groups that we marked earlier, or gives their pins a date.
    pub fn pin(&self, ids: &[i64]) {
        let marked = self.view().marked(ids);
        self.take_over(&marked);
        self.unpin(&marked);
        self.insert_pins(marked);
    }

    /// Dates the existing marks of these groups ahead, and returns their numbers. It leaves out groups that the deleter
    /// has locked. A deleter that has yet to lock one would not see our pin, but the write makes it retry.
    fn take_over(&self, ids: &[i64]) -> Vec<(i64, i64)> {
        if ids.is_empty() {
            return Vec::new();
        }
        let locked = self.lock_marks(&self.lock_groups(ids, Strength::KeyShare));
        if !hooks::guard("write_mark") {
            return self.view().marks(&locked).into_iter().collect();
        }
        // Releases before 0.3.0 dated their marks some days ahead.
        self.sql().rows(
            "UPDATE $schema.state_groups_pending_deletion
             SET insertion_ts = CASE WHEN insertion_ts BETWEEN 0 AND $2 THEN insertion_ts + $3
                                     WHEN insertion_ts >= $3 THEN insertion_ts ELSE $4 END
             WHERE state_group = ANY ($1) RETURNING state_group, sequence_number",
            &[&locked, &Timestamp::now().unix_ms(), &TAKEOVER_OFFSET, &FAR_FUTURE],
        )
    }

    fn insert_pins(&self, ids: Vec<i64>) {
        if ids.is_empty() || !hooks::guard("pin") {
            return;
        }
        let (column, date) =
            if self.pins_have_dates() { (", inserted_ts", format!(", {FAR_FUTURE}")) } else { ("", String::new()) };
        let statement = format!(
            "INSERT INTO $schema.state_groups_persisting (state_group, instance_name{column})
             SELECT unnest($1), $2{date} ON CONFLICT DO NOTHING"
        );
        // See `handshakes`.
        let uncounted = hooks::guard("uncounted_pins").then_some((c"track_counts", c"off"));
        guc::with_settings(uncounted, || self.sql().execute(&statement, &[&ids, &PIN]));
    }

    /// From Synapse's schema 94 on. That upgrade dates existing pins with the time of the upgrade.
    pub fn pins_have_dates(&self) -> bool {
        let has_column = || self.synapse.table(PERSISTING).is_some_and(|table| table.has_column("inserted_ts"));
        *self.synapse.pins_have_dates.get_or_init(has_column)
    }

    /// How often Synapse has announced that it is storing an event on a group, which releases before 1.124 never do. It
    /// is the table's count of inserts, which leaves out our pins, lags by seconds, and starts from 0 after a crash.
    /// `None` if the server keeps no counts.
    pub fn handshakes(&self) -> Option<i64> {
        let query = "SELECT pg_stat_get_tuples_inserted($1) WHERE current_setting('track_counts')::bool";
        self.synapse.catalogue.optional::<Option<i64>>(query, &[&self.synapse.table_id(PERSISTING)]).flatten()
    }

    /// Returns those that had a pin.
    pub(super) fn unpin(&self, ids: &[i64]) -> Vec<i64> {
        // By the index on instance_name, each batch would read every pin.
        self.sql().rows(
            "DELETE FROM $schema.state_groups_persisting WHERE state_group = ANY ($1) AND instance_name || '' = $2
             RETURNING state_group",
            &[&ids.to_vec(), &PIN],
        )
    }

    /// Deletes the pins and marks that we made for these groups, and gives back the marks that we took over.
    pub fn release(&self, ids: &[i64]) {
        if ids.is_empty() || !hooks::guard("release") {
            return;
        }
        // A bump gives a mark today's date, so only the pin shows that it is ours.
        self.sql().execute(
            "DELETE FROM $schema.state_groups_pending_deletion WHERE state_group = ANY ($1) AND insertion_ts + 0 < $2",
            &[&self.unpin(ids), &TAKEOVER_OFFSET],
        );
        self.sql().execute(
            "WITH own AS (DELETE FROM $schema.state_groups_pending_deletion
                          WHERE state_group = ANY ($1) AND insertion_ts + 0 = $3)
             UPDATE $schema.state_groups_pending_deletion SET insertion_ts = insertion_ts - $2
             WHERE state_group = ANY ($1) AND insertion_ts + 0 BETWEEN $2 AND $3 - 1",
            &[&ids.to_vec(), &TAKEOVER_OFFSET, &FAR_FUTURE],
        );
    }

    /// The first `limit` pinned groups from `lowest` up.
    pub fn pinned_from(&self, lowest: i64, limit: usize) -> Vec<i64> {
        let mut pinned = Vec::new();
        self.view().0.rows(
            PERSISTING,
            &["state_group", "instance_name"],
            Keys::Between(lowest, i64::MAX),
            |id, row| {
                pinned.extend((row.text(1) == PIN).then_some(id));
                pinned.len() < limit
            },
        );
        pinned
    }
}
