//! Our record of the groups found dead, each of which has a mark and a pin in Synapse's tables.
//!
//! A row of the ledger is a chunk of groups that were marked together. Children are marked no later than their
//! parents, so chunks in order, and ids downwards within each, put children first.

use std::time::Duration;

use super::find::DeadGroup;
use super::graph::GroupSet;
use crate::pg::{DAY, Sql, Timestamp, hooks, server, transaction};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::state_store::ascending;

const CHUNK_GROUPS: usize = 2000;

#[derive(Clone, Copy)]
pub struct Entry {
    pub id: i64,
    /// The `sequence_number` of its mark, which Synapse changes when it starts to use the group again.
    pub mark: Option<i64>,
}

pub struct Chunk {
    pub id: i64,
    /// Highest first.
    pub entries: Vec<Entry>,
    /// An event must be stored past this position before the chunk is due. Offline chunks have none, and no marks.
    pub event_position: Option<i64>,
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
    pub lacks_handshake: bool,
}

impl Ledger {
    pub fn group_ids(self, through_chunk: i64) -> GroupSet {
        let mut ids = GroupSet::default();
        let mut after = Some(0i64);
        while let Some(from) = after.take() {
            Sql::as_extension_owner().for_each(
                "SELECT id, groups FROM synapse_prune.ledger
                 WHERE id > $1 AND id <= $2 AND ($3 OR event_position IS NOT NULL) ORDER BY id LIMIT 1000",
                &[&from, &through_chunk, &self.offline],
                |(id, groups): (i64, Vec<u8>)| {
                    ids.add_all(&GroupSet::from_bytes(&groups));
                    after = Some(id);
                },
            );
        }
        ids
    }

    pub fn size(self) -> i64 {
        Sql::as_extension_owner().one(
            "SELECT coalesce(sum(size), 0) FROM synapse_prune.ledger WHERE $1 OR event_position IS NOT NULL",
            &[&self.offline],
        )
    }

    /// Marks and records `dead`, which is sorted highest first. Offline it only records them. Returns the groups
    /// recorded: all but those that Synapse is working on.
    pub fn add(self, synapse: &Synapse, dead: &[DeadGroup]) -> GroupSet {
        let (sql, state, mut added) = (Sql::as_extension_owner(), synapse.state(), GroupSet::default());
        let event_position = (!self.offline).then(|| synapse.position_now()).flatten();
        let handshakes = state.handshakes().unwrap_or(0);
        for chunk in dead.chunks(CHUNK_GROUPS) {
            let entries = self.mark(synapse, chunk);
            if entries.is_empty() {
                continue;
            }
            let groups: GroupSet = entries.iter().map(|entry| entry.id).collect();
            // Ids come from the clock, so that a cycle never mistakes a new chunk for one that it has audited.
            sql.execute(
                "INSERT INTO synapse_prune.ledger
                     (id, groups, marks, size, event_position, cluster, while_off, handshakes, pins_have_dates)
                 SELECT greatest(max(id) + 1, $1 * 1000), $2, $3, cardinality($3), $4, $5, $6, $7, $8
                 FROM synapse_prune.ledger",
                &[
                    &Timestamp::now().unix_ms(),
                    &groups.to_bytes(),
                    &entries.iter().map(|entry| entry.mark).collect::<Vec<_>>(),
                    &event_position,
                    &cluster_id(synapse),
                    &!settings::task_is_on(super::NAME),
                    &handshakes,
                    &state.pins_have_dates(),
                ],
            );
            added.add_all(&groups);
        }
        if added.len() > 0 {
            start_grace_periods_at_commit();
        }
        added
    }

    fn mark(self, synapse: &Synapse, dead: &[DeadGroup]) -> Vec<Entry> {
        let needs_mark = |dead: &DeadGroup| dead.exists && !self.offline;
        let ids: Vec<_> = dead.iter().filter(|dead| needs_mark(dead)).map(|dead| dead.id).collect();
        let marks = if ids.is_empty() { Default::default() } else { synapse.state().mark(&ids) };
        let recorded = dead.iter().filter(|dead| !needs_mark(dead) || marks.contains_key(&dead.id));
        recorded.map(|dead| Entry { id: dead.id, mark: marks.get(&dead.id).copied() }).collect()
    }

    /// The last chunk up to which all may be swept now, and what must still wait.
    ///
    /// After the grace period, a chunk also waits for proof that a Synapse with the handshake has run since the
    /// marking. A Synapse without it can then only have started later, with empty caches, and cannot reach a dead
    /// group. If the count of handshakes has fallen, it was reset, so any count above zero is such proof.
    pub fn due(self, synapse: &Synapse) -> (Option<i64>, Option<Pending>) {
        let grace =
            if self.offline || !hooks::guard("grace") { Duration::ZERO } else { settings::STATE_GRACE.duration() };
        let (now, newest_event) =
            (Timestamp::now(), if hooks::guard("later_event") { synapse.newest_stored_position() } else { i64::MAX });
        let handshakes = synapse.state().handshakes().filter(|_| hooks::guard("later_handshake"));
        let (through, groups, first, last, lacks_later_event, lacks_handshake): (_, Option<i64>, Option<Timestamp>, Option<Timestamp>, _, _) =
            Sql::as_extension_owner().one(
                "SELECT max(id) FILTER (WHERE due), sum(size) FILTER (WHERE NOT due), min(at) FILTER (WHERE NOT due), max(at),
                        bool_or(event_position >= $5) IS TRUE, bool_or(NOT has_handshake) IS TRUE
                 FROM (SELECT id, size, event_position, has_handshake, coalesce(marked_at, $2) AS at,
                              bool_and($3 OR coalesce(marked_at <= $4 AND event_position < $5 AND has_handshake, false))
                                  OVER (ORDER BY id) AS due
                       FROM synapse_prune.ledger, coalesce($6 IS NULL OR $6 NOT IN (0, handshakes), false) has_handshake
                       WHERE $1 OR event_position IS NOT NULL) chunk",
                &[&self.offline, &now, &grace.is_zero(), &(now - grace), &newest_event, &handshakes],
            );
        let pending = groups.map(|groups| Pending {
            groups,
            first_marked: first.unwrap_or(now),
            all_due: last.unwrap_or(now) + grace,
            lacks_later_event,
            lacks_handshake,
        });
        (through, pending)
    }

