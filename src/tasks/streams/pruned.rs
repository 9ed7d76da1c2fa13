//! How far each stream has been pruned for each writer. A reader cannot tell a pruned row from a gap, but we can.

use std::collections::BTreeMap;

use crate::outcome::Outcome;
use crate::pg::Sql;
use crate::synapse::Synapse;
use crate::synapse::streams::{CACHE_TABLE, Rows, Stream, StreamTable};
use crate::tasks::common::bookmark::Bookmark;

/// Stands for the writers of rows that Synapse removed before we saw them.
pub(super) const ANY_WRITER: &str = "";
/// A sequence's first value is never a row's id.
const FIRST_ID: i64 = 2;

/// The highest ordinal removed, by writer.
pub(super) type PrunedUpTo = BTreeMap<String, i64>;

pub(super) fn record(table: &StreamTable, pruned_up_to: PrunedUpTo) {
    if pruned_up_to.is_empty() {
        return;
    }
    let (writers, ordinals): (Vec<_>, Vec<_>) = pruned_up_to.into_iter().unzip();
    Sql::as_extension_owner().execute(
        "INSERT INTO synapse_prune.stream_losses AS known SELECT $1, unnest($3), $2, unnest($4)
         ON CONFLICT (stream, writer, relation) DO UPDATE SET ordinal = excluded.ordinal
         WHERE known.ordinal < excluded.ordinal",
        &[&table.stream.name, &table.name, &writers, &ordinals],
    );
}

/// The highest ordinal on record as gone, of one writer or of any.
pub fn recorded(stream: &Stream, writer: Option<&str>) -> Option<i64> {
    Sql::as_extension_owner().one(
        "SELECT max(ordinal) FROM synapse_prune.stream_losses WHERE stream = $1 AND ($2 IS NULL OR writer IN ($2, $3))",
        &[&stream.name, &writer, &ANY_WRITER],
    )
}

/// As [`recorded`], but also with what Synapse has removed since our last run.
pub fn highest(synapse: &Synapse, stream: &Stream, writer: Option<&str>) -> Result<Option<i64>, Outcome> {
    let on_record = recorded(stream, writer);
    if stream.name == CACHE_TABLE.stream.name
        && let Some(rows) = Rows::open(synapse, CACHE_TABLE)?
        && let Some(last_value) = synapse.sequence_value(stream.sequence)
    {
        let bookmark = Bookmark::load(stream.name, CACHE_TABLE.name).unwrap_or_default();
        return Ok(on_record.max(by_synapse(&rows, &bookmark, last_value)?));
    }
    Ok(on_record)
}

/// How far Synapse's own job may have got in the cache table, judging by which of the rows that we left are gone.
pub(super) fn by_synapse(rows: &Rows, bookmark: &Bookmark, last_value: i64) -> Result<Option<i64>, Outcome> {
    let before_next = rows.first_after(bookmark.passed)?.map_or(last_value, |next| next.ordinal - 1);
    if before_next > bookmark.passed && before_next >= FIRST_ID {
        return Ok(Some(before_next));
    }
    let left = rows.at(&bookmark.carried)?;
    Ok(bookmark.carried.iter().copied().rfind(|&ordinal| left.iter().all(|row| row.ordinal != ordinal)))
}
