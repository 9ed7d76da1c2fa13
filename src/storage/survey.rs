//! Estimates from a sample of pages how much a file could shrink. The server's statistics would not do: they lag, and
//! know nothing of space that vacuum has already freed.

use std::collections::HashMap;

use super::parts::{Kind, Part};
use crate::pg::Oid;
use crate::pg::maintenance::PAGE_BYTES;
use crate::pg::maintenance::pages::{self, HeapPage};
use crate::settings;

/// Pages to read before acting. The error is then within a few percent of the file's size.
pub const THOROUGH: u32 = 500;
/// Pages to read for a figure that is only shown.
pub const QUICK: u32 = 100;

const HEAP_PAGE_ROOM: f64 = (PAGE_BYTES - 24) as f64;
const INDEX_PAGE_ROOM: f64 = (PAGE_BYTES - 40) as f64;
/// What a whole chunk of a long value takes: four fit in a page.
const TOAST_CHUNK_BYTES: i64 = 2036;
/// A B-tree's inner pages, for each leaf.
const INNER_PAGES: f64 = 0.01;

/// Sizes in bytes.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Survey {
    pub size: i64,
    /// What the file would lose if it were packed.
    pub slack: i64,
    /// What vacuum alone would cut off.
    pub empty_end: i64,
    /// The share of the file that dead rows take.
    pub unvacuumed: i64,
    /// The part of that which a snapshot may still need.
    pub recent: i64,
    pub live_rows: i64,
}

impl Survey {
    pub fn pages(&self) -> u32 {
        (self.size / PAGE_BYTES) as u32
    }

    pub fn packed(&self) -> i64 {
        self.size - self.slack
    }

    /// Whether losing `bytes` meets `reclaim_min_percent`, and is at least `least_gain`.
    pub fn is_worth(&self, bytes: i64, least_gain: i64) -> bool {
        bytes >= least_gain && bytes * 100 >= self.size * settings::RECLAIM_MIN_PERCENT.get()
    }

    /// Vacuum does not trouble to cut off fewer pages than this.
    pub fn least_cut(&self) -> u32 {
        (self.pages() / 16).clamp(1, 1000)
    }
}

/// Whether losing `bytes` of `size` meets the settings.
pub fn is_worth(bytes: i64, size: i64) -> bool {
    Survey { size, ..Survey::default() }.is_worth(bytes, settings::RECLAIM_MIN_SIZE.get())
}

/// Surveys parts, reading each table once for all its indexes.
pub struct Surveyor {
    pages: u32,
    last_heap: Option<HeapShares>,
    /// Files that need not be read again.
    pub known: HashMap<Oid, Survey>,
}

#[derive(Clone, Copy)]
struct HeapShares {
    heap: Oid,
    /// Of its index entries, those that lead to live rows.
    live: f64,
    /// Of its file, what it would lose.
    slack: f64,
}

impl Surveyor {
    pub fn new(pages: u32) -> Self {
        Self { pages, last_heap: None, known: HashMap::new() }
    }

    pub fn survey(&mut self, part: &Part) -> Survey {
        if let Some(survey) = self.known.get(&part.oid) {
            return *survey;
        }
        if part.kind != Kind::Index {
            return self.heap(part.oid, part.fill_factor, part.kind == Kind::Toast).0;
        }
        let shares = match self.last_heap {
            Some(shares) if shares.heap == part.heap => shares,
            _ => self.heap(part.heap, None, false).1,
        };
        if part.is_opaque {
            return Survey { size: part.bytes, slack: (part.bytes as f64 * shares.slack) as i64, ..Survey::default() };
        }
        let (length, used) = pages::of_btree(part.oid, |length| spread(length, self.pages));
        estimate_index(length, &used, shares.live, part.fill_factor.unwrap_or(90))
    }

