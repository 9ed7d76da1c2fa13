//! Drops from the quarantine what can never be restored: the groups of a deleted room, and those whose parent Synapse
//! has since deleted. They contain user ids, and somebody has asked for their deletion.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::graph::GroupSet;
use super::quarantine::{self, Dependencies};
use crate::pg::{Sql, hooks};
use crate::synapse::Synapse;
use crate::synapse::preconditions::check_rows;
use crate::synapse::state_store::{StoredGroup, ascending};

/// Lasts for one batch.
#[derive(Default)]
pub struct Unrestorable {
    /// All groups in quarantine, read on first use.
    quarantined: Option<GroupSet>,
    /// The time it took to read `quarantined`.
    pub cost: Duration,
}

impl Unrestorable {
    /// No group in the quarantine row may be in use.
    pub fn drop_from(&mut self, synapse: &Synapse, quarantine_row: i64) {
        let Some(Dependencies { rooms, parents }) = quarantine::dependencies(quarantine_row) else { return };
        let existing = synapse.main().existing_rooms(rooms.iter().map(String::as_str).collect());
        let mut lost = self.lost(synapse, &parents);
        if existing.len() == rooms.len() && lost.len() == 0 {
            return;
        }
        // In a half-loaded database, rooms and parents only seem to be gone.
        if check_rows(synapse).is_err() || !hooks::guard("drop_unrestorable") {
            return;
        }
        let Some(mut groups) = quarantine::read_groups(quarantine_row) else { return };
        groups.sort_unstable_by_key(|group| group.id);
        groups.retain(|group| {
            let stays = is_in(group, &existing) && !group.parents.iter().any(|parent| lost.contains(*parent));
            if !stays {
                lost.insert(group.id);
            }
            stays
        });
        quarantine::rewrite(quarantine_row, groups);
        self.quarantined.iter_mut().for_each(|quarantined| quarantined.remove_all(&lost));
    }

    /// Those of `parents` that are neither in Synapse's tables nor in quarantine.
    fn lost(&mut self, synapse: &Synapse, parents: &GroupSet) -> GroupSet {
        let (view, mut ids) = (synapse.state().view(), ascending(parents.descending()));
        let existing = view.existing(&ids);
        ids.retain(|id| existing.binary_search(id).is_err());
        if ids.is_empty() || has_groups_in_use() {
            return GroupSet::default();
        }
        let quarantined = self.quarantined.get_or_insert_with(|| {
            let (mut all, began) = (GroupSet::default(), Instant::now());
            quarantine::all_group_ids().for_each(|(_, group_ids)| all.add_all(&group_ids));
            self.cost = began.elapsed();
            all
        });
        ids.retain(|id| !quarantined.contains(*id));
        // Synapse follows edges without looking at `state_groups`, so a parent exists if its rows do.
        let having_content = view.having_rows(&ids).into_iter().chain(view.having_parent(&ids)).collect();
        let mut lost: GroupSet = ids.into_iter().collect();
        lost.remove_all(&having_content);
        lost
    }
}

/// Whether a group in use waits to be restored. Its ancestors stay, in case their parent comes back from a backup.
fn has_groups_in_use() -> bool {
    let query =
        "SELECT EXISTS (SELECT FROM synapse_prune.quarantine WHERE checked_writes IS NULL AND checked_at > removed_at)";
    Sql::as_extension_owner().one(query, &[])
}

pub fn in_existing_rooms(synapse: &Synapse, mut groups: Vec<StoredGroup>) -> Vec<StoredGroup> {
    let rooms = Dependencies::rooms_of(&groups);
    if !rooms.is_empty() {
        let existing = synapse.main().existing_rooms(rooms.iter().map(String::as_str).collect());
        groups.retain(|group| is_in(group, &existing));
    }
    groups
}

/// Where only an edge was left of a group, its room is unknown.
fn is_in(group: &StoredGroup, rooms: &HashSet<String>) -> bool {
    group.room_id().is_none_or(|room| rooms.contains(&*room))
}
