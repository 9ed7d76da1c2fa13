//! Arguments and names, as the caller means them.

use std::ffi::CString;

use pgrx::pg_sys;

use super::owned;
use crate::pg::Oid;

/// A `jsonb` argument as text: `Ok(None)` for NULL, and `Err` if it takes more than `max_bytes`.
/// pgrx's own conversion builds a tree many times the size, and panics on deep nesting.
pub fn jsonb_argument(call: pg_sys::FunctionCallInfo, place: usize, max_bytes: usize) -> Result<Option<String>, ()> {
    // SAFETY: `call` is the running function's own, and the argument's type is checked by its declaration.
    unsafe {
        let Some(datum) = pgrx::pg_getarg_datum(call, place) else { return Ok(None) };
        let jsonb = pg_sys::pg_detoast_datum(datum.cast_mut_ptr());
        let bytes = pgrx::varsize_any(jsonb);
        if bytes > max_bytes {
            return Err(());
        }
        let text =
            pg_sys::JsonbToCString(std::ptr::null_mut(), &raw mut (*jsonb.cast::<pg_sys::Jsonb>()).root, bytes as _);
        // A number such as 1e100000 is short only in binary.
        let copy = (libc::strlen(text) <= 2 * max_bytes).then(|| owned(text));
        pg_sys::pfree(text.cast());
        copy.map(Some).ok_or(())
    }
}

/// Reads a table's name as SQL would, by the session's `search_path`. Raises an error if there is none.
pub fn table_named(name: &str) -> Oid {
    let name = CString::new(name).expect("a text holds no NUL");
    // SAFETY: the input function of regclass takes any string, and returns an id.
    unsafe {
        let (mut function, mut parameter) = (Oid::INVALID, Oid::INVALID);
        pg_sys::getTypeInputInfo(pg_sys::REGCLASSOID, &mut function, &mut parameter);
        Oid::from(pg_sys::OidInputFunctionCall(function, name.as_ptr().cast_mut(), parameter, -1).value() as u32)
    }
}

/// The id and the owner of the publication with exactly this name.
pub fn publication_named(name: &str) -> Option<(Oid, Oid)> {
    let name = CString::new(name).ok().filter(|name| name.count_bytes() < pg_sys::NAMEDATALEN as usize)?;
    // SAFETY: the name fits a `name`, and the tuple is valid between the search and the release.
    unsafe {
        let tuple = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::PUBLICATIONNAME as i32, name.as_ptr().into());
        if tuple.is_null() {
            return None;
        }
        let publication = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_publication>(tuple);
        let found = (publication.oid, publication.pubowner);
        pg_sys::ReleaseSysCache(tuple);
        Some(found)
    }
}
