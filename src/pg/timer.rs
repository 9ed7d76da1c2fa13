//! The server's timeouts, with handlers of our own that may cancel the running statement.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::pg_sys;

/// Any id past the server's own asks for a free one.
const ANY_TIMEOUT: c_int = 1000;

unsafe extern "C-unwind" {
    fn RegisterTimeout(id: c_int, handler: extern "C" fn()) -> c_int;
    fn enable_timeout_after(id: c_int, delay_ms: c_int);
    fn disable_timeout(id: c_int, keep_indicator: bool);
}

static HAS_CANCELLED: AtomicBool = AtomicBool::new(false);

/// A process has room for only a few, so keep it.
#[derive(Clone, Copy)]
pub(super) struct Timer(c_int);

impl Timer {
    /// `handler` runs in a signal handler.
    pub fn new(handler: extern "C" fn()) -> Self {
        // SAFETY: the boundary turns the server's error into an unwind.
        Self(unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| RegisterTimeout(ANY_TIMEOUT, handler)) })
    }

    /// Its handler may call this too.
    pub fn fire_after(self, delay: Duration) {
        // SAFETY: a registered timeout.
        unsafe { enable_timeout_after(self.0, delay.as_millis() as c_int) }
    }

    /// Returns whether it has cancelled. A cancel that came too late for its statement must not hit what follows.
    pub fn stop(self) -> bool {
        // SAFETY: a registered timeout, and a plain flag.
        unsafe {
            disable_timeout(self.0, false);
            let has_cancelled = HAS_CANCELLED.swap(false, SeqCst);
            if has_cancelled {
                (&raw mut pg_sys::QueryCancelPending).write_volatile(0);
            }
            has_cancelled
        }
    }
}

/// For a handler.
pub(super) extern "C" fn cancel_statement() {
    HAS_CANCELLED.store(true, SeqCst);
    // SAFETY: the flags that the server's own handler of SIGINT sets.
    unsafe {
        (&raw mut pg_sys::QueryCancelPending).write_volatile(1);
        (&raw mut pg_sys::InterruptPending).write_volatile(1);
    }
}
