//! The tasks that sample and prune Synapse's streams.
//!
//! A [`walk`] goes through a table by id from the old end, and stops at the first row that is young ([`age`]) or that
//! a hold or a consumer still needs ([`limit`]). Of the rows before that, [`choice`] keeps each writer's newest.

mod age;
mod bookmark;
mod choice;
mod context;
mod findings;
mod give_way;
pub mod history;
pub mod holds;
mod inbound_logs;
mod limit;
mod offline_rewrite;
pub mod positions;
pub mod pruned;
mod range_delete;
mod task;
mod walk;

use std::sync::LazyLock;

pub use findings::findings;

use crate::contract::{Spec, Subject, Timing};
use crate::synapse::Store;
use crate::synapse::streams::{INBOUND_LOGS, TABLES};

/// `positions`, then a task for each rule and each inbound log in the catalogue.
pub fn tasks() -> &'static [Spec] {
    static TASKS: LazyLock<Vec<Spec>> = LazyLock::new(|| {
        let subject = Subject::Store(Store::Main);
        let mut tasks = vec![Spec { timing: Timing::EveryRound, ..Spec::new("positions", subject, positions::start) }];
        for rule in TABLES.iter().filter_map(|table| table.rule()) {
            tasks.push(Spec { on_by_default: rule.on_by_default, ..Spec::new(rule.task, subject, task::start) });
        }
        for log in INBOUND_LOGS {
            tasks.push(Spec { on_by_default: false, ..Spec::new(log.name, subject, inbound_logs::start) });
        }
        tasks.dedup_by_key(|task| task.name);
        tasks
    });
    &TASKS
}

/// The tables that any stream task deletes from.
pub fn pruned_tables() -> Vec<&'static str> {
    let streams = TABLES.iter().filter(|table| table.rule().is_some()).map(|table| table.name);
    let mut names: Vec<_> = streams.chain(INBOUND_LOGS.iter().map(|log| log.name)).collect();
    names.dedup();
    names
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
