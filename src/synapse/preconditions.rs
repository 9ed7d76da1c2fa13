//! Whether this database's state tables are safe to change.

use super::groups::{MARKS, PERSISTING};
use super::state_store::ascending;
use super::{NEWEST_KNOWN_SCHEMA, Store, Synapse};

use crate::outcome::{Outcome, reasons};
use crate::pg::hooks;

/// The schema of Synapse 1.124, which brought the deletion handshake.
const HANDSHAKE_SCHEMA: i32 = 89;
const SAMPLED_GROUPS: i64 = 10;
const SAMPLED_ROOMS: i64 = 15;

/// A table that we rely on: the columns that we use, and those that we search by.
pub struct Need {
    pub table: &'static str,
    pub store: Store,
    columns: &'static [&'static str],
    pub indexed: &'static [&'static str],
    pub written: bool,
}

const fn in_state(table: &'static str, columns: &'static [&'static str], indexed: &'static [&'static str]) -> Need {
    Need { table, store: Store::State, columns, indexed, written: true }
}

const fn in_main(table: &'static str, columns: &'static [&'static str], indexed: &'static [&'static str]) -> Need {
    Need { table, store: Store::Main, columns, indexed, written: false }
}

pub static NEEDS: [Need; 11] = [
    in_state("state_groups", &["id", "room_id", "event_id"], &["id"]),
    in_state("state_groups_state", &["state_group", "room_id", "type", "state_key", "event_id"], &["state_group"]),
    in_state("state_group_edges", &["state_group", "prev_state_group"], &["state_group", "prev_state_group"]),
    in_state(
        "state_groups_pending_deletion",
        &["sequence_number", "state_group", "insertion_ts"],
        &["state_group", "insertion_ts"],
    ),
    in_state(PERSISTING, &["state_group", "instance_name"], &["state_group"]),
    in_main("event_to_state_groups", &["event_id", "state_group"], &["event_id", "state_group"]),
    in_main("events", &["event_id", "stream_ordering", "outlier"], &["event_id", "stream_ordering"]),
    in_main("event_forward_extremities", &["event_id", "room_id"], &["room_id"]),
    in_main("rooms", &["room_id"], &["room_id"]),
    in_main("partial_state_rooms", &["room_id"], &[]),
    in_main("worker_read_write_locks", &["lock_name", "lock_key", "write_lock", "last_renewed_ts"], &[]),
];

/// Whether we can read the stores, and so also put groups back. Reads only the catalogue and Synapse's version.
pub fn check_schema(synapse: &Synapse) -> Result<(), Outcome> {
    check_stores(synapse)?;
    let version = synapse.schema_version()?;
    synapse.require("applied_schema_deltas")?;
    let has_handshake = version >= HANDSHAKE_SCHEMA
        && (synapse.sql.one(
            "SELECT EXISTS (SELECT FROM $schema.applied_schema_deltas
                            WHERE version = 89 AND file = '89/01_state_groups_deletion.sql')",
            &[],
        )
            // A newer Synapse may start from a full schema, and so never apply that delta.
            || (version > NEWEST_KNOWN_SCHEMA && synapse.table("state_groups_persisting").is_some()));
    if !has_handshake {
        return Err(reasons::old_synapse(version));
    }
    for need in &NEEDS {
        let table = synapse.database_of(need.store)?.require(need.table)?;
        if let Some(column) = need.columns.iter().find(|column| !table.has_column(column)) {
            return Err(reasons::missing_column(&table.name, column));
        }
        need.indexed.iter().try_for_each(|column| table.require_index(&[column]))?;
    }
    Ok(())
}

/// Whether the tables that we change allow DELETE and UPDATE, in this transaction.
pub fn check_writable(synapse: &Synapse) -> Result<(), Outcome> {
    NEEDS.iter().filter(|need| need.written).try_for_each(|need| synapse.require(need.table)?.writable())
}

/// Needed only for work on a single room.
pub fn check_room_index(synapse: &Synapse) -> Result<(), Outcome> {
    synapse.require("state_groups")?.require_index(&["room_id"])
}

/// Whether we can change our marks and pins, even if [`check_schema`] or [`check_writable`] refuses.
pub fn check_marks(synapse: &Synapse) -> Result<(), Outcome> {
    [MARKS, PERSISTING].into_iter().try_for_each(|name| {
        let table = synapse.require(name)?;
        table.require_index(&["state_group"]).and_then(|()| table.writable())
    })
}

/// Whether we can reach both stores.
pub fn check_stores(synapse: &Synapse) -> Result<(), Outcome> {
    if synapse.is_split() && synapse.table("state_groups").is_some() {
        return synapse.check_main_database();
    }
    match ["events", "event_to_state_groups", "state_groups"].into_iter().find(|name| synapse.table(name).is_none()) {
        Some(name) => Err(reasons::split_databases(format!("Table {} is missing", synapse.qualified(name)))),
        None => Ok(()),
    }
}

/// Whether removing or rewriting a group could lose something that we do not know of.
fn check_additions(synapse: &Synapse) -> Result<(), Outcome> {
    synapse.state().check_outside_compressor_tables()?;
    let mut known: Vec<_> = vec!["state_compressor_state.current_head".to_owned()];
    for need in &NEEDS {
        known.extend(need.columns.iter().map(|column| format!("{}.{column}", need.table)));
    }
    // In that table we delete only our own rows.
    for need in NEEDS.iter().filter(|need| need.written && need.table != PERSISTING) {
        let table = synapse.require(need.table)?;
        let additions = table.additions();
        let extra = additions.data_columns.iter().find(|column| !need.columns.contains(&column.as_str()));
        if let Some(column) = extra.filter(|_| hooks::guard("extra_column")) {
            return Err(reasons::extra_column(&table.name, column));
        }
        if let Some(column) = additions.referring_columns.iter().find(|column| !known.contains(column)) {
            return Err(reasons::unknown_reference(column));
        }
    }
    // Synapse goes on adding to a schema version for months, so even the newest one that we know may have new columns.
    if synapse.schema_version()? >= NEWEST_KNOWN_SCHEMA && hooks::guard("unknown_reference") {
        known.push("ex_outlier_stream.state_group".to_owned());
        let databases = std::iter::once(synapse).chain(synapse.is_split().then(|| synapse.main().synapse));
        if let Some(column) = databases.into_iter().find_map(|database| column_named_like_a_group(database, &known)) {
            return Err(reasons::unknown_reference(column));
        }
    }
    Ok(())
}

/// Ignores serial and identity columns, and the tables of `synapse_auto_compressor`.
fn column_named_like_a_group(synapse: &Synapse, known: &[String]) -> Option<String> {
    synapse.catalogue.optional(
        "SELECT c.relname || '.' || a.attname
         FROM pg_class c, LATERAL (SELECT attname, atttypid FROM pg_attribute
                                   WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                                   OFFSET 0) a
         WHERE c.relnamespace = $1 AND c.relkind IN ('r', 'p') AND c.relname !~ '^state_compressor_'
           AND (a.attname ~ 'state_?group|(^|_)sgs?(_|$)'
                OR (a.attname ~ 'group' OR c.relname ~ 'state_group' AND c.relname <> 'state_groups_persisting')
                   AND a.atttypid = ANY ('{int4, int8, _int4, _int8}'::regtype[]))
           AND CASE WHEN c.relname || '.' || a.attname <> ALL ($2)
                    THEN pg_get_serial_sequence(c.oid::regclass::text, a.attname) IS NULL END
         ORDER BY 1",
        &[&synapse.namespace, &known.to_vec()],
    )
}

/// What must hold, beyond [`check_schema`], before a group is marked, removed or rewritten.
pub fn check_contents(synapse: &Synapse) -> Result<(), Outcome> {
    check_additions(synapse)?;
    check_rows(synapse)
}

/// A database that is half loaded, or a stale copy, makes live groups look like garbage.
pub fn check_rows(synapse: &Synapse) -> Result<(), Outcome> {
    if !hooks::guard("contents_check") {
        return Ok(());
    }
    if synapse.is_split() {
        synapse.check_main_rows()?;
    }
    let has_groups = synapse.state().highest_id().is_some();
    let newest_used = ascending(synapse.main().highest_referenced(SAMPLED_GROUPS));
    let sample = synapse.main().rooms_with_heads(Some(SAMPLED_ROOMS));
    if !newest_used.is_empty() && synapse.state().view().existing(&newest_used).is_empty() {
        return Err(reasons::split_databases("The newest groups that events use are all missing from state_groups"));
    }
    if has_groups && newest_used.is_empty() {
        return Err(reasons::half_restored("There are state groups, but event_to_state_groups is empty"));
    }
    if has_groups && sample.is_empty() {
        return Err(reasons::half_restored("There are state groups, but no room has a latest event"));
    }
    if let Some(sequence) = sequence_behind(synapse) {
        return Err(reasons::half_restored(format!("Sequence {sequence} is missing or behind its table")));
    }
    let damaged = sample.iter().filter(|room| synapse.is_damaged(room)).count();
    if damaged * 2 > sample.len() {
        return Err(reasons::half_restored(format!(
            "The latest state is incomplete in {damaged} of {} rooms tried",
            sample.len()
        )));
    }
    Ok(())
}

fn sequence_behind(synapse: &Synapse) -> Option<&'static str> {
    let sequences = [
        (synapse, "state_group_id_seq", "state_groups", "id"),
        (synapse.main().synapse, "events_stream_seq", "events", "stream_ordering"),
    ];
    let behind = sequences.into_iter().find(|(database, sequence, table, column)| {
        // The table first: the sequence may move on between the two reads.
        let query = format!(
            "SELECT t.{column}::bigint FROM $schema.{table} t WHERE t.{column} IS NOT NULL ORDER BY t.{column} DESC LIMIT 1"
        );
        let highest: Option<i64> = database.sql.optional(&query, &[]);
        database.sequence_value(sequence).is_none_or(|value| Some(value) < highest)
    });
    behind.map(|(_, sequence, ..)| sequence)
}
