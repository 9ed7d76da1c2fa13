//! Runs a [`Utility`] in another process: a background worker of its own or, if no slot is free, the launcher.
//!
//! Parent and worker share a segment of dynamic memory, which needs no preloading: the request goes one way and the
//! result the other. The server detaches the segment however the parent ends, and that stops the worker.
//!
//! Without preloading the worker loads the library afresh, so after a package upgrade it can be newer than its parent.
//! It reads the request only if the [`Header`] shows that both agree on its layout.

use std::ffi::CStr;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicI32};

use pgrx::{PgSqlErrorCode, pg_guard, pg_sys};

use super::{Action, Pace, Utility};
use crate::pg::bgworker::{self, Child, ChildState};
use crate::pg::transaction::Caught;
use crate::pg::{Oid, hooks, server, shared_status, timer};

/// Room for a statement with two quoted names, or for a message.
type Text = [u8; 1024];

/// The start of the segment. Its layout must stay the same in every release.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    library: Text,
    /// Set by a worker whose library is another.
    is_rejected: bool,
}

fn this_library() -> Text {
    pack(&format!("{} {}", env!("CARGO_PKG_VERSION"), size_of::<Request>()))
}

#[derive(Clone, Copy)]
struct PackedError {
    code: PgSqlErrorCode,
    message: Text,
    detail: Option<Text>,
    hint: Option<Text>,
}

#[repr(C)]
struct Request {
    header: Header,
    database: Oid,
    role: Oid,
    pace: Pace,
    action: Action,
    statement: Text,
    /// Of the process that runs it.
    pid: AtomicI32,
    is_cancelled: AtomicBool,
    has_ended: AtomicBool,
    /// Written by the worker, and read only once it has ended.
    result: Option<Result<(), PackedError>>,
}

pub struct UtilityWorker {
    segment: *mut pg_sys::dsm_segment,
    /// Owned by the segment's detach callback. Null if the launcher runs the request.
    child: *const Child,
}

pub enum WorkerState {
    Starting,
    Running {
        pid: i32,
    },
    Succeeded,
    Failed(Caught),
    /// By the timer of [`super::in_process`].
    Stopped(super::watchdog::Stop),
    /// The library's file has been replaced since this process loaded it.
    OtherLibrary,
    /// Somebody ended the worker, or it could not start.
    Interrupted,
}

impl UtilityWorker {
    /// `None` when `max_worker_processes` leaves no slot.
    pub fn start(utility: &Utility) -> Option<Self> {
        let (mut worker, handle) = Self::write_request(utility);
        let child = Child::start(bgworker::describe("synapse_prune reclaim", "synapse_prune_utility", handle.into()))?;
        worker.child = Box::into_raw(Box::new(child));
        // SAFETY: the callback takes the box over.
        unsafe { pg_sys::on_dsm_detach(worker.segment, Some(stop_child), worker.child.into()) };
        Some(worker)
    }

    /// `None` if there is no launcher, or another request waits for it.
    pub fn hand_to_launcher(utility: &Utility) -> Option<Self> {
        let launcher = shared_status::attach_if_in_use().filter(|launcher| launcher.is_registered.load(SeqCst))?;
        let (worker, handle) = Self::write_request(utility);
        let request_id = u64::from(u32::from(server::database())) << 32 | u64::from(handle);
        // SAFETY: the segment holds a request.
        unsafe { pg_sys::on_dsm_detach(worker.segment, Some(cancel_request), request_id.into()) };
        launcher.request.compare_exchange(0, request_id, SeqCst, SeqCst).ok()?;
        bgworker::wake(launcher.pid.load(SeqCst));
        Some(worker)
    }

    fn write_request(Utility { action, statement, role, pace }: &Utility) -> (Self, pg_sys::dsm_handle) {
        assert!(statement.len() < size_of::<Text>(), "too long a statement: {statement}");
        let library = if hooks::guard("same_library") { this_library() } else { pack("another release") };
        let (header, (pid, is_cancelled, has_ended)) = (Header { library, is_rejected: false }, Default::default());
        let (database, role, pace, action, statement) = (server::database(), *role, *pace, *action, pack(statement));
        let request =
            Request { header, database, role, pace, action, statement, pid, is_cancelled, has_ended, result: None };
        // SAFETY: the segment is large enough and suitably aligned. It is pinned until we are dropped.
        unsafe {
            let segment = pg_sys::dsm_create(size_of::<Request>(), 0);
            pg_sys::dsm_segment_address(segment).cast::<Request>().write(request);
            pg_sys::dsm_pin_mapping(segment);
            (Self { segment, child: std::ptr::null() }, pg_sys::dsm_segment_handle(segment))
        }
    }

    pub fn state(&self) -> WorkerState {
        // SAFETY: both live until we are dropped. Only atomics are read until the worker has ended and writes no more.
        unsafe {
            let request = pg_sys::dsm_segment_address(self.segment).cast::<Request>();
            let state = match (self.child.as_ref(), (*request).pid.load(SeqCst)) {
                (Some(child), _) => child.state(),
                (None, _) if (*request).has_ended.load(SeqCst) => ChildState::Stopped,
                (None, 0) => {
                    if shared_status::attach().pid.load(SeqCst) == 0 {
                        bgworker::wake_postmaster();
                    }
                    ChildState::Starting
                }
                (None, pid) => ChildState::Running { pid },
            };
            match state {
                ChildState::Starting => WorkerState::Starting,
                ChildState::Running { pid } => WorkerState::Running { pid },
                ChildState::Stopped => (*request).final_state(),
            }
        }
    }
}