    fn heap(&mut self, heap: Oid, fill_factor: Option<i32>, is_toast: bool) -> (Survey, HeapShares) {
        let (length, sample) = pages::of_heap(heap, |length| spread(length, self.pages));
        let mut survey = estimate_heap(length, &sample, fill_factor.unwrap_or(100));
        if is_toast {
            // A gap that takes no whole chunk would be there after VACUUM FULL too.
            let usable = sum(&sample, |page| (HEAP_PAGE_ROOM as i64 - page.live_bytes) / TOAST_CHUNK_BYTES);
            let scale = f64::from(length) / sample.len().max(1) as f64;
            survey.slack = survey.slack.min((usable * scale) as i64 * PAGE_BYTES / 4);
        }
        let (live, dead) = (sum(&sample, |page| page.live_rows), sum(&sample, |page| page.dead_rows));
        // With no row in the sample, all entries are taken for dead: the table is nearly empty.
        let live = live / (live + dead).max(1.0);
        let shares = HeapShares { heap, live, slack: survey.slack as f64 / survey.size.max(1) as f64 };
        self.last_heap = Some(shares);
        (survey, shares)
    }
}

/// One page from each of `count` equal stretches, and from the last stretch the last. Always the same ones.
fn spread(length: u32, count: u32) -> Vec<u32> {
    let (length, count) = (u64::from(length), u64::from(count.min(length)));
    let pick = |stretch: u64| {
        let (start, end) = (stretch * length / count, (stretch + 1) * length / count);
        // Scattered, so as not to fall in step with a pattern in the table.
        let scatter = stretch.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        (if end == length { end - 1 } else { start + scatter % (end - start) }) as u32
    };
    (0..count).map(pick).collect()
}

fn sum(sample: &[HeapPage], field: impl Fn(&HeapPage) -> i64) -> f64 {
    sample.iter().map(field).sum::<i64>() as f64
}

fn estimate_heap(length: u32, sample: &[HeapPage], fill_factor: i32) -> Survey {
    let size = i64::from(length) * PAGE_BYTES;
    let scale = f64::from(length) / sample.len().max(1) as f64;
    let (live, live_bytes) = (sum(sample, |page| page.live_rows), sum(sample, |page| page.live_bytes));
    let (dead, recent) = (sum(sample, |page| page.dead_rows), sum(sample, |page| page.recent_rows));
    let rows_per_page = HEAP_PAGE_ROOM * f64::from(fill_factor) / 100.0 / (live_bytes / live.max(1.0)).max(1.0);
    // On average, half a row's room is left over in each page.
    let packed = (live * scale / (rows_per_page - 0.5).max(1.0)).ceil() as i64;
    let empty = sample.iter().rev().take_while(|page| page.live_rows == 0).count();
    let share = |rows: f64| (size as f64 * rows / (live + dead).max(1.0)) as i64;
    Survey {
        size,
        slack: (size - packed * PAGE_BYTES).max(0),
        empty_end: (empty as f64 * scale) as i64 * PAGE_BYTES,
        unvacuumed: share(dead),
        recent: share(recent),
        live_rows: (live * scale).round() as i64,
    }
}

fn estimate_index(length: u32, used: &[i64], live_share: f64, fill_factor: i32) -> Survey {
    let size = i64::from(length) * PAGE_BYTES;
    let entries = used.iter().sum::<i64>() as f64 * f64::from(length) / used.len().max(1) as f64 * live_share;
    let leaves = entries / (INDEX_PAGE_ROOM * f64::from(fill_factor) / 100.0);
    let packed = 1 + (leaves * (1.0 + INNER_PAGES)).ceil() as i64;
    Survey { size, slack: (size - packed * PAGE_BYTES).max(0), ..Survey::default() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_sample_rises_to_the_last_page(length in prop_oneof![0..2000u32, any::<u32>()], count in 1..600u32) {
            let pages = spread(length, count);
            prop_assert_eq!(pages.len() as u32, count.min(length));
            prop_assert!(pages.is_sorted_by(|a, b| a < b));
            prop_assert_eq!(pages.last().copied(), length.checked_sub(1));
        }
    }

    #[test]
    fn slack_is_told_from_an_empty_end() {
        let full = HeapPage { live_rows: 81, live_bytes: 8100, ..HeapPage::default() };
        let dead = HeapPage { dead_rows: 81, ..HeapPage::default() };
        let percent = |sample: &[HeapPage]| {
            let survey = estimate_heap(4000, sample, 100);
            [survey.slack, survey.empty_end, survey.unvacuumed].map(|bytes| bytes * 100 / survey.size)
        };
        assert_eq!(percent(&[full; 4]), [0, 0, 0]);
        assert_eq!(percent(&[dead, full, full, dead]), [50, 25, 50]);
        assert_eq!(percent(&[dead; 4]), [100, 100, 100]);
    }
}
