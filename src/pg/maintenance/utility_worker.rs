//! Runs one statement that cannot run inside a transaction, such as VACUUM, in a background worker.
//!
//! Parent and worker share a segment of dynamic memory, which needs no preloading: the order goes one way and the
//! result the other. The server detaches the segment however the parent ends, and that stops the worker.
//!
//! Without preloading the worker loads the library afresh, so after a package upgrade it can be newer than its parent.
//! It reads the order only if the [`Header`] shows that both agree on its layout.

use std::ffi::{CStr, CString};
use std::panic::AssertUnwindSafe;
use std::ptr::null_mut;

use pgrx::{PgSqlErrorCode, PgTryBuilder, pg_guard, pg_sys};

use crate::pg::bgworker::{self, Child, ChildState};
use crate::pg::transaction::Caught;
use crate::pg::{Oid, hooks, server};

/// They override whatever the database's owner has set with ALTER DATABASE.
const SETTINGS: [(&CStr, &CStr); 6] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"default_transaction_isolation", c"read committed"),
    (c"default_transaction_read_only", c"off"),
    (c"lock_timeout", c"0"),
    (c"max_parallel_maintenance_workers", c"0"),
    if cfg!(any(feature = "pg17", feature = "pg18")) {
        (c"transaction_timeout", c"0")
    } else {
        (c"statement_timeout", c"0")
    },
];

/// Room for a statement with two quoted names, or for a message.
type Text = [u8; 1024];

/// Of a vacuum. The server has no way to slow a reindex.
#[derive(Clone, Copy)]
pub enum Pace {
    Full,
    /// As autovacuum by default.
    Gentle,
    /// The same rests, after this `vacuum_cost_limit` of work.
    Limited(u32),
}

/// The start of the segment. Its layout must stay the same in every release.
#[derive(Clone, Copy)]
#[repr(C)]
struct Header {
    library: Text,
    /// Set by a worker whose library is another.
    is_rejected: bool,
}

fn this_library() -> Text {
    pack(&format!("{} {}", env!("CARGO_PKG_VERSION"), size_of::<Order>()))
}

#[derive(Clone, Copy)]
struct PackedError {
    code: PgSqlErrorCode,
    message: Text,
    detail: Option<Text>,
    hint: Option<Text>,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Order {
    header: Header,
    database: Oid,
    role: Oid,
    pace: Pace,
    statement: Text,
    /// Written by the worker, and read only once it has exited.
    result: Option<Result<(), PackedError>>,
}

pub struct UtilityWorker {
    segment: *mut pg_sys::dsm_segment,
    /// Owned by the segment's detach callback.
    child: *const Child,
}

pub enum WorkerState {
    Starting,
    Running {
        pid: i32,
    },
    Succeeded,
    Failed(Caught),
    /// The library's file has been replaced since this process loaded it.
    OtherLibrary,
    /// Somebody ended the worker, or it could not start.
    Interrupted,
}

impl UtilityWorker {
    /// `None` when `max_worker_processes` leaves no slot.
    pub fn start(statement: &str, role: Oid, pace: Pace) -> Option<Self> {
        assert!(statement.len() < size_of::<Text>(), "too long a statement: {statement}");
        let library = if hooks::guard("same_library") { this_library() } else { pack("another release") };
        let header = Header { library, is_rejected: false };
        let order =
            Order { header, database: server::database(), role, pace, statement: pack(statement), result: None };
        // SAFETY: the segment is large enough and suitably aligned. Until it is pinned, an error detaches it.
        unsafe {
            let segment = pg_sys::dsm_create(size_of::<Order>(), 0);
            pg_sys::dsm_segment_address(segment).cast::<Order>().write(order);
            let handle = pg_sys::dsm_segment_handle(segment).into();
            let Some(child) =
                Child::start(bgworker::describe("synapse_prune reclaim", "synapse_prune_utility", handle))
            else {
                pg_sys::dsm_detach(segment);
                return None;
            };
            let child = Box::into_raw(Box::new(child));
            pg_sys::on_dsm_detach(segment, Some(stop_child), child.into());
            pg_sys::dsm_pin_mapping(segment);
            Some(Self { segment, child })
        }
    }

