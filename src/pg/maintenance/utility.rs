//! Runs one statement that cannot run inside a transaction, such as VACUUM, in a background worker.

use std::ffi::{CStr, CString};
use std::panic::AssertUnwindSafe;
use std::ptr::{null, null_mut};

use pgrx::{PgMemoryContexts, PgTryBuilder, pg_sys};

use super::reindex;
use crate::pg::transaction::{self, Caught};
use crate::pg::{Oid, bgworker, defaults, guc, hooks, server};

/// They override whatever the database's owner has set with ALTER DATABASE.
const SETTINGS: [(&CStr, &CStr); 6] = [
    (c"search_path", c"pg_catalog, pg_temp"),
    (c"default_transaction_isolation", c"read committed"),
    (c"default_transaction_read_only", c"off"),
    (c"lock_timeout", c"0"),
    (c"max_parallel_maintenance_workers", c"0"),
    if pg_sys::PG_MAJORVERSION_NUM >= 17 { (c"transaction_timeout", c"0") } else { (c"statement_timeout", c"0") },
];

/// A vacuum reuses a ring of buffers, and must flush its WAL each time round. With the usual 256 kB, it spends most of
/// its time waiting for that.
const LARGE_RING: (&CStr, &CStr) = (c"vacuum_buffer_usage_limit", c"16MB");

/// For our own processes, where the server's settings are at their defaults. Most of our WAL is full-page images, which
/// compress to less than half. The memory keeps the whole process within 64 MB: a sort takes up to twice what it is
/// given.
pub fn low_overhead_settings<'a>(may_sort: bool) -> impl Iterator<Item = (&'a CStr, &'a CStr)> {
    // Before PostgreSQL 15, and in a build without lz4, there is only the slower pglz.
    let method = if guc::accepts(c"wal_compression", c"lz4") { c"lz4" } else { c"on" };
    let memory = if may_sort { c"20MB" } else { c"48MB" };
    let settings = [(c"wal_compression", c"off", method), (c"maintenance_work_mem", c"65536", memory)];
    settings
        .into_iter()
        .filter(|(name, default, _)| guc::text_of(name).as_deref() == Some(default) && hooks::guard("thrifty_settings"))
        .map(|(name, _, ours)| (name, ours))
}

/// Of a vacuum. The server has no way to slow a reindex.
#[derive(Clone, Copy)]
pub enum Pace {
    Full,
    /// With autovacuum's default `vacuum_cost_delay`.
    LikeAutovacuum,
    /// The same delay, with this `vacuum_cost_limit`.
    Limited(u32),
}

#[derive(Clone, Copy)]
pub enum Action {
    /// With `INDEX_CLEANUP ON`.
    #[cfg_attr(not(any(feature = "pg14", feature = "pg15")), expect(dead_code, reason = "they run the statement"))]
    Vacuum(Oid),
    VacuumFull,
    RebuildIndex(Oid),
    DropIndex(Oid),
}

#[derive(Clone)]
pub struct Utility {
    pub action: Action,
    /// Shown in `pg_stat_activity`. An action that runs no statement has the most similar one here.
    pub statement: String,
    pub role: Oid,
    pub pace: Pace,
}

