//! How long the worker rests, and when it keeps its batches brief.
//!
//! Each of Synapse's commits has to flush the WAL that we wrote before it, and a request is a dozen commits. So while
//! others write, a batch must be short beside a request, and our WAL may keep the disk busy only a small share of the
//! time. We learn what it costs by flushing it ourselves. `duty_cycle = 100` turns all this off.

use std::time::{Duration, Instant};

use crate::pg::{disk, server};
use crate::settings;

/// Less than a request takes, and more than the pause between two of its commits.
const SLICE: Duration = Duration::from_millis(10);
/// Beside other writers, flushing our WAL may take this share of the time.
const FLUSH_SHARE: f64 = 0.05;
/// The time of a smaller flush says more of the disk's latency than of its speed.
const LEAST_TIMED_BYTES: i64 = 256 << 10;
/// The server is quiet once we have rested this long without seeing a write.
const QUIET_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Rest {
    /// The sleep that the batches so far call for, less what has been slept.
    pub sleep_due: Duration,
    quiet_for: Duration,
    /// Of the last few flushes together, the later weighing more.
    flushed_bytes: f64,
    flush_seconds: f64,
}

/// When a batch began.
pub struct Start {
    time: Instant,
    wal_written: i64,
}

impl Start {
    pub fn now() -> Self {
        Self { time: Instant::now(), wal_written: disk::wal_written() }
    }
}

impl Rest {
    /// Call it once the batch has committed.
    pub fn add_sleep_for_batch(&mut self, start: Start) {
        let (busy, written) = (start.time.elapsed(), disk::wal_written() - start.wal_written);
        let mut for_flush = Duration::ZERO;
        if self.others_write() && written >= LEAST_TIMED_BYTES {
            let began = Instant::now();
            let bytes = disk::flush_last_commit();
            self.learn(bytes, began.elapsed());
            for_flush = self.time_to_flush(written).div_f64(FLUSH_SHARE).saturating_sub(start.time.elapsed());
        }
        self.sleep_due += rest_after(busy, settings::DUTY_CYCLE.get()).max(for_flush);
    }

    fn learn(&mut self, bytes: i64, took: Duration) {
        if bytes >= LEAST_TIMED_BYTES {
            self.flushed_bytes = 0.9 * self.flushed_bytes + bytes as f64;
            self.flush_seconds = 0.9 * self.flush_seconds + took.as_secs_f64();
        }
    }

    /// Until it has been measured, the disk is taken to be slow.
    fn time_to_flush(&self, bytes: i64) -> Duration {
        let per_second = if self.flushed_bytes > 0.0 { self.flushed_bytes / self.flush_seconds } else { 100e6 };
        Duration::from_secs_f64(bytes as f64 / per_second)
    }

    pub fn others_write(&self) -> bool {
        self.quiet_for < QUIET_AFTER && settings::DUTY_CYCLE.get() < 100
    }

    /// Sleeps for a moment. Returns false instead if no sleep is due and `at_least` is zero.
    pub fn nap(&mut self, at_least: Duration) -> bool {
        if self.sleep_due.is_zero() && at_least.is_zero() {
            return false;
        }
        let (start, writes) = (Instant::now(), server::next_transaction_id());
        server::nap(self.sleep_due.max(at_least).min(SLICE));
        self.count(start.elapsed(), server::next_transaction_id() != writes);
        true
    }

    fn count(&mut self, slept: Duration, is_busy: bool) {
        self.sleep_due = self.sleep_due.saturating_sub(slept);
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
    fn a_write_ends_the_quiet() {
        let mut rest = Rest { sleep_due: 3 * SLICE, ..Rest::default() };
        rest.count(SLICE, false);
        assert_eq!((rest.sleep_due, rest.quiet_for), (2 * SLICE, SLICE));
        rest.count(SLICE, true);
        assert_eq!((rest.sleep_due, rest.quiet_for), (SLICE, Duration::ZERO));
    }

    #[test]
    fn the_cost_of_wal_follows_the_disk_and_ignores_small_flushes() {
        let mut rest = Rest::default();
        for slices in [1, 8] {
            (0..100).for_each(|_| rest.learn(1 << 20, slices * SLICE));
            rest.learn(100, Duration::from_secs(1));
            assert!(rest.time_to_flush(2 << 20).abs_diff(2 * slices * SLICE) < SLICE / 10);
        }
    }
}
