//! Walks a B-tree that leads with a `bigint`, without the executor.
//!
//! SQL descends the tree once for each id, and visits a deleted row's page three times. Here nearby ids share one
//! descent, and a row is read, checked and then locked or deleted while its page is pinned. No user's code runs.
//!
//! After an error, the abort of the (sub)transaction releases everything.

mod catalogue;
mod change;
mod pages;
mod snapshot;

use std::ffi::CString;
use std::ptr::null_mut;

pub use catalogue::{lock_for_reading, table_id, usable_indexes};
pub use change::Strength;
pub use pages::HeapTid;
use pgrx::pg_sys;
pub use snapshot::Snapshot;

use super::values::Cell;
use super::{Fields, Oid, buffer, hooks, server};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Lock,
    Delete,
}

/// The lifetime keeps a scan inside the closure that [`Scan::with`] calls, and so inside its (sub)transaction.
pub struct Scan<'a> {
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    scan: pg_sys::IndexScanDesc,
    slot: *mut pg_sys::TupleTableSlot,
    map_buffer: pg_sys::Buffer,
    /// The page last read in heap order. It stays pinned, since the next rows are often on it too.
    page_buffer: pg_sys::Buffer,
    /// The position of each wanted column, and its value in the row last fetched.
    columns: Vec<usize>,
    cells: Vec<Cell>,
    access: Access,
    /// False once the index has returned its last entry for the keys sought.
    has_more_entries: bool,
    at: Position,
    skips_locked: bool,
    deleted: u64,
    _snapshot: &'a Snapshot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Nowhere,
    AtEntry,
    AtRow,
}

impl<'a> Scan<'a> {
    /// The first of `columns` is the key, and `index` one of its [`usable_indexes`].
    /// Checks the current role's rights, and waits for the table's lock.
    pub fn with<T>(
        table: Oid,
        index: Oid,
        columns: &[&str],
        access: Access,
        snapshot: &'a Snapshot,
        work: impl FnOnce(&mut Scan) -> T,
    ) -> T {
        let mut scan = Self::open(table, index, columns, access, snapshot);
        let result = work(&mut scan);
        // SAFETY: each is ours, and is not used again. The locks last until the transaction ends.
        unsafe {
            for pin in [scan.map_buffer, scan.page_buffer].into_iter().filter(|&pin| pin != buffer::NONE) {
                pg_sys::ReleaseBuffer(pin);
            }
            pg_sys::ExecDropSingleTupleTableSlot(scan.slot);
            pg_sys::index_endscan(scan.scan);
            pg_sys::index_close(scan.index, pg_sys::NoLock as i32);
            pg_sys::table_close(scan.table, pg_sys::NoLock as i32);
        }
        result
    }

    fn open(table: Oid, index: Oid, columns: &[&str], access: Access, snapshot: &'a Snapshot) -> Self {
        let (lock, right) = match access {
            Access::Read => (pg_sys::AccessShareLock, pg_sys::ACL_SELECT),
            Access::Lock => (pg_sys::RowShareLock, pg_sys::ACL_UPDATE),
            Access::Delete => (pg_sys::RowExclusiveLock, pg_sys::ACL_DELETE),
        };
        // SAFETY: the table is locked before its indexes and columns are looked up, and stays open until the scan ends.
        unsafe {
            let relation = pg_sys::table_open(table, lock as i32);
            let (class, name) = (&*(*relation).rd_rel, pg_sys::get_rel_name(table));
            let is_plain = class.relkind as u8 == pg_sys::RELKIND_RELATION && class.relam == pg_sys::HEAP_TABLE_AM_OID;
            assert!(is_plain, "only plain tables in PostgreSQL's own storage are supported");
            let allowed = pg_sys::pg_class_aclcheck(table, server::current_role(), right as _);
            pg_sys::aclcheck_error(allowed, pg_sys::ObjectType::OBJECT_TABLE, name);
            if access != Access::Read {
                pg_sys::PreventCommandIfReadOnly(c"pruning".as_ptr());
            }
            if access == Access::Delete {
                pg_sys::CheckCmdReplicaIdentity(relation, pg_sys::CmdType::CMD_DELETE);
            }
            let number = |name: &&str| pg_sys::get_attnum(table, CString::new(*name).unwrap_or_default().as_ptr());
            let numbers: Vec<_> = columns.iter().map(number).collect();
            assert!(numbers.iter().all(|number| *number > 0), "one of these columns is missing: {columns:?}");
            let cell = |number: &i16| Cell { datum: 0.into(), is_null: true, oid: pg_sys::get_atttype(table, *number) };
            assert!(usable_indexes(table, columns[0]).contains(&index), "the index cannot be used");
            let index = pg_sys::index_open(index, pg_sys::AccessShareLock as i32);
            #[cfg(not(any(feature = "pg18", feature = "pg19")))]
            let scan = pg_sys::index_beginscan(relation, index, snapshot.as_ptr(), 2, 0);
            #[cfg(feature = "pg18")]
            let scan = pg_sys::index_beginscan(relation, index, snapshot.as_ptr(), null_mut(), 2, 0);
            #[cfg(feature = "pg19")]
            let scan = pg_sys::index_beginscan(relation, index, snapshot.as_ptr(), null_mut(), 2, 0, 0);
            (*scan).xs_want_itup = true;
            Self {
                table: relation,
                index,
                scan,
                slot: pg_sys::table_slot_create(relation, null_mut()),
                map_buffer: buffer::NONE,
                page_buffer: buffer::NONE,
                columns: numbers.iter().map(|number| *number as usize - 1).collect(),
                cells: numbers.iter().map(cell).collect(),
                access,
                has_more_entries: false,
                at: Position::Nowhere,
                skips_locked: hooks::guard("skip_locked"),
                deleted: 0,
                _snapshot: snapshot,
            }
        }
    }

