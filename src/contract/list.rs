//! The registered tasks, for code that must name none of them.

use std::sync::OnceLock;

use super::{Access, Shrinker, Subject, Task};
use crate::pg::lock::Lock;
use crate::settings;
use crate::synapse::{Store, Synapse};

const MAIN_ELSEWHERE: &str = "Its tables are in Synapse's main database. Create the extension there too.";
pub const STATE_ELSEWHERE: &str =
    "Synapse keeps its state in another database. To prune it, see docs/two-databases.md.";

static TASKS: OnceLock<Vec<Box<dyn Task>>> = OnceLock::new();

/// When the library is loaded.
pub fn register(all: Vec<Box<dyn Task>>) {
    TASKS.get_or_init(|| all);
    settings::register(tasks().map(|task| (task.name(), task.spec().on_by_default)).collect());
}

/// In the order in which they run.
pub fn tasks() -> impl Iterator<Item = &'static dyn Task> {
    TASKS.get().expect("the tasks are registered").iter().map(Box::as_ref)
}

pub fn task(name: &str) -> &'static dyn Task {
    tasks().find(|task| task.name() == name).expect("a task's own name")
}

pub fn task_with(access: Access, table: &str) -> Option<&'static dyn Task> {
    tasks().find(|task| task.tables_with(&[access]).contains(&table))
}

pub fn shrinker() -> &'static dyn Shrinker {
    tasks().find_map(Task::as_shrinker).expect("one task shrinks files")
}

impl dyn Task + '_ {
    pub fn name(&self) -> &'static str {
        self.spec().name
    }

    /// Whether it runs when a call names none. Needs a transaction.
    pub fn is_on(&self) -> bool {
        settings::task_is_on(self.name()) && self.done_elsewhere().is_none()
    }

    /// Sentences on the database or the tool that does its job instead.
    pub fn done_elsewhere(&self) -> Option<&'static str> {
        let synapse = Synapse::locate().ok()?;
        match self.spec().subject {
            Subject::Store(Store::Main) if synapse.is_elsewhere(Store::Main) => Some(MAIN_ELSEWHERE),
            Subject::Store(Store::State) if synapse.is_elsewhere(Store::State) => Some(STATE_ELSEWHERE),
            _ => self.done_by_another(&synapse),
        }
    }

    pub fn tables_with(&self, accesses: &[Access]) -> Vec<&'static str> {
        self.tables().iter().filter(|used| accesses.contains(&used.access)).map(|used| used.table).collect()
    }
}

/// The lock that lets only one runner work on a task in this database.
pub fn runner_lock(name: &str) -> Lock {
    Lock::runner(tasks().position(|task| task.name() == name).expect("a task's own name") as u16)
}
