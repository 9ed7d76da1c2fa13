//! The mark-and-sweep protocol against a model of Synapse, over random graphs and schedules.
//!
//! The decisions are the real ones of [`graph`]; tables, locks and Synapse's handshake are modelled. A failure shrinks
//! to a short schedule. `SIMULATION_CASES` and `SIMULATION_SEED` make a run longer, or different.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestError, TestRunner};

use super::graph::{self, CheckedGroup, GroupSet, Verdict};

const GRACE: u32 = 3;

/// Each number picks one of the items that exist when the action runs, or is a batch size.
#[derive(Clone, Copy, Debug)]
enum Action {
    NewGroup {
        parent: Option<u8>,
    },
    /// Synapse takes a group from a cache, and bumps it.
    LookUp(u8),
    BeginPersist(u8),
    StoreEvent(u8),
    EndPersist(u8),
    /// A reference without the handshake.
    StoreRejectedEvent(u8),
    PurgeEvent(u8),
    Tick,
    Mark(u8),
    SweepLock(u8),
    SweepCommit,
    Crash,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        4 => prop::option::weighted(0.8, any::<u8>()).prop_map(|parent| Action::NewGroup { parent }),
        3 => any::<u8>().prop_map(Action::LookUp),
        3 => any::<u8>().prop_map(Action::BeginPersist),
        1 => any::<u8>().prop_map(Action::StoreEvent),
        1 => any::<u8>().prop_map(Action::EndPersist),
        2 => any::<u8>().prop_map(Action::StoreRejectedEvent),
        2 => any::<u8>().prop_map(Action::PurgeEvent),
        6 => Just(Action::Tick),
        4 => (1..12u8).prop_map(Action::Mark),
        4 => (1..12u8).prop_map(Action::SweepLock),
        4 => Just(Action::SweepCommit),
        1 => Just(Action::Crash),
    ]
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Guard {
    Grace,
    Locks,
    SequenceNumber,
    Persisting,
    References,
    Children,
}

#[derive(Default)]
struct Model {
    without: Option<Guard>,
    now: u32,
    counter: i64,
    parents: BTreeMap<i64, Option<i64>>,
    references: Vec<i64>,
    /// Each group, and whether its event has been stored yet.
    persisting: Vec<(i64, bool)>,
    marks: BTreeMap<i64, i64>,
    /// Groups that Synapse has looked up, and when. It uses each within the grace period or not at all.
    looked_up: Vec<(i64, u32)>,
    /// Group, mark and time, in the order of marking.
    ledger: Vec<(i64, i64, u32)>,
    marked_down_to: Option<i64>,
    /// The sweep's open transaction.
    verdicts: Vec<(i64, Verdict)>,
}

fn take<T>(items: &mut Vec<T>, choice: u8) -> Option<T> {
    (!items.is_empty()).then(|| items.remove(usize::from(choice) % items.len()))
}

impl Model {
    fn has(&self, guard: Guard) -> bool {
        self.without != Some(guard)
    }

    fn next_number(&mut self) -> i64 {
        self.counter += 1;
        self.counter
    }

    fn pick_group(&self, choice: u8) -> Option<i64> {
        take(&mut self.parents.keys().copied().collect(), choice)
    }

    fn children(&self, id: i64) -> Vec<i64> {
        self.parents.iter().filter(|(_, parent)| **parent == Some(id)).map(|(child, _)| *child).collect()
    }

    fn is_root(&self, id: i64) -> bool {
        (self.has(Guard::References) && self.references.contains(&id))
            || (self.has(Guard::Persisting) && self.persisting.iter().any(|(group, _)| *group == id))
    }

    fn ledger_groups(&self) -> GroupSet {
        self.ledger.iter().map(|entry| entry.0).collect()
    }

    /// Waits for the sweep's locks as Synapse would, and returns whether the group still exists.
    fn wait_for_sweep(&mut self, id: i64) -> bool {
        if self.has(Guard::Locks) && self.verdicts.iter().any(|(locked, _)| *locked == id) {
            self.apply(Action::SweepCommit);
        }
        self.parents.contains_key(&id)
    }

    fn bump(&mut self, id: i64) -> bool {
        let (exists, number) = (self.wait_for_sweep(id), self.next_number());
        self.marks.entry(id).and_modify(|mark| *mark = number);
        exists
    }

    fn apply(&mut self, action: Action) {
        match action {
            Action::NewGroup { parent } => {
                let parent = parent.and_then(|choice| self.pick_group(choice));
                if parent.is_none_or(|parent| self.bump(parent)) {
                    let id = self.next_number();
                    self.parents.insert(id, parent);
                    self.looked_up.push((id, self.now));
                }
            }
            Action::LookUp(choice) => {
                let id = self.pick_group(choice).filter(|&id| self.bump(id));
                self.looked_up.extend(id.map(|id| (id, self.now)));
            }
            Action::BeginPersist(choice) => {
                let id = take(&mut self.looked_up, choice).map(|(id, _)| id).filter(|&id| self.wait_for_sweep(id));
                self.persisting.extend(id.map(|id| (id, false)));
            }
            Action::StoreEvent(choice) => {
                if let Some((id, stored)) = take(&mut self.persisting, choice) {
                    self.references.extend((!stored).then_some(id));
                    self.persisting.push((id, true));
                }
            }
            Action::EndPersist(choice) => match take(&mut self.persisting, choice) {
                Some((id, true)) if self.wait_for_sweep(id) => drop(self.marks.remove(&id)),
                Some((id, _)) => drop(self.bump(id)),
                None => {}
            },
            Action::StoreRejectedEvent(choice) => {
                self.references.extend(take(&mut self.looked_up, choice).map(|(id, _)| id))
            }
            Action::PurgeEvent(choice) => drop(take(&mut self.references, choice)),
            Action::Tick => {
                self.now += 1;
                self.looked_up.retain(|(_, since)| self.now - since < GRACE);
            }
            Action::Mark(size) if self.verdicts.is_empty() => self.mark(size.into()),
            Action::SweepLock(size) if self.verdicts.is_empty() => self.lock_and_check(size.into()),
            Action::Mark(_) | Action::SweepLock(_) => {}
            Action::SweepCommit => self.commit(),
            Action::Crash => self.verdicts.clear(),
        }
    }

