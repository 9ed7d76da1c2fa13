//! What the workers are doing, in shared memory, so that an idle round writes nothing to disk.

use std::sync::atomic::{AtomicBool, Ordering};

use pgrx::{PGRXSharedMemory, PgLwLock, pg_shmem_init};

use super::{Oid, Timestamp};

/// The most databases that the worker can serve.
pub const CAPACITY: usize = 1024;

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

#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub database: Oid,
    pub phase: Phase,
    pub last_round: Option<Timestamp>,
    /// The past means at once.
    pub next_round: Timestamp,
    /// If a task needs its upkeep sooner than that.
    pub next_upkeep: Option<Timestamp>,
    /// The worker that is running was started for a round, and not for upkeep alone.
    pub is_round: bool,
}

struct SharedStatus([Entry; CAPACITY]);

// SAFETY: plain data without pointers.
unsafe impl PGRXSharedMemory for SharedStatus {}

// SAFETY: the name is unique to this extension.
static SHARED_STATUS: PgLwLock<SharedStatus> = unsafe { PgLwLock::new(c"synapse_prune") };
static PRELOADED: AtomicBool = AtomicBool::new(false);

/// Only while preloading.
#[allow(unexpected_cfgs, reason = "pgrx's macro names a PostgreSQL version that we do not build for")]
pub fn request() {
    pg_shmem_init!(SHARED_STATUS = SharedStatus([Entry::default(); CAPACITY]));
    PRELOADED.store(true, Ordering::Relaxed);
}

pub fn is_preloaded() -> bool {
    PRELOADED.load(Ordering::Relaxed)
}

pub fn read(database: Oid) -> Option<Entry> {
    is_preloaded().then(|| SHARED_STATUS.share().0.iter().find(|entry| entry.database == database).copied()).flatten()
}

/// Changes a database's entry, if it has one.
pub fn update(database: Oid, change: impl FnOnce(&mut Entry)) {
    if is_preloaded() {
        SHARED_STATUS.exclusive().0.iter_mut().find(|entry| entry.database == database).map(change);
    }
}

/// Leaves an entry for each of these databases that there is room for, and no others.
pub fn keep_only(databases: &[Oid]) {
    let entries = &mut SHARED_STATUS.exclusive().0;
    for entry in entries.iter_mut().filter(|entry| entry.database != Oid::INVALID) {
        if !databases.contains(&entry.database) {
            *entry = Entry::default();
        }
    }
    for &database in databases {
        if !entries.iter().any(|entry| entry.database == database)
            && let Some(free) = entries.iter_mut().find(|entry| entry.database == Oid::INVALID)
        {
            *free = Entry { database, phase: Phase::Resting, ..Entry::default() };
        }
    }
}
