//! Which of the old rows are removed: all but each writer's newest.
//!
//! Most stream tables have no index on the writer. So the last row passed of each writer is *carried*: kept in the
//! bookmark, and removed once a later row of that writer is found.

use std::collections::HashSet;

use crate::pg::hooks;
use crate::synapse::streams::Row;

/// Ordinals, in order.
#[derive(Default)]
pub struct Choice {
    pub remove: Vec<i64>,
    pub carry: Vec<i64>,
}

/// `rows` are in order, and `later_writers` have a row after them all. An id that fails `is_removable` stays for good.
pub fn choose(rows: &[Row], later_writers: &[String], is_removable: impl Fn(i64) -> bool) -> Choice {
    let mut has_later_row: HashSet<&str> = later_writers.iter().map(String::as_str).collect();
    let mut choice = Choice::default();
    for same_id in rows.chunk_by(|a, b| a.ordinal == b.ordinal).rev() {
        let ordinal = same_id[0].ordinal;
        let is_newest = same_id.iter().any(|row| !has_later_row.contains(row.writer.as_str()));
        if is_newest {
            has_later_row.extend(same_id.iter().map(|row| row.writer.as_str()));
        }
        if !is_removable(ordinal) {
            continue;
        }
        if is_newest && hooks::guard("newest_row") {
            choice.carry.push(ordinal);
        } else {
            choice.remove.push(ordinal);
        }
    }
    choice.remove.reverse();
    choice.carry.reverse();
    choice
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn pages_of_any_size_leave_just_each_writers_newest_id(
            steps in prop::collection::vec((0..3i64, 0..5u8), 0..60),
            ids_per_page in 1..20usize,
        ) {
            let mut ordinal = i64::MAX - 120;
            let row = |&(gap, writer): &(i64, u8)| {
                ordinal += gap;
                Row { ordinal, writer: writer.to_string(), time: None }
            };
            let rows: Vec<_> = steps.iter().map(row).collect();
            let ids: Vec<_> = rows.chunk_by(|a, b| a.ordinal == b.ordinal).collect();
            let (mut carried, mut removed) = (Vec::new(), Vec::new());
            for page in ids.chunks(ids_per_page) {
                carried.extend(page.concat());
                let choice = choose(&carried, &[], |_| true);
                carried.retain(|row: &Row| choice.carry.contains(&row.ordinal));
                removed.extend(choice.remove);
            }
            let is_newest = |row: &Row| rows.iter().all(|other| other.writer != row.writer || other.ordinal <= row.ordinal);
            for same_id in ids {
                prop_assert_eq!(removed.contains(&same_id[0].ordinal), !same_id.iter().any(is_newest));
            }
        }
    }
}
