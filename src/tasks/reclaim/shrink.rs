//! Shrinks one table: vacuum to free the space, move the last rows into it, and vacuum again to cut off the end.

use super::cache;
use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, MORE, Step};
use super::mover::{End, Mover, Pass};
use super::parts::Part;
use super::survey::{QUICK, Survey, Surveyor, THOROUGH};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::PAGE_BYTES;
use crate::tasks::space;
use crate::words;

/// Passes that other transactions may spoil.
const MAX_MISSES: u32 = 3;

pub struct Shrink {
    part: Part,
    may_move: bool,
    stage: Stage,
    last_pass: Option<Pass>,
    misses: u32,
}

enum Stage {
    Begin,
    AwaitHorizon(HorizonWait),
    Vacuum(SupervisedCommand),
    Move(Mover),
}

impl Shrink {
    pub fn new(part: Part, may_move: bool) -> Self {
        Self { part, may_move, stage: Stage::Begin, last_pass: None, misses: 0 }
    }

    /// On a busy server a few rows have always just been deleted; they are not worth waiting for.
    fn must_await_horizon(&self) -> bool {
        let survey = Surveyor::new(QUICK).survey(&self.part);
        survey.recent * 20 > survey.slack
    }

    /// What this job is worth, in bytes.
    pub fn promise(survey: &Survey, may_move: bool) -> i64 {
        let cut = if may_move { survey.slack } else { survey.empty_end };
        let cut = if cut < i64::from(survey.least_cut()) * PAGE_BYTES { 0 } else { cut };
        // Where rows must stay, vacuum at least lets new ones use the space.
        if may_move { cut } else { cut.max(survey.unvacuumed) }
    }

    fn after_vacuum(&mut self) -> Result<Step, Outcome> {
        let survey = Surveyor::new(THOROUGH).survey(&self.part);
        let promise = Self::promise(&survey, self.may_move);
        if !survey.is_worth(promise) {
            cache::write(&self.part, &survey, 0);
            return Ok(Step::Finished);
        }
        let name = &self.part.table_name;
        if !self.may_move {
            if survey.is_worth(survey.empty_end) && self.part.may_truncate() {
                return Err(reasons::table_in_use(name));
            }
            cache::write(&self.part, &survey, promise);
            return Ok(Step::Finished);
        }
        if let Some(pass) = self.last_pass {
            let end_is_still_there = survey.pages() >= pass.emptied_from + survey.least_cut();
            if end_is_still_there || pass.end == End::Disturbed {
                self.misses += 1;
                let vacuum_gave_way = end_is_still_there && survey.empty_end > 0;
                if vacuum_gave_way || self.misses >= MAX_MISSES {
                    return Err(reasons::table_in_use(name));
                }
            } else if pass.end == End::Packed {
                cache::write(&self.part, &survey, promise);
                return Ok(Step::Finished);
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
    // By default vacuum may pass over a few dead rows, and one of them can pin the end of the file.
    let statement = format!("VACUUM (INDEX_CLEANUP ON) {}", part.name);
    Stage::Vacuum(SupervisedCommand::new(Kind::Vacuum { bytes: part.table_bytes() }, statement, part.owner))
}

impl Job for Shrink {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        let step = match &mut self.stage {
            Stage::Begin => Step::Finished,
            Stage::AwaitHorizon(wait) => wait.step(self.part.table, context)?,
            Stage::Vacuum(command) => command.step(context)?,
            Stage::Move(mover) => mover.step(&self.part, context)?,
        };
        if !matches!(step, Step::Finished) {
            return Ok(step);
        }
        self.stage = match &self.stage {
            Stage::Begin if self.must_await_horizon() => Stage::AwaitHorizon(HorizonWait::default()),
            Stage::Begin | Stage::AwaitHorizon(_) => vacuum(&self.part),
            Stage::Vacuum(_) => return self.after_vacuum(),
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
                format!("Moving the last rows of {name}, {} to go.", words::bytes(mover.bytes_left()))
            }
        }
    }
}
