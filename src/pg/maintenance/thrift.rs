//! Settings for our own processes alone, where the administrator has left the server's at their defaults.

use std::ffi::CStr;

use crate::pg::{guc, hooks};

/// So that a vacuum or an index build, with the rest of its process, stays within 64 MB.
const MAINTENANCE_MEMORY: &CStr = c"40MB";

/// Most of our WAL is whole pages, which compress to less than half.
pub fn thrifty_settings<'a>() -> impl Iterator<Item = (&'a CStr, &'a CStr)> {
    // Before PostgreSQL 15, and in a build without lz4, there is only the slower pglz.
    let method = if guc::accepts(c"wal_compression", c"lz4") { c"lz4" } else { c"on" };
    let settings = [(c"wal_compression", c"off", method), (c"maintenance_work_mem", c"65536", MAINTENANCE_MEMORY)];
    settings
        .into_iter()
        .filter(|(name, default, _)| guc::text_of(name).as_deref() == Some(default) && hooks::guard("thrifty_settings"))
        .map(|(name, _, ours)| (name, ours))
}
