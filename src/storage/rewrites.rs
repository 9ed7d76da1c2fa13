//! The record of rewrites that have begun, by which the files that a crash leaves of one are found.

use crate::pg::maintenance::files;
use crate::pg::{Oid, Sql, transaction};

/// Call it in a transaction that commits before the rewrite begins.
pub fn expect_rewrite() -> ExpectedRewrite {
    let last_filenode = files::last_filenode();
    Sql::as_extension_owner().execute("INSERT INTO synapse_prune.rewrites VALUES ($1)", &[&last_filenode]);
    transaction::commit_with_flush();
    ExpectedRewrite(last_filenode)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ExpectedRewrite(Oid);

impl ExpectedRewrite {
    /// It has committed or been rolled back, so the server has removed the files that are not needed.
    pub fn has_ended(self) {
        Sql::as_extension_owner().execute("DELETE FROM synapse_prune.rewrites WHERE last_filenode = $1", &[&self.0]);
    }
}
