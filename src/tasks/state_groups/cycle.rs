//! The task's progress, stored as JSON, and when the worker repeats the steps whose cost grows with the tables.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::other_writers::WaitingRooms;
use super::sweep;
use crate::contract::Request;
use crate::pg::{DAY, Sql, Timestamp};
use crate::synapse::audit;

/// The longest that marked groups wait for a pass to end, or for the next audit.
pub const MAX_DELAY: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Cycle {
    /// `None` between cycles.
    pub open: Option<OpenCycle>,
    /// A search of the ids, highest first. If it has to pause for a sweep, the next cycle continues it.
    pub pass: Option<Pass>,
    /// The highest id that a finished pass has seen.
    pub searched_through: i64,
    pub last_full_pass: Option<Timing>,
    /// Deletions from `event_to_state_groups` when the last full pass began.
    pub purges_seen: i64,
    /// There may be unmarked garbage below `searched_through`.
    pub needs_full_pass: bool,
    pub last_audit: Option<Timing>,
    /// A row that the audit found missing from an index. While it is missing, nothing is marked or removed.
    pub alarm: Option<audit::HiddenRow>,
    /// One of the damaged rooms that the last full pass found.
    pub damaged_room: Option<String>,
    /// Since the last full pass began.
    pub awaited: WaitingRooms,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OpenCycle {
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

/// Numbers of groups in this cycle. `settled` have left the ledger, and `behind_child` wait for a descendant.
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
    /// The earliest start at which repeating the work takes at most 1% of the time.
    pub fn may_repeat_at(&self) -> Timestamp {
        self.ended + self.cost.saturating_mul(100)
    }
}

impl Cycle {
    /// A history purge can leave any group unreferenced, so the worker repeats the full pass: at
    /// [`Timing::may_repeat_at`] if references were deleted, otherwise daily, but then for at most 0.1% of the time.
    pub fn full_pass_is_due(&self, now: Timestamp, purges: i64) -> bool {
        let routine = self.last_full_pass.map(|last| last.ended + DAY.max(last.cost.saturating_mul(1000)));
        self.extra_full_pass_at(purges).or(routine).is_none_or(|at| now >= at)
    }

    /// When the next full pass may start, if one is needed before the daily one.
    pub fn extra_full_pass_at(&self, purges: i64) -> Option<Timestamp> {
        self.last_full_pass
            .filter(|_| self.needs_full_pass || purges != self.purges_seen)
            .map(|last| last.may_repeat_at())
    }

    pub fn next_audit(&self) -> Option<Timestamp> {
        self.last_audit.map(|last| last.may_repeat_at().min(last.ended + MAX_DELAY))
    }

    /// The row holds only progress, so one that cannot be parsed is replaced by the default.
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

/// Runs with different arguments each store their own progress.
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
