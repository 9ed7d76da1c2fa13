//! The locks around a publication. Each lasts to the end of the transaction, or until its subtransaction is rolled
//! back. They are locks on objects, not advisory ones, so that no other role can take them and stall a service.

use std::time::Duration;

use pgrx::pg_sys;

use crate::pg::lock::{Lock, Until};
use crate::pg::{Oid, guc, lock_wait, server};

const PG_PUBLICATION_REL: Oid = Oid::from_u32(6106);

#[derive(Clone, Copy)]
pub enum Access {
    Shared,
    Exclusive,
}

/// On all the shapes and the options of a publication.
pub fn registry(publication: Oid, access: Access, max_wait: Duration) {
    object(pg_sys::PublicationRelationId, publication, 1, access, max_wait);
}

/// On what a publication publishes of one table. If two publications share the tag, they only wait more.
pub fn membership(publication: Oid, table: Oid, access: Access, max_wait: Duration) {
    object(PG_PUBLICATION_REL, table, publication.to_u32() as u16, access, max_wait);
}

/// The lock that ALTER PUBLICATION takes from PostgreSQL 15 on.
pub fn definition(publication: Oid, max_wait: Duration) {
    object(pg_sys::PublicationRelationId, publication, 0, Access::Exclusive, max_wait);
}

/// Keeps out DDL and vacuum, but no writer.
pub fn table_definition(table: Oid, max_wait: Duration) {
    relation(table, pg_sys::ShareUpdateExclusiveLock, max_wait);
}

/// Waits for the table's writers to end, and keeps new ones out.
pub fn table_writers(table: Oid, max_wait: Duration) {
    relation(table, pg_sys::ShareRowExclusiveLock, max_wait);
}

/// The session's `lock_timeout`, if it has one.
pub fn session_timeout() -> Option<Duration> {
    let ms = guc::integer(c"lock_timeout");
    (ms > 0).then(|| Duration::from_millis(ms.unsigned_abs()))
}

fn relation(table: Oid, mode: u32, max_wait: Duration) {
    lock_wait::up_to(max_wait, || Lock::table(table, mode as _).acquire(Until::TransactionEnds));
}

fn object(class: Oid, object: Oid, part: u16, access: Access, max_wait: Duration) {
    let mode = match access {
        Access::Shared => pg_sys::AccessShareLock,
        Access::Exclusive => pg_sys::AccessExclusiveLock,
    };
    let lock = Lock::object(server::database(), class, object, part, mode);
    if !lock.try_acquire(Until::TransactionEnds) {
        lock_wait::up_to(max_wait, || lock.acquire(Until::TransactionEnds));
    }
    // SAFETY: in a transaction. Also when we held the lock already, since not all DDL on a publication takes it.
    unsafe { pg_sys::AcceptInvalidationMessages() };
}
