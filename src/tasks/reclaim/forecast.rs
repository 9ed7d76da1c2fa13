//! What the task would do now. Writes nothing.

use std::time::Duration;

use super::plan::{Candidate, Planner, small_gain, time_of_job};
use super::{NAME, Reclaim, choice};
use crate::contract::{Gain, Shrinker};
use crate::pg::server;
use crate::pg::transaction::{self, Commits};
use crate::settings::{self, how_to_switch_on};
use crate::storage::parts::Kind;
use crate::storage::sizes::{self, Measured, Size};
use crate::storage::survey::{self, Survey};
use crate::synapse::Synapse;
use crate::words;

pub const NOTHING: &str = "No table or index would shrink by enough to be worth it.";

#[derive(Default)]
pub struct Forecast {
    pub gain: Gain,
    /// Sentences on what would not shrink, with its size.
    pub notes: String,
}

impl Forecast {
    /// It reads no table that has been `measured`, or that could not be.
    pub fn new(synapse: &Synapse, measured: &Measured) -> Self {
        let (mut planner, mut notes) = (Planner::new(synapse, Commits::Caller), Vec::new());
        planner.surveyor.known.extend(measured.sizes.iter().flat_map(|size| size.surveys.clone()));
        while let Some((table, item)) = planner.next_table() {
            if measured.unmeasured.iter().all(|unmeasured| unmeasured.oid != table)
                && let Err(error) = transaction::catching(|| planner.look_at(table, synapse))
            {
                notes.push(format!("The figure leaves out {item}: {}.", sizes::why_unread(&error)));
            }
        }
        let plan = planner.finish(synapse);
        let gain_of =
            |job: &Candidate| Gain { bytes: job.gain.max(0), time: job.time(), room_needed: job.room_needed() };
        let gain = plan.candidates.iter().map(gain_of).sum();
        Self { gain, notes: words::sentences(notes.into_iter().chain([plan.notes()])) }
    }

    /// For `prune_now()`, which can do no more than say this.
    pub fn sentences(&self) -> String {
        let verdict = match self.gain.bytes {
            0 if !self.notes.is_empty() => "CALL prune_all() would give nothing back.".into(),
            0 => format!("{NOTHING} Giving space back is for prune_all() and the worker: prune_now() cannot."),
            bytes => format!(
                "CALL prune_all() would give about {} back to the file system, in about {} and with {} of free space. \
                 prune_now() cannot, because vacuum does not run inside a transaction.",
                words::bytes(bytes),
                words::duration(self.gain.time.max(Duration::from_secs(1))),
                words::bytes(self.gain.room_needed)
            ),
        };
        words::sentences([&verdict, &self.notes])
    }
}

impl Shrinker for Reclaim {
    fn after_removing(&self, synapse: &Synapse, shares: &[(&Size, f64)]) -> Gain {
        let (covered, mut all) = (choice::covered_tables(synapse), Gain::default());
        for (table, share) in shares.iter().filter(|(table, _)| covered.iter().any(|(oid, _)| *oid == table.heap.table))
        {
            let freed = (table.live_bytes() as f64 * share) as i64;
            let survey = Survey { size: table.total_bytes, ..Survey::default() };
            if freed == 0
                || !survey.is_worth(freed + table.dead_bytes, small_gain())
                || table.heap.refusal(synapse).is_some()
            {
                continue;
            }
            let staying =
                |bytes: i64| (bytes as f64 * (table.live_bytes() - freed) as f64 / table.total_bytes as f64) as i64;
            let (heap, indexes) = (table.total_bytes - table.index_bytes, table.index_bytes);
            let indexes_share = indexes as f64 / table.total_bytes as f64;
            all.bytes += if table.heap.obstacle().is_none() { freed } else { (freed as f64 * indexes_share) as i64 };
            all.time += time_of_job(Kind::Heap, true, heap, staying(heap));
            all.time += time_of_job(Kind::Index, false, indexes, staying(indexes));
            all.room_needed = all.room_needed.max(2 * staying(indexes));
        }
        all
    }

    fn about_dead_space(&self, synapse: &Synapse, tables: &[Size]) -> Vec<Option<String>> {
        let covered = Vec::from_iter(choice::covered_tables(synapse).into_iter().map(|(_, name)| name));
        tables.iter().map(|size| about_dead_space(synapse, size, &covered)).collect()
    }
}

fn about_dead_space(synapse: &Synapse, size: &Size, covered: &[String]) -> Option<String> {
    if size.heap.is_ours {
        return None;
    }
    let is_covered = covered.contains(&size.relation);
    if !is_covered && synapse.check_owns(size.heap.table).is_err() {
        return Some(format!("It belongs to {}, and is left alone.", server::role_name(size.heap.owner)));
    }
    if let Some(refusal) = size.heap.refusal(synapse) {
        return Some(refusal);
    }
    if !survey::is_worth(size.dead_bytes, size.total_bytes) {
        return None;
    }
    Some(match size.heap.obstacle() {
        _ if !is_covered => "To have dead space given back, add the table to synapse_prune.reclaim_tables.".into(),
        _ if !settings::task_is_on(NAME) => format!("The task reclaim is off. {}", how_to_switch_on(NAME)),
        Some(obstacle) => format!("The task reclaim can rebuild its indexes, but not move its rows: {obstacle}."),
        None => "CALL prune_all() gives dead space back.".into(),
    })
}
