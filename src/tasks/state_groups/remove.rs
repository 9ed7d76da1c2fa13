//! Deletes groups that the sweep has locked and checked. An index scan does not compare a row with its key, so a
//! damaged index can lead a correct DELETE to a live row: here each row itself must name the group and its room.

use super::quarantine::{self, Group};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Fields, Moment, hooks};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::groups::{EDGES, GROUPS, MARKS, ROW_COLUMNS, ROWS, UPWARDS};
use crate::synapse::lookup::{Keys, Lookup};

#[derive(Default)]
pub struct Removed {
    pub groups: i64,
    /// Groups that were gone already, but had left rows, edges or a mark.
    pub leftovers: i64,
    /// In all of Synapse's tables, without our own marks.
    pub rows: i64,
}

struct Removal<'a> {
    synapse: &'a Synapse,
    lookup: Lookup<'a>,
    ids: Vec<i64>,
    /// For each id: the group, and whether any row of it has been met.
    groups: Vec<(Group, bool)>,
}

impl Removal<'_> {
    /// `take` keeps what it needs of a row, and says whether the row is of the group's room.
    fn delete(
        &mut self,
        table: &str,
        columns: &[&str],
        mut take: impl FnMut(&mut Group, Fields) -> bool,
    ) -> Result<i64, Outcome> {
        let (mut at, checks) = (0, hooks::guard("returning_check"));
        let keys = if table == ROWS { Keys::Bulky(&self.ids) } else { Keys::Each(&self.ids) };
        let deleted = self.lookup.delete(table, columns, keys, |id, row| {
            while self.ids[at] < id {
                at += 1;
            }
            let (group, met) = &mut self.groups[at];
            *met = true;
            take(group, row) || !checks
        });
        deleted.map_err(|id| {
            let evidence = format!("deleting state group {id} led to a row of another group or room");
            reasons::damaged_index(self.synapse.qualified(table), evidence)
        })
    }
}

/// Whether a row is of the group's room. Of a group that no longer exists, only its rows tell the room.
fn is_in_room(group: &mut Group, row: Fields) -> bool {
    let room = row.text(1);
    *group.room.get_or_insert_with(|| room.to_string()) == room
}

/// `doomed` gives each group with its room.
pub fn groups(synapse: &Synapse, mut doomed: Vec<(i64, Option<String>)>) -> Result<Removed, Outcome> {
    if doomed.is_empty() {
        return Ok(Removed::default());
    }
    doomed.sort_unstable_by_key(|group| group.0);
    let ids = doomed.iter().map(|group| group.0).collect();
    let groups = doomed.into_iter().map(|(id, room)| (Group { id, room, ..Group::default() }, false)).collect();
    let mut removal = Removal { synapse, lookup: Lookup::new(synapse), ids, groups };
    let keeps_copy = settings::QUARANTINE.get() > 0 && hooks::guard("quarantine");

    let rows = removal.delete(ROWS, &ROW_COLUMNS[..if keeps_copy { 5 } else { 2 }], |group, row| {
        if keeps_copy {
            group.rows.push((row.text(2).into(), row.text(3).into(), row.text(4).into()));
        }
        is_in_room(group, row)
    })?;
    let edges = removal.delete(EDGES, &UPWARDS, |group, row| {
        group.parents.push(row.get(1));
        true
    })?;
    let groups = removal.delete(GROUPS, &["id", "room_id", "event_id"], |group, row| {
        group.label = Some(row.text(2).into());
        is_in_room(group, row)
    })?;
    let (now, mut synapses_marks) = (Moment::now().unix_ms(), 0);
    removal.delete(MARKS, &["state_group", "insertion_ts"], |_, row| {
        synapses_marks += i64::from(row.get::<i64>(1) <= now);
        true
    })?;

    let leftovers = removal.groups.iter().filter(|(group, met)| *met && group.label.is_none()).count() as i64;
    if keeps_copy {
        quarantine::store(
            removal.groups.into_iter().map(|(group, _)| group).filter(|group| !group.is_empty()).collect(),
        );
    }
    Ok(Removed { groups, leftovers, rows: rows + edges + groups + synapses_marks })
}
