//! Deletes groups that the sweep has locked and checked, and checks what the DELETEs return: an index scan does not
//! compare a row with its key, so a damaged index can lead a correct DELETE to a live row.

use rustc_hash::{FxHashMap, FxHashSet};

use super::quarantine::{self, Group};
use crate::pg::{Moment, hooks};
use crate::settings;
use crate::synapse::Synapse;
use crate::tasks::Halt;

#[derive(Default)]
pub struct Removed {
    pub groups: i64,
    /// Groups that were gone already, but had left rows, edges or a mark.
    pub leftovers: i64,
    /// In all of Synapse's tables, without our own marks.
    pub rows: i64,
}

/// The groups that are meant, and the first row that was not.
struct Meant {
    groups: FxHashMap<i64, Group>,
    /// Those of which any row has been deleted.
    met: FxHashSet<i64>,
    stray: Option<(&'static str, i64)>,
}

impl Meant {
    /// The group that a deleted row belongs to, if it is one of ours and in the same room.
    fn claim(&mut self, table: &'static str, id: i64, room: Option<String>) -> Option<&mut Group> {
        let group = self.groups.get_mut(&id).and_then(|group| match room {
            // Of a group that no longer exists, only its rows tell the room.
            Some(room) if group.room.is_none() => {
                group.room = Some(room);
                Some(group)
            }
            Some(room) if group.room.as_ref() != Some(&room) => None,
            _ => Some(group),
        });
        self.met.insert(id);
        if group.is_none() {
            self.stray.get_or_insert((table, id));
        }
        group
    }
}

/// `doomed` gives each group's room.
pub fn groups(synapse: &Synapse, doomed: FxHashMap<i64, Option<String>>) -> Result<Removed, Halt> {
    if doomed.is_empty() {
        return Ok(Removed::default());
    }
    let ids: Vec<_> = doomed.keys().copied().collect();
    let groups = doomed.into_iter().map(|(id, room)| (id, Group { id, room, ..Group::default() })).collect();
    let mut meant = Meant { groups, met: FxHashSet::default(), stray: None };
    let keeps_copy = settings::QUARANTINE.get() > 0 && hooks::guard("quarantine");

    const ROWS: &str = "state_groups_state";
    let delete_rows =
        "DELETE FROM $schema.state_groups_state WHERE state_group = ANY ($1) RETURNING state_group, room_id";
    let mut rows = if keeps_copy {
        synapse.for_each(
            &format!("{delete_rows}, type, state_key, event_id"),
            &[&ids],
            |(id, room, kind, key, event)| {
                if let Some(group) = meant.claim(ROWS, id, Some(room)) {
                    group.rows.push((kind, key, event));
                }
            },
        )
    } else {
        synapse.for_each(delete_rows, &[&ids], |(id, room)| {
            meant.claim(ROWS, id, Some(room));
        })
    };
    rows += synapse.for_each(
        "DELETE FROM $schema.state_group_edges WHERE state_group = ANY ($1) RETURNING state_group, prev_state_group",
        &[&ids],
        |(id, parent)| {
            if let Some(group) = meant.claim("state_group_edges", id, None) {
                group.parents.push(parent);
            }
        },
    );
    let groups = synapse.for_each(
        "DELETE FROM $schema.state_groups WHERE id = ANY ($1) RETURNING id, room_id, event_id",
        &[&ids],
        |(id, room, label)| {
            if let Some(group) = meant.claim("state_groups", id, Some(room)) {
                group.label = Some(label);
            }
        },
    );
    let now = Moment::now().unix_ms();
    synapse.for_each(
        "DELETE FROM $schema.state_groups_pending_deletion WHERE state_group = ANY ($1) RETURNING state_group, insertion_ts",
        &[&ids],
        |(id, lease): (i64, i64)| {
            meant.claim("state_groups_pending_deletion", id, None);
            rows += i64::from(lease <= now);
        },
    );

    if let Some((table, id)) = meant.stray.filter(|_| hooks::guard("returning_check")) {
        let table = synapse.qualified(table);
        return Err(Halt::Failed(format!(
            "A DELETE on {table} met a row of state group {id}, which is not the group or the room that we asked for, \
             so the batch was rolled back. An index may be damaged: run REINDEX TABLE CONCURRENTLY {table}."
        )));
    }
    let leftovers = meant.met.len() as i64 - groups;
    if keeps_copy {
        quarantine::store(meant.groups.into_values().filter(|group| !group.is_empty()).collect());
    }
    Ok(Removed { groups, leftovers, rows: rows + groups })
}
