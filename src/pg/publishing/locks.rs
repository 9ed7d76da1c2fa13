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
pub fn registry(publication: Oid, access: Access, patience: Duration) {
    object(pg_sys::PublicationRelationId, publication, 1, access, patience);
}

/// On what a publication publishes of one table. Two publications rarely share this lock, and then only wait more.
pub fn membership(publication: Oid, table: Oid, access: Access, patience: Duration) {
    object(PG_PUBLICATION_REL, table, publication.to_u32() as u16, access, patience);
}

/// The lock that ALTER PUBLICATION takes from PostgreSQL 15 on.
pub fn definition(publication: Oid, patience: Duration) {
    object(pg_sys::PublicationRelationId, publication, 0, Access::Exclusive, patience);
}

/// Keeps out DDL and vacuum, but no writer.
pub fn table_definition(table: Oid, patience: Duration) {
    relation(table, pg_sys::ShareUpdateExclusiveLock, patience);
}

/// Waits for the table's writers to end, and keeps new ones out.
pub fn table_writers(table: Oid, patience: Duration) {
    relation(table, pg_sys::ShareRowExclusiveLock, patience);
}

/// The session's `lock_timeout`, if it has one.
pub fn session_timeout() -> Option<Duration> {
    let ms = guc::integer(c"lock_timeout");
    (ms > 0).then(|| Duration::from_millis(ms.unsigned_abs()))
}

fn relation(table: Oid, mode: u32, patience: Duration) {
    lock_wait::up_to(patience, || Lock::table(table, mode as _).acquire(Until::TransactionEnds));
}

fn object(class: Oid, object: Oid, part: u16, access: Access, patience: Duration) {
    let mode = match access {
        Access::Shared => pg_sys::AccessShareLock,
        Access::Exclusive => pg_sys::AccessExclusiveLock,
    };
    let lock = Lock::object(server::database(), class, object, part, mode);
    if !lock.try_acquire(Until::TransactionEnds) {
        lock_wait::up_to(patience, || lock.acquire(Until::TransactionEnds));
    }
    // SAFETY: in a transaction. Also when we held the lock already, since not all DDL on a publication takes it.
    unsafe { pg_sys::AcceptInvalidationMessages() };
}