    fn mark(&mut self, size: usize) {
        let page: Vec<_> =
            self.parents.range(..self.marked_down_to.unwrap_or(i64::MAX)).rev().take(size).map(|(id, _)| *id).collect();
        self.marked_down_to = page.get(size - 1).copied();
        let unreferenced: Vec<_> =
            page.into_iter().filter(|&id| !self.is_root(id)).map(|id| (id, self.children(id))).collect();
        let known = self.ledger_groups();
        for id in graph::dead(unreferenced.iter().map(|(id, children)| (*id, children.as_slice())), &known) {
            if !known.contains(id) {
                let number = self.next_number();
                self.ledger.push((id, *self.marks.entry(id).or_insert(number), self.now));
            }
        }
    }

    fn lock_and_check(&mut self, size: usize) {
        let due = self.ledger.iter().filter(|(.., at)| self.now - at >= GRACE || !self.has(Guard::Grace)).take(size);
        let checked: Vec<_> = due
            .map(|&(id, mark, _)| CheckedGroup {
                id,
                exists: true,
                is_root: self.is_root(id),
                mark_is_valid: self.marks.get(&id) == Some(&mark) || !self.has(Guard::SequenceNumber),
                locked: true,
                obstacle: None,
                children: if self.has(Guard::Children) { self.children(id) } else { Vec::new() },
            })
            .collect();
        self.verdicts =
            checked.iter().map(|group| group.id).zip(graph::judge(&checked, &self.ledger_groups())).collect();
    }

    fn commit(&mut self) {
        for (id, verdict) in std::mem::take(&mut self.verdicts) {
            let at = self.ledger.iter().position(|entry| entry.0 == id).unwrap();
            let entry = self.ledger.remove(at);
            match verdict {
                Verdict::Defer(_) => self.ledger.push(entry),
                Verdict::Remove => drop((self.parents.remove(&id), self.marks.remove(&id))),
                _ => self.marks.retain(|&group, &mut mark| (group, mark) != (id, entry.1)),
            }
        }
    }

    /// The groups that events need, found by following parents and without [`graph`].
    fn needed(&self) -> Result<BTreeSet<i64>, TestCaseError> {
        let mut needed = BTreeSet::new();
        for &reference in &self.references {
            let mut next = Some(reference);
            while let Some(id) = next {
                needed.insert(id);
                next = *self.parents.get(&id).ok_or_else(|| TestCaseError::fail(format!("group {id} is lost")))?;
            }
        }
        Ok(needed)
    }

    /// With Synapse idle, a few cycles must leave exactly the needed groups.
    fn run_final_cycles(&mut self) {
        self.apply(Action::Crash);
        self.persisting.clear();
        self.marked_down_to = None;
        for _ in 0..3 {
            self.mark(usize::MAX);
            (0..GRACE).for_each(|_| self.apply(Action::Tick));
            self.lock_and_check(usize::MAX);
            self.commit();
        }
    }
}

fn simulate(without: Option<Guard>) -> Result<(), TestError<Vec<Action>>> {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let config = Config {
        cases: if without.is_some() { 20_000 } else { number("SIMULATION_CASES", 1000) },
        rng_seed: RngSeed::Fixed(if without.is_some() { 1 } else { number("SIMULATION_SEED", 1).into() }),
        failure_persistence: None,
        max_shrink_iters: 10_000,
        ..Config::default()
    };
    TestRunner::new(config).run(&prop::collection::vec(action(), 0..200), |schedule| {
        let mut model = Model { without, ..Model::default() };
        for action in schedule {
            model.apply(action);
            model.needed()?;
        }
        if without.is_none() {
            model.run_final_cycles();
            prop_assert_eq!(model.needed()?, model.parents.keys().copied().collect::<BTreeSet<_>>());
            prop_assert!(model.ledger.is_empty());
        }
        Ok(())
    })
}

#[test]
fn no_schedule_loses_a_needed_group_and_all_garbage_goes() {
    simulate(None).unwrap();
}

#[test]
fn without_any_one_guard_a_short_schedule_loses_a_group() {
    use Guard::*;
    for guard in [Grace, Locks, SequenceNumber, Persisting, References, Children] {
        match simulate(Some(guard)) {
            Err(TestError::Fail(_, schedule)) => assert!(schedule.len() < 40, "{guard:?}: not shrunk: {schedule:?}"),
            other => panic!("{guard:?} is not shown to be needed: {other:?}"),
        }
    }
}
