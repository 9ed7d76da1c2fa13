//! The record of rewrites that have begun, by which the files that a crash leaves of one are found.

use crate::pg::maintenance::files;
use crate::pg::{Oid, Sql, transaction};

/// Call it in a transaction that commits before the rewrite begins.
pub fn record_rewrite() -> RewriteRecord {
    let last_filenode = files::last_filenode();
    Sql::as_extension_owner().execute("INSERT INTO synapse_prune.rewrites VALUES ($1)", &[&last_filenode]);
    transaction::flush_at_commit();
    RewriteRecord(last_filenode)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RewriteRecord(Oid);

impl RewriteRecord {
    /// Call it in the rewrite's own transaction, or once that has ended: only a crash leaves files behind.
    pub fn delete(self) {
        Sql::as_extension_owner().execute("DELETE FROM synapse_prune.rewrites WHERE last_filenode = $1", &[&self.0]);
    }
}
