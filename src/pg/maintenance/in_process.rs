//! Lets the background worker run a [`Utility`] itself, when no slot is free for a second process.
//!
//! No process is then left to watch it, and the server calls no hook during a vacuum or an index build. So a timer's
//! signal handler makes the [`Observation`]. It may take no LWLock, which rules out `LockHasWaiters` and `pg_locks`:
//! it reads each PGPROC with atomic loads instead. A stale value can only stop the statement early, or one check late.

use std::cell::{Cell, RefCell};
use std::ffi::CString;
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicI32, AtomicI64, AtomicPtr, AtomicU32};
use std::time::{Duration, Instant};

use pgrx::pg_sys;

use super::watchdog::{self, Observation, Rules, Stop, Waiter};
use super::{Utility, WorkerState};
use crate::pg::lock::{Lock, Until};
use crate::pg::{Timestamp, bgworker, disk, server, timer};

const CHECK_INTERVAL: Duration = Duration::from_millis(20);

/// What the timer looks at.
pub struct Watched {
    /// Whoever waits for one of these, in any mode, is taken to wait for the statement.
    pub locks: Vec<Lock>,
    /// Any file on the table's file system.
    pub data_file: CString,
    /// Bytes that must stay free there, and for WAL.
    pub reserve: i64,
}

/// A statement that [`run_scheduled`] will run, unless it is dropped first.
pub struct Scheduled {
    utility: Utility,
    rules: Rules,
    watched: Watched,
    end: Cell<Option<WorkerState>>,
}

thread_local! {
    static NEXT: RefCell<Weak<Scheduled>> = const { RefCell::new(Weak::new()) };
}

impl Scheduled {
    pub fn new(utility: Utility, rules: Rules, watched: Watched) -> Rc<Self> {
        let scheduled = Rc::new(Self { utility, rules, watched, end: Cell::new(None) });
        NEXT.set(Rc::downgrade(&scheduled));
        scheduled
    }

    pub fn take_state(&self) -> WorkerState {
        self.end.take().unwrap_or(WorkerState::Starting)
    }
}

pub fn is_scheduled() -> bool {
    NEXT.with_borrow(|next| next.strong_count() > 0)
}

/// Call it outside any transaction. Returns false after an error, which releases the session's locks.
pub fn run_scheduled() -> bool {
    let Some(scheduled) = NEXT.take().upgrade() else { return true };
    let Scheduled { utility, rules, watched, end } = &*scheduled;
    // With this lock held, DROP DATABASE waits where the timer sees it.
    if !Lock::database().try_acquire(Until::Released) {
        end.set(Some(WorkerState::Stopped(Stop::Reload)));
        return true;
    }
    let began = Instant::now();
    let check = || watchdog::reason_to_stop(*rules, watched.observe(began));
    // SAFETY: the check reads only immutable values, flags and atomics, and makes only bare system calls.
    let (result, stop) = unsafe { timer::cancel_when(CHECK_INTERVAL, check, || utility.run()) };
    let has_succeeded = result.is_ok();
    if has_succeeded {
        Lock::database().release();
    }
    end.set(Some(match (result, stop) {
        (Ok(()), _) => WorkerState::Succeeded,
        (Err(_), Some(stop)) => WorkerState::Stopped(stop),
        (Err(error), None) => WorkerState::Failed(error),
    }));
    has_succeeded
}

impl Watched {
    /// Runs in a signal handler.
    fn observe(&self, began: Instant) -> Observation {
        let headroom = |path| disk::file_system(path).map_or(i64::MAX, |disk| disk.free.saturating_sub(self.reserve));
        let (mut blocked_for, own_pid) = (Duration::ZERO, server::process_id());
        let waiters = lock_waits().filter_map(|(tag, waiter)| {
            if waiter.pid == own_pid {
                blocked_for = waiter.waited;
                return None;
            }
            self.locks.iter().any(|lock| lock.has_tag(tag)).then_some(waiter)
        });
        let waiter = waiters.max_by_key(|waiter| (!waiter.is_behind_exclusive_lock, waiter.waited));
        Observation {
            running_for: began.elapsed(),
            blocked_for,
            waiter,
            is_out_of_space: headroom(&self.data_file) < 0,
            wal_headroom: headroom(c"pg_wal"),
            is_reload_pending: bgworker::is_reload_pending(),
        }
    }
}

/// Each process that waits for a heavyweight lock, with that lock's tag.
fn lock_waits() -> impl Iterator<Item = (pg_sys::LOCKTAG, Waiter)> {
    // SAFETY: both fields are constant once the server has started.
    let (processes, count) = unsafe { ((*pg_sys::ProcGlobal).allProcs, (*pg_sys::ProcGlobal).allProcCount) };
    // SAFETY: a PGPROC or a LOCK may be reused, but its shared memory is never freed. Each field is aligned and is
    // loaded atomically, any bytes are a valid tag, and the only pointer that is followed is `waitLock`.
    (0..count as usize).filter_map(move |at| unsafe {
        let process = processes.add(at);
        let awaited = AtomicPtr::from_ptr(&raw mut (*process).waitLock);
        let lock = std::ptr::NonNull::new(awaited.load(SeqCst))?.as_ptr();
        let words = (*(&raw const (*lock).tag).cast::<[AtomicU32; 4]>()).each_ref().map(|word| word.load(SeqCst));
        let [pid, mode] = [&raw mut (*process).pid, &raw mut (*process).waitLockMode]
            .map(|field| AtomicI32::from_ptr(field).load(SeqCst));
        // Zero for a moment after the wait has begun.
        let start = AtomicI64::from_ptr((&raw mut (*process).waitStart.value).cast()).load(SeqCst);
        let waited = if start == 0 { Duration::ZERO } else { Timestamp::now().since(Timestamp::from_micros(start)) };
        // The lock that a vacuum or a rebuild holds to its end conflicts with no weaker mode.
        let is_behind_exclusive_lock = mode < pg_sys::ShareUpdateExclusiveLock as i32;
        let tag = std::mem::transmute::<[u32; 4], pg_sys::LOCKTAG>(words);
        // If the wait has ended meanwhile, the LOCK may have been reused for another tag.
        (awaited.load(SeqCst) == lock).then_some((tag, Waiter { pid, waited, is_behind_exclusive_lock }))
    })
}
