//! Walks a B-tree that leads with a `bigint`, without the executor.
//!
//! SQL descends the tree once for each id, and visits a deleted row's page three times. Here nearby ids share one
//! descent, and a row is read, judged and then locked or deleted while its page is at hand. No user's code runs.
//!
//! After an error, the abort of the (sub)transaction releases everything, so `Drop` does nothing while unwinding.

use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, TM_Result};

use super::report::{Code, fail};
use super::values::Cell;
use super::{Fields, Oid, disk, hooks, server};

/// In deleted rows: about half a megabyte of WAL.
const WAKE_WAL_WRITER_EVERY: u64 = 2048;

/// What a statement that began now would see.
pub struct Snapshot(pg_sys::Snapshot);

impl Snapshot {
    pub fn take() -> Self {
        // SAFETY: registering makes a copy that lives until we are dropped.
        unsafe {
            pg_sys::CommandCounterIncrement();
            Self(pg_sys::RegisterSnapshot(pg_sys::GetTransactionSnapshot()))
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            // SAFETY: registered by `take`, in the same (sub)transaction.
            unsafe { pg_sys::UnregisterSnapshot(self.0) }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Lock,
    Delete,
}

#[derive(Clone, Copy)]
pub enum Strength {
    KeyShare,
    NoKeyUpdate,
    Update,
}

pub struct Scan<'a> {
    table: pg_sys::Relation,
    index: pg_sys::Relation,
    scan: pg_sys::IndexScanDesc,
    slot: *mut pg_sys::TupleTableSlot,
    map_buffer: pg_sys::Buffer,
    /// The position of each wanted column, and its value in the row last fetched.
    columns: Vec<usize>,
    cells: Vec<Cell>,
    access: Access,
    /// The index has more entries for the keys sought, as far as we know.
    is_under_way: bool,
    at: Position,
    skips_locked: bool,
    deleted: u64,
    _snapshot: &'a Snapshot,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Position {
    Nowhere,
    AtEntry,
    AtEarlierEntry(Place),
    AtRow,
}

/// Where an index entry points, as block and offset.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u32, u16);

impl<'a> Scan<'a> {
    /// The first of `columns` is the key. Checks the current role's rights, and waits for the table's lock.
    pub fn open(table: Oid, columns: &[&str], access: Access, snapshot: &'a Snapshot) -> Self {
        let (lock, right) = match access {
            Access::Read => (pg_sys::AccessShareLock, pg_sys::ACL_SELECT),
            Access::Lock => (pg_sys::RowShareLock, pg_sys::ACL_UPDATE),
            Access::Delete => (pg_sys::RowExclusiveLock, pg_sys::ACL_DELETE),
        };
        // SAFETY: the table is locked before its indexes and columns are looked up, and stays open until we are dropped.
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
            let index = open_index(relation, numbers[0]).unwrap_or_else(|| {
                let cause = format!("no ascending index on the bigint column {} can be used now", columns[0]);
                fail(Code::ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, cause, "See prune_check(), and try again.")
            });
            #[cfg(not(feature = "pg18"))]
            let scan = pg_sys::index_beginscan(relation, index, snapshot.0, 2, 0);
            #[cfg(feature = "pg18")]
            let scan = pg_sys::index_beginscan(relation, index, snapshot.0, null_mut(), 2, 0);
            (*scan).xs_want_itup = true;
            Self {
                table: relation,
                index,
                scan,
                slot: pg_sys::table_slot_create(relation, null_mut()),
                map_buffer: pg_sys::InvalidBuffer as i32,
                columns: numbers.iter().map(|number| *number as usize - 1).collect(),
                cells: numbers.iter().map(cell).collect(),
                access,
                is_under_way: false,
                at: Position::Nowhere,
                skips_locked: hooks::guard("skip_locked"),
                deleted: 0,
                _snapshot: snapshot,
            }
        }
    }

    /// Whether a DELETE means more than removing rows: foreign keys are triggers too.
    pub fn has_triggers_or_rules(&self) -> bool {
        // SAFETY: the table is open.
        unsafe { !(*self.table).trigdesc.is_null() || !(*self.table).rd_rules.is_null() }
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
        (self.is_under_way, self.at) = (true, Position::Nowhere);
    }

