//! Finds the table and the index for a scan.

use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys;

use crate::pg::{Oid, Sql};

/// A whole, ascending B-tree that leads with this int8 column, and that the planner too would trust now.
///
/// # Safety
/// `table` must be open and locked.
pub(super) unsafe fn open_index(table: pg_sys::Relation, column: i16) -> Option<pg_sys::Relation> {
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

/// Until the (sub)transaction ends. Waits only briefly.
pub fn lock_for_reading(table: Oid) {
    let mode = pg_sys::AccessShareLock as _;
    // SAFETY: both take any id.
    unsafe {
        if !pg_sys::ConditionalLockRelationOid(table, mode) {
            Sql::private().in_frame(|| pg_sys::LockRelationOid(table, mode));
        }
    }
}
