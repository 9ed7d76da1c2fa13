//! Puts quarantined groups back: on request, or because something refers to one.
//!
//! A parent is removed no earlier than its children, so quarantine rows in reverse order put parents first. If another
//! tool has broken that order, a further pass restores the remaining groups.

use std::collections::{BTreeSet, HashSet};

use super::graph::GroupSet;
use super::quarantine;
use crate::pg::{Sql, Timestamp, report, server, transaction};
use crate::synapse::Synapse;
use crate::synapse::state_store::{StoredGroup, ascending};
use crate::words;

/// Numbers of groups.
#[derive(Clone, Copy, Default)]
pub struct Restored {
    pub back: i64,
    /// Their room is gone.
    pub purged: i64,
    /// Their room is under purge, their parent is gone, or a constraint or trigger keeps them out.
    pub stuck: i64,
    /// Their quarantine row cannot be read.
    pub damaged: i64,
}

/// Restores the groups removed at or after `since`.
pub fn undo(synapse: &Synapse, since: Timestamp) -> Restored {
    let quarantine_rows: Vec<i64> = Sql::as_extension_owner().rows(
        "SELECT id FROM synapse_prune.quarantine
         WHERE id >= (SELECT min(id) FROM synapse_prune.quarantine WHERE removed_at >= $1) ORDER BY id DESC",
        &[&since],
    );
    restore_all(synapse, &quarantine_rows, |_| true)
}

/// The groups of a quarantine row that an event or an edge refers to, with their ancestors.
pub(super) struct Needed {
    example: i64,
    wanted: GroupSet,
    /// The rows that hold these groups.
    pub quarantine_rows: BTreeSet<i64>,
}

pub(super) fn needed(synapse: &Synapse, quarantine_row: i64) -> Option<Needed> {
    let needed = synapse.referred_to(&ascending(quarantine::group_ids(quarantine_row).descending()));
    let example = *needed.first()?;
    let mut wanted: GroupSet = needed.into_iter().collect();
    let (mut quarantine_rows, mut known) = (BTreeSet::new(), 0);
    while known < wanted.len() {
        known = wanted.len();
        for (row, group_ids) in quarantine::all_group_ids() {
            if !group_ids.intersects(&wanted) {
                continue;
            }
            let mut groups = quarantine::read_groups(row).unwrap_or_default();
            groups.sort_unstable_by_key(|group| std::cmp::Reverse(group.id));
            for group in groups {
                if wanted.contains(group.id) {
                    group.parents.into_iter().for_each(|parent| wanted.insert(parent));
                }
            }
            quarantine_rows.insert(row);
        }
    }
    Some(Needed { example, wanted, quarantine_rows })
}

