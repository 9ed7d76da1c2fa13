//! How long the worker rests, and when it keeps its batches brief.
//!
//! Each of Synapse's commits has to flush the WAL that we wrote before it, and a request is a dozen commits. So while
//! others write, a batch must be short beside a request, and few may fall within one. `duty_cycle = 100` waives both.

use std::time::{Duration, Instant};

use crate::pg::server;
use crate::settings;

/// Less than a request takes, and more than the pause between two of its commits.
const SLICE: Duration = Duration::from_millis(10);
/// A slice in which somebody writes counts for this fraction of a quiet one.
const BUSY_DIVISOR: u32 = 6;
/// The server is quiet once we have rested this long without seeing a write.
const QUIET_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Rest {
    /// What the duty cycle asks for, and has not been taken yet.
    pub owed: Duration,
    quiet_for: Duration,
}

impl Rest {
    pub fn earn(&mut self, busy: Duration) {
        self.owed += rest_after(busy, settings::DUTY_CYCLE.get());
    }

    pub fn others_write(&self) -> bool {
        self.quiet_for < QUIET_AFTER && settings::DUTY_CYCLE.get() < 100
    }

    /// Sleeps for a moment. Returns false instead if nothing is owed and `at_least` is zero.
    pub fn nap(&mut self, at_least: Duration) -> bool {
        if self.owed.is_zero() && at_least.is_zero() {
            return false;
        }
        let (start, writes) = (Instant::now(), server::next_writer());
        server::nap(if self.owed.is_zero() {
            at_least.min(SLICE)
        } else {
            self.owed.saturating_mul(BUSY_DIVISOR).min(SLICE)
        });
        self.count(start.elapsed(), server::next_writer() != writes);
        true
    }

    fn count(&mut self, slept: Duration, is_busy: bool) {
        self.owed = self.owed.saturating_sub(if is_busy { slept / BUSY_DIVISOR } else { slept });
        self.quiet_for = if is_busy { Duration::ZERO } else { self.quiet_for + slept };
    }
}

/// The rest that keeps a worker busy for `duty_cycle` percent of the time.
fn rest_after(busy: Duration, duty_cycle: i64) -> Duration {
    busy.mul_f64((100 - duty_cycle) as f64 / duty_cycle as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rests_follow_the_duty_cycle() {
        let second = Duration::from_secs(1);
        assert_eq!([25, 100].map(|duty| rest_after(second, duty)), [3 * second, Duration::ZERO]);
    }

    #[test]
    fn a_write_stretches_the_rest_and_ends_the_quiet() {
        let mut rest = Rest { owed: 3 * SLICE, ..Rest::default() };
        rest.count(SLICE, false);
        assert_eq!((rest.owed, rest.quiet_for), (2 * SLICE, SLICE));
        rest.count(BUSY_DIVISOR * SLICE, true);
        assert_eq!((rest.owed, rest.quiet_for), (SLICE, Duration::ZERO));
    }
}
