//! What the schema holds, for the reports: its tables, and each room's share of them. Nothing here decides a removal.

use super::groups::{EDGES, GROUPS, REFERENCES, ROWS, STATE_TABLES};
use super::{Store, Synapse, Table};
use crate::outcome::Outcome;
use crate::pg::{Oid, Row, Sql, Timestamp, activity, server};

pub const EVENTS: &str = "events";
/// The most pages of a table that a sample reads.
pub const SAMPLED_PAGES: f64 = 10_000.0;

pub struct RoomSample {
    pub room: Option<String>,
    pub rows: i64,
    pub bytes: i64,
}

/// A table or materialized view of this database.
pub struct Relation {
    pub oid: Oid,
    /// Schema-qualified unless it is in Synapse's schema.
    pub name: String,
    pub is_in_schema: bool,
    /// It is a table with the access method `heap`.
    pub is_heap: bool,
    pub is_unlogged: bool,
}

pub struct InvalidIndex {
    /// With its schema, and quoted, as is the table.
    pub name: String,
    pub table: String,
    /// It was left by a `REINDEX CONCURRENTLY`, beside the index that is in use.
    pub is_leftover: bool,
}

/// The tables that have no `room_id` or leave it empty, each with the table that its rows belong to.
pub const DEPENDENT_TABLES: [(&str, &str); 6] = [
    (EDGES, GROUPS),
    (REFERENCES, EVENTS),
    ("event_edges", EVENTS),
    ("event_relations", EVENTS),
    ("event_auth_chains", "state_events"),
    ("event_auth_chain_links", "state_events"),
];

/// What `prune_rooms()` says of a room beyond its size.
#[derive(Default)]
pub struct RoomFacts {
    pub oldest_event: Option<Timestamp>,
    pub members: i64,
    pub servers: i64,
}

impl Synapse {
    pub fn state_table_oids(&self) -> Vec<Oid> {
        STATE_TABLES.iter().filter_map(|name| self.table(name)).map(|table| table.oid).collect()
    }

    /// All but system and temporary relations.
    pub fn relations(&self) -> Vec<Relation> {
        let rows = Sql::as_extension_owner().planned_freely().rows(
            "SELECT oid, CASE WHEN relnamespace = $1 THEN relname::text ELSE oid::regclass::text END, relnamespace = $1,
                    relkind = 'r' AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap'), relpersistence = 'u'
             FROM pg_class WHERE relkind IN ('r', 'm') AND relpersistence <> 't' AND oid >= 16384 ORDER BY 2",
            &[&self.namespace],
        );
        let relation = |(oid, name, is_in_schema, is_heap, is_unlogged)| Relation {
            oid,
            name,
            is_in_schema,
            is_heap,
            is_unlogged,
        };
        rows.into_iter().map(relation).collect()
    }

    /// Of the tables and their TOAST tables, unless an index of the table is being built right now.
    pub fn invalid_indexes(&self) -> Vec<InvalidIndex> {
        let rows = activity::sql().planned_freely().rows(
            "SELECT i.oid::regclass::text, t.oid::regclass::text, i.relname ~ '_cc(new|old)[0-9]*$'
             FROM pg_class t JOIN pg_index ON indrelid IN (t.oid, t.reltoastrelid) JOIN pg_class i ON i.oid = indexrelid
             WHERE NOT indisvalid AND t.relnamespace = $1 AND i.relkind = 'i'
               AND NOT EXISTS (SELECT FROM pg_stat_progress_create_index
                               WHERE datid = $2 AND relid IN (t.oid, t.reltoastrelid))
             ORDER BY 2, 1",
            &[&self.namespace, &server::database()],
        );
        rows.into_iter().map(|(name, table, is_leftover)| InvalidIndex { name, table, is_leftover }).collect()
    }

    /// Reads a fraction of the table's pages; a larger fraction includes a smaller. Nothing is detoasted.
    pub fn sample_rooms(&self, table: &Table, fraction: f64) -> Vec<RoomSample> {
        let (name, width) = (&table.name, table.row_width());
        let rows = self.sql.planned_freely().rows(
            &format!(
                "SELECT room_id::text, count(*), sum({width})::bigint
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
            let database = self.database_of(store)?;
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
        self.sql_by_room("room_stats_state")?.optional(text, &[&room]).flatten()
    }

    /// The room that has this alias on this homeserver or, failing that, a few that have it as canonical alias. Any
    /// room can claim that. Case matters only where it tells two aliases apart.
    pub fn rooms_with_alias(&self, alias: &str) -> Vec<String> {
        let sources = [("room_aliases", "room_alias"), ("room_stats_state", "canonical_alias")];
        let find = |(table, column): (&str, &str), wrap: &str| {
            let text = format!(
                "SELECT DISTINCT room_id FROM $schema.{table} WHERE {wrap}({column}) = {wrap}($1) ORDER BY 1 LIMIT 5"
            );
            Some(self.main_sql(table, &[])?.planned_freely().rows(&text, &[&alias])).filter(|rooms| !rooms.is_empty())
        };
        ["", "lower"]
            .into_iter()
            .find_map(|wrap| sources.into_iter().find_map(|source| find(source, wrap)))
            .unwrap_or_default()
    }

    /// `None` if Synapse knows no such room, or if that is not cheap to tell.
    pub fn has_joined_local_user(&self, room: &str) -> Option<bool> {
        let text = "SELECT EXISTS (SELECT FROM $schema.local_current_membership
                                   WHERE room_id = $1 AND membership = 'join')
                    FROM $schema.rooms WHERE room_id = $1";
        self.sql_by_room("rooms").and(self.sql_by_room("local_current_membership"))?.optional(text, &[&room])
    }

    /// The oldest event is that of the timeline, by its sender's clock. Members and servers are those that are joined.
    pub fn room_facts(&self, room: &str) -> Option<RoomFacts> {
        let (oldest, members, servers): (Option<i64>, _, _) =
            self.sql_by_room("current_state_events").and(self.sql_by_room(EVENTS))?.one(
                "SELECT (SELECT origin_server_ts FROM $schema.events WHERE room_id = $1 AND NOT outlier
                         ORDER BY topological_ordering LIMIT 1),
                        count(*), count(DISTINCT substr(state_key, strpos(state_key, ':')))
                 FROM $schema.current_state_events
                 WHERE room_id = $1 AND type = 'm.room.member' AND membership = 'join'",
                &[&room],
            );
        Some(RoomFacts { oldest_event: oldest.map(Timestamp::from_unix_ms), members, servers })
    }

    fn sql_by_room(&self, name: &str) -> Option<&Sql> {
        self.main_sql(name, &["room_id"])
    }

    /// `None` unless this table of the main store is readable and has an index on these columns.
    pub(super) fn main_sql(&self, name: &str, indexed: &[&str]) -> Option<&Sql> {
        let main = self.database_of(Store::Main).ok()?;
        let table = main.require(name).ok().filter(|table| indexed.is_empty() || table.has_index(indexed))?;
        main.sql.one::<bool>("SELECT has_table_privilege($1, 'SELECT')", &[&table.oid]).then_some(&main.sql)
    }

    /// How many local users are joined, invited or knocking, and how many have any membership.
    pub fn count_local_members(&self, room: &str) -> Option<(i64, i64)> {
        let text = "SELECT count(*) FILTER (WHERE membership NOT IN ('leave', 'ban')), count(*)
                    FROM $schema.local_current_membership WHERE room_id = $1";
        Some(self.sql_by_room("local_current_membership")?.one(text, &[&room]))
    }
}
