//! What the task would do now. Writes nothing.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::plan::Planner;
use crate::pg::transaction::{self, Commits};
use crate::synapse::Synapse;
use crate::words;

pub struct Forecast {
    /// The bytes that each table would give back, with its indexes and long values. Largest first.
    pub tables: Vec<(String, i64)>,
    /// The free space that the largest step needs, beyond `min_free_space`.
    pub room_needed: i64,
    /// A rough figure, for `CALL prune_all()`.
    pub time: Duration,
    /// Sentences on what would not shrink, with its size.
    pub notes: String,
}

impl Forecast {
    pub fn bytes(&self) -> i64 {
        self.tables.iter().map(|(_, bytes)| bytes).sum()
    }
}

pub fn forecast(synapse: &Synapse) -> Forecast {
    let mut planner = Planner::new(synapse, Commits::Caller);
    let mut notes = Vec::new();
    while let Some((table, item)) = planner.next_table() {
        if let Err(error) = transaction::catching(|| planner.look_at(table, synapse)) {
            let why = if error.is_contention() { "another transaction has locked it" } else { &error.message };
            notes.push(format!("The figure leaves out {item}: {why}."));
        }
    }
    let plan = planner.finish(synapse);
    notes.push(plan.notes());

    let mut gains: BTreeMap<String, i64> = BTreeMap::new();
    for candidate in plan.candidates.iter().filter(|candidate| candidate.gain > 0) {
        *gains.entry(candidate.part.table_name.clone()).or_default() += candidate.gain;
    }
    let mut tables: Vec<_> = gains.into_iter().collect();
    tables.sort_by_key(|&(_, bytes)| Reverse(bytes));
    Forecast {
        tables,
        room_needed: plan.candidates.iter().map(|candidate| candidate.room_needed()).max().unwrap_or(0),
        time: plan.candidates.iter().map(|candidate| candidate.time()).sum(),
        notes: words::sentences(notes),
    }
}