    /// The key of the next index entry, whose row may be invisible. If the index is damaged, the row has another key.
    pub fn next_key(&mut self) -> Option<i64> {
        // SAFETY: the scan has keys and has not ended. An entry has a header of 8 bytes, 8 more if it has a NULL, and
        // then its first column, which is not NULL since it has met the keys.
        unsafe {
            if !self.is_under_way
                || pg_sys::index_getnext_tid(self.scan, pg_sys::ScanDirection::ForwardScanDirection).is_null()
            {
                (self.is_under_way, self.at) = (false, Position::Nowhere);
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
        // SAFETY: at an entry. The buffer is ours until we are dropped.
        let status = unsafe {
            let block = pgrx::itemptr::item_pointer_get_block_number(&raw const (*self.scan).xs_heaptid);
            pg_sys::visibilitymap_get_status(self.table, block, &mut self.map_buffer)
        };
        u32::from(status) & pg_sys::VISIBILITYMAP_ALL_VISIBLE != 0 || self.fetch()
    }

    pub fn entry(&self) -> Place {
        assert!(self.at == Position::AtEntry);
        // SAFETY: the scan is at an entry.
        let (block, offset) = pgrx::itemptr::item_pointer_get_both(unsafe { (*self.scan).xs_heaptid });
        Place(block, offset)
    }

    /// Makes [`Self::row`] read an earlier [`Self::entry`] of this scan, which itself goes on from where it was.
    pub fn revisit(&mut self, place: Place) {
        self.at = Position::AtEarlierEntry(place);
    }

    fn fetch(&mut self) -> bool {
        let found = match self.at {
            // SAFETY: at an entry, with a slot of this table.
            Position::AtEntry => unsafe { pg_sys::index_fetch_heap(self.scan, self.slot) },
            // SAFETY: the same call, but without marking the current entry dead if this row is. As in a bitmap scan, a
            // row that has taken the place since is too new for our snapshot, and our lock keeps the file's length.
            Position::AtEarlierEntry(Place(block, offset)) => unsafe {
                let (mut place, mut again) = (pg_sys::ItemPointerData::default(), false);
                pgrx::itemptr::item_pointer_set_all(&mut place, block, offset);
                let fetch = (*(*self.table).rd_tableam).index_fetch_tuple.expect("every heap has it");
                let (heap, snapshot, slot) = ((*self.scan).xs_heapfetch, (*self.scan).xs_snapshot, self.slot);
                pg_sys::ffi::pg_guard_ffi_boundary(|| fetch(heap, &mut place, snapshot, slot, &mut again, null_mut()))
            },
            Position::Nowhere | Position::AtRow => panic!("the scan is at no entry"),
        };
        self.at = if found { Position::AtRow } else { Position::Nowhere };
        found
    }

    /// The entry's row as the table has it, if it is visible.
    pub fn row(&mut self) -> Option<Fields<'_>> {
        if !self.fetch() {
            return None;
        }
        // SAFETY: the slot holds a row, and pins its page until the scan moves, which the borrow prevents. The row is
        // deformed as far as the last wanted column.
        unsafe {
            pg_sys::slot_getsomeattrs_int(self.slot, self.columns.iter().max().map_or(1, |last| *last as i32 + 1));
            for (cell, &at) in self.cells.iter_mut().zip(&self.columns) {
                (cell.datum, cell.is_null) = (*(*self.slot).tts_values.add(at), *(*self.slot).tts_isnull.add(at));
            }
        }
        Some(Fields(&self.cells))
    }

    fn place(&self) -> pg_sys::ItemPointerData {
        assert!(self.at == Position::AtRow);
        // SAFETY: the slot holds a row.
        unsafe { (*self.slot).tts_tid }
    }

    /// The `ctid` of the row last read.
    pub fn ctid(&self) -> String {
        let (block, offset) = pgrx::itemptr::item_pointer_get_both(self.place());
        format!("({block},{offset})")
    }

    /// Locks the row last read. False if somebody holds it, or has changed it since the snapshot.
    pub fn try_lock(&mut self, strength: Strength) -> bool {
        assert!(self.access == Access::Lock);
        let mode = match strength {
            Strength::KeyShare => pg_sys::LockTupleMode::LockTupleKeyShare,
            Strength::NoKeyUpdate => pg_sys::LockTupleMode::LockTupleNoKeyExclusive,
            Strength::Update => pg_sys::LockTupleMode::LockTupleExclusive,
        };
        let wait = if self.skips_locked {
            pg_sys::LockWaitPolicy::LockWaitSkip
        } else {
            pg_sys::LockWaitPolicy::LockWaitBlock
        };
        let mut row = pg_sys::HeapTupleData { t_self: self.place(), ..Default::default() };
        let (mut buffer, mut failure) = (0, pg_sys::TM_FailureData::default());
        // SAFETY: our snapshot keeps the row in its place. The call returns its page pinned, whatever the result.
        unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            let result =
                pg_sys::heap_lock_tuple(self.table, &mut row, command, mode, wait, true, &mut buffer, &mut failure);
            pg_sys::ReleaseBuffer(buffer);
            result == TM_Result::TM_Ok
        }
    }

