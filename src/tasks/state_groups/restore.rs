//! Puts quarantined groups back: on request, or because something refers to one.
//!
//! A parent is removed no earlier than its children, so parcels in reverse order put parents first.

use std::collections::HashSet;
use std::time::Duration;

use super::graph::GroupSet;
use super::quarantine::{self, Group};
use crate::pg::{Moment, Sql, report, server};
use crate::synapse::groups;
use crate::synapse::lookup::Lookup;
use crate::synapse::{Synapse, rooms};
use crate::words;

/// Longer than usual, since giving up helps nobody here; still below the default `deadlock_timeout`.
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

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
    let (lookup, ids) = (Lookup::new(synapse), groups::ascending(quarantine::members(parcel).descending().into_iter()));
    let mut needed = lookup.present(groups::REFERENCES, "state_group", &ids);
    needed.extend(lookup.present(groups::EDGES, "prev_state_group", &ids));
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
    let sql = synapse.with_lock_timeout(LOCK_TIMEOUT);
    let (mut wanted, mut left): (Vec<_>, Vec<_>) =
        quarantine::open(parcel).into_iter().partition(|group| is_wanted(group.id));
    wanted.sort_unstable_by_key(|group| group.id);

    // The lock holds a deletion of the room off until we have committed.
    let named: HashSet<_> = wanted.iter().filter_map(|group| group.room.as_deref()).collect();
    let existing =
        sql.rows("SELECT room_id FROM $schema.rooms WHERE room_id = ANY ($1) FOR KEY SHARE", &[&Vec::from_iter(named)]);
    let existing = HashSet::<String>::from_iter(existing);
    let open_rooms = &existing - &rooms::under_purge(synapse);
    let present: Vec<i64> = sql.rows(
        "SELECT u.id FROM unnest($1) u(id)
         WHERE EXISTS (SELECT FROM $schema.state_groups WHERE id = u.id OFFSET 0)
            OR EXISTS (SELECT FROM $schema.state_groups_state WHERE state_group = u.id OFFSET 0)
            OR EXISTS (SELECT FROM $schema.state_group_edges WHERE state_group = u.id OFFSET 0)",
        &[&wanted.iter().map(|group| group.id).collect::<Vec<_>>()],
    );
    let present: GroupSet = present.into_iter().collect();
    let is_possible =
        |group: &Group| !present.contains(group.id) && group.room.as_ref().is_none_or(|room| open_rooms.contains(room));
    // A write, not a lock: it makes Synapse's deleter start again, and so see the new child.
    let parents = sql.rows(
        "UPDATE $schema.state_groups SET room_id = room_id WHERE id = ANY ($1) RETURNING id",
        &[&wanted
            .iter()
            .filter(|group| is_possible(group))
            .flat_map(|group| &group.parents)
            .copied()
            .collect::<Vec<_>>()],
    );
    let mut available: GroupSet = parents.into_iter().collect();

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
        restored.back = insert(&sql, &back);
    }
    restored
}

fn insert(sql: &Sql, groups: &[Group]) -> i64 {
    let edges = groups.iter().flat_map(|group| group.parents.iter().map(|parent| (group.id, *parent)));
    let (children, parents): (Vec<_>, Vec<_>) = edges.unzip();
    sql.execute(
        "INSERT INTO $schema.state_group_edges (state_group, prev_state_group) SELECT unnest($1), unnest($2)",
        &[&children, &parents],
    );
    let rows = groups.iter().flat_map(|group| {
        let in_group = |(kind, key, event): &'_ (String, String, String)| {
            (group.id, group.room.as_deref(), kind.clone(), key.clone(), event.clone())
        };
        group.rows.iter().map(in_group)
    });
    let (ids, rooms, kinds, keys, events): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) = rows.collect();
    sql.execute(
        "INSERT INTO $schema.state_groups_state (state_group, room_id, type, state_key, event_id)
         SELECT unnest($1), unnest($2), unnest($3), unnest($4), unnest($5)",
        &[&ids, &rooms, &kinds, &keys, &events],
    );
    let own_rows = groups.iter().filter_map(|group| Some((group.id, group.room.as_deref(), group.label.as_deref()?)));
    let (ids, rooms, labels): (Vec<_>, Vec<_>, Vec<_>) = own_rows.collect();
    sql.execute(
        "INSERT INTO $schema.state_groups (id, room_id, event_id) SELECT unnest($1), unnest($2), unnest($3)",
        &[&ids, &rooms, &labels],
    )
}
