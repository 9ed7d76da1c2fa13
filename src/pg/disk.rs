//! Free space on the server's file systems.

use std::ffi::CStr;
use std::mem::MaybeUninit;

/// Bytes that the server can still write under `path`, which is relative to the data directory.
pub fn free_bytes(path: &CStr) -> Option<i64> {
    let mut stats = MaybeUninit::<libc::statvfs>::uninit();
    // SAFETY: `path` is NUL-terminated, and `stats` is read only after the call has filled it.
    let stats = unsafe { (libc::statvfs(path.as_ptr(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init()) }?;
    i64::try_from(u128::from(stats.f_bavail) * u128::from(stats.f_frsize)).ok()
}
