//! Gives a table a new file with only some of its rows, as REFRESH MATERIALIZED VIEW does: its indexes, grants and
//! owner stay, and a rollback or a crash leaves the old file in place.
//!
//! The rows are written frozen. A snapshot from before our commit would see the table as it is after it.

use std::ptr::null_mut;

use pgrx::{PgMemoryContexts, pg_sys};

use crate::pg::{Oid, server};

const ROWS_AT_ONCE: usize = 1000;

/// Leaves out the rows that are older than this transaction and whose key, an int8 column, `goes` accepts. Returns
/// their number. `between_rows` is called now and then. The caller must hold the table's ACCESS EXCLUSIVE lock.
pub fn without_rows(table: Oid, key: i16, mut goes: impl FnMut(i64) -> bool, mut between_rows: impl FnMut()) -> i64 {
    let (no_lock, exclusive) = (pg_sys::NoLock as i32, pg_sys::AccessExclusiveLock as i32);
    let mut left_out = 0;
    // SAFETY: the steps of refresh_by_heap_swap, with a copy like that of ATRewriteTable. Each scanned tuple is valid
    // until the next. After an error, the abort of the (sub)transaction releases everything.
    unsafe {
        pg_sys::CommandCounterIncrement();
        let old = pg_sys::table_open(table, no_lock);
        pg_sys::CheckTableNotInUse(old, c"rewrite".as_ptr());
        assert!(pg_sys::get_atttype(table, key) == pg_sys::INT8OID, "the key is no bigint");
        let class = &*(*old).rd_rel;
        let persistence = class.relpersistence;
        #[cfg(feature = "pg14")]
        let copy = pg_sys::make_new_heap(table, class.reltablespace, persistence, exclusive);
        #[cfg(not(feature = "pg14"))]
        let copy = pg_sys::make_new_heap(table, class.reltablespace, class.relam, persistence, exclusive);
        let mut writer = Writer::open(copy);

        let snapshot = pg_sys::RegisterSnapshot(pg_sys::GetLatestSnapshot());
        let options = {
            use pg_sys::ScanOptions::*;
            SO_TYPE_SEQSCAN | SO_ALLOW_STRAT | SO_ALLOW_PAGEMODE
        };
        let scan = pg_sys::heap_beginscan(old, snapshot, 0, null_mut(), null_mut(), options);
        let (row, key_at) =
            (pg_sys::MakeSingleTupleTableSlot((*old).rd_att, &pg_sys::TTSOpsHeapTuple), key as usize - 1);
        while let Some(tuple) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut() {
            server::check_for_interrupts();
            pg_sys::ExecStoreHeapTuple(tuple, row, false);
            pg_sys::slot_getsomeattrs_int(row, key.into());
            let has_key = !*(*row).tts_isnull.add(key_at);
            if has_key && goes((*(*row).tts_values.add(key_at)).value() as i64) && !is_own(tuple.t_data) {
                left_out += 1;
            } else if writer.add(tuple, (*old).rd_att) {
                between_rows();
            }
        }
        pg_sys::ExecDropSingleTupleTableSlot(row);
        pg_sys::heap_endscan(scan);
        pg_sys::UnregisterSnapshot(snapshot);
        writer.close();
        pg_sys::table_close(old, no_lock);

        let (frozen, multixact) = (pg_sys::RecentXmin, pg_sys::ReadNextMultiXactId());
        #[cfg(not(feature = "pg19"))]
        pg_sys::finish_heap_swap(table, copy, false, false, true, true, frozen, multixact, persistence);
        #[cfg(feature = "pg19")]
        pg_sys::finish_heap_swap(table, copy, false, false, true, true, true, frozen, multixact, persistence);
    }
    left_out
}

/// Whether this transaction has written the row.
///
/// # Safety
/// `row` must be in a pinned page.
pub(in crate::pg) unsafe fn is_own(row: pg_sys::HeapTupleHeader) -> bool {
    // SAFETY: the caller's promise.
    unsafe {
        let writer = pg_sys::HeapTupleHeaderGetXmin(row);
        pg_sys::GetTopTransactionIdIfAny().into_inner().wrapping_sub(writer.into_inner()).cast_signed() <= 0
            && pg_sys::TransactionIdIsCurrentTransactionId(writer)
    }
}

