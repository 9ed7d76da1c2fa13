//! Which room is next, and how far each has got.

use super::plan::Reader;
use super::{adds_bases, max_hops};
use crate::pg::{Sql, hooks};

/// Before any id.
pub const START: i64 = -1;
/// A room is due after a snapshot, or this many new groups: half the deltas that fit on a head after compression.
pub const ENOUGH_GROUPS: usize = 24;
/// Its row in `state_groups`, its edge, and one state row.
const MIN_ROWS_PER_GROUP: i64 = 3;
/// By default, no table is shrunk to save less than this.
const MIN_PERCENT: i64 = 10;
const QUEUED_AT_ONCE: i64 = 50_000;

/// A row of `synapse_prune.compress_rooms`. `gain` estimates the rows in the room's new snapshots.
#[derive(Clone, Default, PartialEq)]
pub struct Room {
    pub id: String,
    pub done_through: i64,
    pub done_groups: i64,
    pub recent: Vec<i64>,
    pub new_groups: i64,
    pub gain: i64,
    pub is_queued: bool,
    pub problem: Option<String>,
    /// The survey has seen a chain of more than `max_hops`.
    pub had_long_chain: bool,
}

impl Room {
    /// Progress made under other settings does not count.
    pub fn load(id: &str) -> Self {
        let row = Sql::as_extension_owner().optional(
            "SELECT done_through, done_groups, recent, new_groups, gain, is_queued, problem, had_long_chain
             FROM synapse_prune.compress_rooms
             WHERE room_id = $1
               AND EXISTS (SELECT FROM synapse_prune.compress_survey WHERE max_hops = $2 AND backfill = $3)",
            &[&id, &(max_hops() as i64), &adds_bases()],
        );
        let id = id.to_owned();
        match row {
            Some((done_through, done_groups, recent, new_groups, gain, is_queued, problem, had_long_chain)) => {
                Self { id, done_through, done_groups, recent, new_groups, gain, is_queued, problem, had_long_chain }
            }
            None => Self { id, done_through: START, ..Self::default() },
        }
    }

    /// Whether the snapshots are so small a share of the room's rows that reading it is not worthwhile, and no chain
    /// needs shortening. The room keeps its counts, so it is considered again as its state grows.
    pub fn has_little_to_gain(&self) -> bool {
        let least_rows = self.new_groups * MIN_ROWS_PER_GROUP;
        self.done_groups == 0
            && (1..least_rows * MIN_PERCENT / 100).contains(&self.gain)
            && !self.had_long_chain
            && hooks::guard("little_to_gain")
    }

    /// A reader that starts at the room's stored position.
    pub fn reader(&self) -> Reader {
        Reader::new(self.done_through, self.recent.clone(), !adds_bases())
    }

    pub fn save(&self) {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.compress_rooms VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
             ON CONFLICT (room_id) DO UPDATE
             SET (done_through, done_groups, recent, new_groups, gain, is_queued, problem)
               = ($2, $3, $4, $5, $6, $7, $8)",
            &[
                &self.id,
                &self.done_through,
                &self.done_groups,
                &self.recent,
                &self.new_groups,
                &self.gain,
                &self.is_queued,
                &self.problem,
            ],
        );
    }
}

/// The queued rooms with the highest gain, highest last. While an old transaction is open, each scan of the queue
/// passes the dead entries of all rooms that have left it, so many rooms are fetched at once.
pub fn best(except: Vec<String>) -> Vec<String> {
    let mut rooms = Sql::as_extension_owner().rows(
        "SELECT room_id FROM synapse_prune.compress_rooms
         WHERE is_queued AND room_id <> ALL ($1) ORDER BY gain DESC LIMIT $2",
        &[&except, &QUEUED_AT_ONCE],
    );
    rooms.reverse();
    rooms
}

/// The gain and the new groups of all queued rooms.
pub fn backlog() -> (i64, i64) {
    Sql::as_extension_owner().one(
        "SELECT coalesce(sum(gain), 0)::bigint, coalesce(sum(new_groups), 0)::bigint
         FROM synapse_prune.compress_rooms WHERE is_queued",
        &[],
    )
}

/// How many rooms were left alone, with one of them and the reason.
pub fn problems() -> Option<(i64, String, String)> {
    Sql::as_extension_owner().planned_freely().optional(
        "SELECT count(*) OVER (), room_id, problem FROM synapse_prune.compress_rooms
         WHERE problem IS NOT NULL ORDER BY room_id LIMIT 1",
        &[],
    )
}

/// `None` if there has been no survey under these settings.
pub fn surveyed_through() -> Option<i64> {
    Sql::as_extension_owner().optional(
        "SELECT surveyed_through FROM synapse_prune.compress_survey WHERE max_hops = $1 AND backfill = $2",
        &[&(max_hops() as i64), &adds_bases()],
    )
}

/// Forgets all progress. Returns the new [`surveyed_through`].
pub fn start_again() -> i64 {
    let sql = Sql::as_extension_owner().planned_freely();
    sql.execute("DELETE FROM synapse_prune.compress_rooms", &[]);
    sql.execute("DELETE FROM synapse_prune.compress_candidates", &[]);
    sql.execute("DELETE FROM synapse_prune.compress_watched", &[]);
    sql.execute("DELETE FROM synapse_prune.compress_survey", &[]);
    sql.execute(
        "INSERT INTO synapse_prune.compress_survey (max_hops, backfill, surveyed_through) VALUES ($1, $2, $3)",
        &[&(max_hops() as i64), &adds_bases(), &START],
    );
    START
}

/// Forgets the progress in these rooms, and queues them.
pub fn start_rooms_again(rooms: Vec<String>) {
    Sql::as_extension_owner().execute(
        "UPDATE synapse_prune.compress_rooms
         SET done_through = $2, recent = '{}', new_groups = new_groups + done_groups, done_groups = 0, gain = 0,
             is_queued = true
         WHERE room_id = ANY ($1)",
        &[&rooms, &START],
    );
}
