//! Runs statements, each in the same fixed frame.
//!
//! A statement runs as a chosen role, as a security-restricted operation, with `search_path` pinned, a short
//! `lock_timeout`, and the server's [`defaults`]. The frame is set up for each statement, so nothing that a trigger
//! does reaches the next one.
//! At READ COMMITTED each statement takes a new snapshot, and a SELECT assigns no transaction id.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, CString};
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use pgrx::pg_sys::panic::CaughtError;
use pgrx::{PgTryBuilder, pg_sys};

use super::link::Link;
use super::report::Code;
use super::transaction::Caught;
use super::values::Cell;
use super::{Arg, Oid, Row, defaults, guc, hooks, lock_wait};

const MAX_CACHED_PLANS: usize = 512;

const ALWAYS: [(&CStr, &CStr); 3] =
    [(c"row_security", c"off"), (c"jit", c"off"), (c"max_parallel_workers_per_gather", c"0")];

thread_local! {
    static PLANS: RefCell<HashMap<(CString, Vec<Oid>), pg_sys::SPIPlanPtr>> = RefCell::default();
}

/// Who runs a statement, and how. Needs an open transaction.
#[derive(Clone)]
pub struct Sql {
    role: Oid,
    schema: Option<String>,
    free_planning: bool,
    one_snapshot: bool,
    lock_timeout: Duration,
    link: Option<Link>,
}

impl Sql {
    /// For any text. Outside `src/synapse`, `clippy.toml` forbids it: use [`Self::as_extension_owner`].
    pub fn as_role(role: Oid) -> Self {
        Self {
            role,
            schema: None,
            free_planning: false,
            one_snapshot: false,
            lock_timeout: lock_wait::BRIEF,
            link: None,
        }
    }

    /// For queries in another database, as the role that the link connects as.
    pub fn over(link: Link) -> Self {
        Self { link: Some(link), ..Self::as_role(Oid::INVALID) }
    }

    pub fn is_remote(&self) -> bool {
        self.link.is_some()
    }

    /// Makes `$schema` in a statement stand for this schema.
    pub fn in_schema(self, name: &str) -> Self {
        Self { schema: Some(quote_identifier(name)), ..self }
    }

    /// Lifts the limit to index scans and nested loops, and plans afresh without keeping the plan.
    /// For statements that read whole tables, and for DDL.
    pub fn planned_freely(&self) -> Self {
        Self { free_planning: true, ..self.clone() }
    }

    /// Reads only, and sees the database as it was when the caller's statement began.
    pub fn in_one_snapshot(&self) -> Self {
        Self { one_snapshot: true, ..self.clone() }
    }

    /// How long a statement waits for a lock in all. After each [`lock_wait::longest`] it is rolled back and run
    /// again. Zero waits for ever and may deadlock: only for a test's pause.
    pub fn with_lock_timeout(&self, lock_timeout: Duration) -> Self {
        Self { lock_timeout, ..self.clone() }
    }

    /// Returns the number of rows processed.
    pub fn execute(&self, text: &str, args: &[&dyn Arg]) -> i64 {
        self.run(text, args, |_| {})
    }

    pub fn rows<R: Row>(&self, text: &str, args: &[&dyn Arg]) -> Vec<R> {
        let mut rows = Vec::new();
        self.for_each(text, args, |row| rows.push(row));
        rows
    }

    /// The first row, if there is one.
    pub fn optional<R: Row>(&self, text: &str, args: &[&dyn Arg]) -> Option<R> {
        self.rows(text, args).into_iter().next()
    }

    /// The first row of a statement that always returns one.
    pub fn one<R: Row>(&self, text: &str, args: &[&dyn Arg]) -> R {
        self.optional(text, args).unwrap_or_else(|| panic!("no row from: {text}"))
    }

    /// The server holds the whole result in memory meanwhile: bound it with a LIMIT.
    pub fn for_each<R: Row>(&self, text: &str, args: &[&dyn Arg], mut visit: impl FnMut(R)) -> i64 {
        if let Some(link) = &self.link {
            return link.rows(text, self.schema.as_deref(), args).into_iter().map(visit).count() as i64;
        }
        self.run(text, args, |cells| {
            assert_eq!(cells.len(), R::WIDTH, "number of columns from: {text}");
            visit(R::from_cells(cells));
        })
    }

