//! Deletes groups that the sweep has locked and checked. An index scan does not compare a row with its key, so a
//! damaged index can lead a correct DELETE to a live row: here each row itself must name the group and its room.

use super::facts::{EDGES, GROUPS, MARKS, ROWS};
use super::quarantine::{self, Group};
use crate::pg::{Moment, Row, hooks};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::lookup::{Keys, Lookup};
use crate::tasks::Halt;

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
    /// `take` keeps what it needs of a row, and says whether the row is the group's.
    fn delete<R: Row>(
        &mut self,
        table: &str,
        columns: &[&str],
        mut take: impl FnMut(&mut Group, R) -> bool,
    ) -> Result<i64, Halt> {
        let (mut at, checks) = (0, hooks::guard("returning_check"));
        let keys = if table == ROWS { Keys::Apart(&self.ids) } else { Keys::Each(&self.ids) };
        let deleted = self.lookup.delete(table, columns, keys, |id, row| {
            while self.ids[at] < id {
                at += 1;
            }
            let (group, met) = &mut self.groups[at];
            *met = true;
            take(group, row) || !checks
        });
        deleted.ok_or_else(|| {
            let (table, id) = (self.synapse.qualified(table), self.ids[at]);
            Halt::Failed(format!(
                "Deleting state group {id} from {table} led to a row of another group or room, so the batch was \
                 rolled back. An index may be damaged: run REINDEX TABLE CONCURRENTLY {table}."
            ))
        })
    }
}

/// Whether a row with this id and room is the group's. Of a group that no longer exists, only its rows tell the room.
fn owns(group: &mut Group, id: i64, room: String) -> bool {
    id == group.id && *group.room.get_or_insert_with(|| room.clone()) == room
}

/// `doomed` gives each group with its room.
pub fn groups(synapse: &Synapse, mut doomed: Vec<(i64, Option<String>)>) -> Result<Removed, Halt> {
    if doomed.is_empty() {
        return Ok(Removed::default());
    }
    doomed.sort_unstable_by_key(|group| group.0);
    let ids = doomed.iter().map(|group| group.0).collect();
    let groups = doomed.into_iter().map(|(id, room)| (Group { id, room, ..Group::default() }, false)).collect();
    let mut removal = Removal { synapse, lookup: Lookup::new(synapse), ids, groups };
    let keeps_copy = settings::QUARANTINE.get() > 0 && hooks::guard("quarantine");

    let columns = ["state_group", "room_id", "type", "state_key", "event_id"];
    let rows = if keeps_copy {
        removal.delete(ROWS, &columns, |group, (id, room, kind, key, event)| {
            group.rows.push((kind, key, event));
            owns(group, id, room)
        })?
    } else {
        removal.delete(ROWS, &columns[..2], |group, (id, room)| owns(group, id, room))?
    };
    let edges = removal.delete(EDGES, &["state_group", "prev_state_group"], |group, (id, parent): (i64, _)| {
        group.parents.push(parent);
        id == group.id
    })?;
    let groups = removal.delete(GROUPS, &["id", "room_id", "event_id"], |group, (id, room, label)| {
        group.label = Some(label);
        owns(group, id, room)
    })?;
    let (now, mut synapses_marks) = (Moment::now().unix_ms(), 0);
    removal.delete(MARKS, &["state_group", "insertion_ts"], |group, (id, lease): (i64, i64)| {
        synapses_marks += i64::from(lease <= now);
        id == group.id
    })?;

    let leftovers = removal.groups.iter().filter(|(group, met)| *met && group.label.is_none()).count() as i64;
    if keeps_copy {
        quarantine::store(
            removal.groups.into_iter().map(|(group, _)| group).filter(|group| !group.is_empty()).collect(),
        );
    }
    Ok(Removed { groups, leftovers, rows: rows + edges + groups + synapses_marks })
}
