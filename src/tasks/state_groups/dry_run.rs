//! Counts what the task would remove once any waiting is over.

use std::collections::HashSet;

use super::find::{self, Search};
use super::graph::GroupSet;
use super::other_writers::WaitingRooms;
use crate::contract::{Batch, Next, Progress};
use crate::outcome::Outcome;
use crate::synapse::preconditions;
use crate::tasks::state_groups::room_health::RoomHealth;
use crate::{settings, words};

#[derive(Default)]
pub struct Count {
    next: Option<i64>,
    dead: GroupSet,
    health: RoomHealth,
    awaited: WaitingRooms,
    room_ids: Option<Vec<i64>>,
    groups: i64,
    rows: i64,
}

impl Count {
    pub fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let synapse = batch.synapse()?;
        if self.next.is_none() {
            preconditions::check_schema(synapse)?;
            preconditions::check_writable(synapse)?;
            preconditions::check_contents(synapse)?;
        }
        let awaits_later_event = !batch.request.offline && settings::STATE_GRACE.get() > 0;
        let newest_used_group = if awaits_later_event { i64::MAX } else { synapse.newest_used_group() };
        let search = Search {
            synapse,
            known: &self.dead,
            health: &mut self.health,
            room_ids: &mut self.room_ids,
            purging: HashSet::new(),
            awaited: &mut self.awaited,
            newest_used_group,
        };
        let page = search.page(batch, i64::MIN, self.next.unwrap_or(i64::MAX))?;

        let ids: Vec<_> = page.dead.iter().map(|dead| dead.id).collect();
        let groups = page.dead.iter().filter(|dead| dead.exists).count() as i64;
        let rows = synapse.state().count_removable_rows(&ids);
        self.dead.add_all(&ids.into_iter().collect());
        (self.next, self.groups, self.rows) = (page.next, self.groups + groups, self.rows + rows);

        let done = page.next.map_or(1.0, |next| find::share_done(synapse, next)).max(1e-9);
        let in_all = |so_far: i64| (so_far as f64 / done) as i64;
        let about = if page.next.is_some() { "about " } else { "" };
        let would_remove = format!("Would remove {about}{}.", words::count(in_all(self.groups), "state group"));
        let detail =
            words::sentences([would_remove].into_iter().chain(self.awaited.outcomes().map(|wait| wait.sentence())));
        Ok(Progress {
            rows_removed: rows,
            remaining: Some(in_all(self.rows) - self.rows),
            detail,
            next: if page.next.is_some() { Next::More } else { Next::Done },
        })
    }
}
