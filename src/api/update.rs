//! What an update script cannot do in SQL. Each function exists only while its script runs.

use pgrx::prelude::*;

use crate::pg::report;
use crate::tasks::state_groups;

/// Nobody may call us again after the update, so the pins cannot wait for the next run.
#[pg_extern(sql = false)]
fn pin_marked_groups() {
    if let Err(failure) = state_groups::pin_marked_groups() {
        report::warn(
            format!("could not pin the marked state groups: {}", failure.sentence()),
            "Then CALL prune_all(), which pins them. Until it has, Synapse may remove them itself.",
        );
    }
}
