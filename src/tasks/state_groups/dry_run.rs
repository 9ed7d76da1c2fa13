//! Counts what the task would remove once any waiting is over.

use std::collections::HashSet;

use super::find::{self, Search};
use super::graph::GroupSet;
use crate::outcome::Outcome;
use crate::pg::Moment;
use crate::synapse::rooms::Health;
use crate::synapse::state;
use crate::tasks::{Batch, Next, Progress};
use crate::{settings, words};

#[derive(Default)]
pub struct Count {
    next: Option<i64>,
    dead: GroupSet,
    health: Health,
    groups: i64,
    rows: i64,
}

impl Count {
    pub fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let synapse = batch.synapse()?;
        if self.next.is_none() {
            state::check_schema(synapse)?;
            state::check_writable(synapse)?;
            state::check_contents(synapse)?;
        }
        let awaits_witness = !batch.request.offline && settings::STATE_GRACE.get() > 0;
        let ceiling = if awaits_witness { i64::MAX } else { state::ceiling(synapse) };
        let search = Search { synapse, known: &self.dead, health: &mut self.health, purging: HashSet::new(), ceiling };
        let page = search.page(batch, i64::MIN, self.next.unwrap_or(i64::MAX))?;

        let ids: Vec<_> = page.dead.iter().map(|dead| dead.id).collect();
        let groups = page.dead.iter().filter(|dead| dead.exists).count() as i64;
        // Marks under a lease are ours, and count neither when made nor when removed.
        let rows = groups
            + synapse.one::<i64>(
                "SELECT (SELECT count(*) FROM $schema.state_groups_state WHERE state_group = ANY ($1))
                      + (SELECT count(*) FROM $schema.state_group_edges WHERE state_group = ANY ($1))
                      + (SELECT count(*) FILTER (WHERE insertion_ts <= $2)
                         FROM $schema.state_groups_pending_deletion WHERE state_group = ANY ($1))",
                &[&ids, &Moment::now().unix_ms()],
            );
        self.dead.add_all(&ids.into_iter().collect());
        (self.next, self.groups, self.rows) = (page.next, self.groups + groups, self.rows + rows);

        let done = page.next.map_or(1.0, |next| find::share_done(find::id_range(synapse), next)).max(1e-9);
        let in_all = |so_far: i64| (so_far as f64 / done) as i64;
        let about = if page.next.is_some() { "about " } else { "" };
        let mut detail = format!("Would remove {about}{}.", words::count(in_all(self.groups), "state group"));
        detail.extend(self.health.sentence().map(|sentence| format!(" {sentence}")));
        Ok(Progress {
            rows_removed: rows,
            remaining: Some(in_all(self.rows) - self.rows),
            detail,
            next: if page.next.is_some() { Next::More } else { Next::Done },
        })
    }
}
