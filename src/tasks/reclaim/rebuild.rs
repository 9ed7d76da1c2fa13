//! Rebuilds one index while others use it.

use super::cache;
use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, MORE, Step};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::Action;
use crate::storage::parts::{self, Part};
use crate::storage::space;
use crate::storage::survey::{Survey, Surveyor, THOROUGH};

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
    /// A rebuild waits for every older snapshot, so first check that none stays open.
    AwaitHorizon {
        wait: HorizonWait,
        gain: i64,
    },
    Reindex(SupervisedCommand),
}

impl Rebuild {
    pub fn new(part: Part, least_gain: i64, is_early: bool) -> Self {
        Self { part, least_gain, is_early, stage: Stage::Survey }
    }

    fn as_it_is_now(&self) -> Option<Part> {
        parts::of_table(self.part.table, 0).into_iter().find(|part| part.oid == self.part.oid)
    }

    /// The bytes to gain, if they are worth it.
    fn gain(&mut self) -> Result<Option<i64>, Outcome> {
        let Some(current) = self.as_it_is_now() else { return Ok(None) };
        self.part = current;
        let cached = cache::read(&self.part);
        let survey = cached.survey_afresh(&self.part, &mut Surveyor::new(THOROUGH));
        if !survey.is_worth(survey.slack - cached.residual, self.least_gain) {
            cache::write(&self.part, &survey, cached.residual);
            return Ok(None);
        }
        space::ensure(room_needed(&survey)).map_err(|cause| {
            reasons::no_room(format!("There is no room to rebuild index {}", self.part.name), cause.sentence())
        })?;
        Ok(Some(survey.slack - cached.residual))
    }

    fn finish(&self) {
        // A survey takes an index to have entries for the table's dead rows, and an early one has none.
        if !self.is_early
            && let Some(new) = self.as_it_is_now()
        {
            let survey = Surveyor::new(THOROUGH).survey(&new);
            cache::write_after_work(&new, &survey, survey.slack, self.part.bytes);
        }
    }
}

impl Job for Rebuild {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        match &mut self.stage {
            Stage::Survey => match self.gain() {
                Ok(Some(gain)) => self.stage = Stage::AwaitHorizon { wait: HorizonWait::default(), gain },
                Ok(None) => return Ok(Step::Finished),
                Err(shortage) => return Ok(Step::LacksRoom(shortage)),
            },
            Stage::AwaitHorizon { wait, gain } => {
                if let Step::Again(next) = wait.step(self.part.table, context)? {
                    return Ok(Step::Again(next));
                }
                let (kind, action) = (Kind::Reindex { gain: *gain }, Action::RebuildIndex(self.part.oid));
                let title = format!("REINDEX INDEX {}", self.part.name);
                self.stage =
                    Stage::Reindex(SupervisedCommand::new(kind, action, title, self.part.table, self.part.owner));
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
