//! Where the task stands between batches, and when the worker repeats the steps whose cost follows the table's size.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::other_writers::Awaited;
use super::sweep;
use crate::contract::Request;
use crate::pg::{DAY, Sql, Timestamp};
use crate::synapse::audit;

/// The longest that marked groups wait for a pass to end, or for the next audit.
pub const LONGEST_DELAY: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cycle {
    /// `None` between cycles.
    pub open: Option<Open>,
    /// A walk down the ids. It outlasts its cycle if it has to pause for a sweep.
    pub pass: Option<Pass>,
    /// The highest id that a finished pass has seen.
    pub searched_through: i64,
    pub last_full_pass: Option<Timing>,
    /// Deletions from `event_to_state_groups` when the last full pass began.
    pub purges_seen: i64,
    /// Garbage below `searched_through` may have been let go.
    pub needs_full_pass: bool,
    pub last_audit: Option<Timing>,
    /// While this stays hidden, nothing is marked or removed.
    pub alarm: Option<audit::HiddenRow>,
    /// One of those that the last full pass met.
    pub damaged_room: Option<String>,
    /// Since the last full pass began.
    pub awaited: Awaited,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub began: Timestamp,
    pub stage: Stage,
    /// Its pass covers all ids.
    pub full: bool,
    pub counts: Counts,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Stage {
    Find,
    Audit { through: i64, cursor: audit::Cursor, cost: Duration },
    Sweep { through: i64, cursor: sweep::Cursor },
}

/// Groups, in this cycle.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Counts {
    pub found: i64,
    pub settled: i64,
    pub locked: i64,
    pub newer_than_used: i64,
    pub behind_child: i64,
    pub met_purge: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub next: i64,
    /// `i64::MIN` for a full pass.
    pub lowest: i64,
    /// The highest id when it began.
    pub top: i64,
    pub cost: Duration,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Timing {
    pub ended: Timestamp,
    pub cost: Duration,
}

impl Timing {
    /// When the work may be done again and still take only a hundredth of the time.
    pub fn affordable_at(&self) -> Timestamp {
        self.ended + self.cost.saturating_mul(100)
    }
}

impl Cycle {
    /// A history purge can orphan any group, so the worker goes over all of them again: as soon as that is affordable
    /// if references have been deleted, and otherwise daily, or less often if that would take a thousandth of the time.
    pub fn full_pass_is_due(&self, now: Timestamp, purges: i64) -> bool {
        let routine = self.last_full_pass.map(|last| last.ended + DAY.max(last.cost.saturating_mul(1000)));
        self.full_pass_owed(purges).or(routine).is_none_or(|at| now >= at)
    }

    /// If there is reason to look at all groups again: when that will be affordable.
    pub fn full_pass_owed(&self, purges: i64) -> Option<Timestamp> {
        self.last_full_pass
            .filter(|_| self.needs_full_pass || purges != self.purges_seen)
            .map(|last| last.affordable_at())
    }

    pub fn next_audit(&self) -> Option<Timestamp> {
        self.last_audit.map(|last| last.affordable_at().min(last.ended + LONGEST_DELAY))
    }

    /// Only bookmarks are kept here, so a row that cannot be read is simply started afresh.
    pub fn load(request: &Request) -> Self {
        let stored: Option<String> = Sql::as_extension_owner()
            .optional("SELECT state::text FROM synapse_prune.cycles WHERE scope = $1", &[&scope(request)]);
        stored.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default()
    }

    pub fn save(&self, request: &Request) {
        if request.room.is_some() && self.open.is_none() && self.pass.is_none() && self.alarm.is_none() {
            Sql::as_extension_owner().execute("DELETE FROM synapse_prune.cycles WHERE scope = $1", &[&scope(request)]);
        } else {
            Sql::as_extension_owner().execute(
                "INSERT INTO synapse_prune.cycles VALUES ($1, $2::json) ON CONFLICT (scope) DO UPDATE SET state = $2::json",
                &[&scope(request), &serde_json::to_string(self).expect("plain data")],
            );
        }
    }

    /// After chunks have been released, every scope has garbage to find again.
    pub fn require_full_passes() {
        Sql::as_extension_owner().execute(
            r#"UPDATE synapse_prune.cycles
               SET state = (state::jsonb || '{"needs_full_pass": true}')::json"#,
            &[],
        );
    }
}

/// Runs with different arguments keep different places.
fn scope(request: &Request) -> String {
    format!("{}{}", if request.offline { "offline" } else { "live" }, request.room.as_deref().unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_passes_take_a_bounded_share_of_the_time() {
        let at = |seconds| Timestamp::default() + Duration::from_secs(seconds);
        let after_pass_of = |cost| Cycle {
            last_full_pass: Some(Timing { ended: at(0), cost: Duration::from_secs(cost) }),
            ..Cycle::default()
        };
        assert!(Cycle::default().full_pass_is_due(at(0), 0));
        assert_eq!([199, 200].map(|now| after_pass_of(2).full_pass_is_due(at(now), 5)), [false, true]);
        assert_eq!([86_399, 86_400].map(|now| after_pass_of(2).full_pass_is_due(at(now), 0)), [false, true]);
        assert_eq!([86_400, 400_000].map(|now| after_pass_of(400).full_pass_is_due(at(now), 0)), [false, true]);
    }
}
