//! Removes the half-written files that a crash leaves of our rewrites. PostgreSQL never does.
//!
//! Only files that were made after a rewrite of ours began are touched: an older one without a relation could be all
//! that a damaged catalogue has left of somebody's table.

use std::collections::BTreeSet;

use super::horizon::HorizonWait;
use super::job::{Context, Job, Step};
use crate::contract::Totals;
use crate::outcome::Outcome;
use crate::pg::maintenance::files::{self, RelationFile};
use crate::pg::{Oid, Sql, hooks, report};
use crate::words;

pub struct RemoveOrphans {
    /// The rows of `rewrites` that this job cleans up after.
    rewrites: Vec<Oid>,
    suspects: Vec<RelationFile>,
    /// A file of an open transaction has no relation yet, as far as we can see.
    wait: HorizonWait,
}

impl RemoveOrphans {
    /// `None` if there has been no rewrite since the last look.
    pub fn if_needed() -> Option<Self> {
        // The row lock takes a transaction id, so the wait covers even a statement that has none yet.
        let rewrites: Vec<Oid> =
            Sql::as_extension_owner().rows("SELECT last_filenode FROM synapse_prune.rewrites FOR UPDATE", &[]);
        if rewrites.is_empty() {
            return None;
        }
        let now = files::last_filenode();
        let is_new = |file: &RelationFile| rewrites.iter().any(|&began| lies_between(file.filenode, began, now));
        // An empty one is what a drop leaves until the next checkpoint.
        let new_files = files::all().into_iter().filter(|file| file.bytes > 0);
        let suspects = without_relation(new_files.filter(|file| is_new(file) || !hooks::guard("own_orphans")));
        Some(Self { rewrites, suspects, wait: HorizonWait::default() })
    }
}

/// On a counter that wraps around.
fn lies_between(filenode: Oid, first: Oid, last: Oid) -> bool {
    let since_first = |id: Oid| u32::from(id).wrapping_sub(first.into()).cast_signed();
    (1..=since_first(last)).contains(&since_first(filenode))
}

/// Reads `pg_class` whole, so that a damaged index on it cannot hide a relation.
fn without_relation(files: impl Iterator<Item = RelationFile>) -> Vec<RelationFile> {
    let in_use: Vec<Oid> = Sql::as_extension_owner()
        .planned_freely()
        .rows("SELECT coalesce(nullif(relfilenode, 0), pg_relation_filenode(oid), 0::oid) FROM pg_class", &[]);
    let in_use: BTreeSet<u32> = in_use.into_iter().map(u32::from).collect();
    files.filter(|file| !in_use.contains(&file.filenode.into())).collect()
}

/// For the wait. A catalogue's horizon would also be held back by every logical replication slot.
fn ordinary_table() -> Oid {
    Sql::as_extension_owner().one("SELECT 'synapse_prune.rewrites'::regclass::oid", &[])
}

impl Job for RemoveOrphans {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        if !self.suspects.is_empty()
            && hooks::guard("orphans_have_no_maker")
            && let Step::Again(next) = self.wait.step(ordinary_table(), context)?
        {
            return Ok(Step::Again(next));
        }
        let orphans = without_relation(self.suspects.iter().copied());
        let numbers: BTreeSet<(u32, u32)> =
            orphans.iter().map(|file| (file.tablespace.into(), file.filenode.into())).collect();
        for &(tablespace, filenode) in &numbers {
            files::remove_at_commit(tablespace.into(), filenode.into());
        }
        if !orphans.is_empty() {
            let bytes: i64 = orphans.iter().map(|file| file.bytes).sum();
            context.batch.count(|totals: &mut Totals| totals.bytes_given_back += bytes);
            report::log(&format!("reclaim: removing {} that a crash left of a rewrite", words::bytes(bytes)));
        }
        Sql::as_extension_owner()
            .execute("DELETE FROM synapse_prune.rewrites WHERE last_filenode = ANY ($1)", &[&self.rewrites]);
        Ok(Step::Finished)
    }

    fn activity(&self) -> String {
        "Looking for files that a crash has left.".into()
    }
}

#[cfg(test)]
mod tests {
    use super::lies_between;

    #[test]
    fn only_a_file_from_after_the_rewrite_began_is_new() {
        let is_new = |filenode: u32, first: u32, last: u32| lies_between(filenode.into(), first.into(), last.into());
        assert!(is_new(20_001, 20_000, 30_000) && is_new(17_000, u32::MAX - 5, 18_000));
        assert!(!is_new(20_000, 20_000, 30_000) && !is_new(30_001, 20_000, 30_000));
        assert!(!is_new(40_000, 50_000, 30_000), "the counter has been set back");
    }
}
