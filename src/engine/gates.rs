//! What must hold before any batch of any task.

use std::time::{Duration, Instant};

use crate::contract::{Mode, Request};
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::{Sql, Timestamp, activity, hooks, lock_wait, server, transaction};
use crate::settings::rejected::Rejected;
use crate::synapse::Synapse;
use crate::{settings, words};

/// A backend outlives its client by a moment.
const TIME_TO_DISCONNECT: Duration = Duration::from_secs(1);
const CLIENTS_NAMED: usize = 5;

pub enum Install {
    Current,
    /// Not installed, or being dropped.
    Absent,
    Outdated(Outcome),
}

/// Keeps the extension from being dropped until the transaction ends, unless a DROP already waits.
pub fn installed() -> Install {
    const LIBRARY: &str = env!("CARGO_PKG_VERSION");
    let Some(extension) = server::extension().filter(|oid| Lock::extension(*oid).try_acquire(Until::TransactionEnds))
    else {
        return Install::Absent;
    };
    let catalogue = Sql::as_current_role();
    match catalogue.optional::<String>("SELECT extversion FROM pg_extension WHERE oid = $1", &[&extension]) {
        None => Install::Absent,
        Some(version) if version == LIBRARY => Install::Current,
        Some(version) => Install::Outdated(reasons::needs_update(LIBRARY, version)),
    }
}

pub fn check_install() -> Result<(), Outcome> {
    match installed() {
        Install::Current => Ok(()),
        Install::Absent => Err(reasons::being_dropped()),
        Install::Outdated(refusal) => Err(refusal),
    }
}

pub fn check_may_write() -> Result<(), Outcome> {
    if server::is_standby() {
        Err(reasons::standby())
    } else if transaction::is_read_only() {
        Err(reasons::read_only())
    } else {
        Ok(())
    }
}

pub fn check_settings() -> Result<(), Outcome> {
    match settings::rejected::find() {
        Some(Rejected { name, advice }) if hooks::guard("rejected_setting") => {
            Err(reasons::rejected_setting(name, advice))
        }
        _ => Ok(()),
    }
}

pub fn check_offline(request: &Request) -> Result<(), Outcome> {
    if request.offline && request.mode == Mode::Prune && hooks::guard("other_clients") { check_alone() } else { Ok(()) }
}

fn check_alone() -> Result<(), Outcome> {
    thread_local! {
        /// So that a call waits once, not once for each task.
        static GAVE_UP: std::cell::Cell<Option<Timestamp>> = const { std::cell::Cell::new(None) };
    }
    let start = Instant::now();
    let just_waited = GAVE_UP.get() == Some(Timestamp::statement_began());
    loop {
        let mut others = activity::other_clients();
        if !settings::main_server().is_empty() {
            others.extend(Synapse::locate()?.clients_of_main_database()?);
        }
        if others.is_empty() {
            return Ok(());
        }
        if just_waited || start.elapsed() > TIME_TO_DISCONNECT {
            GAVE_UP.set(Some(Timestamp::statement_began()));
            let count = words::count(others.len() as i64, "other client");
            let named = others[..others.len().min(CLIENTS_NAMED)].join(", ");
            return Err(reasons::other_clients(count, named));
        }
        server::nap(Duration::from_millis(10));
    }
}

/// Says who is in the way, after batches have run into locks.
pub fn name_lock_holder(contention: Outcome) -> Outcome {
    let holder: Option<(Option<i32>, String, String)> = Sql::as_extension_owner().optional(
        "SELECT pid, mode, relation::regclass::text FROM pg_locks
         WHERE locktype = 'relation' AND database = $1 AND pid IS DISTINCT FROM pg_backend_pid()
           AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
         ORDER BY granted DESC, relation LIMIT 1",
        &[&server::database()],
    );
    let Some((pid, mode, table)) = holder else { return contention };
    let holder = pid.map_or_else(|| "A prepared transaction".to_owned(), |pid| format!("Process {pid}"));
    Outcome { item: contention.item, error: contention.error, ..reasons::table_locked(holder, table, mode) }
}

/// Takes a runner lock, unless its holder keeps it for longer than `patience`.
pub fn wait_for_runner(lock: Lock, until: Until, patience: Duration) -> bool {
    transaction::catching(|| lock_wait::up_to(patience, || lock.acquire(until))).is_ok()
}
