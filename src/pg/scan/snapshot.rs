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

    /// Lets the statements of `work` see this snapshot, if they are [`crate::pg::Sql::in_one_snapshot`].
    pub fn lend<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: it is registered. If `work` raises an error, the abort of the (sub)transaction pops it.
        unsafe {
            pg_sys::PushActiveSnapshot(self.0);
            let result = work();
            pg_sys::PopActiveSnapshot();
            result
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
