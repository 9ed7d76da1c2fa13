//! Our record of the groups found dead, and their marks in Synapse's table.
//!
//! A row of the ledger is a chunk of groups that were marked together. Children are marked no later than their
//! parents, so chunks in order, and ids downwards within each, put children first.

use std::time::Duration;

use super::find::Dead;
use super::graph::GroupSet;
use crate::pg::{DAY, Sql, Timestamp, hooks, server, transaction};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::state_store::Mark;

/// Bounds memory: marking pauses here until the sweep has made room.
pub const CAPACITY: i64 = 16_000_000;
const CHUNK_GROUPS: usize = 2000;
const LEASE: Duration = DAY.saturating_mul(45);

#[derive(Clone, Copy)]
pub struct Entry {
    pub id: i64,
    /// The `sequence_number` of its mark, which Synapse changes when it takes the group up again.
    pub mark: Option<i64>,
}

pub struct Chunk {
    pub id: i64,
    /// Highest first.
    pub entries: Vec<Entry>,
    /// An event must be stored past this position before the chunk is due. Offline chunks have none, and no marks.
    pub event_position: Option<i64>,
    pub lease: i64,
}

/// The chunks that a run may use: all of them offline, and otherwise those with marks.
#[derive(Clone, Copy)]
pub struct Ledger {
    pub offline: bool,
}

/// The chunks that are not yet due.
pub struct Pending {
    pub groups: i64,
    pub first_marked: Timestamp,
    pub all_due: Timestamp,
    pub lacks_later_event: bool,
}

impl Ledger {
    pub fn members(self, through_chunk: i64) -> GroupSet {
        let mut members = GroupSet::default();
        self.for_each_chunk(through_chunk, |_, groups| members.add_all(&groups));
        members
    }

    /// Visits each chunk's id and groups.
    pub fn for_each_chunk(self, through_chunk: i64, mut visit: impl FnMut(i64, GroupSet)) {
        let mut after = Some(0i64);
        while let Some(from) = after.take() {
            Sql::as_extension_owner().for_each(
                "SELECT id, groups FROM synapse_prune.ledger
                 WHERE id > $1 AND id <= $2 AND ($3 OR event_position IS NOT NULL) ORDER BY id LIMIT 1000",
                &[&from, &through_chunk, &self.offline],
                |(id, groups): (i64, Vec<u8>)| {
                    visit(id, GroupSet::from_bytes(&groups));
                    after = Some(id);
                },
            );
        }
    }

    pub fn size(self) -> i64 {
        Sql::as_extension_owner().one(
            "SELECT coalesce(sum(size), 0) FROM synapse_prune.ledger WHERE $1 OR event_position IS NOT NULL",
            &[&self.offline],
        )
    }

    /// Marks `dead`, which descend, and records them. Offline it only records them.
    pub fn add(self, synapse: &Synapse, dead: &[Dead]) {
        let sql = Sql::as_extension_owner();
        let event_position = (!self.offline).then(|| synapse.position_now()).flatten();
        for chunk in dead.chunks(CHUNK_GROUPS) {
            // Ids follow the clock, so that a cycle never takes a new chunk for one that it has audited.
            let (id, newest_lease): (i64, i64) = sql.one(
                "SELECT greatest(max(id) + 1, $1 * 1000), coalesce(max(lease_ms), 0)
                 FROM (SELECT id, lease_ms FROM synapse_prune.ledger ORDER BY id DESC LIMIT 1) newest",
                &[&Timestamp::now().unix_ms()],
            );
            let lease = lease_after(newest_lease);
            let marks = if self.offline { vec![None; chunk.len()] } else { mark(synapse, chunk, lease) };
            sql.execute(
                "INSERT INTO synapse_prune.ledger (id, groups, marks, size, lease_ms, event_position, cluster, while_off)
                 VALUES ($1, $2, $3, cardinality($3), $4, $5, $6, $7)",
                &[
                    &id,
                    &chunk.iter().map(|dead| dead.id).collect::<GroupSet>().to_bytes(),
                    &marks,
                    &lease,
                    &event_position,
                    &cluster(synapse),
                    &!settings::task_is_on(super::NAME),
                ],
            );
        }
        if !dead.is_empty() {
            stamp_at_commit();
        }
    }

    /// The last chunk up to which all may be swept now, and what must still wait.
    pub fn due(self, synapse: &Synapse) -> (Option<i64>, Option<Pending>) {
        let grace =
            if self.offline || !hooks::guard("grace") { Duration::ZERO } else { settings::STATE_GRACE.duration() };
        let (now, newest_event) =
            (Timestamp::now(), if hooks::guard("later_event") { synapse.newest_stored_position() } else { i64::MAX });
        let (through, groups, first, last, highest_position): (_, Option<i64>, Option<Timestamp>, Option<Timestamp>, Option<i64>) =
            Sql::as_extension_owner().one(
                "SELECT max(id) FILTER (WHERE due), sum(size) FILTER (WHERE NOT due), min(at) FILTER (WHERE NOT due),
                        max(at), max(event_position)
                 FROM (SELECT id, size, event_position, coalesce(marked_at, $2) AS at,
                              bool_and($3 OR coalesce(marked_at <= $4 AND event_position < $5, false)) OVER (ORDER BY id) AS due
                       FROM synapse_prune.ledger WHERE $1 OR event_position IS NOT NULL) chunk",
                &[&self.offline, &now, &grace.is_zero(), &(now - grace), &newest_event],
            );
        let pending = groups.map(|groups| Pending {
            groups,
            first_marked: first.unwrap_or(now),
            all_due: last.unwrap_or(now) + grace,
            lacks_later_event: highest_position >= Some(newest_event),
        });
        (through, pending)
    }

