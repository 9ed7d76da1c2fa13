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
pub mod positions;
pub mod pruned;
mod range_delete;
mod task;
mod walk;

pub use findings::findings;

use super::Spec;
use crate::synapse::streams::{INBOUND_LOGS, TABLES};

const fn opt_in(spec: Spec) -> Spec {
    Spec { on_by_default: false, ..spec }
}

pub const TASKS: &[Spec] = &[
    Spec { heavy: false, ..Spec::new("positions", positions::start) },
    Spec::new("cache_invalidation", task::start),
    Spec::new("ex_outlier", task::start),
    Spec::new("un_partial_stated_events", task::start),
    Spec::new("deleted_pushers", task::start),
    Spec::new("push_rules", task::start),
    opt_in(Spec::new("current_state_deltas", task::start)),
    opt_in(Spec::new("superseded_presence", task::start)),
    opt_in(Spec::new("superseded_device_lists", task::start)),
    opt_in(Spec::new("device_federation_inbox", inbound_logs::start)),
    opt_in(Spec::new("received_transactions", inbound_logs::start)),
];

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
