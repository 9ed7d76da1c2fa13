//! Reads another database through dblink. Each statement there is a transaction of its own, with a new snapshot.
//!
//! Whatever goes wrong closes the connection and raises `connection_failure`, so no failure looks like an empty
//! answer. We wait for an answer by polling, so that a cancel gets through, and only briefly while we hold row locks.

use std::cell::{Cell, RefCell};
use std::ffi::CStr;
use std::panic::AssertUnwindSafe;
use std::time::{Duration, Instant};

use pgrx::{PgTryBuilder, pg_sys};

use super::literal_sql::SUPERUSER;
use super::report::Code;
use super::transaction::{self, Caught};
use super::{Arg, Oid, Row, Sql, extension_owner, server, timer};

/// Of the connection in dblink, and in the other server's `pg_stat_activity`.
pub const NAME: &str = "synapse_prune";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
const ANSWER_TIMEOUT_UNDER_LOCKS: Duration = Duration::from_secs(1);

/// The frame of our own statements, and a limit for one that we have stopped waiting for.
const SESSION: [(&str, &str); 25] = [
    ("application_name", NAME),
    ("search_path", "pg_catalog, pg_temp"),
    ("row_security", "off"),
    ("standard_conforming_strings", "on"),
    ("array_nulls", "on"),
    ("transform_null_equals", "off"),
    ("quote_all_identifiers", "off"),
    ("DateStyle", "ISO"),
    ("IntervalStyle", "postgres"),
    ("extra_float_digits", "1"),
    ("gin_fuzzy_search_limit", "0"),
    ("default_transaction_read_only", "on"),
    ("default_transaction_isolation", "read committed"),
    ("lock_timeout", "500ms"),
    ("statement_timeout", "30s"),
    ("jit", "off"),
    ("max_parallel_workers_per_gather", "0"),
    ("enable_seqscan", "off"),
    ("enable_bitmapscan", "off"),
    ("enable_hashjoin", "off"),
    ("enable_mergejoin", "off"),
    ("enable_indexscan", "on"),
    ("enable_indexonlyscan", "on"),
    ("enable_tidscan", "on"),
    ("enable_nestloop", "on"),
];

/// A foreign server of `dblink_fdw`.
#[derive(Clone, PartialEq)]
pub struct Link {
    server: String,
    /// That of dblink's functions, quoted.
    schema: String,
}

thread_local! {
    static CONNECTED: RefCell<Option<Link>> = const { RefCell::new(None) };
    /// A statement has been sent, and not all of its answer read.
    static IS_BUSY: Cell<bool> = const { Cell::new(false) };
    static KEEP_OPEN_COUNT: Cell<usize> = const { Cell::new(0) };
}

impl Link {
    /// `None` unless there is such a foreign server. dblink would take any other text for a connection string.
    pub fn find(server: &str) -> Option<Self> {
        let schema = Sql::as_extension_owner().optional(
            "SELECT extnamespace::regnamespace::text
             FROM pg_extension, pg_foreign_data_wrapper w, pg_foreign_server
             WHERE extname = 'dblink' AND fdwname = 'dblink_fdw' AND srvfdw = w.oid AND srvname::text = $1",
            &[&server],
        )?;
        Some(Self { server: server.to_owned(), schema })
    }

    /// dblink has no parameters, so the local server writes each into the text as a quoted literal.
    pub(super) fn rows<R: Row>(&self, text: &str, schema: Option<&str>, args: &[&dyn Arg]) -> Vec<R> {
        let mut template = text.replace('%', "%%");
        for (at, arg) in args.iter().enumerate().rev() {
            template = template.replace(&format!("${}", at + 1), &format!("(%{}$L::{})", at + 1, type_name(arg.oid())));
        }
        template = template.replace("$schema", &schema.unwrap_or_default().replace('%', "%%"));
        let result = transaction::catching(|| {
            self.connect();
            self.query(&template, args)
        });
        result.unwrap_or_else(|error| {
            close();
            Caught { code: Code::ERRCODE_CONNECTION_FAILURE, hint: None, ..error }.raise()
        })
    }

