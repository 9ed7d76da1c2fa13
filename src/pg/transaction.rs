//! Transactions and subtransactions. The three drivers differ only in their [`Commits`].

use std::panic::AssertUnwindSafe;

use pgrx::pg_sys::panic::{CaughtError, ErrorReport};
use pgrx::{PgLogLevel, PgSqlErrorCode, PgTryBuilder, PgXactCallbackEvent, pg_sys};

use super::{defaults, guc, hooks, server};

/// Who commits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Commits {
    /// A function: everything belongs to the caller's transaction.
    Caller,
    /// A procedure, inside [`as_procedure`].
    Procedure,
    /// A background worker, outside any transaction.
    Worker,
}

impl Commits {
    pub fn each_batch(self) -> bool {
        matches!(self, Self::Procedure | Self::Worker)
    }

    /// Runs `work` in a transaction: in the open one, or in a new one at READ COMMITTED.
    pub fn transaction<T>(self, work: impl FnOnce() -> T) -> T {
        if !self.each_batch() {
            return work();
        }
        if self == Self::Worker {
            let result = without_snapshot(|| at_read_committed(work));
            // SAFETY: outside a transaction. Autovacuum learns of our deletes only from this.
            unsafe { pg_sys::pgstat_report_stat(false) };
            return result;
        }
        let result = at_read_committed(work);
        // SAFETY: raises an error where a commit is not allowed.
        unsafe { pg_sys::SPI_commit() };
        result
    }
}

/// Runs `work` in a new transaction of a background worker, and commits.
pub(super) fn without_snapshot<T>(work: impl FnOnce() -> T) -> T {
    assert!(!server::in_transaction(), "a transaction is open already");
    // SAFETY: no transaction is open. Whoever catches an error aborts the new one.
    unsafe {
        pg_sys::SetCurrentStatementStartTimestamp();
        pg_sys::StartTransactionCommand();
        let result = work();
        pg_sys::CommitTransactionCommand();
        result
    }
}

fn at_read_committed<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the transaction has just begun. The server sets this variable anew for each.
    unsafe { pg_sys::XactIsoLevel = pg_sys::XACT_READ_COMMITTED as i32 };
    with_active_snapshot(work)
}

fn with_active_snapshot<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: in a transaction. If `work` raises an error, the abort pops the snapshot.
    unsafe {
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let result = work();
        pg_sys::PopActiveSnapshot();
        result
    }
}

/// Identifies a transaction or subtransaction, for a value that must not be used after it has ended.
#[derive(Clone, Copy)]
pub(super) struct TransactionScope(pg_sys::LocalTransactionId, pg_sys::SubTransactionId);

impl TransactionScope {
    pub fn current() -> Self {
        assert!(server::in_transaction(), "no transaction is open");
        // SAFETY: a process that is in a transaction has a PGPROC, and only it writes this field.
        unsafe {
            #[cfg(any(feature = "pg14", feature = "pg15", feature = "pg16"))]
            let top = (*pg_sys::MyProc).lxid;
            #[cfg(not(any(feature = "pg14", feature = "pg15", feature = "pg16")))]
            let top = (*pg_sys::MyProc).vxid.lxid;
            Self(top, pg_sys::GetCurrentSubTransactionId())
        }
    }

    pub fn is_open(self) -> bool {
        // SAFETY: takes any id.
        server::in_transaction() && Self::current().0 == self.0 && unsafe { pg_sys::SubTransactionIsActive(self.1) }
    }
}

const AFTER_TIMEOUT: &str =
    "What was done so far is committed. To finish, run SET statement_timeout = 0 and then the same CALL again.";

