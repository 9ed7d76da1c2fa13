//! Limits each managed publication to what its shapes use. A *shape* is one reader's table, columns and row filter.
//!
//! Callers widen, at once ([`widen`]); the task narrows, after `publication_linger` ([`task`]). Both follow the same
//! rules of what is safe to publish ([`table`]), and alter a publication as its owner.
//!
//! There is a row per shape and no counter, so adds do not wait for one another. Locks, in the order of taking:
//!
//! | Lock | Add | Sync, manage | Task |
//! |---|---|---|---|
//! | the publication's registry | shared | exclusive | shared |
//! | the table's membership | shared | | exclusive |
//! | the publication's definition, then the table | to widen | to widen | to alter |
//!
//! An add that has not committed keeps the task away from its table, and a later add sees what the task did. Each
//! decision is taken again under the locks, with a new snapshot: hence READ COMMITTED only.

mod alter;
mod findings;
pub mod handover;
mod history;
pub mod overview;
mod plan;
pub mod publication;
pub mod shape;
mod store;
mod subset;
mod summary;
mod table;
mod task;
mod visit;
pub mod widen;

use crate::contract::{Run, Spec, Subject, TableUse, Task, Timing};
use crate::outcome::Finding;

pub struct Publications;

impl Task for Publications {
    fn spec(&self) -> Spec {
        Spec { timing: Timing::EveryRound, ..Spec::new("publications", Subject::Catalogue) }
    }

    fn tables(&self) -> Vec<TableUse> {
        Vec::new()
    }

    fn plan_step(&self) -> Option<&'static str> {
        None
    }

    fn findings(&self) -> Vec<Finding> {
        findings::findings()
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<task::Reconcile>::default()
    }
}
