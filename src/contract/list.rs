//! The registered tasks, for code that must name none of them.

use std::sync::OnceLock;
use std::time::Duration;

use super::{Spec, Subject};
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::{hooks, lock_wait, transaction};
use crate::settings;
use crate::synapse::{Store, Synapse};

const MAIN_ELSEWHERE: &str = "Its tables are in Synapse's main database. Create the extension there too.";
pub const STATE_ELSEWHERE: &str =
    "Synapse keeps its state in another database. To prune it, see docs/two-databases.md.";

static TASKS: OnceLock<Vec<&'static Spec>> = OnceLock::new();

/// When the library is loaded.
pub fn register(tasks: Vec<&'static Spec>) {
    TASKS.get_or_init(|| tasks);
    settings::register(specs().map(|spec| (spec.name, spec.on_by_default)).collect());
}

pub fn specs() -> impl Iterator<Item = &'static Spec> {
    TASKS.get().expect("the tasks are registered").iter().copied()
}

pub fn spec(name: &str) -> &'static Spec {
    specs().find(|spec| spec.name == name).expect("a task's own name")
}

/// Whether the task runs when a call names none. Needs a transaction.
pub fn is_on(name: &str) -> bool {
    settings::task_is_on(name) && done_by_another(name).is_none()
}

/// Sentences on who does this task's job instead.
pub fn done_by_another(name: &str) -> Option<&'static str> {
    let (spec, synapse) = (spec(name), Synapse::locate().ok()?);
    match spec.subject {
        Subject::Store(Store::Main) if synapse.is_elsewhere(Store::Main) => Some(MAIN_ELSEWHERE),
        Subject::Store(Store::State) if synapse.is_elsewhere(Store::State) => Some(STATE_ELSEWHERE),
        _ => (spec.done_by_another)(&synapse),
    }
}

/// A check under locks must see what committed while we waited for them. `guard` is the name by which tests know it.
pub fn check_isolation(guard: &str) -> Result<(), Outcome> {
    if transaction::is_read_committed() || !hooks::guard(guard) { Ok(()) } else { Err(reasons::isolation_level()) }
}

/// The lock that lets only one runner work on a task in this database.
pub fn runner_lock(name: &str) -> Lock {
    Lock::runner(specs().position(|spec| spec.name == name).expect("a task's own name") as u16)
}

/// Takes a runner lock, unless its holder keeps it for longer than `patience`.
pub fn wait_for_runner(lock: Lock, until: Until, patience: Duration) -> bool {
    transaction::catching(|| lock_wait::up_to(patience, || lock.acquire(until))).is_ok()
}