    /// The first chunk in this range of ids.
    pub fn first_chunk(self, from: i64, through: i64) -> Option<Chunk> {
        let (id, groups, marks, event_position, lease): (_, Vec<u8>, Vec<Option<i64>>, _, _) =
            Sql::as_extension_owner().optional(
                "SELECT id, groups, marks, event_position, lease_ms FROM synapse_prune.ledger
             WHERE id BETWEEN $1 AND $2 AND ($3 OR event_position IS NOT NULL) ORDER BY id LIMIT 1",
                &[&from, &through, &self.offline],
            )?;
        let ids = GroupSet::from_bytes(&groups).descending();
        assert_eq!(ids.len(), marks.len(), "chunk {id} of the ledger is damaged");
        Some(Chunk {
            id,
            entries: ids.into_iter().zip(marks).map(|(id, mark)| Entry { id, mark }).collect(),
            event_position,
            lease,
        })
    }
}

impl Chunk {
    /// Writes the chunk back without the groups in `gone`.
    pub fn drop_entries(&self, gone: &GroupSet) {
        let left: Vec<_> = self.entries.iter().filter(|entry| !gone.contains(entry.id)).collect();
        if left.is_empty() {
            Sql::as_extension_owner().execute("DELETE FROM synapse_prune.ledger WHERE id = $1", &[&self.id]);
        } else if left.len() < self.entries.len() {
            let groups: GroupSet = left.iter().map(|entry| entry.id).collect();
            let marks: Vec<_> = left.iter().map(|entry| entry.mark).collect();
            Sql::as_extension_owner().execute(
                "UPDATE synapse_prune.ledger SET groups = $2, marks = $3, size = cardinality($3) WHERE id = $1",
                &[&self.id, &groups.to_bytes(), &marks],
            );
        }
    }
}

/// Differs after `pg_upgrade`, and when the main store has moved: positions from before then mean nothing.
fn cluster(synapse: &Synapse) -> i64 {
    server::system_identifier() ^ i64::from(synapse.is_split())
}

/// The end of a lease that begins now, in Synapse's unit of time. Leases rise from chunk to chunk, so that if they
/// ever run out Synapse too removes children first.
pub fn lease_after(earlier_chunks_lease: i64) -> i64 {
    (Timestamp::now() + settings::STATE_GRACE.duration() + LEASE).unix_ms().max(earlier_chunks_lease + 1)
}

/// Gives each existing group a mark unless it has one, and returns the marks' numbers.
fn mark(synapse: &Synapse, dead: &[Dead], lease: i64) -> Vec<Option<i64>> {
    let lease = if hooks::guard("lease") { lease } else { 0 };
    let ids: Vec<_> = dead.iter().filter(|dead| dead.exists).map(|dead| dead.id).collect();
    let marks = synapse.state().mark(&ids, lease);
    dead.iter().map(|dead| marks.get(&dead.id).copied()).collect()
}

/// Takes back those marks of `entries` that are still ours.
pub fn release_marks(synapse: &Synapse, entries: &[Entry]) {
    if hooks::guard("release") {
        synapse.state().release(&marks_of(entries));
    }
}

pub fn marks_of(entries: &[Entry]) -> Vec<Mark> {
    entries.iter().filter_map(|entry| Some(Mark { group: entry.id, sequence_number: entry.mark? })).collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// Chunks that `pg_upgrade` has carried over, and those that an offline run has left unswept for a day.
    Stale,
    /// Also chunks that were marked while the task was on.
    SwitchedOff,
    All,
}

/// Gives up the newest chunk if it, or one before it, has to go: parents are released before their children.
/// Returns the number of groups.
pub fn release_newest(synapse: &Synapse, which: Release) -> Option<i64> {
    let id: Option<i64> = Sql::as_extension_owner().one(
        "SELECT CASE WHEN bool_or($1 OR $2 AND NOT while_off OR cluster <> $4) THEN max(id)
                     ELSE max(id) FILTER (WHERE marked_at < $3 AND event_position IS NULL) END
         FROM synapse_prune.ledger",
        &[&(which == Release::All), &(which == Release::SwitchedOff), &(Timestamp::now() - DAY), &cluster(synapse)],
    );
    let chunk = Ledger { offline: true }.first_chunk(id?, id?)?;
    release_marks(synapse, &chunk.entries);
    chunk.drop_entries(&chunk.entries.iter().map(|entry| entry.id).collect());
    Some(chunk.entries.len() as i64)
}

/// Starts the grace period of chunks that a prepared transaction has left without one.
pub fn stamp_strays() {
    if Sql::as_extension_owner().one("SELECT EXISTS (SELECT FROM synapse_prune.ledger WHERE marked_at IS NULL)", &[]) {
        stamp_at_commit();
    }
}

/// Synapse cannot see a mark before we commit, so the grace period starts only then.
fn stamp_at_commit() {
    fn stamp() {
        if server::extension().is_some() && !transaction::is_read_only() {
            Sql::as_extension_owner()
                .execute("UPDATE synapse_prune.ledger SET marked_at = clock_timestamp() WHERE marked_at IS NULL", &[]);
        }
    }
    if hooks::guard("stamp_at_commit") { transaction::before_commit(stamp) } else { stamp() }
}
