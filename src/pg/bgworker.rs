//! Starting background workers, and being one.

use std::ffi::{CStr, CString, c_int};

use pgrx::bgworkers::BackgroundWorkerBuilder;
use pgrx::pg_sys;

use super::Oid;

/// Exports `$main`, a `fn(Oid)`, as the entry point `$symbol` of a background worker.
macro_rules! entry_point {
    ($symbol:ident, $main:path) => {
        #[allow(unsafe_code, reason = "the postmaster finds the function by its name")]
        #[unsafe(no_mangle)]
        #[pgrx::pg_guard]
        pub extern "C-unwind" fn $symbol(argument: pgrx::pg_sys::Datum) {
            $main((argument.value() as u32).into());
        }
    };
}
pub(crate) use entry_point;

/// A worker that starts only once recovery has finished, so never on a standby.
pub fn describe(name: &str, entry_point: &str, argument: Oid) -> BackgroundWorkerBuilder {
    BackgroundWorkerBuilder::new(name)
        .set_library("synapse_prune")
        .set_function(entry_point)
        .set_argument(Some(argument.into()))
        .enable_spi_access()
}

/// `max_worker_processes`, but at least the slot that the server's own launcher for logical replication will take.
pub fn slots() -> i32 {
    super::guc::integer(c"max_worker_processes").max(1) as i32
}

/// For a worker that has a restart time. With any other exit code, the postmaster would forget it.
#[allow(unreachable_code, reason = "only some versions declare that proc_exit does not return")]
pub fn exit_to_restart() -> ! {
    // SAFETY: the ordinary way for a process of the server to end.
    unsafe { pg_sys::proc_exit(1) };
    unreachable!()
}

/// Has the postmaster start a worker that is due. Before PostgreSQL 16 it overlooks, for up to a minute, one that
/// exited just as it went to sleep.
pub(super) fn wake_postmaster() {
    // SAFETY: the signal of SendPostmasterSignal. With no reason set, the postmaster only looks for pending work.
    unsafe { libc::kill(pg_sys::PostmasterPid, libc::SIGUSR1) };
}

/// Ends the [`super::server::nap`] of another process.
pub(super) fn wake(pid: i32) {
    // SAFETY: an entry stays in shared memory after its process has gone, and setting its latch does no harm.
    unsafe {
        let process = pg_sys::BackendPidGetProc(pid);
        if !process.is_null() {
            pg_sys::SetLatch(&raw mut (*process).procLatch);
        }
    }
}

/// A worker that this process has started. Its start and its exit end a [`super::server::nap`].
pub struct Child(*mut pg_sys::BackgroundWorkerHandle);

pub enum ChildState {
    Starting,
    Running { pid: i32 },
    Stopped,
}

impl Child {
    /// `None` when `max_worker_processes` leaves no slot.
    pub fn start(worker: BackgroundWorkerBuilder) -> Option<Self> {
        let mut handle = std::ptr::null_mut();
        // SAFETY: the description is copied. The handle is allocated where it outlives transactions.
        unsafe {
            let mut worker = pg_sys::BackgroundWorker::from(&worker.set_notify_pid(pg_sys::MyProcPid));
            pgrx::PgMemoryContexts::TopMemoryContext
                .switch_to(|_| pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle))
                .then(|| Self(handle))
        }
    }

    /// Lets it keep running after this handle is gone.
    pub fn detach(self) {
        std::mem::forget(self);
    }

    pub fn state(&self) -> ChildState {
        let mut pid = 0;
        // SAFETY: the handle lives until we are dropped.
        match unsafe { pg_sys::GetBackgroundWorkerPid(self.0, &mut pid) } {
            pg_sys::BgwHandleStatus::BGWH_NOT_YET_STARTED => ChildState::Starting,
            pg_sys::BgwHandleStatus::BGWH_STARTED => ChildState::Running { pid },
            _ => ChildState::Stopped,
        }
    }
}

/// Stops the worker if it still runs.
impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is not used again. Neither call raises an error.
        unsafe {
            pg_sys::TerminateBackgroundWorker(self.0);
            pg_sys::pfree(self.0.cast());
        }
    }
}

// pgrx wraps these in Rust functions; a signal handler must be the server's own.
#[cfg(not(feature = "pg19"))]
unsafe extern "C-unwind" {
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
}
#[cfg(feature = "pg19")]
unsafe extern "C-unwind" {
    fn die(signal: c_int, info: *const pg_sys::pg_signal_info);
    fn SignalHandlerForConfigReload(signal: c_int, info: *const pg_sys::pg_signal_info);
}

/// The first thing a worker does. Connects as the superuser; to no database if the id is invalid.
pub fn connect(database: Oid) {
    #[cfg(not(any(feature = "pg18", feature = "pg19")))]
    use pg_sys::pqsignal;
    #[cfg(any(feature = "pg18", feature = "pg19"))]
    use pg_sys::pqsignal_be as pqsignal;
    // SAFETY: called once, in a new worker. With `die`, SIGTERM also ends a running statement or a lock wait.
    unsafe {
        pqsignal(libc::SIGTERM, Some(die));
        pqsignal(libc::SIGHUP, Some(SignalHandlerForConfigReload));
        pg_sys::BackgroundWorkerUnblockSignals();
        pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, 0);
        pg_sys::pgstat_report_appname(c"synapse_prune".as_ptr());
    }
}

/// Reloads the configuration if a SIGHUP has come, between transactions. Returns whether there was a reload.
pub fn reload_settings() -> bool {
    let pending = is_reload_pending();
    if pending {
        // SAFETY: what the server's own main loops do.
        unsafe {
            (&raw mut pg_sys::ConfigReloadPending).write_volatile(0);
            pg_sys::ProcessConfigFile(pg_sys::GucContext::PGC_SIGHUP);
        }
    }
    pending
}

pub(super) fn is_reload_pending() -> bool {
    // SAFETY: the flag is set by a signal handler, hence the volatile access.
    unsafe { (&raw const pg_sys::ConfigReloadPending).read_volatile() != 0 }
}

/// What `pg_stat_activity` shows for this worker.
pub fn show_activity(text: &str, busy: bool) {
    let text = CString::new(text).unwrap_or_default();
    let state = if busy { pg_sys::BackendState::STATE_RUNNING } else { pg_sys::BackendState::STATE_IDLE };
    // SAFETY: the text is copied.
    unsafe { pg_sys::pgstat_report_activity(state, text.as_ptr()) }
}

/// The databases that take connections and are no templates, with their names. Needs a transaction.
pub fn databases() -> Vec<(Oid, String)> {
    const DROP_INTERRUPTED: i32 = -2;
    assert!(super::server::in_transaction(), "no transaction is open");
    let mut found = Vec::new();
    // SAFETY: the scan of autovacuum's launcher, which needs no database. Each tuple is valid until the next.
    unsafe {
        let catalogue = pg_sys::table_open(pg_sys::DatabaseRelationId, pg_sys::AccessShareLock as i32);
        let scan = pg_sys::table_beginscan_catalog(catalogue, 0, std::ptr::null_mut());
        while let Some(tuple) = pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection).as_mut() {
            let database = &*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_database>(tuple);
            if database.datallowconn && !database.datistemplate && database.datconnlimit != DROP_INTERRUPTED {
                let name = CStr::from_ptr(database.datname.data.as_ptr());
                found.push((database.oid, name.to_string_lossy().into_owned()));
            }
        }
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalogue, pg_sys::AccessShareLock as i32);
    }
    found
}
