//! Follows a request to its end.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::requests::Request;
use crate::pg::{DAY, Timestamp, hooks};
use crate::synapse::purges::{Purges, TaskStatus};

/// The scheduler was reading when we made the request, so it needs far less than this to start.
const TIME_TO_START: Duration = Duration::from_secs(5);

pub enum Stage {
    /// Synapse has yet to take the room's lock.
    Starting,
    Purging,
    Purged,
    Failed(String),
    /// Withdrawn just now, because Synapse is not running it.
    NotStarted,
    /// Withdrawn, or ended with no record of the result.
    Ended,
}

#[derive(Default)]
pub struct Watch {
    /// Since when each active task has been without its lock.
    idle_since: HashMap<String, Instant>,
}

impl Watch {
    pub fn check(&mut self, purges: &Purges, request: &Request) -> Stage {
        let status = purges.status(&request.task);
        let is_purged = || !purges.unknown(std::slice::from_ref(&request.room)).is_empty();
        match status {
            TaskStatus::Scheduled => {
                let is_late = Timestamp::now().since(request.made_at) > TIME_TO_START;
                let has_changed = purges.left_at(&request.room).is_none_or(|left_at| left_at > request.made_at - DAY);
                if !(is_late || has_changed) || !withdraw(purges, request, &status) {
                    Stage::Starting
                } else if has_changed {
                    Stage::Ended
                } else {
                    Stage::NotStarted
                }
            }
            TaskStatus::Active if purges.is_locked(&request.room) => {
                self.idle_since.remove(&request.task);
                Stage::Purging
            }
            // Synapse was stopped midway, and would start again without any check of ours.
            TaskStatus::Active => {
                let since = self.idle_since.entry(request.task.clone()).or_insert_with(Instant::now);
                if since.elapsed() > TIME_TO_START && withdraw(purges, request, &status) {
                    return Stage::NotStarted;
                }
                Stage::Starting
            }
            TaskStatus::Failed(error) if !request.is_withdrawn => {
                request.record_failed(&error);
                Stage::Failed(error)
            }
            TaskStatus::Complete => purged(request),
            TaskStatus::Forgotten if is_purged() => purged(request),
            // The record of a withdrawn request stays a day, in case Synapse had read it and goes ahead.
            TaskStatus::Failed(_) | TaskStatus::Forgotten => {
                if Timestamp::now().since(request.made_at) > DAY {
                    request.forget();
                }
                Stage::Ended
            }
        }
    }
}

fn purged(request: &Request) -> Stage {
    request.record_purged();
    Stage::Purged
}

fn withdraw(purges: &Purges, request: &Request, seen: &TaskStatus) -> bool {
    if !hooks::guard("withdraw_purge") {
        return true;
    }
    let is_withdrawn = purges.withdraw(&request.task, seen);
    if is_withdrawn {
        request.record_withdrawn();
    }
    is_withdrawn
}