/// Fills a new table a page at a time.
struct Writer {
    table: pg_sys::Relation,
    bulk: pg_sys::BulkInsertState,
    slots: Vec<*mut pg_sys::TupleTableSlot>,
    filled: usize,
    /// Of the rows in `slots`.
    memory: PgMemoryContexts,
    values: Vec<pg_sys::Datum>,
    nulls: Vec<bool>,
    dropped: Vec<usize>,
}

impl Writer {
    /// # Safety
    /// The table must have been created in this subtransaction.
    unsafe fn open(table: Oid) -> Self {
        // SAFETY: the caller's promise, which includes the lock.
        unsafe {
            let table = pg_sys::table_open(table, pg_sys::NoLock as i32);
            let columns = pgrx::PgTupleDesc::from_pg_unchecked((*table).rd_att);
            let dropped =
                columns.iter().enumerate().filter(|(_, column)| column.attisdropped).map(|(at, _)| at).collect();
            let width = columns.len();
            std::mem::forget(columns); // the table's own reference
            let slot = |_| pg_sys::MakeSingleTupleTableSlot((*table).rd_att, &pg_sys::TTSOpsHeapTuple);
            Self {
                table,
                bulk: pg_sys::GetBulkInsertState(),
                slots: (0..ROWS_AT_ONCE).map(slot).collect(),
                filled: 0,
                memory: PgMemoryContexts::new("synapse_prune rewrite"),
                values: vec![pg_sys::Datum::null(); width],
                nulls: vec![true; width],
                dropped,
            }
        }
    }

    /// Forms the row afresh, since a column that was added with a default is in no old row. Returns whether it has
    /// written what it had gathered.
    ///
    /// # Safety
    /// `tuple` must be valid, of `columns`, and those must match the table's.
    unsafe fn add(&mut self, tuple: pg_sys::HeapTuple, columns: pg_sys::TupleDesc) -> bool {
        // SAFETY: the caller's promise. The new row stays in `memory` until it has been written.
        unsafe {
            pg_sys::heap_deform_tuple(tuple, columns, self.values.as_mut_ptr(), self.nulls.as_mut_ptr());
            self.dropped.iter().for_each(|&at| self.nulls[at] = true);
            let outer = std::ptr::replace(&raw mut pg_sys::CurrentMemoryContext, self.memory.value());
            let row = pg_sys::heap_form_tuple((*self.table).rd_att, self.values.as_mut_ptr(), self.nulls.as_mut_ptr());
            pg_sys::CurrentMemoryContext = outer;
            // The slot owns it, or it would make a copy.
            pg_sys::ExecStoreHeapTuple(row, self.slots[self.filled], true);
            self.filled += 1;
            let is_full = self.filled == ROWS_AT_ONCE;
            if is_full {
                self.flush();
            }
            is_full
        }
    }

    /// Long values are copied into the new table's own TOAST table.
    unsafe fn flush(&mut self) {
        let options = pg_sys::TABLE_INSERT_SKIP_FSM | pg_sys::TABLE_INSERT_FROZEN;
        // SAFETY: the first slots hold rows. They let go of them before that memory is freed.
        unsafe {
            let (command, slots) = (pg_sys::GetCurrentCommandId(true), self.slots.as_mut_ptr());
            let outer = std::ptr::replace(&raw mut pg_sys::CurrentMemoryContext, self.memory.value());
            pg_sys::heap_multi_insert(self.table, slots, self.filled as i32, command, options as _, self.bulk);
            pg_sys::CurrentMemoryContext = outer;
            for &slot in &self.slots[..std::mem::take(&mut self.filled)] {
                (*(*slot).tts_ops).clear.expect("every slot can be cleared")(slot);
            }
            self.memory.reset();
        }
    }

    unsafe fn close(mut self) {
        // SAFETY: each is ours, and is not used again.
        unsafe {
            self.flush();
            self.slots.iter().for_each(|&slot| pg_sys::ExecDropSingleTupleTableSlot(slot));
            pg_sys::FreeBulkInsertState(self.bulk);
            pg_sys::table_close(self.table, pg_sys::NoLock as i32);
        }
    }
}
