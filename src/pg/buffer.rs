//! The content lock of a buffer, whose functions PostgreSQL 19 has renamed.

use pgrx::pg_sys;

pub(super) const NONE: pg_sys::Buffer = pg_sys::InvalidBuffer as _;

/// # Safety
/// The buffer must be pinned, and not locked by us.
pub(super) unsafe fn lock_shared(buffer: pg_sys::Buffer) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg19"))]
        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as _);
        #[cfg(feature = "pg19")]
        pg_sys::LockBufferInternal(buffer, pg_sys::BufferLockMode::BUFFER_LOCK_SHARE);
    }
}

/// # Safety
/// The buffer must be locked by us.
pub(super) unsafe fn unlock(buffer: pg_sys::Buffer) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(not(feature = "pg19"))]
        pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as _);
        #[cfg(feature = "pg19")]
        pg_sys::UnlockBuffer(buffer);
    }
}
