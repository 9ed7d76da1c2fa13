//! Reads and deletes the rows of one stream table, in ordinals.
//!
//! An index scan does not check its keys against the table, so a damaged index can hand back any row. Every id that
//! comes back is therefore compared with what was asked for.

use std::collections::HashSet;

use super::{Dating, StreamTable};
use crate::outcome::{Outcome, reasons};
use crate::pg::{Fields, hooks};
use crate::synapse::lookup::{Keys, Lookup};
use crate::synapse::{Synapse, Table};

const WRITER: &str = "coalesce(t.instance_name, 'master')";

#[derive(Clone, Debug)]
pub struct Row {
    pub ordinal: i64,
    pub writer: String,
    /// It was written by this time, in Unix milliseconds.
    pub time: Option<i64>,
}

/// Rows in order. The rows of one id are never split between two fetches.
#[derive(Default)]
pub struct Fetched {
    pub rows: Vec<Row>,
    pub is_last: bool,
}

pub struct Rows<'a> {
    pub table: Table,
    pub entry: &'static StreamTable,
    pub(super) synapse: &'a Synapse,
    pub(super) dating: Dating,
}

impl<'a> Rows<'a> {
    /// `None` if this release of Synapse lacks the table, or a column that we need.
    pub fn open(synapse: &'a Synapse, entry: &'static StreamTable) -> Result<Option<Self>, Outcome> {
        let Some(table) = synapse.table(entry.name) else { return Ok(None) };
        let (mut dating, keys) = entry.rule().map_or((Dating::Samples, &[][..]), |r| (r.dating, r.superseded_per));
        let mut needed = [&[entry.id, "instance_name"], keys].concat();
        if let Dating::Column(column) | Dating::EventAfter(column) = dating {
            needed.push(column);
        }
        if !needed.iter().all(|column| table.has_column(column)) {
            return Ok(None);
        }
        table.readable()?;
        table.require_index(&[entry.id])?;
        if !keys.is_empty() {
            table.require_index(keys)?;
        }
        if matches!(dating, Dating::Event | Dating::EventAfter(_))
            && !synapse.require("events").is_ok_and(|events| events.has_index(&["stream_ordering"]))
        {
            dating = Dating::Samples;
        }
        Ok(Some(Self { table, entry, synapse, dating }))
    }