/// Lets `work` use [`Commits::Procedure`]. `None` when the CALL is somewhere that cannot commit.
pub fn as_procedure<T>(call: pg_sys::FunctionCallInfo, work: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: `call` is the running function's own, and its context is checked to be a CallContext.
    unsafe {
        let context = (*call).context;
        if !pgrx::is_a(context, pg_sys::NodeTag::T_CallContext)
            || (*context.cast::<pg_sys::CallContext>()).atomic
            || pg_sys::IsSubTransaction()
        {
            return None;
        }
        pg_sys::SPI_connect_ext(pg_sys::SPI_OPT_NONATOMIC as i32);
        // Leave the CALL's own transaction, whose snapshot and isolation level are the caller's.
        pg_sys::SPI_commit();
        let result = PgTryBuilder::new(AssertUnwindSafe(work))
            .catch_when(PgSqlErrorCode::ERRCODE_QUERY_CANCELED, |error| {
                if pg_sys::StatementTimeout == 0 {
                    error.rethrow()
                }
                Caught { hint: Some(AFTER_TIMEOUT.into()), ..error.into() }.raise()
            })
            .execute();
        pg_sys::SPI_finish();
        Some(result)
    }
}

/// An error that [`attempt`] has rolled back.
#[derive(Clone, Debug)]
pub struct Caught {
    pub code: PgSqlErrorCode,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
}

impl Caught {
    /// It conflicted with another transaction, and the same work may succeed later.
    pub fn is_contention(&self) -> bool {
        use PgSqlErrorCode::*;
        matches!(
            self.code,
            ERRCODE_LOCK_NOT_AVAILABLE | ERRCODE_T_R_DEADLOCK_DETECTED | ERRCODE_T_R_SERIALIZATION_FAILURE
        )
    }

    /// Whether the same work might succeed on other rows.
    pub fn is_about_rows(&self) -> bool {
        use PgSqlErrorCode::*;
        !self.is_contention()
            && !matches!(
                self.code,
                ERRCODE_DISK_FULL | ERRCODE_OUT_OF_MEMORY | ERRCODE_INDEX_CORRUPTED | ERRCODE_CONNECTION_FAILURE
            )
    }

    /// Five characters of six bits each, the first lowest.
    pub fn sqlstate(&self) -> String {
        (0..5).map(|place| char::from(b'0' + (self.code as i32 >> (6 * place) & 63) as u8)).collect()
    }

    pub fn raise(self) -> ! {
        let mut report = ErrorReport::new(self.code, self.message, "synapse_prune");
        if let Some(detail) = self.detail {
            report = report.set_detail(detail);
        }
        if let Some(hint) = self.hint.filter(|hint| !hint.is_empty()) {
            report = report.set_hint(hint);
        }
        report.report(PgLogLevel::ERROR);
        unreachable!("an ERROR does not return")
    }
}

impl From<CaughtError> for Caught {
    fn from(error: CaughtError) -> Self {
        let (CaughtError::PostgresError(report)
        | CaughtError::ErrorReport(report)
        | CaughtError::RustPanic { ereport: report, .. }) = error;
        Self {
            code: report.sql_error_code(),
            message: report.message().to_owned(),
            detail: report.detail().map(str::to_owned),
            hint: report.hint().map(str::to_owned),
        }
    }
}

/// Runs `work` in a subtransaction, which is rolled back if it returns `Err` or raises an error.
/// A query cancel or `statement_timeout` is raised again, never returned.
pub fn attempt<T, E: From<Caught>>(work: impl FnOnce() -> Result<T, E>) -> Result<T, E> {
    // SAFETY: the pattern of a PL/pgSQL exception block: the subtransaction ends on every path, and then the memory
    // context and resource owner are put back.
    let result = unsafe {
        let (context, owner) = (pg_sys::CurrentMemoryContext, pg_sys::CurrentResourceOwner);
        pg_sys::BeginInternalSubTransaction(std::ptr::null());
        // The subtransaction's own context would last as long as the whole transaction.
        pg_sys::CurrentMemoryContext = context;
        let work = AssertUnwindSafe(|| {
            // Pages are also read outside a statement, by scans. The end of the subtransaction restores these.
            let storage = if hooks::guard("storage_defaults") { defaults::of_storage() } else { Vec::new() };
            guc::set_for_nest_level(defaults::of_errors().into_iter().chain(storage));
            Ok(work())
        });
        let result = PgTryBuilder::new(work).catch_others(|error| Err(Caught::from(error))).execute();
        if matches!(result, Ok(Ok(_))) {
            pg_sys::ReleaseCurrentSubTransaction();
        } else {
            pg_sys::RollbackAndReleaseCurrentSubTransaction();
        }
        pg_sys::CurrentMemoryContext = context;
        pg_sys::CurrentResourceOwner = owner;
        result
    };
    match result {
        Ok(result) => result,
        Err(error) if error.code == PgSqlErrorCode::ERRCODE_QUERY_CANCELED => error.raise(),
        Err(error) => Err(error.into()),
    }
}

