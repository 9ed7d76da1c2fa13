//! What reclaiming space needs from the server: page inspection, the free space map, and utility statements.

pub mod files;
pub mod in_process;
pub mod pages;
pub mod placement;
mod reindex;
pub mod rewrite;
pub mod statistics;
mod utility;
pub mod utility_worker;
pub mod watchdog;

use pgrx::{PgRelation, pg_sys};
pub use utility::{Action, Pace, Utility, low_overhead_settings};
pub use utility_worker::{UtilityWorker, WorkerState};

use super::{Oid, Sql};

pub const PAGE_BYTES: i64 = pg_sys::BLCKSZ as i64;

/// Opens a relation, waiting only briefly. The lock keeps the file from shrinking until the relation is dropped.
fn open(relation: Oid) -> PgRelation {
    // SAFETY: takes the lock that reading needs; an unknown id raises an error.
    Sql::as_extension_owner().in_frame(|| unsafe { PgRelation::with_lock(relation, pg_sys::AccessShareLock as i32) })
}
