//! Waits for locks so that in a deadlock our statement fails, and not the other one.
//!
//! A backend looks for a deadlock once, `deadlock_timeout` after it began to wait, and aborts itself if it finds one.
//! We always may hold locks, our caller's if not our own, so we must be out of the cycle before anybody else looks:
//!
//! - No wait lasts longer than [`longest`]. Whoever closes a cycle by waiting for us checks after we have timed out.
//! - A longer wait is split into several. Each begins with a deadlock check of our own, so we do not queue again
//!   behind somebody who has begun to wait for us. That check also cancels an autovacuum.
//!
//! A race remains with a backend that has already waited nearly all of its `deadlock_timeout` for us when we begin to
//! wait for it. It is aborted if its check comes before ours, or during a [`BRIEF`] wait, which has no check.

use std::ffi::{CStr, CString};
use std::time::{Duration, Instant};

use pgrx::pg_sys;

use super::report::Code;
use super::transaction::{self, Caught};
use super::{guc, hooks};

/// How long ordinary work waits. It tries again later rather than cancel an autovacuum.
pub const BRIEF: Duration = Duration::from_millis(50);
/// As a `lock_timeout`, zero would mean for ever.
const SHORTEST: Duration = Duration::from_millis(1);
/// A wait looks for a deadlock at once, and is not logged as a long one for that.
const EARLY_DEADLOCK_CHECK: [(&CStr, &CStr); 2] = [(c"deadlock_timeout", c"1"), (c"log_lock_waits", c"off")];

/// The longest that we may wait at a time while we hold locks.
pub fn longest() -> Duration {
    // Not the current value: a SET in this session says nothing of when the others will look.
    // SAFETY: the setting exists and any role may read it. The result is a static buffer, parsed at once.
    let text = unsafe { CStr::from_ptr(pg_sys::GetConfigOptionResetString(c"deadlock_timeout".as_ptr())) };
    let ms = text.to_string_lossy().parse().expect("deadlock_timeout is a number of milliseconds");
    SHORTEST.max(Duration::from_millis(ms) / 2)
}

/// Runs `work`, which may wait `max_wait` for a lock. If that is above [`longest`], it runs in a subtransaction, and
/// again after each timeout until that time has passed.
pub fn up_to<T>(max_wait: Duration, mut work: impl FnMut() -> T) -> T {
    with_retries(max_wait, |timeout| guc::with_settings([(c"lock_timeout", timeout)], &mut work))
}

/// Runs `work` once, and gives it the `lock_timeout` to run with.
pub(super) fn once<T>(max_wait: Duration, work: impl FnOnce(&CStr) -> T) -> T {
    if !hooks::guard("give_way") {
        return work(&as_setting(max_wait));
    }
    let timeout = as_setting(max_wait.min(longest()));
    if max_wait > BRIEF { guc::with_settings(EARLY_DEADLOCK_CHECK, || work(&timeout)) } else { work(&timeout) }
}

/// As [`up_to`], for work that sets the `lock_timeout` that it is given.
pub(super) fn with_retries<T>(max_wait: Duration, mut work: impl FnMut(&CStr) -> T) -> T {
    if max_wait <= BRIEF || max_wait <= longest() || !hooks::guard("give_way") {
        return once(max_wait, work);
    }
    let deadline = Instant::now() + max_wait;
    loop {
        let began = Instant::now();
        let timeout = longest().min(deadline.saturating_duration_since(began));
        let attempt = || guc::with_settings(EARLY_DEADLOCK_CHECK, || work(&as_setting(timeout)));
        let error = match transaction::catching(attempt) {
            Ok(result) => return result,
            Err(error) => error,
        };
        if error.code == Code::ERRCODE_T_R_DEADLOCK_DETECTED {
            fail_as_lock_timeout(error);
        }
        // NOWAIT has the same code, and running that again would spin.
        let timed_out = error.code == Code::ERRCODE_LOCK_NOT_AVAILABLE && began.elapsed() >= timeout / 2;
        if !timed_out || Instant::now() >= deadline {
            error.raise();
        }
    }
}

fn fail_as_lock_timeout(deadlock: Caught) -> ! {
    Caught {
        code: Code::ERRCODE_LOCK_NOT_AVAILABLE,
        message: "could not obtain a lock from a transaction that is waiting for this one".into(),
        hint: Some("Roll back, and try again.".into()),
        ..deadlock
    }
    .raise()
}

fn as_setting(timeout: Duration) -> CString {
    let ms = timeout.max(SHORTEST).as_millis().min(i32::MAX as u128);
    CString::new(ms.to_string()).expect("digits hold no NUL")
}
