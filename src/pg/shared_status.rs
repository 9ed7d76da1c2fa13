//! What the launcher and the workers are doing, in shared memory, so that an idle round writes nothing to disk.
//!
//! Without preloading it is taken from the server's spare shared memory, as pg_prewarm does. There is no lock: each
//! field is atomic, and a change stores only the fields that differ.

use std::cell::Cell;
use std::ffi::CString;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicI64, AtomicU32, AtomicU64};

use pgrx::pg_sys;

use super::{Oid, Sql, Timestamp};

/// The most databases that the worker can serve.
const CAPACITY: usize = 1024;
/// The index of `AddinShmemInitLock` among the server's own locks.
const ADDIN_SHMEM_INIT_LOCK: usize = 21;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// Started, and has not reported back. An entry that stays so has crashed.
    #[default]
    Working,
    Resting,
    NotInstalled,
    Paused,
    NeedsUpdate,
    ReadOnly,
    NoSlot,
    Crashed,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Entry {
    pub database: Oid,
    pub phase: Phase,
    pub last_round: Option<Timestamp>,
    /// A time in the past means at once.
    pub next_round: Timestamp,
}

/// All zeros is the default entry.
type Fields = [i64; 4];

impl Entry {
    fn to_fields(self) -> Fields {
        let time = |time: Option<Timestamp>| time.unwrap_or_default().micros();
        let (database, next_round) = (u32::from(self.database).into(), self.next_round.micros());
        [database, self.phase as i64, time(self.last_round), next_round]
    }

    fn from_fields([database, phase, last_round, next_round]: Fields) -> Self {
        use Phase::*;
        let time = |micros| (micros != 0).then_some(Timestamp::from_micros(micros));
        Self {
            database: (database as u32).into(),
            phase: [Working, Resting, NotInstalled, Paused, NeedsUpdate, ReadOnly, NoSlot, Crashed][phase as usize],
            last_round: time(last_round),
            next_round: Timestamp::from_micros(next_round),
        }
    }
}

struct SharedEntry([AtomicI64; 4]);

impl SharedEntry {
    fn load(&self) -> Entry {
        Entry::from_fields(self.0.each_ref().map(|field| field.load(SeqCst)))
    }

    fn change(&self, change: impl FnOnce(&mut Entry)) {
        let mut entry = self.load();
        let before = entry.to_fields();
        change(&mut entry);
        for ((field, old), new) in self.0.iter().zip(before).zip(entry.to_fields()) {
            if new != old {
                field.store(new, SeqCst);
            }
        }
    }

    fn is_of(&self, database: Oid) -> bool {
        self.0[0].load(SeqCst) == i64::from(u32::from(database))
    }
}

/// The launcher's state, which survives its restarts.
pub struct Launcher {
    /// The postmaster knows of it, and starts it again whenever it exits.
    pub is_registered: AtomicBool,
    /// Zero from when it exits on purpose until it has restarted.
    pub pid: AtomicI32,
    /// Where it connects after a restart.
    pub next_database: AtomicU32,
    /// A statement that a SQL call wants it to run: the database in the high half, and the segment's handle in the low.
    pub request: AtomicU64,
}

struct SharedStatus {
    launcher: Launcher,
    entries: [SharedEntry; CAPACITY],
}

thread_local! {
    static ATTACHED: Cell<Option<&'static SharedStatus>> = const { Cell::new(None) };
    static IS_PRELOADED: Cell<bool> = const { Cell::new(false) };
}

/// A process that has loaded another release of the library gets another allocation.
fn name() -> String {
    format!("synapse_prune {} {}", env!("CARGO_PKG_VERSION"), size_of::<SharedStatus>())
}

