//! Drops the copies of indexes that our interrupted rebuilds have left. They take room, and slow every write.

use super::command::{Kind, SupervisedCommand};
use super::job::{Context, Job, MORE, Step};
use crate::outcome::Outcome;
use crate::pg::maintenance::Action;
use crate::pg::{Oid, Sql, hooks};
use crate::synapse::Synapse;

pub struct DropLeftovers(SupervisedCommand);

impl DropLeftovers {
    /// A copy is known by its name, and one of release 0.2.0 by depending on the extension. It may have been made valid
    /// by a rewrite, and may have outlived its original.
    pub fn if_needed(synapse: &Synapse) -> Option<Self> {
        let tables: Vec<Oid> = synapse.all_tables().into_iter().map(|(table, _)| table).collect();
        let (copy, name, table, owner): (Oid, String, Oid, Oid) = Sql::as_extension_owner().planned_freely().optional(
            "SELECT c.oid, c.oid::regclass::text, indrelid, c.relowner
             FROM pg_class t, unnest(ARRAY[t.oid, t.reltoastrelid]) heap
             JOIN pg_index ON indrelid = heap JOIN pg_class c ON c.oid = indexrelid
             WHERE t.oid = ANY ($1) AND (c.relname ~ '_prune_ccnew[0-9]*$' OR $2 AND NOT indisvalid OR c.oid IN (
                 SELECT objid FROM pg_depend
                 WHERE refclassid = 'pg_extension'::regclass AND classid = 'pg_class'::regclass AND deptype = 'x'
                   AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'synapse_prune')))",
            &[&tables, &!hooks::guard("own_leftovers")],
        )?;
        let (action, title) = (Action::DropIndex(copy), format!("DROP INDEX {name}"));
        Some(Self(SupervisedCommand::new(Kind::Drop, action, title, table, owner)))
    }
}

impl Job for DropLeftovers {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        match self.0.step(context)? {
            Step::Finished => {}
            step => return Ok(step),
        }
        let Some(next) = Self::if_needed(context.synapse) else { return Ok(Step::Finished) };
        *self = next;
        Ok(MORE)
    }

    fn activity(&self) -> String {
        "Dropping what an interrupted reindex has left.".into()
    }
}
