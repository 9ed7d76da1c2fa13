//! Gives a table a new file, as REFRESH MATERIALIZED VIEW does: its indexes, grants and owner stay, and a rollback or a
//! crash leaves the old file in place.
//!
//! A snapshot from before our commit would see the table empty.

use pgrx::pg_sys;

use crate::pg::Oid;

/// An empty table with the columns and owner of another, which the caller has locked in ACCESS EXCLUSIVE mode.
pub struct NewHeap {
    pub oid: Oid,
    table: Oid,
    persistence: std::ffi::c_char,
}

impl NewHeap {
    /// Unless it is swapped in, the (sub)transaction must be rolled back.
    pub fn for_table(table: Oid) -> Self {
        let exclusive = pg_sys::AccessExclusiveLock as i32;
        // SAFETY: the first step of a refresh. After an error, the abort releases everything.
        unsafe {
            let old = pg_sys::table_open(table, exclusive);
            pg_sys::CheckTableNotInUse(old, c"rewrite".as_ptr());
            let class = *(*old).rd_rel;
            pg_sys::table_close(old, pg_sys::NoLock as i32);
            let persistence = class.relpersistence;
            #[cfg(feature = "pg14")]
            let oid = pg_sys::make_new_heap(table, class.reltablespace, persistence, exclusive);
            #[cfg(not(feature = "pg14"))]
            let oid = pg_sys::make_new_heap(table, class.reltablespace, class.relam, persistence, exclusive);
            Self { oid, table, persistence }
        }
    }

    /// Builds the table's indexes again.
    pub fn swap_in(self) {
        let Self { oid, table, persistence } = self;
        // SAFETY: the last step of a refresh. Only this transaction has written to the new file.
        unsafe {
            pg_sys::CommandCounterIncrement();
            let (frozen, multixact) = (pg_sys::RecentXmin, pg_sys::ReadNextMultiXactId());
            #[cfg(not(feature = "pg19"))]
            pg_sys::finish_heap_swap(table, oid, false, false, true, true, frozen, multixact, persistence);
            #[cfg(feature = "pg19")]
            pg_sys::finish_heap_swap(table, oid, false, false, true, true, true, frozen, multixact, persistence);
        }
    }
}
