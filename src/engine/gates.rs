//! What must hold before any batch of any task.

use std::time::{Duration, Instant};

use crate::pg::lock::{Lock, Until};
use crate::pg::{Moment, Sql, hooks, server, transaction};
use crate::synapse::Refusal;
use crate::tasks::{Halt, Mode, Request};
use crate::words;

/// A backend outlives its client by a moment.
const TIME_TO_DISCONNECT: Duration = Duration::from_secs(1);

pub enum Install {
    Current,
    /// Not installed, or being dropped.
    Absent,
    Outdated(Refusal),
}

/// Keeps the extension from being dropped until the transaction ends, unless a DROP already waits.
pub fn installed() -> Install {
    const LIBRARY: &str = env!("CARGO_PKG_VERSION");
    let Some(extension) = server::extension().filter(|oid| Lock::extension(*oid).try_acquire(Until::TransactionEnds))
    else {
        return Install::Absent;
    };
    let catalogue = Sql::as_role(server::current_role());
    match catalogue.optional::<String>("SELECT extversion FROM pg_extension WHERE oid = $1", &[&extension]) {
        None => Install::Absent,
        Some(version) if version == LIBRARY => Install::Current,
        Some(version) => Install::Outdated(Refusal::new(
            format!("The library is version {LIBRARY}, but this database has version {version} of the extension"),
            "Restart PostgreSQL if the library is the older, then run ALTER EXTENSION synapse_prune UPDATE.",
        )),
    }
}

pub fn check_install() -> Result<(), Halt> {
    match installed() {
        Install::Current => Ok(()),
        Install::Absent => Err(Halt::Waiting { detail: "The extension is being dropped.".into(), until: None }),
        Install::Outdated(refusal) => Err(refusal.into()),
    }
}

pub fn check_may_write() -> Result<(), Refusal> {
    if server::is_standby() {
        Err(Refusal::new("This server is a standby", "Prune on the primary. Here, dry_run => true works."))
    } else if transaction::is_read_only() {
        Err(Refusal::new("This transaction is read-only", "Use one that may write, or dry_run => true."))
    } else {
        Ok(())
    }
}

pub fn check_offline(request: &Request) -> Result<(), Refusal> {
    if request.offline && request.mode == Mode::Prune && hooks::guard("other_clients") { check_alone() } else { Ok(()) }
}

fn check_alone() -> Result<(), Refusal> {
    thread_local! {
        /// So that a call waits once, not once for each task.
        static GAVE_UP: std::cell::Cell<Option<Moment>> = const { std::cell::Cell::new(None) };
    }
    let start = Instant::now();
    let just_waited = GAVE_UP.get() == Some(Moment::statement_began());
    loop {
        let others = server::other_clients();
        if others <= 0 {
            return Ok(());
        }
        if just_waited || start.elapsed() > TIME_TO_DISCONNECT {
            GAVE_UP.set(Some(Moment::statement_began()));
            return Err(Refusal::new(
                format!(
                    "offline => true needs this database to itself, but it has {}",
                    words::count(others, "other client")
                ),
                "Stop Synapse and all its workers and close other sessions, or leave offline out.",
            ));
        }
        server::nap(Duration::from_millis(10));
    }
}

/// Says who is in the way, after batches have run into locks.
pub fn describe_contention() -> String {
    let holder: Option<(Option<i32>, String, String)> = Sql::private().optional(
        "SELECT pid, mode, relation::regclass::text FROM pg_locks
         WHERE locktype = 'relation' AND database = $1 AND pid IS DISTINCT FROM pg_backend_pid()
           AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
         ORDER BY granted DESC, relation LIMIT 1",
        &[&server::database()],
    );
    match holder {
        Some((pid, mode, table)) => {
            let who = pid.map_or_else(|| "A prepared transaction".to_owned(), |pid| format!("Process {pid}"));
            format!("{who} holds or awaits a lock on {table} ({mode}). We gave way; the next run goes on from here.")
        }
        None => {
            "Another transaction holds a lock on rows that we need. We gave way; the next run goes on from here.".into()
        }
    }
}
