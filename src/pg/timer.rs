//! Cancels the running statement from one of the server's timeouts.

use std::cell::Cell;
use std::ffi::c_int;
use std::panic::AssertUnwindSafe;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::{PgTryBuilder, pg_sys};

/// Any id past the server's own asks for a free one.
const ANY_TIMEOUT: c_int = 1000;

unsafe extern "C-unwind" {
    fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    fn enable_timeout_after(id: c_int, delay_ms: c_int);
    fn disable_timeout(id: c_int, keep_indicator: bool);
}

/// Registered once, since a process has room for only a few.
static TIMEOUT_ID: OnceLock<c_int> = OnceLock::new();
/// Points into the frame of [`cancel_when`] while that runs.
static HANDLER: AtomicPtr<&dyn Fn()> = AtomicPtr::new(null_mut());

/// Runs `work`, and calls `check` after each `interval`. Its first `Some` cancels `work`, and is returned.
///
/// # Safety
/// `check` runs in a signal handler, at any point of `work`. It must not allocate, lock, panic, call the server, use a
/// thread-local, or share anything mutable with `work`.
pub(super) unsafe fn cancel_when<T, Reason: Copy>(
    interval: Duration,
    check: impl Fn() -> Option<Reason>,
    work: impl FnOnce() -> T,
) -> (T, Option<Reason>) {
    assert!(HANDLER.load(SeqCst).is_null(), "the timeout is in use");
    // SAFETY: the boundary turns the server's error into an unwind.
    let register = || unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| RegisterTimeout(ANY_TIMEOUT, on_timeout)) };
    let (id, reason) = (*TIMEOUT_ID.get_or_init(register), Cell::new(None));
    // SAFETY: a registered timeout, which its own handler may enable again.
    let enable = || unsafe { enable_timeout_after(id, interval.as_millis() as c_int) };
    let handler: &dyn Fn() = &|| {
        reason.set(check());
        if reason.get().is_some() { set_cancel_pending(true) } else { enable() }
    };
    let disable = || {
        HANDLER.store(null_mut(), SeqCst);
        // SAFETY: a registered timeout.
        unsafe { disable_timeout(id, false) }
    };
    HANDLER.store((&raw const handler).cast_mut().cast(), SeqCst);
    enable();
    let result = PgTryBuilder::new(AssertUnwindSafe(work)).finally(disable).execute();
    if reason.get().is_some() {
        set_cancel_pending(false); // A cancel that came too late for `work` must not hit what follows.
    }
    (result, reason.get())
}

extern "C" fn on_timeout() {
    // SAFETY: the pointer is cleared before its target is dropped, also when an error unwinds.
    if let Some(handler) = unsafe { HANDLER.load(SeqCst).as_ref() } {
        handler();
    }
}

pub(super) fn set_cancel_pending(is_pending: bool) {
    // SAFETY: the flags that the server's own handler of SIGINT sets. A needless InterruptPending does no harm.
    unsafe {
        (&raw mut pg_sys::QueryCancelPending).write_volatile(is_pending.into());
        (&raw mut pg_sys::InterruptPending).write_volatile(1);
    }
}