    /// Calls the server's own functions in the frame of a statement. They wait [`lock_wait::longest`] at most: for
    /// more, use [`lock_wait::up_to`]. The settings of syntax stay the caller's, whose text they may have to read.
    pub fn in_frame<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.waits_for_ever() {
            return self.frame(c"0", work);
        }
        lock_wait::once(self.lock_timeout, |timeout| self.frame(timeout, work))
    }

    fn in_frame_with_retries<T>(&self, mut work: impl FnMut() -> T) -> T {
        if self.waits_for_ever() {
            return self.frame(c"0", work);
        }
        lock_wait::with_retries(self.lock_timeout, |timeout| self.frame(timeout, &mut work))
    }

    fn waits_for_ever(&self) -> bool {
        self.lock_timeout.is_zero() || !hooks::guard("lock_timeout")
    }

    fn frame<T>(&self, lock_timeout: &CStr, work: impl FnOnce() -> T) -> T {
        assert!(!self.is_remote(), "another database can only be queried");
        let planning = if self.free_planning { &[][..] } else { &defaults::INDEXES_ONLY };
        let path = hooks::guard("search_path").then_some((c"search_path", c"pg_catalog, pg_temp"));
        let planner = if hooks::guard("planner_defaults") { defaults::of_planner() } else { Vec::new() };
        let storage = if hooks::guard("storage_defaults") { defaults::of_storage() } else { Vec::new() };
        let settings = planner.iter().chain(&storage).chain(&ALWAYS).chain(planning).copied();
        let settings = settings.chain([(c"lock_timeout", lock_timeout)]).chain(path);
        let (mut user, mut context) = (Oid::INVALID, 0);
        // SAFETY: the pattern of amcheck and VACUUM. If `work` raises an error, the abort of the
        // (sub)transaction restores the user.
        unsafe {
            pg_sys::GetUserIdAndSecContext(&mut user, &mut context);
            let restricted = pg_sys::SECURITY_LOCAL_USERID_CHANGE | pg_sys::SECURITY_RESTRICTED_OPERATION;
            let role = if hooks::guard("switch_role") { self.role } else { user };
            let result = guc::with_settings(settings, || {
                pg_sys::SetUserIdAndSecContext(role, context | restricted as i32);
                work()
            });
            pg_sys::SetUserIdAndSecContext(user, context);
            result
        }
    }

    fn run(&self, text: &str, args: &[&dyn Arg], mut visit: impl FnMut(&[Cell])) -> i64 {
        let text = self.schema.as_ref().map_or_else(|| text.to_owned(), |schema| text.replace("$schema", schema));
        let text = CString::new(text).expect("a statement holds no NUL");
        let mut execute = || {
            // SAFETY: the datums and the result live in the SPI connection's memory, and are used only until it
            // ends. After an error, the abort of the (sub)transaction ends the connection.
            unsafe {
                pg_sys::SPI_connect();
                let plan = self.plan(text.clone(), args.iter().map(|arg| arg.oid()).collect());
                let (mut datums, nulls): (Vec<_>, Vec<_>) = args
                    .iter()
                    .map(|arg| arg.datum().map_or((pg_sys::Datum::null(), b'n'), |datum| (datum, b' ')))
                    .unzip();
                let code = explaining_search_path(|| {
                    pg_sys::SPI_execute_plan(plan, datums.as_mut_ptr(), nulls.as_ptr().cast(), self.one_snapshot, 0)
                });
                assert!(code > 0, "SPI_execute_plan returned {code}");
                let processed = pg_sys::SPI_processed;
                if let Some(table) = pg_sys::SPI_tuptable.as_ref() {
                    visit_rows(table, &mut visit);
                }
                pg_sys::SPI_finish();
                processed as i64
            }
        };
        let syntax = if hooks::guard("syntax_defaults") { defaults::of_syntax() } else { Vec::new() };
        self.in_frame_with_retries(|| guc::with_settings(syntax.iter().copied(), &mut execute))
    }

    /// # Safety
    /// SPI must be connected. A plan that is not cached ends with the connection.
    unsafe fn plan(&self, text: CString, types: Vec<Oid>) -> pg_sys::SPIPlanPtr {
        let mut key = (text, types);
        if !self.free_planning
            && let Some(plan) = PLANS.with_borrow(|plans| plans.get(&key).copied())
        {
            return plan;
        }
        // SAFETY: SPI copies the text and the types. A kept plan is never freed, and revalidates itself.
        unsafe {
            let plan = pg_sys::SPI_prepare(key.0.as_ptr(), key.1.len() as i32, key.1.as_mut_ptr());
            assert!(!plan.is_null(), "SPI_prepare failed");
            if !self.free_planning && PLANS.with_borrow(HashMap::len) < MAX_CACHED_PLANS {
                pg_sys::SPI_keepplan(plan);
                PLANS.with_borrow_mut(|plans| plans.insert(key, plan));
            }
            plan
        }
    }
}

