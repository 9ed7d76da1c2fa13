//! Rebuilds one index concurrently, and drops what an interrupted rebuild of ours has left.

use super::cache;
use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, POLL, StepResult};
use super::parts::{self, Part};
use super::survey::{Surveyor, THOROUGH};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Oid, Sql, hooks};
use crate::tasks::{Next, space};

/// The new index, and as much again for sorting and for WAL.
const ROOM_FACTOR: i64 = 2;

pub struct Rebuild {
    part: Part,
    stage: Stage,
}

enum Stage {
    /// Moving rows has changed the index since the run's survey.
    Survey,
    /// A rebuild waits for every older snapshot, so see first that there is no lasting one.
    AwaitHorizon(HorizonWait),
    Reindex(SupervisedCommand),
}

impl Rebuild {
    pub fn new(part: Part) -> Self {
        Self { part, stage: Stage::Survey }
    }

    fn is_due(&self) -> Result<bool, Outcome> {
        let (survey, stubborn) = (Surveyor::new(THOROUGH).survey(&self.part), cache::read(&self.part).stubborn);
        if !survey.is_worth(survey.slack - stubborn) {
            cache::write(&self.part, &survey, stubborn);
            return Ok(false);
        }
        space::ensure(survey.packed() * ROOM_FACTOR).map_err(|cause| {
            reasons::no_room(format!("There is no room to rebuild index {}", self.part.name), cause.sentence())
        })?;
        Ok(true)
    }

    /// Commits before the rebuild starts, so that a crash cannot leave an index that we do not know of.
    fn announce(&self) {
        Sql::private().execute(
            "INSERT INTO synapse_prune.rebuilds
             VALUES ($1, $2, ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = $2)) ON CONFLICT DO NOTHING",
            &[&self.part.oid, &self.part.table],
        );
    }

    fn finish(&self, context: &Context) {
        Sql::private().execute("DELETE FROM synapse_prune.rebuilds WHERE index_id = $1", &[&self.part.oid]);
        let parts = parts::of_tables(&context.synapse.schema, std::slice::from_ref(&self.part.table_name), 0);
        if let Some(new) = parts.iter().find(|part| part.name == self.part.name) {
            let survey = Surveyor::new(THOROUGH).survey(new);
            cache::write(new, &survey, survey.slack);
        }
    }
}

impl Job for Rebuild {
    fn step(&mut self, context: &mut Context) -> StepResult {
        match &mut self.stage {
            Stage::Survey => {
                if !self.is_due()? {
                    return Ok(None);
                }
                self.stage = Stage::AwaitHorizon(HorizonWait::default());
            }
            Stage::AwaitHorizon(wait) => {
                if let Some(next) = wait.step(self.part.table, context)? {
                    return Ok(Some(next));
                }
                self.announce();
                let statement = format!("REINDEX INDEX CONCURRENTLY {}", self.part.name);
                self.stage = Stage::Reindex(SupervisedCommand::new(Kind::Reindex, statement, self.part.owner));
            }
            Stage::Reindex(command) => {
                let next = command.step(context)?;
                if next.is_none() {
                    self.finish(context);
                }
                return Ok(next);
            }
        }
        Ok(Some(Next::More))
    }

    fn activity(&self) -> String {
        format!("Rebuilding index {}.", self.part.name)
    }
}

/// Drops the invalid indexes that our rebuilds have left. They take room, and may slow every write.
#[derive(Default)]
pub struct DropLeftovers(Option<SupervisedCommand>);

impl DropLeftovers {
    pub fn is_needed() -> bool {
        Sql::private().one("SELECT EXISTS (SELECT FROM synapse_prune.rebuilds)", &[])
    }

    /// The server names the unfinished copy `_ccnew`, and the original `_ccold` once the copy has taken its place.
    fn leftover() -> Option<(String, Oid)> {
        Sql::private().optional(
            "SELECT c.oid::regclass::text, c.relowner
             FROM synapse_prune.rebuilds r
             JOIN pg_index i ON i.indrelid = r.table_id AND NOT i.indisvalid
             JOIN pg_class c ON c.oid = i.indexrelid
             JOIN pg_index original ON original.indexrelid = r.index_id
             JOIN pg_class o ON o.oid = r.index_id
             WHERE (c.oid = r.index_id AND c.relname ~ '_ccold[0-9]*$')
                OR (c.oid <> ALL (r.earlier_indexes) AND i.indkey = original.indkey AND c.relname ~ '_ccnew[0-9]*$'
                    AND starts_with(o.relname, regexp_replace(c.relname, '_ccnew[0-9]*$', '')))
                OR NOT $1",
            &[&hooks::guard("own_leftovers")],
        )
    }

    /// A process that we have stopped may still be writing its last catalogue change.
    fn is_rebuilding() -> bool {
        Sql::private().one(
            "SELECT EXISTS (SELECT FROM pg_stat_activity
                            WHERE datname = current_database() AND backend_type = 'synapse_prune reclaim')",
            &[],
        )
    }
}

impl Job for DropLeftovers {
    fn step(&mut self, context: &mut Context) -> StepResult {
        if let Some(command) = &mut self.0 {
            if let Some(next) = command.step(context)? {
                return Ok(Some(next));
            }
        } else if Self::is_rebuilding() {
            return Ok(Some(POLL));
        }
        let drop = |(index, owner)| {
            SupervisedCommand::new(Kind::Drop, format!("DROP INDEX CONCURRENTLY IF EXISTS {index}"), owner)
        };
        self.0 = Self::leftover().map(drop);
        if self.0.is_none() {
            Sql::private().execute("DELETE FROM synapse_prune.rebuilds", &[]);
        }
        Ok(self.0.is_some().then_some(Next::More))
    }

    fn activity(&self) -> String {
        "Dropping what an interrupted reindex has left.".into()
    }
}
