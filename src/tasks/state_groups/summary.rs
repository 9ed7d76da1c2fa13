//! The task's `detail` and `remaining`.

use super::cycle::Counts;
use super::ledger::Pending;
use crate::contract::Batch;
use crate::outcome::{Outcome, reasons};
use crate::pg::Timestamp;
use crate::synapse::Synapse;
use crate::{settings, words};

const GROUP: &str = "state group";

#[derive(Clone, Copy, Default)]
pub struct RunCounts {
    pub rows: i64,
    pub groups: i64,
    pub leftovers: i64,
    pub restored: i64,
    pub cycles: i64,
    pub has_warned: bool,
}

/// Describes what the run has done so far, followed by `sentences`.
pub fn detail(batch: &Batch, sentences: impl IntoIterator<Item = String>) -> String {
    let RunCounts { groups, leftovers, restored, .. } = batch.counts();
    let did = |count: i64, say: fn(String) -> String| (count > 0).then(|| say(words::count(count, GROUP)));
    let done = [
        did(restored, |groups| format!("Restored {groups} that came into use after removal; restart Synapse.")),
        did(groups, |groups| format!("Removed {groups}.")),
        did(leftovers, |groups| format!("Cleared what was left of {groups}.")),
    ];
    let all: Vec<_> = done.into_iter().flatten().chain(sentences).collect();
    if all.is_empty() && !batch.is_hindered() { "No state group is unreferenced.".into() } else { all.join(" ") }
}

/// Estimates the rows of `groups` groups, from this run's average or else from the planner's statistics.
pub fn rows_of(batch: &Batch, synapse: &Synapse, groups: i64) -> i64 {
    if groups == 0 {
        return 0;
    }
    let [all_groups, all_rows] = synapse.state().estimated_size().map(|count| count.unwrap_or(1) as f64);
    let per_group = match batch.counts() {
        RunCounts { groups: 0, .. } => 2.0 + all_rows / all_groups,
        RunCounts { rows, groups, .. } => rows as f64 / groups as f64,
    };
    (groups as f64 * per_group) as i64
}

/// Why groups remain when a cycle ends. `postponed` has the number that are due, and the time of their audit.
pub fn obstacles(
    counts: Counts,
    pending: Option<Pending>,
    postponed: Option<(i64, Timestamp)>,
) -> (Vec<Outcome>, Vec<String>) {
    let (mut waits, mut sentences) = (Vec::new(), Vec::new());
    if let Some((groups, at)) = postponed {
        waits.push(reasons::check_postponed(words::count(groups, GROUP), at).until(Some(at)));
    }
    if let Some(Pending { groups, first_marked, all_due, lacks_later_event, lacks_handshake }) = pending {
        let marked = format!("{} {} marked", words::count(groups, GROUP), if groups == 1 { "is" } else { "are" });
        let event = if settings::main_server().is_empty() { "event" } else { "event that changes a room's state" };
        if all_due > Timestamp::now() {
            let condition =
                if lacks_later_event { format!(", once Synapse has stored another {event}") } else { String::new() };
            waits.push(reasons::grace_period(marked, all_due, condition).until(Some(all_due)));
        } else if lacks_handshake && !lacks_later_event {
            waits.push(reasons::no_handshake(marked, first_marked));
        } else {
            waits.push(reasons::no_new_event(marked, event, first_marked));
        }
    }
    if counts.locked > 0 {
        waits.push(reasons::groups_locked(words::count(counts.locked, GROUP)));
    }
    if counts.met_purge {
        waits.push(reasons::purge_under_way());
    }
    if counts.newer_than_used > 0 {
        sentences.push(format!(
            "Kept {} newer than any that an event uses, until the state of some room next changes.",
            words::count(counts.newer_than_used, GROUP)
        ));
    }
    (waits, sentences)
}
