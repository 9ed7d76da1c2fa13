//! The only list of tasks, in the order in which they run.

use crate::contract::Spec;
use crate::tasks::*;

pub fn tasks() -> Vec<&'static Spec> {
    let tasks = [abandoned_rooms::TASKS, state_groups::TASKS, compress::TASKS, reclaim::TASKS, publications::TASKS];
    streams::tasks().iter().chain(tasks.into_iter().flatten()).collect()
}