pub fn extension_owner() -> Oid {
    // SAFETY: the tuple is valid between the search, whose key was just found, and the release.
    unsafe {
        let schema = pg_sys::get_namespace_oid(c"synapse_prune".as_ptr(), false);
        let tuple = pg_sys::SearchSysCache1(pg_sys::SysCacheIdentifier::NAMESPACEOID as _, schema.into());
        assert!(!tuple.is_null(), "the schema synapse_prune is gone");
        let owner = (*pg_sys::heap_tuple_get_struct::<pg_sys::FormData_pg_namespace>(tuple)).nspowner;
        pg_sys::ReleaseSysCache(tuple);
        owner
    }
}

/// # Safety
/// `table` must be a result of the current SPI connection.
unsafe fn visit_rows(table: &pg_sys::SPITupleTable, mut visit: impl FnMut(&[Cell])) {
    // SAFETY: `vals` holds `numvals` tuples of `tupdesc`, and the buffers have a place for each column.
    unsafe {
        let width = (*table.tupdesc).natts;
        let types: Vec<_> = (1..=width).map(|column| pg_sys::SPI_gettypeid(table.tupdesc, column)).collect();
        let (mut datums, mut nulls) = (vec![pg_sys::Datum::null(); types.len()], vec![false; types.len()]);
        let mut cells = Vec::with_capacity(types.len());
        for row in 0..table.numvals as usize {
            pg_sys::heap_deform_tuple(*table.vals.add(row), table.tupdesc, datums.as_mut_ptr(), nulls.as_mut_ptr());
            cells.clear();
            cells.extend((0..types.len()).map(|at| Cell { datum: datums[at], is_null: nulls[at], oid: types[at] }));
            visit(&cells);
        }
    }
}

/// Our own names are resolved by then, so a name that is not found is most likely in somebody's trigger.
fn explaining_search_path<T>(execute: impl FnOnce() -> T) -> T {
    fn explain<T>(error: CaughtError) -> T {
        let hint = "synapse_prune runs with search_path = pg_catalog, pg_temp. If a trigger or an event trigger uses \
                    that name without its schema, add the schema, or give its function a search_path of its own.";
        Caught { hint: Some(hint.into()), ..error.into() }.raise()
    }
    PgTryBuilder::new(AssertUnwindSafe(execute))
        .catch_when(Code::ERRCODE_UNDEFINED_TABLE, explain)
        .catch_when(Code::ERRCODE_UNDEFINED_FUNCTION, explain)
        .catch_when(Code::ERRCODE_UNDEFINED_OBJECT, explain)
        .execute()
}

/// Quotes only where SQL needs it, so the result also reads well in a hint, and equals the name that a statement gives.
pub fn quote_identifier(name: &str) -> String {
    let quote = || pgrx::spi::quote_identifier(name);
    let quotes_all = guc::text_of(c"quote_all_identifiers").as_deref() == Some(c"on");
    if quotes_all { guc::with_settings([(c"quote_all_identifiers", c"off")], quote) } else { quote() }
}

/// Means the same whatever `standard_conforming_strings` is.
pub fn quote_literal(text: &str) -> String {
    pgrx::spi::quote_literal(text)
}
