//! The planner on random rooms, against a naive model of the tables.

mod rooms;
mod tables;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::{Forest, Group, Reader, SkipReason, checksums, head_depth};
use rooms::{build_room, history, linear_room};
use tables::{Stored, Tables};

fn compress(tables: &mut Tables, max_hops: usize) -> Result<(), SkipReason> {
    let mut reader = Reader::new(-1, Vec::new(), true);
    while tables.step(&mut reader, 2000, max_hops)? {}
    Ok(())
}

/// What must hold between one commit and the next.
fn check_commit(before: &Tables, after: &Tables, max_hops: usize) {
    let live = before.live();
    for (&id, group) in &after.groups {
        let old = &before.groups[&id];
        if group != old {
            assert_eq!(after.state(id), before.state(id), "the state of {id}");
            assert!(live.contains(&id) && !old.is_marked, "{id} is garbage or marked");
            let is_valid_parent = |base| base < id && live.contains(&base) && !before.groups[&base].is_marked;
            assert!(group.parent.is_none_or(is_valid_parent), "the parent of {id}");
        }
        if live.contains(&id) || !group.is_marked {
            assert!(after.depth(id) <= max_hops.max(before.depth(id)), "{id} was pushed too deep");
        }
    }
    assert!(after.live().is_subset(&live), "garbage came alive");
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn every_commit_is_valid(
        history in history(true), max_hops in 1..=99_usize, work in 1..3000_usize, restarts in any::<bool>()
    ) {
        let mut tables = build_room(&history);
        let (mut reader, mut has_more) = (Reader::new(-1, Vec::new(), true), true);
        while has_more {
            let before = tables.clone();
            has_more = tables.step(&mut reader, work, max_hops).unwrap();
            check_commit(&before, &tables, max_hops);
            if restarts {
                reader = Reader::new(reader.done_through, reader.recent, true);
            }
        }
        let done = tables.clone();
        tables.step(&mut Reader::new(reader.done_through, reader.recent, true), work, max_hops).unwrap();
        prop_assert!(tables.groups == done.groups, "a second run wrote something");
    }

    #[test]
    fn chains_end_up_short(history in history(false), max_hops in 1..=99_usize) {
        let mut tables = build_room(&history);
        compress(&mut tables, max_hops).unwrap();
        prop_assert!(tables.live().into_iter().all(|id| tables.depth(id) <= max_hops));
    }

    #[test]
    fn bases_keep_every_state_and_can_be_taken_out(history in history(true), max_hops in 1..=99_usize) {
        // The same states from new to old, in runs of a few groups.
        let (forwards, mut tables) = (build_room(&history), Tables::default());
        for (id, (&old_id, old)) in (1..).zip(forwards.groups.iter().rev()) {
            let (rows, parent) = match id % 3 {
                1 => (forwards.state(old_id).into_iter().collect(), None),
                _ => (old.rows.clone(), Some(id - 1)),
            };
            tables.groups.insert(id, Stored { rows, parent, ..old.clone() });
        }
        let original = tables.clone();
        compress(&mut tables, max_hops).unwrap();
        let mut candidates = std::mem::take(&mut tables.candidates);
        let mut reader = Reader::new(-1, Vec::new(), false);
        while !candidates.is_empty() {
            let before = tables.clone();
            candidates.drain(..tables.add_bases(&mut reader, &candidates, max_hops));
            prop_assert!(tables.row_count() <= before.row_count());
            for (&id, old) in &before.groups {
                prop_assert!(tables.groups[&id].parent < Some(id));
                prop_assert!(!old.is_marked || tables.groups[&id] == *old);
                prop_assert!(old.is_marked || tables.depth(id) <= max_hops.max(before.depth(id)));
            }
        }
        prop_assert!(original.groups.keys().all(|&id| tables.state(id) == original.state(id)));
        compress(&mut tables, max_hops).unwrap();
        prop_assert!(tables.live().iter().all(|&id| id > 0 && tables.state(id) == original.state(id)));
    }

    #[test]
    fn checksums_tell_states_apart(history in history(false)) {
        let tables = build_room(&history);
        let ids: Vec<_> = tables.groups.keys().copied().collect();
        let sums = checksums(&tables.forest().groups, &ids);
        let states: Vec<_> = ids.iter().map(|&id| tables.state(id)).collect();
        for at in 1..ids.len() {
            prop_assert_eq!(sums[at].unwrap() == sums[at - 1].unwrap(), states[at] == states[at - 1]);
        }
    }
}

