//! Puts quarantined groups back: on request, or because something refers to one.
//!
//! A parent is removed no earlier than its children, so parcels in reverse order put parents first.

use std::collections::HashSet;

use super::graph::GroupSet;
use super::quarantine::{self};
use crate::pg::{Moment, Sql, report, server};
use crate::synapse::Synapse;
use crate::synapse::state_store::{StoredGroup, ascending};
use crate::words;

/// Numbers of groups.
#[derive(Clone, Copy, Default)]
pub struct Restored {
    pub back: i64,
    /// Their room is gone.
    pub purged: i64,
    /// Their room is under purge, or their parent is gone.
    pub stuck: i64,
}

impl std::iter::Sum for Restored {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |sum, part| Self {
            back: sum.back + part.back,
            purged: sum.purged + part.purged,
            stuck: sum.stuck + part.stuck,
        })
    }
}

/// Restores the groups removed at or after `since`.
pub fn undo(synapse: &Synapse, since: Moment) -> Restored {
    let parcels: Vec<i64> = Sql::private().rows(
        "SELECT id FROM synapse_prune.quarantine
         WHERE id >= (SELECT min(id) FROM synapse_prune.quarantine WHERE removed_at >= $1) ORDER BY id DESC",
        &[&since],
    );
    parcels.into_iter().map(|parcel| restore(synapse, parcel, |_| true)).sum()
}

/// The groups of a parcel that an event or an edge refers to, with their ancestors.
pub(super) struct Needed {
    example: i64,
    wanted: GroupSet,
    /// Where they are, in order.
    pub parcels: Vec<i64>,
}

pub(super) fn needed(synapse: &Synapse, parcel: i64) -> Option<Needed> {
    let needed = synapse.referred_to(&ascending(quarantine::members(parcel).descending()));
    let example = *needed.first()?;
    let mut wanted: GroupSet = needed.into_iter().collect();
    let mut parcels = Vec::new();
    for (later, members) in quarantine::members_from(parcel) {
        if members.intersects(&wanted) {
            let mut groups = quarantine::open(later);
            groups.sort_unstable_by_key(|group| std::cmp::Reverse(group.id));
            for group in groups {
                if wanted.contains(group.id) {
                    group.parents.into_iter().for_each(|parent| wanted.insert(parent));
                }
            }
            parcels.push(later);
        }
    }
    Some(Needed { example, wanted, parcels })
}

/// Restores what is [`needed`] of a parcel.
pub(super) fn rescue(synapse: &Synapse, parcel: i64) -> Restored {
    let Some(Needed { example, wanted, parcels }) = needed(synapse, parcel) else { return Restored::default() };
    let restored: Restored =
        parcels.into_iter().rev().map(|parcel| restore(synapse, parcel, |id| wanted.contains(id))).sum();
    if restored.stuck > 0 {
        report::warn(
            format!(
                "synapse_prune: state group {example} came into use after it was removed, and cannot be restored yet"
            ),
            "It stays in quarantine, and is tried again. If its room is not under purge, see prune_check().",
        );
    }
    if restored.back > 0 {
        report::warn(
            format!(
                "synapse_prune: state group {example} came into use after it was removed; restored {} from quarantine",
                words::count(restored.back, "group")
            ),
            "Restart Synapse, which may have cached empty state for it, and raise synapse_prune.state_grace.",
        );
    }
    restored
}

fn restore(synapse: &Synapse, parcel: i64, is_wanted: impl Fn(i64) -> bool) -> Restored {
    server::check_for_interrupts();
    let (mut wanted, mut left): (Vec<_>, Vec<_>) =
        quarantine::open(parcel).into_iter().partition(|group| is_wanted(group.id));
    wanted.sort_unstable_by_key(|group| group.id);

    // The lock holds a deletion of the room off until we have committed.
    let named: HashSet<_> = wanted.iter().filter_map(|group| group.room.as_deref()).collect();
    let existing = synapse.main().lock_rooms(Vec::from_iter(named));
    let open_rooms = &existing - &synapse.main().rooms_under_purge();
    let (view, ids) = (synapse.state().view(), ascending(wanted.iter().map(|group| group.id)));
    let present: GroupSet =
        [view.existing(&ids), view.having_rows(&ids), view.having_parent(&ids)].concat().into_iter().collect();
    let is_possible = |group: &StoredGroup| {
        !present.contains(group.id) && group.room.as_ref().is_none_or(|room| open_rooms.contains(room))
    };
    let parents = wanted.iter().filter(|group| is_possible(group)).flat_map(|group| &group.parents);
    let mut available: GroupSet = synapse.state().touch(parents.copied().collect()).into_keys().collect();

    let (mut back, mut restored) = (Vec::new(), Restored::default());
    for group in wanted {
        if is_possible(&group) && group.parents.iter().all(|&parent| available.contains(parent)) {
            available.insert(group.id);
            back.push(group);
        } else {
            match group.room.as_ref().filter(|_| group.label.is_some() && !present.contains(group.id)) {
                Some(room) if existing.contains(room) => restored.stuck += 1,
                Some(_) => restored.purged += 1,
                None => {}
            }
            left.push(group);
        }
    }
    if !back.is_empty() {
        quarantine::rewrite(parcel, &left);
        synapse.state().put_back(&Vec::from_iter(&back));
        restored.back = back.iter().filter(|group| group.label.is_some()).count() as i64;
    }
    restored
}
