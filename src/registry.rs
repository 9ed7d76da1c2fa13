//! The only list of tasks, in the order in which they run.

use crate::contract::Task;
use crate::tasks::*;

pub fn tasks() -> Vec<Box<dyn Task>> {
    let mut tasks = streams::tasks();
    tasks.push(Box::new(abandoned_rooms::AbandonedRooms));
    tasks.push(Box::new(remote_history::RemoteHistory));
    tasks.push(Box::new(old_extremities::OldExtremities));
    tasks.push(Box::new(leftovers::Leftovers));
    tasks.push(Box::new(state_groups::StateGroups));
    tasks.push(Box::new(compress::Compress));
    tasks.push(Box::new(reclaim::Reclaim));
    tasks.push(Box::new(publications::Publications));
    tasks
}
