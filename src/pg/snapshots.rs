//! Which other transactions of this database hold a snapshot. Quick enough to ask just before a commit.

use pgrx::pg_sys;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SnapshotHolder {
    pub pid: i32,
    /// Tells the transactions of one process apart.
    local_id: pg_sys::LocalTransactionId,
}

/// Leaves out vacuums, which change no row that anyone can see.
pub fn holders() -> Vec<SnapshotHolder> {
    let vacuums = (pg_sys::PROC_IS_AUTOVACUUM | pg_sys::PROC_IN_VACUUM) as i32;
    let mut count = 0;
    // SAFETY: the call that CREATE INDEX CONCURRENTLY makes; it returns `count` ids. A process's entry stays in shared
    // memory after the process has gone.
    unsafe {
        let ids = pg_sys::GetCurrentVirtualXIDs(pg_sys::InvalidTransactionId, true, false, vacuums, &mut count);
        let holder = |id: &pg_sys::VirtualTransactionId| {
            #[cfg(any(feature = "pg14", feature = "pg15", feature = "pg16"))]
            let process = pg_sys::BackendIdGetProc(id.backendId);
            #[cfg(not(any(feature = "pg14", feature = "pg15", feature = "pg16")))]
            let process = pg_sys::ProcNumberGetProc(id.procNumber);
            (!process.is_null()).then(|| SnapshotHolder {
                pid: (&raw const (*process).pid).read_volatile(),
                local_id: id.localTransactionId,
            })
        };
        let holders = std::slice::from_raw_parts(ids, count as usize).iter().filter_map(holder).collect();
        pg_sys::pfree(ids.cast());
        holders
    }
}
