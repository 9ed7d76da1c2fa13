//! The task's `detail` and `remaining`.

use super::cycle::Counts;
use super::ledger::Pending;
use crate::pg::{Moment, Sql};
use crate::synapse::Synapse;
use crate::tasks::{Batch, Next};
use crate::words;

const GROUP: &str = "state group";

/// What the run has done so far, and then `sentences`.
pub fn detail(batch: &Batch, sentences: impl IntoIterator<Item = String>) -> String {
    let did = |name, say: fn(String) -> String| {
        Some(batch.total(name)).filter(|n| *n > 0).map(|n| say(words::count(n, GROUP)))
    };
    let done = [
        did("restored", |groups| format!("Restored {groups} that came into use after removal; restart Synapse.")),
        did("groups", |groups| format!("Removed {groups}.")),
        did("leftovers", |groups| format!("Cleared what was left of {groups}.")),
    ];
    let all: Vec<_> = done.into_iter().flatten().chain(sentences).collect();
    if all.is_empty() { "No state group is unreferenced.".into() } else { all.join(" ") }
}

/// The rows of so many groups: by this run's average, or else by the planner's statistics.
pub fn rows_of(batch: &Batch, synapse: &Synapse, groups: i64) -> i64 {
    if groups == 0 {
        return 0;
    }
    let tuples = |table| {
        let oid = synapse.table(table).map(|table| table.oid);
        Sql::private()
            .optional::<f64>("SELECT reltuples::float8 FROM pg_class WHERE oid = $1", &[&oid])
            .unwrap_or(0.0)
            .max(1.0)
    };
    let per_group = match batch.total("groups") {
        0 => 2.0 + tuples("state_groups_state") / tuples("state_groups"),
        removed => batch.total("rows") as f64 / removed as f64,
    };
    (groups as f64 * per_group) as i64
}

/// What stands in the way when a cycle ends. `postponed` has the groups that are due, and when their audit is.
pub fn obstacles(counts: Counts, pending: Option<Pending>, postponed: Option<(i64, Moment)>) -> (Next, Vec<String>) {
    let (mut sentences, mut until) = (Vec::new(), None);
    if let Some((groups, at)) = postponed {
        sentences.push(format!("{} will be checked and removed at {at}.", words::count(groups, GROUP)));
        until = Some(at);
    }
    if let Some(Pending { groups, first_marked, all_due, lacks_witness }) = pending {
        let marked = format!("{} {} marked", words::count(groups, GROUP), if groups == 1 { "is" } else { "are" });
        if all_due > Moment::now() {
            let condition = if lacks_witness { ", once Synapse has stored another event" } else { "" };
            sentences.push(format!("{marked}, and can go after {all_due}{condition}."));
            until = until.or(Some(all_due));
        } else {
            sentences.push(format!(
                "{marked}, but Synapse has stored no event since {first_marked}; send a message in any room, \
                 or stop Synapse and use offline => true."
            ));
        }
    }
    if counts.locked > 0 {
        sentences.push(format!(
            "Left {} for the next run: another transaction holds locks there.",
            words::count(counts.locked, GROUP)
        ));
    }
    if counts.met_purge {
        sentences.push("Left rooms that Synapse is purging or deleting for the next run.".into());
    }
    let next = if sentences.is_empty() { Next::Done } else { Next::Waiting { until } };
    if counts.above_ceiling > 0 {
        sentences.push(format!(
            "Kept {} newer than any that an event uses, until the state of some room next changes.",
            words::count(counts.above_ceiling, GROUP)
        ));
    }
    (next, sentences)
}