impl Utility {
    /// After an error this process holds no lock, not even one for the session.
    pub(super) fn run(&self) -> Result<(), Caught> {
        assert!(!server::in_transaction(), "a transaction is open already");
        let delay = (c"vacuum_cost_delay", if matches!(self.pace, Pace::Full) { c"0" } else { c"2ms" });
        let limit = match self.pace {
            Pace::Limited(cost) => CString::new(cost.to_string()).ok(),
            Pace::Full | Pace::LikeAutovacuum => None,
        };
        let limit = limit.as_deref().map(|limit| (c"vacuum_cost_limit", limit));
        let mut settings = [SETTINGS.to_vec(), defaults::of_errors(), defaults::of_storage(), vec![delay]].concat();
        settings.extend((pg_sys::PG_MAJORVERSION_NUM >= 16).then_some(LARGE_RING));
        settings.extend(limit.into_iter().chain(low_overhead_settings(!matches!(self.action, Action::Vacuum(_)))));
        let (context, source) = (pg_sys::GucContext::PGC_SUSET, pg_sys::GucSource::PGC_S_SESSION);
        bgworker::show_activity(&self.statement, true);

        // SAFETY: what the server does around a statement, and after its error. The statement commits as it goes, so
        // its memory is outside any transaction's; a NULL value resets a setting.
        let error = unsafe {
            for (name, value) in &settings {
                pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), context, source);
            }
            pg_sys::SetCurrentRoleId(self.role, false);
            pg_sys::CurrentMemoryContext = pg_sys::TopMemoryContext;
            let memory = PgMemoryContexts::new("synapse_prune utility");
            pg_sys::PortalContext = memory.value();
            let execute = AssertUnwindSafe(|| {
                match self.action {
                    #[cfg(any(feature = "pg14", feature = "pg15"))]
                    Action::Vacuum(table) => vacuum_with_large_ring(table),
                    #[cfg(not(any(feature = "pg14", feature = "pg15")))]
                    Action::Vacuum(_) => execute(&self.statement),
                    Action::VacuumFull => execute(&self.statement),
                    Action::RebuildIndex(index) => reindex::rebuild(index),
                    Action::DropIndex(copy) => reindex::drop_copy(copy),
                }
                None
            });
            let error = PgTryBuilder::new(execute).catch_others(|error| Some(Caught::from(error))).execute();
            if error.is_some() && !pg_sys::IsTransactionOrTransactionBlock() {
                // Only an abort releases the locks of the session.
                pg_sys::StartTransactionCommand();
            }
            pg_sys::AbortOutOfAnyTransaction();
            (pg_sys::PortalContext, pg_sys::CurrentMemoryContext) = (null_mut(), pg_sys::TopMemoryContext);
            pg_sys::SetCurrentRoleId(Oid::INVALID, false);
            for (name, _) in &settings {
                pg_sys::SetConfigOption(name.as_ptr(), null(), context, source);
            }
            error
        };
        bgworker::show_activity("resting", false);
        error.map_or(Ok(()), Err)
    }
}

/// These versions have no setting for [`LARGE_RING`], but a bulk write's ring has that size.
///
/// # Safety
/// `PortalContext` must be set.
#[cfg(any(feature = "pg14", feature = "pg15"))]
unsafe fn vacuum_with_large_ring(table: Oid) {
    let mut params = pg_sys::VacuumParams {
        options: pg_sys::VACOPT_VACUUM | pg_sys::VACOPT_PROCESS_TOAST,
        freeze_min_age: -1,
        freeze_table_age: -1,
        multixact_freeze_min_age: -1,
        multixact_freeze_table_age: -1,
        log_min_duration: -1,
        index_cleanup: pg_sys::VacOptValue::VACOPTVALUE_ENABLED,
        nworkers: -1,
        ..Default::default()
    };
    // SAFETY: what autovacuum does, with the parameters of the statement. The call commits, so the list and the ring
    // are outside the transaction's memory, and it pops our snapshot.
    transaction::without_snapshot(|| unsafe {
        pg_sys::PreventCommandIfReadOnly(c"VACUUM".as_ptr());
        pg_sys::CurrentMemoryContext = pg_sys::PortalContext;
        let tables = pg_sys::lappend(null_mut(), pg_sys::makeVacuumRelation(null_mut(), table, null_mut()).cast());
        let ring = pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKWRITE);
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        pg_sys::vacuum(tables, &mut params, ring, true);
    });
}

/// # Safety
/// `PortalContext` must be set.
unsafe fn execute(statement: &str) {
    let statement = CString::new(statement).expect("a statement holds no NUL");
    // SAFETY: the steps of exec_simple_query for a utility statement, which may pop our snapshot.
    transaction::without_snapshot(|| unsafe {
        pg_sys::CurrentMemoryContext = pg_sys::PortalContext;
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
    });
}