    /// Starts again, on the keys from `low` to `high`.
    pub fn seek(&mut self, low: i64, high: i64) {
        let mut keys = [pg_sys::ScanKeyData::default(); 2];
        let (at_least, at_most) =
            (pg_sys::BTGreaterEqualStrategyNumber as u16, pg_sys::BTLessEqualStrategyNumber as u16);
        // SAFETY: the scan was begun for two keys, which are copied, and the index's first column is an int8.
        unsafe {
            pg_sys::ScanKeyInit(&mut keys[0], 1, at_least, pg_sys::F_INT8GE.into(), low.into());
            pg_sys::ScanKeyInit(&mut keys[1], 1, at_most, pg_sys::F_INT8LE.into(), high.into());
            pg_sys::index_rescan(self.scan, keys.as_mut_ptr(), 2, null_mut(), 0);
        }
        (self.has_more_entries, self.at) = (true, Position::Nowhere);
    }

    /// The key of the next index entry, whose row may be invisible. If the index is damaged, the row has another key.
    pub fn next_key(&mut self) -> Option<i64> {
        // SAFETY: the scan has keys and has not ended. An entry has a header of 8 bytes, 8 more if it has a NULL, and
        // then its first column, which is not NULL since it has met the keys.
        unsafe {
            if !self.has_more_entries
                || pg_sys::index_getnext_tid(self.scan, pg_sys::ScanDirection::ForwardScanDirection).is_null()
            {
                (self.has_more_entries, self.at) = (false, Position::Nowhere);
                return None;
            }
            self.at = Position::AtEntry;
            let entry = (*self.scan).xs_itup;
            let has_nulls = u32::from((*entry).t_info) & pg_sys::INDEX_NULL_MASK != 0;
            Some(entry.byte_add(if has_nulls { 16 } else { 8 }).cast::<i64>().read_unaligned())
        }
    }

    /// Whether the entry has a visible row. Like an index-only scan, it reads the table only if it must.
    pub fn is_visible(&mut self) -> bool {
        assert!(self.at == Position::AtEntry);
        // SAFETY: at an entry. The buffer is ours until the scan ends.
        let status = unsafe {
            let block = pgrx::itemptr::item_pointer_get_block_number(&raw const (*self.scan).xs_heaptid);
            pg_sys::visibilitymap_get_status(self.table, block, &mut self.map_buffer)
        };
        u32::from(status) & pg_sys::VISIBILITYMAP_ALL_VISIBLE != 0 || self.fetch()
    }

    fn fetch(&mut self) -> bool {
        assert!(self.at != Position::Nowhere);
        if self.at == Position::AtEntry {
            // SAFETY: at an entry, with a slot of this table.
            let found = unsafe { pg_sys::index_fetch_heap(self.scan, self.slot) };
            self.at = if found { Position::AtRow } else { Position::Nowhere };
        }
        self.at == Position::AtRow
    }

    /// The entry's row as the table has it, if it is visible.
    pub fn row(&mut self) -> Option<Fields<'_>> {
        if !self.fetch() {
            return None;
        }
        // SAFETY: the slot holds a row, and pins its page until the scan moves, which the borrow prevents. The row is
        // deformed as far as the last wanted column.
        unsafe {
            let wanted = self.columns.iter().max().map_or(1, |last| *last as i32 + 1);
            if i32::from((*self.slot).tts_nvalid) < wanted {
                pg_sys::slot_getsomeattrs_int(self.slot, wanted);
            }
            for (cell, &at) in self.cells.iter_mut().zip(&self.columns) {
                (cell.datum, cell.is_null) = (*(*self.slot).tts_values.add(at), *(*self.slot).tts_isnull.add(at));
            }
        }
        Some(Fields(&self.cells))
    }
}
