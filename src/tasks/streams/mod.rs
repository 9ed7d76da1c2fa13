//! The tasks that sample and prune Synapse's streams.
//!
//! A [`walk`] goes through a table by id from the old end, and stops at the first row that is young ([`age`]) or that
//! a hold or a consumer still needs ([`limit`]). Of the rows before that, [`choice`] keeps each writer's newest.

mod age;
mod choice;
mod context;
mod findings;
pub mod history;
mod inbound_logs;
mod limit;
mod offline_rewrite;
pub mod positions;
pub mod pruned;
mod range_delete;
mod task;
mod walk;

use crate::contract::{Counted, Estimate, Task};
use crate::settings;
use crate::synapse::streams::{INBOUND_LOGS, TABLES};

/// The rate of `CALL prune_all()` in `make bench`, rounded down.
const ROWS_PER_SECOND: f64 = 800e3;

/// `positions`, then a task for each rule and each inbound log in the catalogue.
pub fn tasks() -> Vec<Box<dyn Task>> {
    let mut tasks: Vec<Box<dyn Task>> = vec![Box::new(positions::Sampler)];
    tasks.extend(TABLES.iter().filter_map(|table| Some(Box::new(task::StreamTask(table.rule()?)) as _)));
    tasks.extend(INBOUND_LOGS.iter().map(|log| Box::new(inbound_logs::LogTask(log)) as _));
    tasks.dedup_by_key(|task| task.name());
    tasks
}

/// The tasks that are on share one row of the plan, and the others a second.
fn plan_step(task: &str) -> Option<&'static str> {
    Some(if settings::task_is_on(task) { "old stream rows" } else { "other stream rows" })
}

fn estimate(counted: &Counted) -> Estimate {
    let is_on = settings::task_is_on(counted.task.name());
    let note = if is_on { "Rows that Synapse no longer reads." } else { "Read docs/streams.md first." };
    counted.estimate(counted.rows as f64 / ROWS_PER_SECOND, note)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::synapse::streams::consumers::CONSUMERS;
    use crate::synapse::streams::{Dating, Stream};

    #[test]
    fn the_descriptions_suit_the_code_that_reads_them() {
        for table in TABLES.iter().filter(|table| table.stream.downward) {
            let fits = |rule: &crate::synapse::streams::Rule| {
                rule.superseded_per.is_empty() && matches!(rule.dating, Dating::Event | Dating::Samples)
            };
            assert!(table.rule().is_none_or(fits), "{}", table.name);
        }
        assert!(CONSUMERS.iter().all(|consumer| Stream::named(consumer.stream).is_some()));
    }
}
