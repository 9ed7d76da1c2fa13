//! Shrinks one table: vacuum to free the space, move the last rows into it, and vacuum again to cut off the end.

use super::cache;
use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, StepResult};
use super::mover::{End, Mover};
use super::parts::Part;
use super::survey::{QUICK, Survey, Surveyor, THOROUGH};
use crate::outcome::reasons;
use crate::pg::maintenance::PAGE_BYTES;
use crate::tasks::{Next, space};
use crate::words;

/// Passes that other transactions may spoil.
const MAX_MISSES: u32 = 3;

pub struct Shrink {
    part: Part,
    may_move: bool,
    stage: Stage,
    /// Where the last pass began and stopped, and why.
    last_pass: Option<(u32, u32, End)>,
    misses: u32,
}

enum Stage {
    Begin,
    AwaitHorizon(HorizonWait),
    Vacuum(SupervisedCommand),
    Move { mover: Mover, from: u32 },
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

    fn after_vacuum(&mut self) -> StepResult {
        let survey = Surveyor::new(THOROUGH).survey(&self.part);
        let promise = Self::promise(&survey, self.may_move);
        if !survey.is_worth(promise) {
            cache::write(&self.part, &survey, 0);
            return Ok(None);
        }
        let name = &self.part.table_name;
        let in_use = || reasons::table_in_use(name);
        let mut is_final = !self.may_move;
        match self.last_pass {
            None if is_final && survey.is_worth(survey.empty_end) && self.part.may_truncate() => return Err(in_use()),
            None => {}
            Some((_, emptied_from, _)) if survey.pages() >= emptied_from + survey.least_cut() => {
                self.misses += 1;
                if survey.empty_end > 0 || self.misses >= MAX_MISSES {
                    return Err(in_use());
                }
            }
            Some((from, _, End::RoomIsShort)) if survey.pages() >= from => {
                let cause =
                    space::ensure(i64::from(survey.least_cut()) * PAGE_BYTES).err().map(|outcome| outcome.sentence());
                return Err(reasons::no_room(
                    format!("There is too little room to move rows of {name}"),
                    cause.unwrap_or_default(),
                ));
            }
            Some((.., End::Disturbed)) => {
                self.misses += 1;
                if self.misses >= MAX_MISSES {
                    return Err(in_use());
                }
            }
            Some((.., end)) => is_final = end == End::Packed,
        }
        if is_final {
            cache::write(&self.part, &survey, promise);
            return Ok(None);
        }
        self.stage = Stage::Move { mover: Mover::begin(&self.part, &survey), from: survey.pages() };
        Ok(Some(Next::More))
    }
}

fn vacuum(part: &Part) -> Stage {
    // By default vacuum may pass over a few dead rows, and one of them can pin the end of the file.
    let statement = format!("VACUUM (INDEX_CLEANUP ON) {}", part.name);
    Stage::Vacuum(SupervisedCommand::new(Kind::Vacuum { bytes: part.table_bytes() }, statement, part.owner))
}

impl Job for Shrink {
    fn step(&mut self, context: &mut Context) -> StepResult {
        let next = match &mut self.stage {
            Stage::Begin => None,
            Stage::AwaitHorizon(wait) => wait.step(self.part.table, context)?,
            Stage::Vacuum(command) => command.step(context)?,
            Stage::Move { mover, .. } => mover.step(&self.part, context)?,
        };
        if next.is_some() {
            return Ok(next);
        }
        self.stage = match &self.stage {
            Stage::Begin if self.must_await_horizon() => Stage::AwaitHorizon(HorizonWait::default()),
            Stage::Begin | Stage::AwaitHorizon(_) => vacuum(&self.part),
            Stage::Vacuum(_) => return self.after_vacuum(),
            Stage::Move { mover, from } => {
                self.last_pass = Some((*from, mover.emptied_from, mover.end));
                Stage::AwaitHorizon(HorizonWait::default())
            }
        };
        Ok(Some(Next::More))
    }

    fn activity(&self) -> String {
        let name = &self.part.table_name;
        match &self.stage {
            Stage::AwaitHorizon(_) => format!("Waiting for open transactions to end before vacuuming {name}."),
            Stage::Begin | Stage::Vacuum(_) => format!("Vacuuming {name}."),
            Stage::Move { mover, .. } => {
                format!("Moving the last rows of {name}, {} to go.", words::bytes(mover.bytes_left()))
            }
        }
    }
}
