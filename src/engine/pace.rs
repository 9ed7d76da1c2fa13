//! How large a batch is.

use std::time::Duration;

use crate::tasks::{BRIEF_DIVISOR, Work};

/// A cheap batch says little about the next, which may meet cold pages.
const MAX_GROWTH: i64 = 2;

/// The size that would have taken `target`, after a batch that was allowed `size` units and did `used`.
pub fn next_size(size: i64, used: i64, took: Duration, target: Duration) -> i64 {
    let fitting = (used as f64 * target.as_secs_f64() / took.as_secs_f64().max(1e-6)) as i64;
    let next = if took > target {
        // A floor, since a fixed cost or a stall is not the size's fault.
        fitting.clamp(size / 8, size)
    } else {
        fitting.clamp(size, size.saturating_mul(MAX_GROWTH))
    };
    next.max(1)
}

/// The size of a brief batch. Its fixed cost alone may take up its time, so only `batch_time` takes it below `least`.
pub fn next_brief_size(work: Work, took: Duration, batch_time: Duration) -> i64 {
    let fitting = |target| next_size(work.size, work.used, took, target);
    fitting(batch_time / BRIEF_DIVISOR).max(fitting(batch_time).min(work.least))
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(value: u64) -> Duration {
        Duration::from_millis(value)
    }

    #[test]
    fn sizes_settle_on_the_target() {
        for start in [1, 1_000_000] {
            let size =
                (0..20).fold(start, |size, _| next_size(size, size, Duration::from_micros(size as u64 * 50), ms(100)));
            assert!((1990..=2010).contains(&size), "{size}");
        }
    }

    #[test]
    fn a_short_last_page_changes_nothing() {
        assert_eq!(next_size(1000, 3, ms(1), ms(100)), 1000);
    }

    #[test]
    fn a_fixed_cost_does_not_starve_brief_batches() {
        let settle = |cost: fn(i64) -> Duration| {
            let next = |size, _| {
                next_brief_size(
                    Work { kind: "", size, used: size, least: 500, began: std::time::Instant::now() },
                    cost(size),
                    ms(100),
                )
            };
            (0..40).fold(100_000, next)
        };
        assert_eq!(settle(|size| Duration::from_micros(size as u64)), 10_000);
        assert_eq!(settle(|_| ms(20)), 500);
        assert_eq!(settle(|size| ms(size as u64)), 100);
    }
}