    pub fn state(&self) -> WorkerState {
        // SAFETY: both live until we are dropped, and a worker that has stopped writes no more.
        unsafe {
            match (*self.child).state() {
                ChildState::Starting => WorkerState::Starting,
                ChildState::Running { pid } => WorkerState::Running { pid },
                ChildState::Stopped => pg_sys::dsm_segment_address(self.segment).cast::<Order>().read().final_state(),
            }
        }
    }
}

impl Order {
    fn final_state(&self) -> WorkerState {
        let text = |packed: Text| unpack(&packed).to_string_lossy().into_owned();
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

fn pack(text: &str) -> Text {
    let mut packed = [0; size_of::<Text>()];
    let length = text.floor_char_boundary(packed.len() - 1);
    packed[..length].copy_from_slice(&text.as_bytes()[..length]);
    packed
}

fn unpack(text: &Text) -> CString {
    CStr::from_bytes_until_nul(text).unwrap_or_default().to_owned()
}

bgworker::entry_point!(synapse_prune_utility, main);

fn main(handle: Oid) {
    // SAFETY: the segment starts with a `Header`, and holds an `Order` if that names this library. With no resource
    // owner it stays mapped until this process exits.
    let shared = unsafe {
        let segment = pg_sys::dsm_attach(handle.into());
        if segment.is_null() {
            return; // the parent has gone already
        }
        let address = pg_sys::dsm_segment_address(segment);
        let header = &mut *address.cast::<Header>();
        if header.library != this_library() {
            header.is_rejected = true;
            return;
        }
        &mut *address.cast::<Order>()
    };
    let order = *shared;
    bgworker::connect(order.database);
    let result = PgTryBuilder::new(AssertUnwindSafe(|| {
        execute(&order);
        None
    }))
    .catch_others(|error| Some(Caught::from(error)))
    .execute();
    let Some(error) = result else {
        shared.result = Some(Ok(()));
        return;
    };
    let (detail, hint) = (error.detail.as_deref().map(pack), error.hint.as_deref().map(pack));
    shared.result = Some(Err(PackedError { code: error.code, message: pack(&error.message), detail, hint }));
    // SAFETY: rolls back whatever is open, as the server does after an error.
    unsafe { pg_sys::AbortOutOfAnyTransaction() };
}

fn execute(order: &Order) {
    let statement = unpack(&order.statement);
    let delay = (c"vacuum_cost_delay", if matches!(order.pace, Pace::Full) { c"0" } else { c"2ms" });
    let limit = match order.pace {
        Pace::Limited(cost) => CString::new(cost.to_string()).ok(),
        Pace::Full | Pace::Gentle => None,
    };
    let limit = limit.as_deref().map(|limit| (c"vacuum_cost_limit", limit));
    bgworker::show_activity(&statement.to_string_lossy(), true);
    // SAFETY: the steps of exec_simple_query for a utility statement. It commits as it goes, so its tree and the
    // parent of its own memory contexts must outlive transactions; it may also pop our snapshot.
    unsafe {
        for (name, value) in SETTINGS.into_iter().chain([delay]).chain(limit) {
            let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_OVERRIDE);
            pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), context, source);
        }
        pg_sys::SetCurrentRoleId(order.role, false);
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        pg_sys::PortalContext = pg_sys::TopMemoryContext;
        pg_sys::CurrentMemoryContext = pg_sys::TopMemoryContext;
        let parsed = (*(*pg_sys::pg_parse_query(statement.as_ptr())).elements).ptr_value.cast::<pg_sys::RawStmt>();
        let mut planned = pg_sys::PlannedStmt {
            type_: pg_sys::NodeTag::T_PlannedStmt,
            commandType: pg_sys::CmdType::CMD_UTILITY,
            utilityStmt: (*parsed).stmt,
            ..Default::default()
        };
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        pg_sys::ProcessUtility(
            &mut planned,
            statement.as_ptr(),
            false,
            pg_sys::ProcessUtilityContext::PROCESS_UTILITY_TOPLEVEL,
            null_mut(),
            null_mut(),
            pg_sys::None_Receiver,
            null_mut(),
        );
        if pg_sys::ActiveSnapshotSet() {
            pg_sys::PopActiveSnapshot();
        }
        pg_sys::CommitTransactionCommand();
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
            let back = unpack(&pack(&text)).into_string().unwrap();
            prop_assert!(text.starts_with(&back));
            let next_fits = text[back.len()..].chars().next().map(|next| back.len() + next.len_utf8() < size_of::<Text>());
            prop_assert_ne!(next_fits, Some(true));
        }
    }
}
