//! Lets the background worker run a [`Utility`] itself, when no slot is free for a second process.
//!
//! Nobody is then left to watch it, so a timer does. Its handler interrupts the statement at any point, and so only
//! reads memory, asks the file system, and sets the flag of a query cancel.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString};
use std::mem::MaybeUninit;
use std::ptr::null_mut;
use std::rc::{Rc, Weak};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::pg_sys;

use super::Utility;
use crate::pg::lock::{Lock, Until};
use crate::pg::timer::{self, Timer};
use crate::pg::transaction::Caught;
use crate::pg::{Oid, server};

const TICK: Duration = Duration::from_millis(20);

/// When the statement is stopped.
pub struct Limits {
    /// Somebody has waited for one of these tables, for this lock or for the database for `time_to_make_way`.
    pub tables: Vec<Oid>,
    pub lock: Lock,
    pub time_to_make_way: Duration,
    /// It has waited for a lock this long, and longer than it has worked.
    pub least_patience: Duration,
    /// Fewer bytes than these are free where this file is, or for WAL.
    pub data_file: CString,
    pub least_free_for_data: i64,
    pub least_free_for_wal: i64,
}

#[derive(Clone, Copy)]
pub enum Stop {
    Waiter {
        pid: i32,
    },
    Blocked,
    DataSpace,
    WalSpace,
    /// The settings may have changed.
    Reload,
}

pub enum End {
    Succeeded,
    Failed(Caught),
    Stopped(Stop),
}

/// A statement that [`run_scheduled`] will run, unless this is dropped first.
pub struct Scheduled(Rc<Watch>);

struct Watch {
    utility: Utility,
    limits: Limits,
    /// In ticks.
    age: Cell<u32>,
    blocked_for: Cell<u32>,
    waiter: Cell<(i32, u32)>,
    stop: Cell<Option<Stop>>,
    end: Cell<Option<End>>,
}

thread_local! {
    static NEXT: RefCell<Weak<Watch>> = const { RefCell::new(Weak::new()) };
    static TIMER: Timer = Timer::new(on_tick);
}
/// The statement that is running. Only the timer's handler touches its cells meanwhile.
static WATCHED: AtomicPtr<Watch> = AtomicPtr::new(null_mut());

impl Scheduled {
    pub fn new(utility: Utility, limits: Limits) -> Self {
        let (age, blocked_for, waiter, stop, end) = Default::default();
        let watch = Rc::new(Watch { utility, limits, age, blocked_for, waiter, stop, end });
        NEXT.set(Rc::downgrade(&watch));
        Self(watch)
    }

    pub fn take_end(&self) -> Option<End> {
        self.0.end.take()
    }
}

pub fn is_scheduled() -> bool {
    NEXT.with_borrow(|next| next.strong_count() > 0)
}

/// Call it outside any transaction. Returns false after an error, which releases the session's locks.
pub fn run_scheduled() -> bool {
    let Some(watch) = NEXT.take().upgrade() else { return true };
    // With this lock held, DROP DATABASE waits where the timer sees it.
    if !Lock::database().try_acquire(Until::Released) {
        watch.end.set(Some(End::Stopped(Stop::Reload)));
        return true;
    }
    let timer = TIMER.with(|timer| *timer);
    WATCHED.store(Rc::as_ptr(&watch).cast_mut(), SeqCst);
    timer.fire_after(TICK);
    let result = watch.utility.run();
    WATCHED.store(null_mut(), SeqCst);
    timer.stop();
    let has_succeeded = result.is_ok();
    if has_succeeded {
        Lock::database().release();
    }
    watch.end.set(Some(match (result, watch.stop.get()) {
        (Ok(()), _) => End::Succeeded,
        (Err(_), Some(stop)) => End::Stopped(stop),
        (Err(error), None) => End::Failed(error),
    }));
    has_succeeded
}

extern "C" fn on_tick() {
    // SAFETY: the pointer is set only while `run_scheduled` holds the watch.
    let Some(watch) = (unsafe { WATCHED.load(SeqCst).as_ref() }) else { return };
    watch.stop.set(watch.reason_to_stop());
    match watch.stop.get() {
        Some(_) => timer::cancel_statement(),
        None => TIMER.with(|timer| timer.fire_after(TICK)),
    }
}

impl Watch {
    fn reason_to_stop(&self) -> Option<Stop> {
        let (limits, ticks) = (&self.limits, |time: Duration| time.div_duration_f64(TICK) as u32);
        // SAFETY: a flag, and a field of this process's own entry.
        let (is_reloading, is_blocked) = unsafe {
            let awaited = (&raw const (*pg_sys::MyProc).waitLock).read_volatile();
            ((&raw const pg_sys::ConfigReloadPending).read_volatile() != 0, !awaited.is_null())
        };
        self.age.set(self.age.get() + 1);
        self.blocked_for.set(if is_blocked { self.blocked_for.get() + 1 } else { 0 });
        let worked_for = self.age.get() - self.blocked_for.get();
        let (last_waiter, waited_for) = self.waiter.get();
        let waiter = self.first_waiter();
        self.waiter.set(waiter.map_or((0, 0), |pid| (pid, if pid == last_waiter { waited_for + 1 } else { 0 })));

        if let Some(pid) = waiter.filter(|_| self.waiter.get().1 >= ticks(limits.time_to_make_way)) {
            Some(Stop::Waiter { pid })
        } else if self.blocked_for.get() > worked_for.max(ticks(limits.least_patience)) {
            Some(Stop::Blocked)
        } else if has_less_free(&limits.data_file, limits.least_free_for_data) {
            Some(Stop::DataSpace)
        } else if has_less_free(c"pg_wal", limits.least_free_for_wal) {
            Some(Stop::WalSpace)
        } else {
            is_reloading.then_some(Stop::Reload)
        }
    }

    /// Reads the lock table without its locks. A wrong answer stops the statement early, or is put right a tick later.
    fn first_waiter(&self) -> Option<i32> {
        let is_watched = |tag: pg_sys::LOCKTAG| {
            let is_table = u32::from(tag.locktag_type) == pg_sys::LockTagType::LOCKTAG_RELATION
                && tag.locktag_field1 == u32::from(server::database())
                && self.limits.tables.contains(&tag.locktag_field2.into());
            is_table || self.limits.lock.has_tag(tag) || Lock::database().has_tag(tag)
        };
        // SAFETY: every entry, and every lock that one points to, stays in shared memory as long as the server runs.
        unsafe {
            let all = &*pg_sys::ProcGlobal;
            let mut others = (0..all.allProcCount as usize).map(|at| all.allProcs.add(at));
            let waiter = others.find(|&process| {
                let lock = (&raw const (*process).waitLock).read_volatile();
                process != pg_sys::MyProc && !lock.is_null() && is_watched((&raw const (*lock).tag).read_volatile())
            });
            waiter.map(|process| (&raw const (*process).pid).read_volatile())
        }
    }
}

/// By `statfs`, which unlike `statvfs` is a bare system call.
fn has_less_free(path: &CStr, bytes: i64) -> bool {
    let mut stats = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `stats` is read only after the call has filled it.
    let stats = unsafe { (libc::statfs(path.as_ptr(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init()) };
    stats.is_some_and(|stats| i128::from(stats.f_bavail) * i128::from(stats.f_frsize) < i128::from(bytes))
}
