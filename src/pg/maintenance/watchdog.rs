//! Decides when a running utility statement is stopped, whichever process runs it.
//!
//! [`super::in_process`] asks from a signal handler, so nothing here may allocate or panic.

use std::time::Duration;

/// A vacuum that truncates its table releases the exclusive lock within 20 ms of a request. An index rebuild does so
/// within 100 ms when it swaps the files.
const BRIEF_LOCK_TIME: Duration = Duration::from_millis(120);
/// A statement may wait this long for a lock, or as long as it has worked: that much would be lost.
const MIN_LOCK_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Default)]
pub struct Rules {
    pub stops_for_waiters: bool,
    /// It releases an ACCESS EXCLUSIVE lock by itself within [`BRIEF_LOCK_TIME`].
    pub locks_briefly: bool,
    pub needs_space: bool,
    pub min_wal_headroom: Option<i64>,
}

#[derive(Clone, Copy, Default)]
pub struct Observation {
    pub running_for: Duration,
    /// How long the statement's current wait for a lock has lasted.
    pub blocked_for: Duration,
    pub waiter: Option<Waiter>,
    pub is_out_of_space: bool,
    /// Bytes that WAL may still grow by.
    pub wal_headroom: i64,
    pub is_reload_pending: bool,
}

/// A process that waits for one of the statement's locks.
#[derive(Clone, Copy)]
pub struct Waiter {
    pub pid: i32,
    pub waited: Duration,
    /// Rather than behind a lock that the statement holds to its end.
    pub is_behind_exclusive_lock: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    OutOfSpace,
    WalHeadroom,
    Waiter { pid: i32 },
    Blocked,
    Reload,
}

pub fn reason_to_stop(rules: Rules, seen: Observation) -> Option<Stop> {
    let is_served_soon =
        |waiter: &Waiter| rules.locks_briefly && waiter.is_behind_exclusive_lock && waiter.waited <= BRIEF_LOCK_TIME;
    if rules.needs_space && seen.is_out_of_space {
        Some(Stop::OutOfSpace)
    } else if rules.min_wal_headroom.is_some_and(|min| seen.wal_headroom < min) {
        Some(Stop::WalHeadroom)
    } else if let Some(waiter) = seen.waiter.filter(|waiter| rules.stops_for_waiters && !is_served_soon(waiter)) {
        Some(Stop::Waiter { pid: waiter.pid })
    } else if seen.blocked_for > MIN_LOCK_WAIT.max(seen.running_for.saturating_sub(seen.blocked_for)) {
        Some(Stop::Blocked)
    } else {
        seen.is_reload_pending.then_some(Stop::Reload)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const VACUUM: Rules =
        Rules { stops_for_waiters: true, locks_briefly: true, needs_space: true, min_wal_headroom: Some(0) };

    #[test]
    fn a_waiter_stops_it_unless_the_lock_is_about_to_be_released() {
        let stop = |rules, ms, is_behind_exclusive_lock| {
            let waiter = Some(Waiter { pid: 7, waited: Duration::from_millis(ms), is_behind_exclusive_lock });
            reason_to_stop(rules, Observation { waiter, ..Observation::default() })
        };
        assert_eq!(stop(VACUUM, 120, true), None);
        assert_eq!(stop(VACUUM, 121, true), Some(Stop::Waiter { pid: 7 }));
        assert_eq!(stop(VACUUM, 0, false), Some(Stop::Waiter { pid: 7 }));
        assert_eq!(stop(Rules { locks_briefly: false, ..VACUUM }, 0, true), Some(Stop::Waiter { pid: 7 }));
    }

    #[test]
    fn it_waits_for_five_seconds_or_as_long_as_it_has_worked() {
        let stops = [(0, 5), (0, 6), (60, 60), (60, 61)].map(|(worked, blocked)| {
            let [running_for, blocked_for] = [worked + blocked, blocked].map(Duration::from_secs);
            reason_to_stop(VACUUM, Observation { running_for, blocked_for, ..Observation::default() })
        });
        assert_eq!(stops, [None, Some(Stop::Blocked), None, Some(Stop::Blocked)]);
    }

    #[test]
    fn space_comes_before_a_reload_unless_the_statement_needs_none() {
        let full =
            Observation { is_out_of_space: true, wal_headroom: -1, is_reload_pending: true, ..Default::default() };
        assert_eq!(reason_to_stop(VACUUM, full), Some(Stop::OutOfSpace));
        assert_eq!(reason_to_stop(VACUUM, Observation { is_out_of_space: false, ..full }), Some(Stop::WalHeadroom));
        assert_eq!(reason_to_stop(Rules::default(), full), Some(Stop::Reload));
    }
}
