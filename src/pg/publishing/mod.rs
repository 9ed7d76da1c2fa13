//! Row filters, and what else the code of publications needs from the server's internals.

mod filter;
mod folding;
pub mod input;
pub mod locks;
mod relation;
mod safety;
mod syntax;
mod tree;

use std::ffi::{CStr, c_char};

pub use filter::{Filter, in_canonical_form, inspect_filters, inspect_published_filter, membership};
pub use relation::{Column, Generated, Identity, Relation};

pub const SERVER_MAJOR: u32 = pgrx::pg_sys::PG_VERSION_NUM / 10_000;

/// # Safety
/// `text` must end with a NUL.
unsafe fn owned(text: *const c_char) -> String {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(text) }.to_str();
    // A lossy copy of a name or a constant would mean something else.
    text.map(str::to_owned).unwrap_or_else(|_| {
        super::report::fail(
            super::report::Code::ERRCODE_CHARACTER_NOT_IN_REPERTOIRE,
            "a name or a constant is not valid UTF-8",
            "In a database of another encoding, shapes can use only ASCII.",
        )
    })
}
