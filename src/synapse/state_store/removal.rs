//! Deletes whole groups, and puts them back.

use std::borrow::Cow;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::marks::FAR_FUTURE;
use super::{StateRow, StateStore};
use crate::outcome::{Outcome, reasons};
use crate::pg::report::{Code, fail};
use crate::pg::{Fields, RawText, hooks, transaction};
use crate::synapse::groups::{EDGES, GROUP_COLUMNS, GROUPS, MARKS, ROW_COLUMNS, ROWS, UPWARDS};
use crate::synapse::lookup::Keys;

/// Longer than usual, since a restore should not give up early; still below the default `deadlock_timeout`.
pub const RESTORE_LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// All that the store holds of one group. The quarantine keeps it, so its fields and their order are a stored format.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoredGroup {
    pub id: i64,
    pub room: Option<RawText>,
    /// `state_groups.event_id`; `None` if the group's own row was gone already.
    pub label: Option<RawText>,
    pub parents: Vec<i64>,
    /// Type, state key and event id.
    pub rows: Vec<[RawText; 3]>,
}

impl StoredGroup {
    pub fn room_id(&self) -> Option<Cow<'_, str>> {
        self.room.as_ref().map(|room| String::from_utf8_lossy(&room.0))
    }
}

#[derive(Default)]
pub struct Removed {
    pub groups: i64,
    /// Groups that were gone already, but had left rows, edges or a mark.
    pub leftovers: i64,
    /// In all of Synapse's tables, without our own marks and pins.
    pub rows: i64,
    /// Empty unless a copy was asked for.
    pub copy: Vec<StoredGroup>,
}

impl StateStore<'_> {
    /// Deletes groups that the caller has locked and checked, each given with its room. After `Err` it must roll back.
    /// The order suits any foreign key between these tables.
    pub fn remove(&self, targets: &[(i64, Option<&str>)], keeps_copy: bool) -> Result<Removed, Outcome> {
        let ids: Vec<_> = targets.iter().map(|(id, _)| *id).collect();
        let new = |&(id, room): &(i64, Option<&str>)| StoredGroup {
            id,
            room: room.map(|room| RawText(room.into())),
            ..Default::default()
        };
        let mut groups: Vec<_> = targets.iter().map(new).collect();
        let mut found = vec![false; ids.len()];
        let lookup = self.view().0;
        // `take` keeps what it needs of a row, and says whether the row is of the group's room.
        let mut delete = |table, columns: &[&str], keys, take: &mut dyn FnMut(&mut StoredGroup, Fields) -> bool| {
            let mut index = 0;
            let deleted = lookup.delete(table, columns, keys, |id, row| {
                while ids[index] < id {
                    index += 1;
                }
                found[index] = true;
                take(&mut groups[index], row)
            });
            deleted.map_err(|id| reasons::odd_state_row(id, self.synapse.qualified(table)))
        };

        let checks_room = hooks::guard("returning_check");
        let columns = &ROW_COLUMNS[..if keeps_copy { 5 } else { 2 }];
        let rows = delete(ROWS, columns, Keys::InHeapOrder(&ids), &mut |group, row| {
            let row = StateRow(row);
            if keeps_copy {
                group.rows.push(row.entry().map(|value| RawText(value.into())));
            }
            // Of a group that no longer exists, only its rows tell the room.
            let room = row.room();
            group.room.get_or_insert_with(|| RawText(room.to_vec())).0 == *room || !checks_room
        })?;
        let edges = delete(EDGES, &UPWARDS, Keys::Each(&ids), &mut |group, row| {
            group.parents.push(row.get(1));
            true
        })?;
        self.unpin(&ids);
        let mut marks_of_synapse = 0;
        delete(MARKS, &["state_group", "insertion_ts"], Keys::Each(&ids), &mut |_, row| {
            marks_of_synapse += i64::from(row.get::<i64>(1) != FAR_FUTURE);
            true
        })?;
        let group_rows = delete(GROUPS, &GROUP_COLUMNS, Keys::Each(&ids), &mut |group, row| {
            group.label = Some(RawText(row.bytes(2).into()));
            group.room.as_ref().is_some_and(|room| room.0 == *row.bytes(1))
        })?;

        let leftovers = groups.iter().zip(found).filter(|(group, found)| *found && group.label.is_none()).count();
        groups.retain(|group| {
            keeps_copy && (group.label.is_some() || !group.parents.is_empty() || !group.rows.is_empty())
        });
        if self.additions().may_refuse_old_rows() && hooks::guard("rehearse_undo") {
            self.check_can_put_back(&groups)?;
        }
        let rows = rows + edges + group_rows + marks_of_synapse;
        Ok(Removed { groups: group_rows, leftovers: leftovers as i64, rows, copy: groups })
    }

    /// Tries the restore and rolls it back, so that nothing is removed that could not be put back.
    fn check_can_put_back(&self, groups: &[StoredGroup]) -> Result<(), Outcome> {
        match transaction::rolled_back(|| self.put_back(&Vec::from_iter(groups))) {
            Ok(()) => Ok(()),
            Err(error) if error.is_contention() => Err(error.into()),
            Err(error) => Err(reasons::cannot_put_back(error.message)),
        }
    }

    /// Updates the rows of these groups, in any order, without changing a value. Unlike a lock, that makes Synapse's
    /// deleter retry, and so see a child that we add. Returns the `event_id` of each that exists.
    pub fn touch(&self, ids: Vec<i64>) -> FxHashMap<i64, RawText> {
        let query = "UPDATE $schema.state_groups SET room_id = room_id WHERE id = ANY ($1) RETURNING id, event_id";
        self.sql().with_lock_timeout(RESTORE_LOCK_TIMEOUT).rows(query, &[&ids]).into_iter().collect()
    }

    /// Inserts these groups, whose ids ascend, replacing any rows and edges that they have. Raises an error unless
    /// every row is inserted. The order suits any foreign key between these tables.
    pub fn put_back(&self, groups: &[&StoredGroup]) {
        let ids: Vec<_> = groups.iter().map(|group| group.id).collect();
        self.clear(&ids);
        let existing = self.view().existing(&ids);
        let missing = groups.iter().filter(|group| existing.binary_search(&group.id).is_err());
        let group_rows = missing
            .filter_map(|group| Some((group.id, group.room.as_ref()?.borrowed(), group.label.as_ref()?.borrowed())));
        let (ids, rooms, labels): (Vec<_>, Vec<_>, Vec<_>) = group_rows.collect();
        let mut inserted = self.sql().execute(
            "INSERT INTO $schema.state_groups (id, room_id, event_id) SELECT unnest($1), unnest($2), unnest($3)",
            &[&ids, &rooms, &labels],
        );
        inserted +=
            self.insert_edges(groups.iter().flat_map(|group| group.parents.iter().map(|parent| (group.id, *parent))));
        for same_room in groups.chunk_by(|a, b| a.room == b.room) {
            let rows = same_room
                .iter()
                .flat_map(|group| group.rows.iter().map(|row| (group.id, row.each_ref().map(|value| &value.0[..]))));
            inserted += self.insert_rows(same_room[0].room.as_ref().map_or(&[], |room| &room.0), rows);
        }
        let expected = ids.len() + groups.iter().map(|group| group.parents.len() + group.rows.len()).sum::<usize>();
        if inserted != expected as i64 {
            fail(Code::ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION, "a trigger or a rule kept rows out", "");
        }
    }
}
