//! Gives a table a new file, as REFRESH MATERIALIZED VIEW does: its indexes, grants and owner stay, and a rollback or a
//! crash leaves the old file in place.
//!
//! A snapshot from before our commit would see the table empty.

use pgrx::pg_sys;

use crate::pg::Oid;
use crate::pg::transaction::TransactionScope;

/// An empty table with the columns and owner of another, which stays locked until `scope` ends.
pub struct NewHeap {
    oid: Oid,
    scope: TransactionScope,
    table: Oid,
    persistence: std::ffi::c_char,
}

impl NewHeap {
    /// Takes ACCESS EXCLUSIVE on `table`. Unless the new heap is swapped in, the (sub)transaction must be rolled back.
    pub fn for_table(table: Oid) -> Self {
        let (scope, exclusive) = (TransactionScope::current(), pg_sys::AccessExclusiveLock as i32);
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
            Self { oid, scope, table, persistence }
        }
    }

    pub fn oid(&self) -> Oid {
        self.oid
    }

    /// Builds the table's indexes again.
    pub fn swap_in(self) {
        let Self { oid, scope, table, persistence } = self;
        assert!(scope.is_open(), "the table is no longer locked");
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