    pub fn first_chunk(self, from: i64, through: i64) -> Option<Chunk> {
        let (id, groups, marks, event_position): (_, Vec<u8>, Vec<Option<i64>>, _) = Sql::as_extension_owner()
            .optional(
                "SELECT id, groups, marks, event_position FROM synapse_prune.ledger
             WHERE id BETWEEN $1 AND $2 AND ($3 OR event_position IS NOT NULL) ORDER BY id LIMIT 1",
                &[&from, &through, &self.offline],
            )?;
        let ids = GroupSet::from_bytes(&groups).descending();
        assert_eq!(ids.len(), marks.len(), "chunk {id} of the ledger is damaged");
        Some(Chunk {
            id,
            entries: ids.into_iter().zip(marks).map(|(id, mark)| Entry { id, mark }).collect(),
            event_position,
        })
    }
}

impl Chunk {
    fn ascending_ids(&self) -> Vec<i64> {
        ascending(self.entries.iter().map(|entry| entry.id))
    }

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

/// Changes after `pg_upgrade`, and when the main store has moved. Event positions from before then are invalid.
fn cluster_id(synapse: &Synapse) -> i64 {
    server::system_identifier() ^ i64::from(synapse.is_split())
}

/// Pins the groups of the first chunk that an earlier release has marked, or whose pins got a date in Synapse's upgrade
/// to schema 94, so that Synapse would delete them after a week. Returns the number of groups.
pub fn pin_next(synapse: &Synapse) -> Option<i64> {
    let (sql, state) = (Sql::as_extension_owner(), synapse.state());
    let id = sql.optional(
        "SELECT id FROM synapse_prune.ledger
         WHERE event_position IS NOT NULL AND pins_have_dates IS DISTINCT FROM $1 ORDER BY id LIMIT 1",
        &[&state.pins_have_dates()],
    );
    let chunk = Ledger { offline: false }.first_chunk(id.filter(|_| hooks::guard("pin_again"))?, id?)?;
    state.pin(&chunk.ascending_ids());
    sql.execute(
        "UPDATE synapse_prune.ledger SET pins_have_dates = $2, handshakes = coalesce(handshakes, $3) WHERE id = $1",
        &[&chunk.id, &state.pins_have_dates(), &state.handshakes().unwrap_or(0)],
    );
    Some(chunk.entries.len() as i64)
}

/// Releases some of the pins that a dump or `DROP EXTENSION` has left without a ledger, from the group `next` on.
/// Returns their number. Nothing is marked until they are all gone, so a ledger with marks records every pin.
pub fn release_unrecorded(synapse: &Synapse, next: &mut i64) -> Option<i64> {
    let has_marks = "SELECT EXISTS (SELECT FROM synapse_prune.ledger WHERE event_position IS NOT NULL)";
    if Sql::as_extension_owner().one(has_marks, &[]) || !hooks::guard("release") {
        return None;
    }
    let pinned = synapse.state().pinned_from(*next, CHUNK_GROUPS);
    *next = pinned.last()?.saturating_add(1);
    synapse.state().release(&pinned);
    Some(pinned.len() as i64)
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Release {
    /// Chunks that `pg_upgrade` has carried over, and those that an offline run has left unswept for a day.
    Stale,
    /// Also chunks that were marked while the task was on.
    SwitchedOff,
    All,
}

/// Releases the newest chunk if `which` covers it or an earlier one: parents are released before their children.
/// Returns the number of groups.
pub fn release_newest(synapse: &Synapse, which: Release) -> Option<i64> {
    let id: Option<i64> = Sql::as_extension_owner().one(
        "SELECT CASE WHEN bool_or($1 OR $2 AND NOT while_off OR cluster <> $4) THEN max(id)
                     ELSE max(id) FILTER (WHERE marked_at < $3 AND event_position IS NULL) END
         FROM synapse_prune.ledger",
        &[&(which == Release::All), &(which == Release::SwitchedOff), &(Timestamp::now() - DAY), &cluster_id(synapse)],
    );
    let chunk = Ledger { offline: true }.first_chunk(id?, id?)?;
    if chunk.event_position.is_some() {
        synapse.state().release(&chunk.ascending_ids());
    }
    chunk.drop_entries(&chunk.entries.iter().map(|entry| entry.id).collect());
    Some(chunk.entries.len() as i64)
}

/// Starts the grace period of chunks that a prepared transaction has left without one.
pub fn start_missing_grace_periods() {
    if Sql::as_extension_owner().one("SELECT EXISTS (SELECT FROM synapse_prune.ledger WHERE marked_at IS NULL)", &[]) {
        start_grace_periods_at_commit();
    }
}

/// Synapse cannot see a mark before we commit, so the grace period starts only then.
fn start_grace_periods_at_commit() {
    fn set_marked_at() {
        if server::extension().is_some() && !transaction::is_read_only() {
            Sql::as_extension_owner()
                .execute("UPDATE synapse_prune.ledger SET marked_at = clock_timestamp() WHERE marked_at IS NULL", &[]);
        }
    }
    if hooks::guard("stamp_at_commit") { transaction::before_commit(set_marked_at) } else { set_marked_at() }
}
