//! Locks and deletes the row that a scan is at.

use std::ptr::null_mut;

use pgrx::pg_sys::{self, LockTupleMode, LockWaitPolicy, TM_Result};

use super::{Access, Position, Scan};
use crate::pg::disk;
use crate::pg::report::{Code, fail};

/// In deleted rows: about half a megabyte of WAL.
const WAKE_WAL_WRITER_EVERY: u64 = 2048;

#[derive(Clone, Copy)]
pub enum Strength {
    KeyShare = LockTupleMode::LockTupleKeyShare as _,
    NoKeyUpdate = LockTupleMode::LockTupleNoKeyExclusive as _,
    Update = LockTupleMode::LockTupleExclusive as _,
}

impl Scan<'_> {
    /// Whether a DELETE means more than removing rows: foreign keys are triggers too.
    pub fn has_triggers_or_rules(&self) -> bool {
        // SAFETY: the table is open.
        unsafe { !(*self.table).trigdesc.is_null() || !(*self.table).rd_rules.is_null() }
    }

    fn tid(&self) -> pg_sys::ItemPointerData {
        assert!(self.at == Position::AtRow);
        // SAFETY: the slot holds a row.
        unsafe { (*self.slot).tts_tid }
    }

    /// The `ctid` of the row last read.
    pub fn ctid(&self) -> String {
        let (block, offset) = pgrx::itemptr::item_pointer_get_both(self.tid());
        format!("({block},{offset})")
    }

    /// Locks the row last read. False if somebody holds it, or has changed it since the snapshot.
    pub fn try_lock(&mut self, strength: Strength) -> bool {
        assert!(self.access == Access::Lock);
        let mode = strength as LockTupleMode::Type;
        let wait = if self.skips_locked { LockWaitPolicy::LockWaitSkip } else { LockWaitPolicy::LockWaitBlock };
        let mut row = pg_sys::HeapTupleData { t_self: self.tid(), ..Default::default() };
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
        let (mut tid, mut failure) = (self.tid(), pg_sys::TM_FailureData::default());
        // SAFETY: our snapshot keeps the row in its place. This is all that DELETE does without triggers or rules.
        let result = unsafe {
            let command = pg_sys::GetCurrentCommandId(true);
            #[cfg(not(feature = "pg19"))]
            let result = pg_sys::heap_delete(self.table, &raw mut tid, command, null_mut(), true, &mut failure, false);
            #[cfg(feature = "pg19")]
            let result = pg_sys::heap_delete(self.table, &raw mut tid, command, 0, null_mut(), true, &mut failure);
            result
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
            fail(
                Code::ERRCODE_T_R_SERIALIZATION_FAILURE,
                "could not delete a row, because another transaction changed it",
                "Try again.",
            );
        }
        result == TM_Result::TM_Ok
    }
}
