//! Questions to the server about this process, and waiting.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use pgrx::pg_sys;

use super::Oid;

/// Whether the postmaster is loading us from `shared_preload_libraries`, outside `pg_upgrade`.
pub fn is_preloading() -> bool {
    // SAFETY: plain flags.
    unsafe { pg_sys::process_shared_preload_libraries_in_progress && !pg_sys::IsBinaryUpgrade }
}

pub fn is_standby() -> bool {
    // SAFETY: reads shared memory, which every backend has.
    unsafe { pg_sys::RecoveryInProgress() }
}

pub fn in_transaction() -> bool {
    // SAFETY: reads this process's transaction state.
    unsafe { pg_sys::IsTransactionState() }
}

/// Differs after `pg_upgrade`.
pub fn system_identifier() -> i64 {
    // SAFETY: reads the control file's copy in shared memory.
    unsafe { pg_sys::GetSystemIdentifier() }.cast_signed()
}

pub fn database() -> Oid {
    // SAFETY: a plain variable.
    unsafe { pg_sys::MyDatabaseId }
}

pub fn process_id() -> i32 {
    std::process::id().cast_signed()
}

pub fn current_role() -> Oid {
    // SAFETY: set once the backend is connected.
    unsafe { pg_sys::GetUserId() }
}

pub fn has_rights_of(member: Oid, role: Oid) -> bool {
    // SAFETY: a catalogue lookup that takes any ids.
    unsafe { pg_sys::has_privs_of_role(member, role) }
}

/// Quoted where SQL needs it.
pub fn role_name(role: Oid) -> String {
    // SAFETY: returns a string, or raises an error.
    let name = unsafe { CStr::from_ptr(pg_sys::GetUserNameFromId(role, false)) };
    super::quote_identifier(&name.to_string_lossy())
}

/// This extension, if it is installed in this database.
pub fn extension() -> Option<Oid> {
    // SAFETY: a catalogue lookup.
    Some(unsafe { pg_sys::get_extension_oid(c"synapse_prune".as_ptr(), true) }).filter(|oid| *oid != Oid::INVALID)
}

/// Changes whenever a transaction in any database begins to write.
pub fn next_transaction_id() -> u64 {
    // SAFETY: takes the lock that it needs.
    unsafe { pg_sys::ReadNextFullTransactionId() }.value
}

/// Acts on a pending cancel or shutdown. Call it in every long loop.
pub fn check_for_interrupts() {
    pg_sys::check_for_interrupts!();
}

/// Sleeps until the time is up or a signal arrives.
pub fn nap(duration: Duration) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    let ms = duration.as_micros().div_ceil(1000).min(i32::MAX as u128);
    // SAFETY: waits on this process's own latch.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events as i32, ms as _, pg_sys::PG_WAIT_EXTENSION);
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    check_for_interrupts();
}

/// Sleeps for the whole time, unless cancelled.
pub fn sleep(duration: Duration) {
    let start = Instant::now();
    while let Some(left) = duration.checked_sub(start.elapsed()).filter(|left| !left.is_zero()) {
        nap(left);
    }
}

pub fn quoted_database_name() -> String {
    super::Sql::as_extension_owner().one("SELECT quote_ident(current_database())", &[])
}
