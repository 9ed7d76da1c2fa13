//! Rebuilds one index concurrently, and drops what an interrupted rebuild of ours has left.

use super::cache;
use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, MORE, POLL, Step};
use super::parts::{self, Part};
use super::survey::{Survey, Surveyor, THOROUGH};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Oid, Sql, hooks};
use crate::tasks::space;

/// The new index, and as much again for sorting and for WAL.
pub fn room_needed(survey: &Survey) -> i64 {
    2 * survey.packed()
}

pub struct Rebuild {
    part: Part,
    least_gain: i64,
    /// The table still has its dead rows.
    is_early: bool,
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
    pub fn new(part: Part, least_gain: i64, is_early: bool) -> Self {
        Self { part, least_gain, is_early, stage: Stage::Survey }
    }

    /// A rebuild gives the name to a new index.
    fn by_name(&self) -> Option<Part> {
        parts::of_table(self.part.table, 0).into_iter().find(|part| part.name == self.part.name)
    }

    fn is_due(&mut self) -> Result<bool, Outcome> {
        let Some(current) = self.by_name() else { return Ok(false) };
        self.part = current;
        let cached = cache::read(&self.part);
        let survey = cached.survey_afresh(&self.part, &mut Surveyor::new(THOROUGH));
        if !survey.is_worth(survey.slack - cached.residual, self.least_gain) {
            cache::write(&self.part, &survey, cached.residual);
            return Ok(false);
        }
        space::ensure(room_needed(&survey)).map_err(|cause| {
            reasons::no_room(format!("There is no room to rebuild index {}", self.part.name), cause.sentence())
        })?;
        Ok(true)
    }

    /// Commits before the rebuild starts, so that a crash cannot leave an index that we do not know of.
    fn announce(&self) {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.rebuilds
             VALUES ($1, $2, ARRAY(SELECT indexrelid FROM pg_index WHERE indrelid = $2)) ON CONFLICT DO NOTHING",
            &[&self.part.oid, &self.part.heap],
        );
    }

    fn finish(&self) {
        Sql::as_extension_owner().execute("DELETE FROM synapse_prune.rebuilds WHERE index_id = $1", &[&self.part.oid]);
        // A survey takes an index to have entries for the table's dead rows, and an early one has none.
        if !self.is_early
            && let Some(new) = self.by_name()
        {
            let survey = Surveyor::new(THOROUGH).survey(&new);
            cache::write_after_work(&new, &survey, survey.slack, self.part.bytes);
        }
    }
}

impl Job for Rebuild {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        match &mut self.stage {
            Stage::Survey => match self.is_due() {
                Ok(true) => self.stage = Stage::AwaitHorizon(HorizonWait::default()),
                Ok(false) => return Ok(Step::Finished),
                Err(shortage) => return Ok(Step::LacksRoom(shortage)),
            },
            Stage::AwaitHorizon(wait) => {
                if let Step::Again(next) = wait.step(self.part.table, context)? {
                    return Ok(Step::Again(next));
                }
                self.announce();
                let statement = format!("REINDEX INDEX CONCURRENTLY {}", self.part.name);
                self.stage =
                    Stage::Reindex(SupervisedCommand::new(Kind::Reindex, statement, self.part.table, self.part.owner));
            }
            Stage::Reindex(command) => {
                let step = command.step(context)?;
                if matches!(step, Step::Finished) {
                    self.finish();
                }
                return Ok(step);
            }
        }
        Ok(MORE)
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
        Sql::as_extension_owner().one("SELECT EXISTS (SELECT FROM synapse_prune.rebuilds)", &[])
    }

    /// The server names the unfinished copy `_ccnew`, and the original `_ccold` once the copy has taken its place.
    fn leftover() -> Option<(String, Oid, Oid)> {
        Sql::as_extension_owner().optional(
            "SELECT c.oid::regclass::text, r.table_id, CASE n.nspname WHEN 'pg_toast' THEN n.nspowner ELSE c.relowner END
             FROM synapse_prune.rebuilds r
             JOIN pg_index i ON i.indrelid = r.table_id AND NOT i.indisvalid
             JOIN pg_class c ON c.oid = i.indexrelid
             JOIN pg_namespace n ON n.oid = c.relnamespace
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
        Sql::as_extension_owner().one(
            "SELECT EXISTS (SELECT FROM pg_stat_activity
                            WHERE datname = current_database() AND (backend_type = 'synapse_prune reclaim'
                               OR backend_type = 'synapse_prune launcher' AND query ~ '^(REINDEX|DROP)'))",
            &[],
        )
    }
}

impl Job for DropLeftovers {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        if let Some(command) = &mut self.0 {
            match command.step(context)? {
                Step::Finished => {}
                step => return Ok(step),
            }
        } else if Self::is_rebuilding() {
            return Ok(POLL);
        }
        let Some((index, table, owner)) = Self::leftover() else {
            Sql::as_extension_owner().execute("DELETE FROM synapse_prune.rebuilds", &[]);
            return Ok(Step::Finished);
        };
        self.0 = Some(SupervisedCommand::new(
            Kind::Drop,
            format!("DROP INDEX CONCURRENTLY IF EXISTS {index}"),
            table,
            owner,
        ));
        Ok(MORE)
    }

    fn activity(&self) -> String {
        "Dropping what an interrupted reindex has left.".into()
    }
}