impl Request {
    fn final_state(&self) -> WorkerState {
        let text = |packed: Text| unpack(&packed);
        match self.result {
            None if self.header.is_rejected => WorkerState::OtherLibrary,
            None => WorkerState::Interrupted,
            Some(Ok(())) => WorkerState::Succeeded,
            Some(Err(PackedError { code, message, detail, hint })) => WorkerState::Failed(Caught {
                code,
                message: text(message),
                detail: detail.map(text),
                hint: hint.map(text),
            }),
        }
    }
}

/// Stops the worker if it still runs.
impl Drop for UtilityWorker {
    fn drop(&mut self) {
        // SAFETY: the mapping is pinned, so nothing else has detached it.
        unsafe { pg_sys::dsm_detach(self.segment) }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn stop_child(_segment: *mut pg_sys::dsm_segment, child: pg_sys::Datum) {
    // SAFETY: the box that `UtilityWorker::start` gave up. The server calls this once.
    drop(unsafe { Box::from_raw(child.cast_mut_ptr::<Child>()) });
}

#[pg_guard]
unsafe extern "C-unwind" fn cancel_request(segment: *mut pg_sys::dsm_segment, request_id: pg_sys::Datum) {
    let _ = shared_status::attach().request.compare_exchange(request_id.value() as u64, 0, SeqCst, SeqCst);
    // SAFETY: the segment is still mapped. The signal is that of pg_cancel_backend.
    unsafe {
        let request = pg_sys::dsm_segment_address(segment).cast::<Request>();
        (*request).is_cancelled.store(true, SeqCst);
        let pid = (*request).pid.load(SeqCst);
        if pid != 0 && !(*request).has_ended.load(SeqCst) {
            libc::kill(pid, libc::SIGINT);
        }
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn note_end(segment: *mut pg_sys::dsm_segment, _unused: pg_sys::Datum) {
    // SAFETY: the segment is still mapped.
    unsafe { (*pg_sys::dsm_segment_address(segment).cast::<Request>()).has_ended.store(true, SeqCst) }
}

fn pack(text: &str) -> Text {
    let mut packed = [0; size_of::<Text>()];
    let length = text.floor_char_boundary(packed.len() - 1);
    packed[..length].copy_from_slice(&text.as_bytes()[..length]);
    packed
}

fn unpack(text: &Text) -> String {
    CStr::from_bytes_until_nul(text).unwrap_or_default().to_string_lossy().into_owned()
}

bgworker::entry_point!(synapse_prune_utility, main);

fn main(handle: Oid) {
    run_from_segment(handle.into(), bgworker::connect);
}

/// The database in which a SQL call waits for the launcher.
pub fn requested_database() -> Option<Oid> {
    let request_id = shared_status::attach().request.load(SeqCst);
    (request_id != 0).then(|| Oid::from((request_id >> 32) as u32))
}

/// For the launcher, once it is connected to that database.
pub fn run_request() {
    let (request, here) = (&shared_status::attach().request, u64::from(u32::from(server::database())));
    if let Ok(request_id) = request.try_update(SeqCst, SeqCst, |request_id| (request_id >> 32 == here).then_some(0)) {
        run_from_segment(request_id as u32, drop);
        // A cancel that came too late for the statement must not end the launcher.
        timer::set_cancel_pending(false);
    }
}

fn run_from_segment(handle: pg_sys::dsm_handle, connect: fn(Oid)) {
    // SAFETY: the segment starts with a `Header`, and holds a `Request` if that names this library. With no resource
    // owner it stays mapped until we detach or exit. The parent reads `result` only after that.
    unsafe {
        let segment = pg_sys::dsm_attach(handle);
        if segment.is_null() {
            return; // the parent has gone already
        }
        let request = pg_sys::dsm_segment_address(segment).cast::<Request>();
        let header = &mut *request.cast::<Header>();
        header.is_rejected = header.library != this_library();
        if !header.is_rejected {
            pg_sys::on_dsm_detach(segment, Some(note_end), 0.into());
            (*request).pid.store(server::process_id(), SeqCst);
            connect((*request).database);
            if !(*request).is_cancelled.load(SeqCst) {
                let Request { action, statement, role, pace, .. } = *request;
                let utility = Utility { action, statement: unpack(&statement), role, pace };
                (*request).result = Some(utility.run().map_err(|error| {
                    let (detail, hint) = (error.detail.as_deref().map(pack), error.hint.as_deref().map(pack));
                    PackedError { code: error.code, message: pack(&error.message), detail, hint }
                }));
            }
        }
        pg_sys::dsm_detach(segment);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{Text, pack, unpack};

    proptest! {
        #![proptest_config(crate::pg::seeded())]

        #[test]
        fn a_text_comes_back_whole_or_cut_between_characters(text in "[a é€😀]{0,900}") {
            let back = unpack(&pack(&text));
            prop_assert!(text.starts_with(&back));
            let next_fits = text[back.len()..].chars().next().map(|next| back.len() + next.len_utf8() < size_of::<Text>());
            prop_assert_ne!(next_fits, Some(true));
        }
    }
}
