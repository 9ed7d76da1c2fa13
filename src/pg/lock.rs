//! Heavyweight locks, most of them on things that are not tables. Unlike advisory locks, no other role can take those.

use pgrx::pg_sys::{self, LockAcquireResult, LockTagType};

use super::{Oid, server};

#[derive(Clone, Copy)]
pub struct Lock {
    tag: pg_sys::LOCKTAG,
    mode: pg_sys::LOCKMODE,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Until {
    TransactionEnds,
    /// Outlasts commits. An abort of the top transaction also ends it.
    Released,
}

impl Lock {
    pub(super) fn object(database: Oid, class: Oid, object: Oid, part: u16, mode: u32) -> Self {
        let tag = pg_sys::LOCKTAG {
            locktag_field1: database.into(),
            locktag_field2: class.into(),
            locktag_field3: object.into(),
            locktag_field4: part,
            locktag_type: LockTagType::LOCKTAG_OBJECT as u8,
            locktag_lockmethodid: pg_sys::DEFAULT_LOCKMETHOD as u8,
        };
        Self { tag, mode: mode as i32 }
    }

    /// Held by whoever runs the task with this number in this database.
    pub fn runner(task: u16) -> Self {
        Self::object(server::database(), pg_sys::ExtensionRelationId, Oid::INVALID, task + 1, pg_sys::ExclusiveLock)
    }

    /// Held by whoever records or reads the baseline of this database.
    pub fn baseline() -> Self {
        Self::runner(u16::MAX - 1)
    }

    /// On a table or an index.
    pub(super) fn table(table: Oid, mode: pg_sys::LOCKMODE) -> Self {
        let mut lock = Self::object(server::database(), table, Oid::INVALID, 0, mode as u32);
        lock.tag.locktag_type = LockTagType::LOCKTAG_RELATION as u8;
        lock
    }

    /// What LOCK TABLE takes.
    pub fn table_exclusive(table: Oid) -> Self {
        Self::table(table, pg_sys::AccessExclusiveLock as i32)
    }

    /// Conflicts with DROP EXTENSION.
    pub fn extension(extension: Oid) -> Self {
        Self::object(server::database(), pg_sys::ExtensionRelationId, extension, 0, pg_sys::AccessShareLock)
    }

    /// Conflicts with creating anything in this schema, and with nothing that reads or writes rows.
    pub fn schema(schema: Oid) -> Self {
        Self::object(server::database(), pg_sys::NamespaceRelationId, schema, 0, pg_sys::AccessExclusiveLock)
    }

    /// Conflicts with dropping, renaming, moving and copying this database.
    pub fn database() -> Self {
        Self::object(Oid::INVALID, pg_sys::DatabaseRelationId, server::database(), 0, pg_sys::RowExclusiveLock)
    }

    /// Makes new connections to this database wait.
    pub fn connections() -> Self {
        Self { mode: pg_sys::ShareLock as i32, ..Self::database() }
    }

    #[cfg(feature = "test_hooks")]
    pub(super) fn shared_advisory(first: u32, second: u32) -> Self {
        let mut lock = Self::object(server::database(), first.into(), second.into(), 2, pg_sys::ShareLock);
        lock.tag.locktag_type = LockTagType::LOCKTAG_ADVISORY as u8;
        lock.tag.locktag_lockmethodid = pg_sys::USER_LOCKMETHOD as u8;
        lock
    }

    pub(super) fn has_tag(self, tag: pg_sys::LOCKTAG) -> bool {
        let fields = |tag: pg_sys::LOCKTAG| {
            (tag.locktag_type, tag.locktag_field1, tag.locktag_field2, tag.locktag_field3, tag.locktag_field4)
        };
        fields(self.tag) == fields(tag)
    }

    /// Fails at once if another backend holds the lock or waits for it.
    pub fn try_acquire(self, until: Until) -> bool {
        self.request(until, true)
    }

    /// Waits as long as `lock_timeout` allows.
    pub fn acquire(self, until: Until) {
        self.request(until, false);
    }

    fn request(self, until: Until, at_once: bool) -> bool {
        // SAFETY: the tag is complete, and is copied.
        let result = unsafe { pg_sys::LockAcquire(&self.tag, self.mode, until == Until::Released, at_once) };
        if result == LockAcquireResult::LOCKACQUIRE_OK && server::in_transaction() {
            // SAFETY: in a transaction. The last holder may have changed the catalogues.
            unsafe { pg_sys::AcceptInvalidationMessages() };
        }
        result != LockAcquireResult::LOCKACQUIRE_NOT_AVAIL
    }

    /// For a lock held [`Until::Released`].
    pub fn release(self) {
        // SAFETY: releasing a lock that is not held only warns.
        unsafe { pg_sys::LockRelease(&self.tag, self.mode, true) };
    }

    /// Waits until the transactions that now hold a conflicting lock have ended. Does not queue for it.
    pub(super) fn wait_for_holders(self) {
        // SAFETY: the tag is complete.
        unsafe { pg_sys::WaitForLockers(self.tag, self.mode, false) }
    }

    /// For a lock that we hold.
    pub fn has_waiters(self) -> bool {
        // SAFETY: asking about a lock that is not held only warns.
        unsafe { pg_sys::LockHasWaiters(&self.tag, self.mode, true) }
    }

    pub fn is_free(self) -> bool {
        self.try_acquire(Until::Released) && {
            self.release();
            true
        }
    }
}
