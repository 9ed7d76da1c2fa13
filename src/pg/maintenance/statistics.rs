//! The server's counts of a table's live and dead rows.

use super::open;
use crate::pg::Oid;

/// Call it when a vacuum or ANALYZE counts the table afresh. A backend reports what it has deleted only when its CALL
/// has ended, and those rows would then be subtracted from a count that already excludes them.
pub fn forget_unreported_rows(table: Oid) {
    let relation = open(table);
    // SAFETY: the relation is open, and the entry is this process's own.
    unsafe {
        #[cfg(not(feature = "pg14"))]
        if relation.pgstat_enabled && relation.pgstat_info.is_null() {
            pgrx::pg_sys::pgstat_assoc_relation(relation.as_ptr());
        }
        let Some(entry) = relation.pgstat_info.as_mut() else { return };
        #[cfg(any(feature = "pg14", feature = "pg15"))]
        let (live, dead) = (&mut entry.t_counts.t_delta_live_tuples, &mut entry.t_counts.t_delta_dead_tuples);
        #[cfg(not(any(feature = "pg14", feature = "pg15")))]
        let (live, dead) = (&mut entry.counts.delta_live_tuples, &mut entry.counts.delta_dead_tuples);
        (*live, *dead) = (0, 0);
    }
}