    /// Fills in the names that differ between tables. `$range` takes the two [`Self::bounds`].
    pub(super) fn sql(&self, text: &str) -> String {
        let (order, onward) = if self.entry.stream.downward { ("DESC", "<=") } else { ("ASC", ">=") };
        let event = |condition: String| {
            format!(
                "(SELECT CASE WHEN e.{condition} THEN e.received_ts END FROM $schema.events e WHERE e.{condition}
                  ORDER BY e.stream_ordering {order} LIMIT 1)"
            )
        };
        let time = match self.dating {
            Dating::Column(column) => format!("t.{column}"),
            Dating::Event => event(format!("stream_ordering {onward} $id")),
            Dating::EventAfter(column) => event(format!("stream_ordering > t.{column}")),
            Dating::Samples => "NULL::bigint".into(),
        };
        text.replace("$time", &time)
            .replace("$range", "$id BETWEEN $1 AND $2")
            .replace("$table", &format!("$schema.{} t", self.entry.name))
            .replace("$id", &format!("t.{}", self.entry.id))
            .replace("$writer", WRITER)
            .replace("$order", order)
    }

    /// The lowest and highest id of the ordinals above `after`, up to `end`.
    pub(super) fn bounds(&self, after: i64, end: i64) -> (i64, i64) {
        if after >= end {
            return (1, 0);
        }
        let (first, last) = (self.entry.stream.id(after + 1), self.entry.stream.id(end));
        (first.min(last), first.max(last))
    }

    fn ids(&self, ordinals: &[i64]) -> Vec<i64> {
        ordinals.iter().map(|&ordinal| self.entry.stream.id(ordinal)).collect()
    }

    fn row(&self, (id, writer, time): (i64, String, Option<i64>)) -> Row {
        Row { ordinal: self.entry.stream.ordinal(id), writer, time }
    }

    fn check_index(&self, is_expected: bool) -> Result<(), Outcome> {
        if is_expected || !hooks::guard("stream_index") {
            return Ok(());
        }
        Err(reasons::damaged_index(&self.table.name, "it led to a row that was not asked for"))
    }

    pub fn first_after(&self, after: i64) -> Result<Option<Row>, Outcome> {
        let (low, high) = self.bounds(after, i64::MAX);
        let text = self.sql("SELECT $id::bigint, $writer, $time FROM $table WHERE $range ORDER BY $id $order LIMIT 1");
        let row = self.synapse.sql.optional(&text, &[&low, &high]).map(|row| self.row(row));
        self.check_index(row.as_ref().is_none_or(|row| row.ordinal > after))?;
        Ok(row)
    }

    /// `size` rows, and the rest of the last one's id.
    pub fn fetch(&self, after: i64, size: i64) -> Result<Fetched, Outcome> {
        let (low, high) = self.bounds(after, i64::MAX);
        let text = self.sql("SELECT $id::bigint FROM $table WHERE $range ORDER BY $id $order OFFSET $3 - 1 LIMIT 1");
        let end = self.synapse.sql.optional(&text, &[&low, &high, &size]).map(|id| self.entry.stream.ordinal(id));
        let range = after..=end.unwrap_or(i64::MAX);
        let (low, high) = self.bounds(after, *range.end());
        let text = self.sql("SELECT $id::bigint, $writer, $time FROM $table WHERE $range ORDER BY $id $order");
        let mut rows = Vec::new();
        self.synapse.sql.for_each(&text, &[&low, &high], |row| rows.push(self.row(row)));
        self.check_index(*range.end() > after && rows.is_sorted_by_key(|row| row.ordinal))?;
        self.check_index(rows.iter().all(|row| row.ordinal > after && range.contains(&row.ordinal)))?;
        Ok(Fetched { rows, is_last: end.is_none() })
    }

    /// The ordinal that has about `count` rows from `after` up to it, or `end` if there are fewer. Reads only the index.
    pub fn nth_after(&self, after: i64, end: i64, count: i64) -> i64 {
        let (low, high) = self.bounds(after, end);
        Lookup::new(self.synapse, &[self.entry.name])
            .nth_key(self.entry.name, self.entry.id, low, high, count)
            .unwrap_or(end)
    }

    /// The rows of these ordinals, which are in order.
    pub fn at(&self, ordinals: &[i64]) -> Result<Vec<Row>, Outcome> {
        if ordinals.is_empty() {
            return Ok(Vec::new());
        }
        self.run_on("SELECT $id::bigint, $writer, $time FROM $table WHERE $id = ANY($1) ORDER BY $id $order", ordinals)
    }

    /// Deletes the rows of these ordinals, which are in order. They come back with a time only if they store one.
    pub fn delete(&self, ordinals: &[i64]) -> Result<Vec<Row>, Outcome> {
        let time = if matches!(self.dating, Dating::Column(_)) { "$time" } else { "NULL::bigint" };
        self.run_on(&format!("DELETE FROM $table WHERE $id = ANY($1) RETURNING $id::bigint, $writer, {time}"), ordinals)
    }

    fn run_on(&self, text: &str, ordinals: &[i64]) -> Result<Vec<Row>, Outcome> {
        let mut rows = Vec::new();
        self.synapse.sql.for_each(&self.sql(text), &[&self.ids(ordinals)], |row| rows.push(self.row(row)));
        self.check_index(rows.iter().all(|row| ordinals.binary_search(&row.ordinal).is_ok()))?;
        Ok(rows)
    }

    /// Those of the ordinals whose every row has a later one with the same `keys`, in a stream that grows upward.
    pub fn superseded(&self, ordinals: &[i64], keys: &[&str]) -> HashSet<i64> {
        let same = keys.iter().map(|key| format!("t.{key} = g.{key}")).collect::<Vec<_>>().join(" AND ");
        let keys = keys.join(", ");
        // The FILTER checks the keys against the table itself, which naming ctid makes the scan read.
        let text = self.sql(&format!(
            "SELECT id::bigint
             FROM (SELECT ids, (SELECT max($id) FILTER (WHERE {same} AND t.ctid <> '(0,0)')
                                FROM $table WHERE {same}) AS newest
                   FROM (SELECT {keys}, array_agg($id) AS ids FROM $table WHERE $id = ANY($1) GROUP BY {keys}) g
                   OFFSET 0) k, unnest(ids) id
             GROUP BY id HAVING bool_and((id < newest) IS TRUE)"
        ));
        self.synapse.sql.rows(&text, &[&self.ids(ordinals)]).into_iter().collect()
    }

    /// The writers of the next `size` rows.
    pub fn next_writers(&self, after: i64, size: i64) -> Vec<String> {
        let (low, high) = self.bounds(after, i64::MAX);
        let text = self.sql(
            "SELECT DISTINCT writer
             FROM (SELECT $id AS id, $writer AS writer FROM $table WHERE $range ORDER BY $id $order LIMIT $3) next
             WHERE id BETWEEN $1 AND $2",
        );
        self.synapse.sql.rows(&text, &[&low, &high, &size])
    }

    /// Whether the last few rows up to `end` were all written by `cutoff`.
    pub fn last_rows_are_old(&self, after: i64, end: i64, cutoff: i64) -> bool {
        let (low, high) = self.bounds(after, end);
        let text = self.sql(
            "SELECT bool_and((time <= $3) IS TRUE) IS TRUE
             FROM (SELECT $time AS time FROM $table WHERE $range ORDER BY $id DESC LIMIT 16) last",
        );
        self.synapse.sql.one(&text, &[&low, &high, &cutoff])
    }

    pub fn last_of(&self, writer: &str, after: i64, end: i64) -> Option<i64> {
        let (low, high) = self.bounds(after, end);
        let text = "SELECT $id::bigint FROM $table WHERE $range AND t.instance_name = $3 ORDER BY $id DESC LIMIT 1";
        self.synapse.sql.optional(&self.sql(text), &[&low, &high, &writer])
    }

    /// Deletes, or only counts, a whole range in one pass. `None` at a row that is outside the range, or not written
    /// by `cutoff`: the caller must then roll back.
    pub fn delete_range(&self, after: i64, end: i64, cutoff: i64, only_count: bool) -> Option<i64> {
        let Dating::Column(time) = self.dating else { return None };
        let lookup = Lookup::new(self.synapse, &[self.entry.name]);
        let (low, high) = self.bounds(after, end);
        let checks_time = hooks::guard("range_delete_check");
        let (table, columns, keys) = (self.entry.name, [self.entry.id, time], Keys::Between(low, high));
        let mut count = 0;
        let mut is_expected = |_, row: Fields| {
            count += 1;
            !checks_time || row.get::<Option<i64>>(1).is_some_and(|time| time <= cutoff)
        };
        if only_count {
            lookup.rows(table, &columns, keys, &mut is_expected).then_some(count)
        } else {
            lookup.delete(table, &columns, keys, is_expected).ok()
        }
    }
}
