//! The groups that may get a base. Each window of a room records its candidates, and the visit ends by taking them
//! smallest first, so that most new bases build on existing ones.

use super::plan::Candidate;
use crate::pg::Sql;

const TAKEN_AT_ONCE: i64 = 1000;

/// Candidates that saved nothing before are tried again with the new ones.
pub fn add_candidates(room: &str, candidates: &[Candidate]) {
    if candidates.is_empty() {
        return;
    }
    let (ids, sizes): (Vec<_>, Vec<_>) = candidates.iter().map(|new| (new.id, new.size as i64)).unzip();
    let sql = Sql::as_extension_owner();
    sql.execute(
        "INSERT INTO synapse_prune.compress_candidates SELECT $1, unnest($2), unnest($3) ON CONFLICT DO NOTHING",
        &[&room, &sizes, &ids],
    );
    sql.execute(
        "UPDATE synapse_prune.compress_candidates SET is_tried = false WHERE room_id = $1 AND is_tried",
        &[&room],
    );
}

/// The smallest that are still to be tried.
pub fn next(room: &str) -> Vec<Candidate> {
    let rows: Vec<(i64, i64)> = Sql::as_extension_owner().rows(
        "SELECT state_group, size FROM synapse_prune.compress_candidates
         WHERE room_id = $1 AND NOT is_tried ORDER BY size, state_group LIMIT $2",
        &[&room, &TAKEN_AT_ONCE],
    );
    rows.into_iter().map(|(id, size)| Candidate { id, size: size as usize }).collect()
}

/// Deletes the candidates that have been tried, except those in `kept`, which wait for more history to be backfilled.
pub fn finish(room: &str, tried: &[Candidate], kept: Vec<i64>) {
    let (ids, sizes): (Vec<_>, Vec<_>) = tried.iter().map(|tried| (tried.id, tried.size as i64)).unzip();
    let sql = Sql::as_extension_owner();
    sql.execute(
        "DELETE FROM synapse_prune.compress_candidates
         WHERE room_id = $1 AND size = ANY ($2) AND state_group = ANY ($3) AND state_group <> ALL ($4)",
        &[&room, &sizes, &ids, &kept],
    );
    sql.execute(
        "UPDATE synapse_prune.compress_candidates SET is_tried = true
         WHERE room_id = $1 AND size = ANY ($2) AND state_group = ANY ($3)",
        &[&room, &sizes, &kept],
    );
}
