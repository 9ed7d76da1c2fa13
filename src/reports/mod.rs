//! The rows of `prune_plan()`, `prune_explain()`, `prune_report()` and `prune_rooms()`: views of the tasks' dry runs.

pub mod explain;
pub mod plan;
mod remedies;
pub mod rooms;
pub mod tables;

use std::rc::Rc;
use std::time::Duration;

use crate::contract::{self, Access, Counted, Estimate, Mode, Request, Subject, Task};
use crate::engine::Report;
use crate::engine::drivers::{self, Choice};
use crate::outcome::Status;
use crate::pg::transaction::Commits;
use crate::storage::Samples;
use crate::storage::sizes::Measured;
use crate::synapse::Synapse;

/// The dry runs of one call, which share one sample of each table.
struct DryRuns<'a> {
    synapse: &'a Synapse,
    samples: Rc<Samples>,
}

impl<'a> DryRuns<'a> {
    fn new(synapse: &'a Synapse) -> Self {
        Self { synapse, samples: Rc::default() }
    }

    fn measured(&self) -> &Measured {
        self.samples.tables(self.synapse)
    }

    /// Of the chosen tasks that have their tables in this database, whether they are on or not.
    fn run(&self, is_chosen: impl Fn(&dyn Task) -> bool, room: Option<&str>, budget: Duration) -> Vec<Report> {
        let is_here =
            |task: &dyn Task| !matches!(task.spec().subject, Subject::Store(store) if self.synapse.is_elsewhere(store));
        let chosen = contract::tasks().filter(|task| is_here(*task) && is_chosen(*task));
        let choices: Vec<_> = chosen.map(|task| Choice { task, on: true }).collect();
        let (room, samples) = (room.map(str::to_owned), self.samples.clone());
        drivers::within_budget(
            &choices,
            &Request { room, samples, ..Request::new(Mode::DryRun, Commits::Caller) },
            budget,
        )
    }

    fn estimate(&self, report: &Report) -> Estimate {
        let (task, rows) = (contract::task(report.task), counted(report).unwrap_or(0));
        let counted =
            Counted { synapse: self.synapse, sizes: &self.measured().sizes, samples: &self.samples, task, rows };
        report.dry_run.as_ref().map(|run| run.estimate(&counted)).unwrap_or_default()
    }
}

/// The rows that a dry run would remove, if it could tell.
fn counted(report: &Report) -> Option<i64> {
    match report.status {
        Status::Done | Status::Waiting => Some(report.rows_removed),
        Status::More => report.remaining.map(|_| report.rows_removed),
        Status::Off | Status::Refused | Status::Failed => None,
    }
}

fn has_access(task: &dyn Task, access: Access) -> bool {
    !task.tables_with(&[access]).is_empty()
}
