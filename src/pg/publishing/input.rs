//! Reads the arguments of a call, and resolves the names in them.

use std::ffi::{CStr, CString};
use std::ptr::null_mut;

use pgrx::AnyElement;
use pgrx::pg_sys::{self, JsonbIteratorToken, jbvType};

use super::owned;
use crate::pg::{Oid, hooks, server};

/// Of all the numbers in a `jsonb` argument, written out.
const MAX_DIGITS: usize = 64 << 10;

pub enum Oversized {
    Whole,
    Numbers,
}

/// A `jsonb` argument as text. `Err` if it takes more than `max_bytes`, or far more as text.
/// pgrx's own conversion builds a tree many times the size, and panics on deep nesting.
pub fn jsonb_argument(argument: AnyElement, max_bytes: usize) -> Result<String, Oversized> {
    assert!(argument.oid() == pg_sys::JSONBOID, "an argument of type {} is no jsonb", argument.oid());
    let datum = argument.datum();
    // SAFETY: the datum is a jsonb, as just checked, and not NULL.
    unsafe {
        let bytes = pg_sys::toast_raw_datum_size(datum);
        if bytes > max_bytes {
            return Err(Oversized::Whole);
        }
        let jsonb = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::Jsonb>();
        let root = &raw mut (*jsonb).root;
        if hooks::guard("json_size") {
            check_growth(root, max_bytes)?;
        }
        let text = pg_sys::JsonbToCString(null_mut(), root, bytes as _);
        let copy = owned(text);
        pg_sys::pfree(text.cast());
        Ok(copy)
    }
}

/// A number such as 1e100000 is short only in binary, and a control character is written as six bytes.
///
/// # Safety
/// `root` must be that of a detoasted `jsonb`.
unsafe fn check_growth(root: *mut pg_sys::JsonbContainer, max_growth: usize) -> Result<(), Oversized> {
    let (mut digits, mut growth) = (0, 0);
    // SAFETY: the iterator fills in `value` for these tokens, and its type says which member is set.
    unsafe {
        let mut iterator = pg_sys::JsonbIteratorInit(root);
        let mut value = pg_sys::JsonbValue::default();
        loop {
            server::check_for_interrupts();
            match pg_sys::JsonbIteratorNext(&mut iterator, &mut value, false) {
                JsonbIteratorToken::WJB_DONE => return Ok(()),
                JsonbIteratorToken::WJB_KEY | JsonbIteratorToken::WJB_VALUE | JsonbIteratorToken::WJB_ELEM => {}
                _ => continue,
            }
            if value.type_ == jbvType::jbvNumeric {
                digits += numeric_length(value.val.numeric.into());
            } else if value.type_ == jbvType::jbvString {
                let string =
                    std::slice::from_raw_parts(value.val.string.val.cast::<u8>(), value.val.string.len as usize);
                growth += 5 * string.iter().filter(|byte| **byte < b' ').count();
            }
            if digits > MAX_DIGITS {
                return Err(Oversized::Numbers);
            }
            if growth > max_growth {
                return Err(Oversized::Whole);
            }
        }
    }
}

/// How long a number is when written out, which is at most 150 kB.
///
/// # Safety
/// `number` must be a `numeric`.
pub(super) unsafe fn numeric_length(number: pg_sys::Datum) -> usize {
    // SAFETY: the output function returns a new string.
    unsafe {
        let text = pg_sys::OidOutputFunctionCall(Oid::from(pg_sys::F_NUMERIC_OUT), number);
        let length = CStr::from_ptr(text).count_bytes();
        pg_sys::pfree(text.cast());
        length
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
        let tuple = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::PUBLICATIONNAME as _, name.as_ptr().into());
        if tuple.is_null() {
            return None;
        }
        let publication = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_publication>(tuple);
        let found = (publication.oid, publication.pubowner);
        pg_sys::ReleaseSysCache(tuple);
        Some(found)
    }
}
