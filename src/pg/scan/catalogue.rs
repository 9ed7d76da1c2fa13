//! Finds the table and the index for a scan.

use std::ffi::CString;
use std::ptr::null_mut;

use pgrx::pg_sys;

use crate::pg::lock::{Lock, Until};
use crate::pg::{Oid, Sql};

/// The ascending B-trees that lead with this int8 column, are not partial, and that the planner could use now. They
/// stay locked until the (sub)transaction ends.
pub fn usable_indexes(table: Oid, column: &str) -> Vec<Oid> {
    let (mut usable, lock) = (Vec::new(), pg_sys::AccessShareLock as i32);
    // SAFETY: the table's lock keeps its indexes from being dropped, and each is read only while it is open.
    unsafe {
        let relation = pg_sys::table_open(table, lock);
        let column = pg_sys::get_attnum(table, CString::new(column).unwrap_or_default().as_ptr());
        let list = pg_sys::RelationGetIndexList(relation).as_ref();
        for cell in list.map_or(&[][..], |list| std::slice::from_raw_parts(list.elements, list.length as usize)) {
            let id = cell.oid_value;
            let index = pg_sys::index_open(id, lock);
            let (form, xmin) = (&*(*index).rd_index, pg_sys::HeapTupleHeaderGetXmin((*(*index).rd_indextuple).t_data));
            let is_usable = (*(*index).rd_rel).relam == pg_sys::BTREE_AM_OID
                && form.indisvalid
                && (!form.indcheckxmin || pg_sys::TransactionIdPrecedes(xmin, pg_sys::TransactionXmin))
                && *form.indkey.values.as_ptr() == column
                && (*(*index).rd_opfamily, *(*index).rd_opcintype) == (pg_sys::INTEGER_BTREE_FAM_OID, pg_sys::INT8OID)
                && *(*index).rd_indoption as u32 & pg_sys::INDOPTION_DESC == 0
                && pg_sys::heap_attisnull((*index).rd_indextuple, pg_sys::Anum_pg_index_indpred as i32, null_mut());
            usable.extend(is_usable.then_some(id));
            pg_sys::index_close(index, if is_usable { pg_sys::NoLock as i32 } else { lock });
        }
        pg_sys::table_close(relation, pg_sys::NoLock as i32);
    }
    usable
}

pub fn table_id(name: &str, schema: Oid) -> Option<Oid> {
    let name = CString::new(name).ok()?;
    // SAFETY: a catalogue lookup.
    Some(unsafe { pg_sys::get_relname_relid(name.as_ptr(), schema) }).filter(|id| *id != Oid::INVALID)
}

/// Until the (sub)transaction ends. Waits only briefly.
pub fn lock_for_reading(table: Oid) {
    let lock = Lock::table(table, pg_sys::AccessShareLock as _);
    if !lock.try_acquire(Until::TransactionEnds) {
        Sql::as_extension_owner().in_frame(|| lock.acquire(Until::TransactionEnds));
    }
}
