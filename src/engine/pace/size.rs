//! How large a batch is.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::contract::{BRIEF_DIVISOR, BatchSizes, Work};

/// A cheap batch says little about the next, which may meet cold pages.
const MAX_GROWTH: i64 = 2;

/// The batch size and the fixed cost of each kind of work.
#[derive(Default)]
pub struct Pace {
    pub sizes: BatchSizes,
    /// Fixed cost per batch: the time of the last batch of one unit, or of a quicker batch since.
    fixed_costs: BTreeMap<&'static str, Duration>,
}

impl Pace {
    /// Sets the size of the next batch of this kind, up to `most`.
    pub fn learn(&mut self, work: Work, took: Duration, batch_time: Duration, is_brief: bool, most: i64) {
        if work.size == 1 {
            self.fixed_costs.insert(work.kind, took);
        } else if let Some(fixed_cost) = self.fixed_costs.get_mut(work.kind) {
            *fixed_cost = took.min(*fixed_cost);
        }
        // A slow disk or a distant main database can use up `batch_time` alone. Half of a batch is then still work.
        let fixed_cost = self.fixed_costs.get(work.kind).copied().unwrap_or_default();
        let target = batch_time.max(2 * fixed_cost);
        let size = if is_brief { next_brief_size(work, took, target) } else { next_size(work, took, target) };
        self.sizes.insert(work.kind, size.min(most));
    }
}

/// The size that would have taken `target`.
fn next_size(Work { size, used, .. }: Work, took: Duration, target: Duration) -> i64 {
    let fitting = used as f64 * target.as_secs_f64() / took.as_secs_f64().max(1e-6);
    let next = if took > target {
        // With a lower limit, since the time may be due to a fixed cost or a stall.
        (fitting as i64).clamp(size / 8, size)
    } else {
        (fitting.round() as i64).clamp(size, size.saturating_mul(MAX_GROWTH))
    };
    next.max(1)
}

/// The size of a brief batch. Its fixed cost alone may take up its time, so only `target` takes it below `least`.
fn next_brief_size(work: Work, took: Duration, target: Duration) -> i64 {
    let fitting = |target| next_size(work, took, target);
    fitting(target / BRIEF_DIVISOR).max(fitting(target).min(work.least))
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(value: u64) -> Duration {
        Duration::from_millis(value)
    }

    fn us(value: i64) -> Duration {
        Duration::from_micros(value as u64)
    }

    fn work(size: i64) -> Work {
        Work { kind: "", size, used: size, least: 500, began: std::time::Instant::now() }
    }

    /// The size after 60 full batches, with a `batch_time` of 100 ms.
    fn settle(pace: &mut Pace, first: i64, is_brief: bool, cost: impl Fn(i64) -> Duration) -> i64 {
        (0..60).fold(first, |size, _| {
            pace.learn(work(size), cost(size), ms(100), is_brief, i64::MAX);
            pace.sizes[""]
        })
    }

    #[test]
    fn sizes_settle_on_the_target() {
        for first in [1, 1_000_000] {
            let size = settle(&mut Pace::default(), first, false, |size| us(size * 50));
            assert!((1990..=2010).contains(&size), "{size}");
        }
    }

    #[test]
    fn a_short_last_page_changes_nothing() {
        assert_eq!(next_size(Work { used: 3, ..work(1000) }, ms(1), ms(100)), 1000);
    }

    #[test]
    fn a_fixed_cost_does_not_starve_brief_batches() {
        let brief = |cost: fn(i64) -> Duration| settle(&mut Pace::default(), 100_000, true, cost);
        assert_eq!(brief(us), 10_000);
        assert_eq!(brief(|_| ms(20)), 500);
        assert_eq!(brief(|size| ms(size as u64)), 100);
    }

    #[test]
    fn a_fixed_cost_above_batch_time_gets_as_much_work_again() {
        let cost = |size| ms(150) + us(size * 50);
        let size = settle(&mut Pace::default(), 4000, false, cost);
        assert!((2900..=3010).contains(&size), "{size}");
        assert_eq!(settle(&mut Pace::default(), 4000, true, cost), 500);
    }

    #[test]
    fn units_that_outlast_batch_time_come_in_twos_at_most() {
        assert_eq!(settle(&mut Pace::default(), 4000, false, |size| ms(size as u64 * 1000)), 2);
    }

    #[test]
    fn one_stall_does_not_lengthen_later_batches() {
        let mut pace = Pace::default();
        pace.learn(work(1), ms(5000), ms(100), false, i64::MAX);
        assert_eq!(settle(&mut pace, 2, false, |size| us(size * 50)), 2000);
    }
}
