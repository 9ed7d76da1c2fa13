//! Offline, has the server rewrite a table with its indexes and long values. No row is moved.

use super::command::{Kind, SupervisedCommand};
use super::horizon::HorizonWait;
use super::job::{Context, Job, MORE, Step};
use crate::outcome::Outcome;
use crate::pg::activity;
use crate::pg::maintenance::Action;
use crate::storage::parts::Part;
use crate::storage::rewrites::{self, RewriteRecord};
use crate::storage::survey::THOROUGH;
use crate::storage::{sizes, space};

pub struct VacuumFull {
    part: Part,
    /// It would copy the deleted rows that a snapshot still sees.
    wait: HorizonWait,
    command: Option<(SupervisedCommand, RewriteRecord)>,
}

impl VacuumFull {
    /// `None` if there is no room for the copy, or its lock could be in somebody's way.
    pub fn of_table_with(part: &Part) -> Option<Self> {
        let staying = sizes::measure_table(part.table, THOROUGH)?.live_bytes();
        let is_possible = activity::has_no_other_readers() && space::has_room_for_rewrite(staying);
        is_possible.then(|| Self { part: part.clone(), wait: HorizonWait::default(), command: None })
    }
}

impl Job for VacuumFull {
    fn step(&mut self, context: &mut Context) -> Result<Step, Outcome> {
        if let Some((command, rewrite)) = &mut self.command {
            let step = command.step(context);
            if !matches!(step, Ok(Step::Again(_))) {
                rewrite.delete();
            }
            return step;
        }
        if let Step::Again(next) = self.wait.step(self.part.table, context)? {
            return Ok(Step::Again(next));
        }
        let Part { table, owner, qualified_table, .. } = &self.part;
        let statement = format!("VACUUM (FULL, ANALYZE) {qualified_table}");
        let command = SupervisedCommand::new(Kind::VacuumFull, Action::VacuumFull, statement, *table, *owner);
        self.command = Some((command, rewrites::record_rewrite()));
        Ok(MORE)
    }

    fn activity(&self) -> String {
        format!("Rewriting {}.", self.part.table_name)
    }

    fn does_whole_table(&self) -> bool {
        true
    }
}
