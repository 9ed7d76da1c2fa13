//! Synapse's `state` store: groups, their rows and edges, and their marks. It can be read and changed only here.
//!
//! Wherever a function takes the ids of groups, they must ascend.

mod marks;
mod outside_compressor;
mod removal;
mod rewrite;
mod search;
mod view;

pub use marks::Mark;
pub(super) use removal::RESTORE_LOCK_TIMEOUT;
pub use removal::{Removed, StoredGroup};
pub use view::{StateRow, StateView};

use super::Synapse;
use super::groups::{GROUPS, MARKS};
use super::lookup::Lookup;
use crate::pg::Sql;
use crate::pg::scan::Strength;

#[derive(Clone, Copy)]
pub struct StateStore<'a> {
    pub(super) synapse: &'a Synapse,
}

impl StateStore<'_> {
    fn sql(&self) -> &Sql {
        &self.synapse.sql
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