#[test]
fn a_long_room_takes_few_rows_and_has_a_shallow_head() {
    let mut tables = linear_room(3000, 100);
    let (state, rows) = (tables.state(3000), tables.row_count());
    compress(&mut tables, 99).unwrap();
    assert_eq!((tables.state(3000), rows), (state, 46_500));
    assert!(tables.row_count() < 6000, "{}", tables.row_count());
    assert!(tables.depth(3000) <= head_depth(99));
}

#[test]
fn a_chain_longer_than_a_window_is_shortened_and_never_deepened() {
    let mut tables = linear_room(6000, 3000);
    let (mut reader, mut has_more) = (Reader::new(-1, Vec::new(), true), true);
    while has_more {
        let deepest = [3000, 6000].map(|id| tables.depth(id));
        has_more = tables.step(&mut reader, 2000, 99).unwrap();
        assert!(tables.depth(3000) <= deepest[0].max(99) && tables.depth(6000) <= deepest[1].max(99));
    }
    assert!((1..=6000).all(|id| tables.depth(id) <= 99));
}

#[test]
fn backfill_is_based_on_the_state_that_it_repeats() {
    let mut tables = linear_room(300, 100);
    let rows = tables.state(140).into_iter().collect();
    tables.groups.insert(301, Stored { rows, is_used: true, ..Stored::default() });
    compress(&mut tables, 99).unwrap();
    assert_eq!((tables.groups[&301].parent, tables.groups[&301].rows.len()), (Some(140), 0));
}

#[test]
fn two_thousand_bases_hold_each_row_about_three_times() {
    let mut forest = Forest::default();
    let ids: Vec<_> = (1..=2000).map(|n| super::base_ids::ID_BOUND - 2001 + n).collect();
    for (n, &id) in ids.iter().enumerate() {
        let rows = (0..10)
            .map(|key| forest.entry(["type", &format!("{n} {key}"), "$event"].map(str::as_bytes)).unwrap())
            .collect();
        forest.groups.insert(id, Group { parent: (n > 0).then_some(id - 1), rows, ..Group::default() });
        if (n + 1) % 40 == 0 {
            let window = super::Window { groups_ahead: (ids.len() - n - 1).min(1000), ..super::Window::default() };
            let plan = super::bases::plan(&mut forest, &window, &[], &[], 99).unwrap();
            forest.apply(plan.rewrites);
        }
    }
    assert_eq!(super::bases::too_deep(&forest, 99), None);
    assert!(forest.row_count() < 62_000, "{}", forest.row_count());
}

#[test]
fn a_room_with_nothing_to_gain_is_not_rewritten() {
    let mut tables = linear_room(40, 100);
    compress(&mut tables, 99).unwrap();
    assert_eq!(tables, linear_room(40, 100));
}

#[test]
fn a_state_that_is_not_well_defined_is_left_alone() {
    let damages: [fn(&mut Stored); 3] = [
        |group| group.rows.push((group.rows[0].0.clone(), "$rival".into())),
        |group| group.parent = Some(0),
        |group| group.parent = Some(155),
    ];
    for damage in damages {
        let mut tables = linear_room(200, 100);
        damage(tables.groups.get_mut(&150).unwrap());
        tables.groups.get_mut(&155).unwrap().parent = Some(149);
        assert_eq!(compress(&mut tables, 99), Err(SkipReason::Damaged(150)));
    }
}

#[test]
fn a_forest_refuses_to_outgrow_its_memory() {
    let (mut forest, long) = (Forest::default(), "x".repeat(1 << 20));
    forest.groups.insert(1, Group::default());
    let refusal = (0..200).find_map(|n| forest.entry(["type", "", &format!("{n}{long}")].map(str::as_bytes)).err());
    assert_eq!(refusal, Some(SkipReason::TooLarge));
}
