//! What the schema holds, for the reports: its tables, and each room's share of them. Nothing here decides a removal.

use super::groups::{EDGES, GROUPS, REFERENCES, ROWS, STATE_TABLES};
use super::{Store, Synapse, Table};
use crate::outcome::Outcome;
use crate::pg::{Oid, Row, Sql, quote_identifier};

pub const EVENTS: &str = "events";
/// The most pages of a table that a sample reads.
pub const SAMPLED_PAGES: f64 = 10_000.0;
/// A tuple's header and its line pointer.
const ROW_OVERHEAD: i32 = 28;

/// One room's rows in a sample of a table.
pub struct RoomSample {
    pub room: Option<String>,
    pub rows: i64,
    pub bytes: i64,
}

/// The table without a column for the room whose rows go with those of this one.
pub fn dependent_table(table: &str) -> Option<&'static str> {
    match table {
        GROUPS => Some(EDGES),
        EVENTS => Some(REFERENCES),
        _ => None,
    }
}

impl Synapse {
    pub fn state_table_oids(&self) -> Vec<Oid> {
        STATE_TABLES.iter().filter_map(|name| self.table(name)).map(|table| table.oid).collect()
    }

    /// The first `limit` by name.
    pub fn invalid_indexes(&self, limit: i64) -> Vec<String> {
        Sql::as_extension_owner().rows(
            "SELECT indexrelid::regclass::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid
             WHERE NOT indisvalid AND c.relnamespace = $1 ORDER BY 1 LIMIT $2",
            &[&self.namespace, &limit],
        )
    }

    /// The table, if it is readable and its rows name their room.
    pub fn table_with_rooms(&self, name: &str) -> Option<Table> {
        self.require(name).ok().filter(|table| table.has_column("room_id"))
    }

    /// Reads a fraction of the table's pages; a larger fraction includes a smaller. Long values are not fetched.
    pub fn sample_rooms(&self, table: &Table, fraction: f64) -> Vec<RoomSample> {
        let width = |column: &String| format!(" + coalesce(pg_column_size({}), 0)", quote_identifier(column));
        let (name, widths) = (&table.name, table.columns().iter().map(width).collect::<String>());
        let rows = self.sql.planned_freely().rows(
            &format!(
                "SELECT room_id::text, count(*), sum({ROW_OVERHEAD}{widths})::bigint
                 FROM {name} TABLESAMPLE SYSTEM ($1) REPEATABLE (0) GROUP BY 1"
            ),
            &[&(fraction * 100.0)],
        );
        rows.into_iter().map(|(room, rows, bytes)| RoomSample { room, rows, bytes }).collect()
    }

    /// These columns of up to `count` rows from all over the table, in no order.
    pub(super) fn sample<R: Row>(&self, table: &str, columns: &str, count: i64) -> Vec<R> {
        let blocks = self.table(table).map_or(0, |table| table.blocks());
        let percent = (100.0 * 4.0 * count as f64 / blocks as f64).min(100.0);
        let text = format!(
            "SELECT {columns} FROM $schema.{table} TABLESAMPLE SYSTEM ($1) REPEATABLE (0) ORDER BY hashtid(ctid) LIMIT $2"
        );
        self.sql.planned_freely().rows(&text, &[&percent, &count])
    }

    /// Whether the room has neither a row in `rooms` nor a state group.
    pub fn is_room_gone(&self, room: &str) -> Result<bool, Outcome> {
        for (store, table) in [(Store::State, GROUPS), (Store::Main, "rooms")] {
            let database = self.home_of(store)?;
            let query = format!("SELECT EXISTS (SELECT FROM $schema.{table} WHERE room_id = $1)");
            if !database.is_elsewhere(store) && database.require(table).map(|_| database.sql.one(&query, &[&room]))? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether Synapse knows the room, or it has left state behind. No index leads to the rows of groups that are gone,
    /// so those are looked for in a sample, which includes the one that the reports take.
    pub fn has_room(&self, room: &str) -> Result<bool, Outcome> {
        if !self.is_room_gone(room)? {
            return Ok(true);
        }
        if self.is_elsewhere(Store::State) {
            return Ok(false);
        }
        let rows = self.require(ROWS)?;
        let fraction = (SAMPLED_PAGES / rows.blocks().max(1) as f64).min(1.0);
        Ok(self.sql.planned_freely().one(
            "SELECT EXISTS (SELECT FROM $schema.state_groups_state TABLESAMPLE SYSTEM ($1) REPEATABLE (0)
                            WHERE room_id = $2)",
            &[&(fraction * 100.0), &room],
        ))
    }

    /// The room's name or, failing that, its alias.
    pub fn room_name(&self, room: &str) -> Option<String> {
        let text =
            "SELECT coalesce(nullif(name, ''), canonical_alias) FROM $schema.room_stats_state WHERE room_id = $1";
        self.by_room("room_stats_state")?.optional(text, &[&room]).flatten()
    }

    /// `None` if that is not cheap to tell.
    pub fn has_joined_local_user(&self, room: &str) -> Option<bool> {
        let text = "SELECT EXISTS (SELECT FROM $schema.local_current_membership
                                   WHERE room_id = $1 AND membership = 'join')";
        Some(self.by_room("local_current_membership")?.one(text, &[&room]))
    }

    /// For this table of the main store, if it may be read and has an index on the room.
    fn by_room(&self, name: &str) -> Option<&Sql> {
        let main = self.home_of(Store::Main).ok()?;
        let table = main.require(name).ok().filter(|table| table.has_index(&["room_id"]))?;
        main.sql.one::<bool>("SELECT has_table_privilege($1, 'SELECT')", &[&table.oid]).then_some(&main.sql)
    }
}
