//! The snapshot that scans share.

use pgrx::pg_sys;

use crate::pg::transaction::TransactionScope;

/// What a statement that began now would see. Using it after its (sub)transaction has ended raises an error.
pub struct Snapshot {
    registered: pg_sys::Snapshot,
    owner: pg_sys::ResourceOwner,
    scope: TransactionScope,
}

impl Snapshot {
    pub fn take() -> Self {
        let scope = TransactionScope::current();
        // SAFETY: in a transaction. Its resource owner keeps the registered copy until we are dropped or it ends.
        unsafe {
            pg_sys::CommandCounterIncrement();
            let owner = pg_sys::CurTransactionResourceOwner;
            Self { registered: pg_sys::RegisterSnapshotOnOwner(pg_sys::GetTransactionSnapshot(), owner), owner, scope }
        }
    }

    pub(super) fn as_ptr(&self) -> pg_sys::Snapshot {
        assert!(self.scope.is_open(), "a snapshot is used after its transaction has ended");
        self.registered
    }

    /// Lets the statements of `work` see this snapshot, if they are [`crate::pg::Sql::in_one_snapshot`].
    pub fn while_active<T>(&self, work: impl FnOnce() -> T) -> T {
        // SAFETY: it is registered. If `work` raises an error, the abort of the (sub)transaction pops it.
        unsafe {
            pg_sys::PushActiveSnapshot(self.as_ptr());
            let result = work();
            pg_sys::PopActiveSnapshot();
            result
        }
    }
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if !std::thread::panicking() && self.scope.is_open() {
            // SAFETY: the owner lives as long as its (sub)transaction.
            unsafe { pg_sys::UnregisterSnapshotFromOwner(self.registered, self.owner) }
        }
    }
}
