//! Synapse's `state` store: groups, their rows and edges, their marks and pins. It can be read and changed only here.
//!
//! Wherever a function takes the ids of groups, they must ascend.

mod bases;
mod marks;
mod outside_compressor;
mod removal;
mod rewrite;
mod search;
mod view;

pub(super) use marks::PIN;
pub use outside_compressor::CompressorProgress;
pub(super) use removal::RESTORE_LOCK_TIMEOUT;
pub use removal::{Removed, StoredGroup};
pub use view::{StateRow, StateView};

use super::groups::{EDGES, GROUPS, MARKS, PERSISTING, ROWS};
use super::lookup::Lookup;
use super::{Additions, Synapse};
use crate::pg::scan::Strength;
use crate::pg::{Sql, hooks};

#[derive(Clone, Copy)]
pub struct StateStore<'a> {
    pub(super) synapse: &'a Synapse,
}

impl StateStore<'_> {
    fn sql(&self) -> &Sql {
        &self.synapse.sql
    }

    /// Of all the tables that we write.
    pub(super) fn additions(&self) -> &Additions {
        self.synapse.state_additions.get_or_init(|| {
            let tables =
                [GROUPS, ROWS, EDGES, MARKS, PERSISTING].into_iter().filter_map(|table| self.synapse.table_id(table));
            Additions::of(&tables.collect::<Vec<_>>())
        })
    }

    /// Every write goes inside this. The server allows no deferred check in a statement that runs as another role, so
    /// the constraints are IMMEDIATE meanwhile. After an error, the rollback resets them.
    pub fn writing<T>(&self, work: impl FnOnce() -> T) -> T {
        let constraints = &self.additions().deferrable;
        let set = |name: &str, mode: &str| {
            if hooks::guard("immediate_constraints") {
                self.sql().planned_freely().execute(&format!("SET CONSTRAINTS {name} {mode}"), &[]);
            }
        };
        for (name, _) in constraints {
            set(name, "IMMEDIATE");
        }
        let result = work();
        for (name, _) in constraints.iter().filter(|(_, is_deferred)| *is_deferred) {
            set(name, "DEFERRED");
        }
        result
    }

    /// Locks these groups without waiting. Returns those that it has locked.
    pub fn lock_groups(&self, ids: &[i64], strength: Strength) -> Vec<i64> {
        Lookup::new(self.synapse, &[GROUPS]).lock(GROUPS, "id", ids, strength)
    }

    /// Locks the marks of these groups without waiting. Returns the groups whose mark it has locked.
    pub fn lock_marks(&self, ids: &[i64]) -> Vec<i64> {
        Lookup::new(self.synapse, &[MARKS]).lock(MARKS, "state_group", ids, Strength::Update)
    }
}

pub fn ascending(ids: impl IntoIterator<Item = i64>) -> Vec<i64> {
    let mut ids: Vec<_> = ids.into_iter().collect();
    ids.sort_unstable();
    ids.dedup();
    ids
}