    /// Deletes the row last read, waiting for its lock as DELETE does. False if somebody else has deleted it.
    pub fn delete(&mut self) -> bool {
        assert!(self.access == Access::Delete && !self.has_triggers_or_rules());
        let (mut place, mut failure) = (self.place(), pg_sys::TM_FailureData::default());
        // SAFETY: our snapshot keeps the row in its place. This is what DELETE comes to without triggers or rules.
        let result = unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            pg_sys::heap_delete(self.table, &mut place, command, null_mut(), true, &mut failure, false)
        };
        self.deleted += 1;
        if self.deleted.is_multiple_of(WAKE_WAL_WRITER_EVERY) {
            disk::wake_wal_writer();
        }
        if result == TM_Result::TM_SelfModified {
            let hint = "An index is damaged. Find it with pg_amcheck, and REINDEX it.";
            fail(Code::ERRCODE_INDEX_CORRUPTED, "an index led to one row twice", hint);
        }
        if result != TM_Result::TM_Ok && result != TM_Result::TM_Deleted {
            fail(Code::ERRCODE_T_R_SERIALIZATION_FAILURE, "a row was changed while we deleted it", "Try again.");
        }
        result == TM_Result::TM_Ok
    }
}

impl Drop for Scan<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        // SAFETY: each is ours, and is not used again. The locks last until the transaction ends.
        unsafe {
            if self.map_buffer != pg_sys::InvalidBuffer as i32 {
                pg_sys::ReleaseBuffer(self.map_buffer);
            }
            pg_sys::ExecDropSingleTupleTableSlot(self.slot);
            pg_sys::index_endscan(self.scan);
            pg_sys::index_close(self.index, pg_sys::NoLock as i32);
            pg_sys::table_close(self.table, pg_sys::NoLock as i32);
        }
    }
}

/// A whole, ascending B-tree that leads with this int8 column, and that the planner too would trust now.
///
/// # Safety
/// `table` must be open and locked.
unsafe fn open_index(table: pg_sys::Relation, column: i16) -> Option<pg_sys::Relation> {
    // SAFETY: the table's lock keeps its indexes from being dropped, and each is read only while it is open.
    unsafe {
        let list = pg_sys::RelationGetIndexList(table).as_ref()?;
        for cell in std::slice::from_raw_parts(list.elements, list.length as usize) {
            let id = cell.oid_value;
            let index = pg_sys::index_open(id, pg_sys::AccessShareLock as i32);
            let (form, born) = (&*(*index).rd_index, pg_sys::HeapTupleHeaderGetXmin((*(*index).rd_indextuple).t_data));
            if (*(*index).rd_rel).relam == pg_sys::BTREE_AM_OID
                && form.indisvalid
                && (!form.indcheckxmin || pg_sys::TransactionIdPrecedes(born, pg_sys::TransactionXmin))
                && *form.indkey.values.as_ptr() == column
                && (*(*index).rd_opfamily, *(*index).rd_opcintype) == (pg_sys::INTEGER_BTREE_FAM_OID, pg_sys::INT8OID)
                && *(*index).rd_indoption as u32 & pg_sys::INDOPTION_DESC == 0
                && pg_sys::heap_attisnull((*index).rd_indextuple, pg_sys::Anum_pg_index_indpred as i32, null_mut())
            {
                return Some(index);
            }
            pg_sys::index_close(index, pg_sys::AccessShareLock as i32);
        }
        None
    }
}

pub fn table_id(name: &str, schema: Oid) -> Option<Oid> {
    let name = CString::new(name).ok()?;
    // SAFETY: a catalogue lookup.
    Some(unsafe { pg_sys::get_relname_relid(name.as_ptr(), schema) }).filter(|id| *id != Oid::INVALID)
}
