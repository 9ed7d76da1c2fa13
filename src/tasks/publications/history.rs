//! What we remember about a table in a publication: since when it lingers, and when a gap was last closed.

use crate::pg::{Oid, Sql, Timestamp};

#[derive(Clone, Copy)]
pub struct TableHistory {
    pub publication: i64,
    pub table: Oid,
}

impl TableHistory {
    /// Since when, and whether it had no shape at all then.
    pub fn lingering(self) -> Option<(Timestamp, bool)> {
        Sql::as_extension_owner().optional(
            "SELECT since, is_unused FROM synapse_prune.lingering_tables WHERE publication = $1 AND relation = $2",
            &[&self.publication, &self.table],
        )
    }

    pub fn start_linger(self, since: Timestamp, is_unused: bool) {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.lingering_tables VALUES ($1, $2, $3, $4)
             ON CONFLICT (publication, relation) DO UPDATE SET since = $3, is_unused = $4",
            &[&self.publication, &self.table, &since, &is_unused],
        );
    }

    /// Waits for nobody: whoever has locked the row is deleting it.
    pub fn end_linger(self) {
        Sql::as_extension_owner().execute(
            "DELETE FROM synapse_prune.lingering_tables WHERE publication = $1 AND relation = (
                 SELECT relation FROM synapse_prune.lingering_tables WHERE publication = $1 AND relation = $2
                 FOR UPDATE SKIP LOCKED)",
            &[&self.publication, &self.table],
        );
    }

    pub fn gap_closed_at(self) -> Option<Timestamp> {
        Sql::as_extension_owner().optional(
            "SELECT closed_at FROM synapse_prune.publication_gaps WHERE publication = $1 AND relation = $2",
            &[&self.publication, &self.table],
        )
    }

    pub fn close_gap(self) {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.publication_gaps VALUES ($1, $2, clock_timestamp())
             ON CONFLICT (publication, relation) DO UPDATE SET closed_at = excluded.closed_at",
            &[&self.publication, &self.table],
        );
    }

    /// Once nothing is left to shrink. A table without shapes needs no history at all.
    pub fn clear_unneeded(self, is_used: bool) {
        if is_used { self.end_linger() } else { self.forget() }
    }

    pub fn forget(self) {
        self.end_linger();
        Sql::as_extension_owner().execute(
            "DELETE FROM synapse_prune.publication_gaps WHERE publication = $1 AND relation = $2",
            &[&self.publication, &self.table],
        );
    }
}