    fn connect(&self) {
        if !IS_BUSY.get() && CONNECTED.with_borrow(|link| link.as_ref() == Some(self)) {
            return;
        }
        close();
        let connect = format!("SELECT {}.dblink_connect($1, $2)", self.schema);
        with_connect_timeout(|| Sql::as_role(extension_owner()).execute(&connect, &[&NAME, &self.server]));
        CONNECTED.set(Some(self.clone()));
        transaction::before_commit(close_unless_kept);
        let (names, values): (Vec<_>, Vec<_>) = SESSION.into_iter().unzip();
        let set = "SELECT pg_catalog.set_config(pg_catalog.unnest(%1$L::pg_catalog.text[]),
                                                pg_catalog.unnest(%2$L::pg_catalog.text[]), false)";
        self.query::<String>(set, &[&names, &values]);
    }

    fn query<R: Row>(&self, template: &str, args: &[&dyn Arg]) -> Vec<R> {
        let (sql, schema) = (Sql::as_role(extension_owner()), &self.schema);
        let values: String = (1..=args.len()).map(|number| format!(", ${number}")).collect();
        let (name, format) = (args.len() + 1, args.len() + 2);
        let send = format!("SELECT {schema}.dblink_send_query(${name}, format(${format}{values}))");
        IS_BUSY.set(true);
        if sql.one::<i32>(&send, &[args, &[&NAME, &template]].concat()) != 1 {
            fail_connection("the connection is lost");
        }

        let began = Instant::now();
        let max_wait = if transaction::has_id() { ANSWER_TIMEOUT_UNDER_LOCKS } else { ANSWER_TIMEOUT };
        let columns = R::types().into_iter().enumerate().map(|(at, oid)| format!("c{at} {}", type_name(oid)));
        let fetch =
            format!("SELECT * FROM {schema}.dblink_get_result($1) AS r({})", Vec::from_iter(columns).join(", "));
        let mut rows = Vec::new();
        // The result, and then the empty one that ends the answer.
        for _ in 0..2 {
            while sql.one::<i32>(&format!("SELECT {schema}.dblink_is_busy($1)"), &[&NAME]) == 1 {
                if began.elapsed() > max_wait {
                    fail_connection(&format!("there was no answer within {} s", max_wait.as_secs()));
                }
                std::thread::sleep((began.elapsed() / 16).clamp(Duration::from_micros(20), Duration::from_millis(10)));
                server::check_for_interrupts();
            }
            rows.extend(sql.rows::<R>(&fetch, &[&NAME]));
        }
        IS_BUSY.set(false);
        rows
    }
}

fn fail_connection(why: &str) -> ! {
    Caught { code: Code::ERRCODE_CONNECTION_FAILURE, message: why.into(), detail: None, hint: None }.raise()
}

/// Up to PostgreSQL 15 only libpq's own timeout can end an attempt to connect, and from 16 only a cancel.
fn with_connect_timeout<T>(connect: impl FnOnce() -> T) -> T {
    const VARIABLE: &str = "PGCONNECT_TIMEOUT";
    let earlier = std::env::var_os(VARIABLE);
    let connect = PgTryBuilder::new(AssertUnwindSafe(|| Ok(connect()))).catch_others(|error| Err(Caught::from(error)));
    // SAFETY: a backend has one thread, and the timer's check does nothing.
    let (result, timed_out) = unsafe {
        std::env::set_var(VARIABLE, CONNECT_TIMEOUT.as_secs().to_string());
        let ended = timer::cancel_when(CONNECT_TIMEOUT, || Some(()), || connect.execute());
        earlier.map_or_else(|| std::env::remove_var(VARIABLE), |value| std::env::set_var(VARIABLE, value));
        ended
    };
    match result {
        Ok(result) => result,
        Err(_) if timed_out.is_some() => {
            fail_connection(&format!("there was no answer within {} s", CONNECT_TIMEOUT.as_secs()))
        }
        Err(error) => error.raise(),
    }
}

fn type_name(oid: Oid) -> String {
    // SAFETY: returns a string, or raises an error.
    unsafe { CStr::from_ptr(pg_sys::format_type_be(oid)) }.to_string_lossy().into_owned()
}

/// Keeps the connection open past commits. Without one, it ends with the transaction that opened it.
pub struct KeepOpen(());

impl KeepOpen {
    pub fn new() -> Self {
        KEEP_OPEN_COUNT.set(KEEP_OPEN_COUNT.get() + 1);
        Self(())
    }
}

impl Drop for KeepOpen {
    fn drop(&mut self) {
        KEEP_OPEN_COUNT.set(KEEP_OPEN_COUNT.get() - 1);
    }
}

pub fn is_open() -> bool {
    CONNECTED.with_borrow(Option::is_some)
}

/// Needs a transaction.
pub fn close_unless_kept() {
    if KEEP_OPEN_COUNT.get() == 0 {
        close();
    }
}

fn close() {
    IS_BUSY.set(false);
    if let Some(Link { schema, .. }) = CONNECTED.take() {
        // The session itself may have closed it, or dropped dblink.
        let _ = transaction::catching(|| {
            Sql::as_role(SUPERUSER).execute(&format!("SELECT {schema}.dblink_disconnect($1)"), &[&NAME])
        });
    }
}
