//! What a task declares.

use super::{Run, Shrinker};
use crate::outcome::Finding;
use crate::synapse::preconditions::Need;
use crate::synapse::{Store, Synapse};

pub trait Task: Send + Sync {
    fn spec(&self) -> Spec;
    /// Synapse's tables that it works with. Those that a release of Synapse lacks are passed over.
    fn tables(&self) -> Vec<TableUse>;
    /// Its row of `prune_plan()`, if it frees space. Tasks that give the same name share a row.
    fn plan_step(&self) -> Option<&'static str>;
    fn start(&self) -> Box<dyn Run>;

    /// Its rows of `prune_check()`, beyond those on its indexes and on its last run.
    fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }

    /// Sentences on who does the job instead, if the task is to stay off even though `synapse_prune.tasks` has it.
    fn done_by_another(&self, _: &Synapse) -> Option<&'static str> {
        None
    }

    /// The share of a table's rows that it will remove soon, and that `reclaim` would therefore move in vain.
    fn share_about_to_go(&self, _: &Synapse, _table: &str) -> f64 {
        0.0
    }

    /// Sentences on the grace period that its work will wait for, if there is one.
    fn about_grace(&self) -> Option<String> {
        None
    }

    /// Another task has left garbage among the rows that this one has already searched.
    fn search_again(&self) {}

    /// The same for the rows of one room.
    fn search_room_again(&self, _room: &str) {}

    fn as_shrinker(&self) -> Option<&dyn Shrinker> {
        None
    }
}

#[derive(Clone, Copy)]
pub struct Spec {
    pub name: &'static str,
    pub subject: Subject,
    pub timing: Timing,
    pub on_by_default: bool,
    /// It is among those that free the most space, so the doctor warns if the setting `tasks` leaves it out.
    pub frees_much: bool,
    /// It takes space for marks, copies or new rows before it frees any. On a tight disk, `reclaim` goes first.
    pub adds_rows: bool,
    /// It honours [`super::Request::room`].
    pub per_room: bool,
    /// It honours [`super::Mode::Upkeep`] and [`super::Mode::StandDown`]; other tasks never see those.
    pub has_upkeep: bool,
}

impl Spec {
    pub const fn new(name: &'static str, subject: Subject) -> Self {
        let (frees_much, adds_rows, per_room, has_upkeep) = (false, false, false, false);
        Self {
            name,
            subject,
            timing: Timing::WorkHours,
            on_by_default: true,
            frees_much,
            adds_rows,
            per_room,
            has_upkeep,
        }
    }
}

/// What a task works on. For any of Synapse's tables, the caller needs their owner's rights.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Store(Store),
    AllTables,
    /// It works without Synapse.
    Catalogue,
}

/// When the worker runs a task.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Timing {
    EveryRound,
    /// And only while the standbys keep up.
    WorkHours,
    /// As `WorkHours`, once the tasks before it have no backlog.
    AfterBacklog,
}

pub struct TableUse {
    pub table: &'static str,
    pub access: Access,
    /// The columns that an index must lead with, or none. A table that needs several indexes has a use for each.
    pub index: &'static [&'static str],
}

/// `reclaim` always covers a table that some task changes, and moves no rows while such a task runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// The rows that the task counts are removed from here.
    Prune,
    /// The rows that the task counts are saved here, by storing the same in fewer.
    Compress,
    /// The task has Synapse purge whole rooms, and counts this table's rows of them.
    Purge,
    /// The task has Synapse purge the history of rooms, and counts this table's rows that go.
    PurgeHistory,
}

impl TableUse {
    pub fn is_changed(&self) -> bool {
        matches!(self.access, Access::Write | Access::Prune | Access::Compress)
    }

    /// One for each index that is needed.
    pub fn of(need: &'static Need) -> impl Iterator<Item = Self> {
        let access = if need.written { Access::Write } else { Access::Read };
        need.indexed.chunks(1).map(move |index| Self { table: need.table, access, index })
    }
}