/// Restores what is [`needed`] of a quarantine row. `None` if nothing is.
pub(super) fn rescue(synapse: &Synapse, quarantine_row: i64) -> Option<Restored> {
    let Needed { example, wanted, quarantine_rows } = needed(synapse, quarantine_row)?;
    let restored = restore_all(synapse, &Vec::from_iter(quarantine_rows.into_iter().rev()), |id| wanted.contains(id));
    if restored.damaged > 0 {
        report::warn(
            format!("synapse_prune: state group {example} came into use after it was removed, and its copy is damaged"),
            "Restore that group and its ancestors from a backup, and check the disk.",
        );
    } else if restored.stuck > 0 {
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
    Some(restored)
}

fn restore_all(synapse: &Synapse, quarantine_rows: &[i64], is_wanted: impl Fn(i64) -> bool) -> Restored {
    let mut back = 0;
    loop {
        let mut pass = Restored { back, ..Restored::default() };
        for &quarantine_row in quarantine_rows {
            server::check_for_interrupts();
            restore(synapse, quarantine_row, &is_wanted, &mut pass);
        }
        if pass.stuck == 0 || pass.back == back {
            return pass;
        }
        back = pass.back;
    }
}

/// Our copy replaces whatever is left of a group. Another tool may have written rows or an edge for it after its
/// removal, and only the copy is known to be complete.
fn restore(synapse: &Synapse, quarantine_row: i64, is_wanted: impl Fn(i64) -> bool, counts: &mut Restored) {
    let Some(mut groups) = quarantine::read_groups(quarantine_row) else {
        counts.damaged +=
            quarantine::group_ids(quarantine_row).descending().into_iter().filter(|id| is_wanted(*id)).count() as i64;
        return;
    };
    groups.sort_unstable_by_key(|group| group.id);
    let wanted = in_unpurged_rooms(synapse, groups.iter().filter(|group| is_wanted(group.id)).collect(), counts);

    let state = synapse.state();
    let ids = ascending(wanted.iter().flat_map(|group| group.parents.iter().chain([&group.id])).copied());
    let existing = state.touch(ids.clone());
    let view = state.view();
    let having_content: HashSet<i64> = view.having_rows(&ids).into_iter().chain(view.having_parent(&ids)).collect();

    // Synapse follows edges without looking at `state_groups`, so a parent exists if its rows do.
    let mut available: HashSet<i64> = existing.keys().chain(&having_content).copied().collect();
    let mut restorable = Vec::new();
    for group in wanted {
        let label_now = existing.get(&group.id);
        let has_content = having_content.contains(&group.id);
        let has_parents = group.parents.iter().all(|parent| available.contains(parent));
        match &group.label {
            // A copy of leftovers is incomplete, so it replaces nothing.
            None if label_now.is_some() || has_content || !has_parents => {}
            // The sequence was set back, and the id is now another group's.
            Some(label) if label_now.is_some_and(|now| now != label) => _ = available.remove(&group.id),
            // Something else has restored it, with another parent.
            Some(_) if !has_parents && label_now.is_some() && has_content => {}
            Some(_) if !has_parents => counts.stuck += 1,
            _ => {
                available.insert(group.id);
                restorable.push(group);
            }
        }
    }

    let back = put_back(synapse, &restorable);
    for group in restorable.iter().filter(|group| group.label.is_some()) {
        *(if back.contains(group.id) { &mut counts.back } else { &mut counts.stuck }) += 1;
    }
    if back.len() > 0 {
        groups.retain(|group| !back.contains(group.id));
        quarantine::rewrite(quarantine_row, groups);
    }
}

/// The groups whose room exists and is not being purged. Locks those rooms against deletion until we commit.
fn in_unpurged_rooms<'a>(
    synapse: &Synapse,
    mut groups: Vec<&'a StoredGroup>,
    counts: &mut Restored,
) -> Vec<&'a StoredGroup> {
    let named: HashSet<_> = groups.iter().filter_map(|group| group.room_id()).collect();
    let existing = synapse.main().lock_rooms(named.iter().map(AsRef::as_ref).collect());
    let purging = synapse.main().rooms_under_purge();
    groups.retain(|group| {
        let Some(room) = group.room_id() else { return true };
        let (exists, is_under_purge) = (existing.contains(&*room), purging.contains(&*room));
        if group.label.is_some() {
            counts.purged += i64::from(!exists);
            counts.stuck += i64::from(exists && is_under_purge);
        }
        exists && !is_under_purge
    });
    groups
}

/// Returns the groups inserted. If a newer constraint rejects one, only that group and its descendants are left out.
fn put_back(synapse: &Synapse, groups: &[&StoredGroup]) -> GroupSet {
    let attempt = |groups: &[&StoredGroup]| match transaction::catching(|| synapse.state().put_back(groups)) {
        Err(error) if !error.is_about_rows() => error.raise(),
        result => result,
    };
    if groups.is_empty() || attempt(groups).is_ok() {
        return groups.iter().map(|group| group.id).collect();
    }
    let (mut back, mut refused) = (GroupSet::default(), GroupSet::default());
    for group in groups {
        if group.parents.iter().any(|parent| refused.contains(*parent)) {
            refused.insert(group.id);
        } else if let Err(error) = attempt(&[group]) {
            if refused.len() == 0 {
                report::warn(
                    format!("synapse_prune: state group {} cannot be restored: {}", group.id, error.message),
                    "",
                );
            }
            refused.insert(group.id);
        } else {
            back.insert(group.id);
        }
    }
    back
}
