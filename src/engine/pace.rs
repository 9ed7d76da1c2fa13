//! How large a batch is, and how long the rest after it.

use std::time::Duration;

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

/// The rest that keeps a worker busy for `duty_cycle` percent of the time.
pub fn rest_after(busy: Duration, duty_cycle: i64) -> Duration {
    busy.mul_f64((100 - duty_cycle) as f64 / duty_cycle as f64)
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
    fn rests_follow_the_duty_cycle() {
        assert_eq!([25, 100].map(|duty| rest_after(ms(1000), duty)), [ms(3000), ms(0)]);
    }
}
