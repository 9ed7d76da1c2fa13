//! Shrinks one table: vacuum to free the space, move the last rows into it, and vacuum again to cut off the end.

use super::cache;
use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, MORE, Step};
use super::mover::{End, Mover, Pass};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::{Action, PAGE_BYTES};
use crate::pg::report::Code;
use crate::storage::parts::{self, Part};
use crate::storage::space;
use crate::storage::survey::{Survey, Surveyor, THOROUGH};
use crate::words;

/// Passes that may come to nothing because of other transactions.
const MAX_FAILED_PASSES: u32 = 3;
/// Only a constraint that is NOT VALID can refuse a row that is in the table already.
const BREAKS_CONSTRAINT: [Code; 2] = [Code::ERRCODE_CHECK_VIOLATION, Code::ERRCODE_NOT_NULL_VIOLATION];

pub struct Shrink {
    part: Part,
    may_move: bool,
    least_gain: i64,
    stage: Stage,
    last_pass: Option<Pass>,
    failed_passes: u32,
    /// A row cannot be written again, so no pass gets further than the last.
    has_unmovable_row: bool,
}

enum Stage {
    Begin,
    AwaitHorizon(HorizonWait),
    Vacuum(SupervisedCommand),
    Move(Mover),
}

impl Shrink {
    pub fn new(part: Part, may_move: bool, least_gain: i64) -> Self {
        Self {
            part,
            may_move,
            least_gain,
            has_unmovable_row: false,
            stage: Stage::Begin,
            last_pass: None,
            failed_passes: 0,
        }
    }

    fn begin(&mut self) -> Step {
        // Work on the table's long values may have changed it since the plan was made, for better or worse.
        let survey = Surveyor::new(THOROUGH).survey(&self.part);
        if !survey.is_worth(Self::priority_bytes(&survey, self.may_move), self.least_gain) {
            return self.finish(&survey, 0);
        }
        // On a busy server a few rows have always just been deleted; they are not worth waiting for.
        let must_wait = survey.recent * 20 > survey.slack;
        self.stage = if must_wait { Stage::AwaitHorizon(HorizonWait::default()) } else { vacuum(&self.part) };
        MORE
    }

    fn finish(&self, survey: &Survey, residual: i64) -> Step {
        cache::write_after_work(&self.part, survey, residual, self.part.bytes);
        Step::Finished
    }

    /// The bytes that this job would free, for the file system or for new rows.
    pub fn priority_bytes(survey: &Survey, may_move: bool) -> i64 {
        let cut = if may_move { survey.slack } else { survey.empty_end };
        let cut = if cut < i64::from(survey.least_cut()) * PAGE_BYTES { 0 } else { cut };
        // Where rows must stay, vacuum at least lets new ones use the space.
        if may_move { cut } else { cut.max(survey.unvacuumed) }
    }

    fn after_vacuum(&mut self, context: &Context) -> Result<Step, Outcome> {
        let survey = Surveyor::new(THOROUGH).survey(&self.part);
        let priority_bytes = Self::priority_bytes(&survey, self.may_move);
        if !survey.is_worth(priority_bytes, self.least_gain) {
            return Ok(self.finish(&survey, 0));
        }
        if self.has_unmovable_row {
            // Whoever calls again may have corrected the row; the worker need not try before the table has changed.
            return Ok(self.finish(&survey, if context.batch.request.by_worker() { priority_bytes } else { 0 }));
        }
        let name = &self.part.table_name;
        if !self.may_move {
            if survey.is_worth(survey.empty_end, self.least_gain) && self.part.may_truncate() {
                return Err(reasons::table_in_use(name));
            }
            return Ok(self.finish(&survey, priority_bytes));
        }
        if let Some(pass) = self.last_pass {
            let end_is_still_there = survey.pages() >= pass.emptied_from + survey.least_cut();
            if end_is_still_there || pass.end == End::Disturbed {
                self.failed_passes += 1;
                let vacuum_gave_way = end_is_still_there && survey.empty_end > 0;
                if vacuum_gave_way || self.failed_passes >= MAX_FAILED_PASSES {
                    return Err(reasons::table_in_use(name));
                }
            } else if pass.end == End::Packed {
                return Ok(self.finish(&survey, priority_bytes));
            } else if survey.pages() >= pass.length_before {
                let shortage = space::ensure(i64::from(survey.least_cut()) * PAGE_BYTES).err();
                let shortage = shortage.map(|outcome| outcome.sentence()).unwrap_or_default();
                let what = format!("There is too little room to move rows of {name}");
                return Ok(Step::LacksRoom(reasons::no_room(what, shortage)));
            }
        }
        self.stage = Stage::Move(Mover::begin(&self.part, &survey));
        Ok(MORE)
    }
}

fn vacuum(part: &Part) -> Stage {
    // By default vacuum may pass over a few dead rows, and one of them can keep the file's end from being cut off.
    let statement = format!("VACUUM (INDEX_CLEANUP ON) {}", part.name);
    let kind = Kind::Vacuum { bytes: part.table_bytes() };
    Stage::Vacuum(SupervisedCommand::new(kind, Action::Vacuum(part.table), statement, part.table, part.owner))
}

impl Job for Shrink {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        let step = match &mut self.stage {
            Stage::Begin => return Ok(self.begin()),
            Stage::AwaitHorizon(wait) => wait.step(self.part.table, context)?,
            Stage::Vacuum(command) => command.step(context)?,
            Stage::Move(mover) => match mover.step(&self.part, context) {
                Err(Outcome { error: Some(error), .. }) if BREAKS_CONSTRAINT.contains(&error.code) => {
                    let (table, bytes) = (&self.part.qualified_table, words::bytes(mover.bytes_left()));
                    context.batch.report(reasons::row_breaks_constraint(
                        bytes,
                        table,
                        &error.message,
                        error.sqlstate(),
                    ));
                    self.has_unmovable_row = true;
                    Step::Finished
                }
                step => step?,
            },
        };
        if !matches!(step, Step::Finished) {
            return Ok(step);
        }
        self.stage = match &self.stage {
            Stage::Begin | Stage::AwaitHorizon(_) => vacuum(&self.part),
            Stage::Vacuum(_) => return self.after_vacuum(context),
            Stage::Move(mover) => {
                self.last_pass = Some(mover.pass);
                Stage::AwaitHorizon(HorizonWait::default())
            }
        };
        Ok(MORE)
    }

    fn activity(&self) -> String {
        let name = &self.part.table_name;
        match &self.stage {
            Stage::AwaitHorizon(_) => format!("Waiting for open transactions to end before vacuuming {name}."),
            Stage::Begin | Stage::Vacuum(_) => format!("Vacuuming {name}."),
            Stage::Move(mover) => {
                let what = if self.part.kind == parts::Kind::Toast { "long values" } else { "rows" };
                format!("Moving the last {what} of {name}, {} to go.", words::bytes(mover.bytes_left()))
            }
        }
    }
}
