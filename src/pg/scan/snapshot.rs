//! The snapshot that scans share.

use pgrx::pg_sys;

/// What a statement that began now would see.
pub struct Snapshot(pub(super) pg_sys::Snapshot);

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