/// Frees what the server allocates for `work`, which would otherwise pile up in a long transaction. Put it
/// around [`attempt`], not inside: a rollback may still need that memory.
pub fn in_scratch_memory<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: what outlives `work` is Rust's own, or in a context that the server chose for it.
    unsafe { pgrx::PgMemoryContexts::new("synapse_prune batch").switch_to(|_| work()) }
}

/// [`attempt`] for work that has no error of its own.
pub fn catching<T>(work: impl FnOnce() -> T) -> Result<T, Caught> {
    attempt(|| Ok(work()))
}

/// Keeps what `work` has done if it returns true. Otherwise, or if somebody else's lock was in its way, undoes it.
pub fn unless_contended(work: impl FnOnce() -> bool) -> bool {
    match attempt::<(), Option<Caught>>(|| if work() { Ok(()) } else { Err(None) }) {
        Err(Some(error)) if !error.is_contention() => error.raise(),
        result => result.is_ok(),
    }
}

/// Runs `work` in a subtransaction that is rolled back in any case, which undoes its writes and frees its locks.
pub fn rolled_back<T>(work: impl FnOnce() -> T) -> Result<T, Caught> {
    let mut value = None;
    let ended = attempt::<(), Option<Caught>>(|| {
        value = Some(work());
        Err(None)
    });
    value.ok_or_else(|| ended.err().flatten().expect("work that gave no value has raised an error"))
}

/// Lets this transaction commit without waiting for its WAL to reach the disk. A crash may then undo it, but only
/// whole, and only together with everything that committed after it.
pub fn skip_flush_at_commit() {
    guc::set_local(c"synchronous_commit", c"off");
}

/// Has this transaction's commit reach the disk before anything that follows it, whatever the settings say.
pub fn flush_at_commit() {
    // SAFETY: sets a flag, which the next transaction clears.
    unsafe { pg_sys::ForceSyncCommit() }
}

/// Makes any write an error until the current subtransaction ends.
pub fn forbid_writes() {
    // SAFETY: a plain flag, which the end of a subtransaction restores.
    unsafe { pg_sys::XactReadOnly = true }
}

/// Whether the transaction has a transaction id, and so may hold row locks.
pub(super) fn has_id() -> bool {
    // SAFETY: reads this process's transaction state.
    unsafe { pg_sys::GetTopTransactionIdIfAny() != pg_sys::InvalidTransactionId }
}

pub fn is_read_only() -> bool {
    // SAFETY: a plain flag.
    unsafe { pg_sys::XactReadOnly }
}

/// Whether each statement sees what has committed before it.
pub fn is_read_committed() -> bool {
    // SAFETY: a plain variable.
    unsafe { pg_sys::XactIsoLevel < pg_sys::XACT_REPEATABLE_READ as i32 }
}

/// Runs `work`, which may run statements, as the last thing before the top transaction commits.
pub fn before_commit(work: fn()) {
    pgrx::register_xact_callback(PgXactCallbackEvent::PreCommit, move || with_active_snapshot(work));
}

/// Runs `work`, which must not fail, once the top transaction has committed.
pub fn after_commit(work: fn()) {
    pgrx::register_xact_callback(PgXactCallbackEvent::Commit, work);
}