pub fn request() {
    assert!(super::server::is_preloading() && !IS_PRELOADED.replace(true), "only once, and only while preloading");
    #[cfg(feature = "pg14")]
    // SAFETY: we are preloading.
    unsafe {
        pg_sys::RequestAddinShmemSpace(size_of::<SharedStatus>());
    }
    #[cfg(not(feature = "pg14"))]
    // SAFETY: the usual chain of hooks, which only the postmaster's one thread touches.
    unsafe {
        static mut EARLIER_HOOK: pg_sys::shmem_request_hook_type = None;
        #[pgrx::pg_guard]
        unsafe extern "C-unwind" fn hook() {
            // SAFETY: as above. The boundary turns another library's error into an unwind.
            unsafe {
                if let Some(earlier) = EARLIER_HOOK {
                    pg_sys::ffi::pg_guard_ffi_boundary(|| earlier());
                }
                pg_sys::RequestAddinShmemSpace(size_of::<SharedStatus>());
            }
        }
        EARLIER_HOOK = pg_sys::shmem_request_hook;
        pg_sys::shmem_request_hook = Some(hook);
    }
}

pub fn is_preloaded() -> bool {
    IS_PRELOADED.get()
}

/// Creates it if need be. Until a process has attached, it reads no entry and changes none.
pub fn attach() -> &'static Launcher {
    let status = ATTACHED.get().unwrap_or_else(|| {
        let (name, mut is_found) = (CString::new(name()).expect("a version holds no NUL"), false);
        // SAFETY: the allocation is large enough, lasts as long as this process, and is valid once it is all zeros.
        unsafe {
            let lock = &raw mut (*pg_sys::MainLWLockArray.add(ADDIN_SHMEM_INIT_LOCK)).lock;
            pg_sys::LWLockAcquire(lock, pg_sys::LWLockMode::LW_EXCLUSIVE);
            let status: *mut SharedStatus =
                pg_sys::ShmemInitStruct(name.as_ptr(), size_of::<SharedStatus>(), &mut is_found).cast();
            if !is_found {
                status.write_bytes(0, 1);
            }
            pg_sys::LWLockRelease(lock);
            &*status
        }
    });
    ATTACHED.set(Some(status));
    &status.launcher
}

/// `None` unless the library is preloaded or `prune_worker_start()` has been called. Needs a transaction.
pub fn attach_if_in_use() -> Option<&'static Launcher> {
    let exists =
        || Sql::as_superuser().one("SELECT EXISTS (SELECT FROM pg_shmem_allocations WHERE name = $1)", &[&name()]);
    (is_preloaded() || ATTACHED.get().is_some() || exists()).then(attach)
}

fn entry_of(database: Oid) -> Option<&'static SharedEntry> {
    ATTACHED.get()?.entries.iter().find(|entry| entry.is_of(database))
}

pub fn read(database: Oid) -> Option<Entry> {
    entry_of(database).map(SharedEntry::load)
}

/// Changes a database's entry, if it has one.
pub fn update(database: Oid, change: impl FnOnce(&mut Entry)) {
    if let Some(entry) = entry_of(database) {
        entry.change(change);
    }
}

/// Leaves an entry for each of these databases that there is room for, and no others. For the launcher alone.
pub fn keep_only(databases: &[Oid]) {
    let entries = ATTACHED.get().into_iter().flat_map(|status| &status.entries);
    for entry in entries.filter(|entry| !entry.is_of(Oid::INVALID)) {
        if !databases.contains(&entry.load().database) {
            entry.change(|entry| *entry = Entry::default());
        }
    }
    for &database in databases.iter().filter(|database| entry_of(**database).is_none()) {
        update(Oid::INVALID, |free| *free = Entry { database, phase: Phase::Resting, ..Entry::default() });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_entry_comes_back_from_its_fields() {
        assert_eq!(Entry::from_fields([0; 4]), Entry::default());
        for phase in 0..=Phase::Crashed as i64 {
            let fields = [u32::MAX.into(), phase, 1, -2];
            assert_eq!(Entry::from_fields(fields).to_fields(), fields);
        }
    }
}
