//! Whether this database's state tables are fit to be changed.

use super::state_store::ascending;
use super::{NEWEST_KNOWN_SCHEMA, Synapse};

use crate::outcome::{Outcome, reasons};
use crate::pg::{Sql, hooks};

/// The schema of Synapse 1.124, which brought the deletion handshake.
const HANDSHAKE_SCHEMA: i32 = 89;
const SAMPLED_GROUPS: usize = 10;
const SAMPLED_ROOMS: i64 = 15;

/// A table that we rely on: the columns that we use, and those that we search by.
pub struct Need {
    pub table: &'static str,
    columns: &'static [&'static str],
    pub indexed: &'static [&'static str],
    pub written: bool,
}

const fn need(
    table: &'static str,
    columns: &'static [&'static str],
    indexed: &'static [&'static str],
    written: bool,
) -> Need {
    Need { table, columns, indexed, written }
}

pub const NEEDS: [Need; 10] = [
    need("state_groups", &["id", "room_id", "event_id"], &["id"], true),
    need("state_groups_state", &["state_group", "room_id", "type", "state_key", "event_id"], &["state_group"], true),
    need("state_group_edges", &["state_group", "prev_state_group"], &["state_group", "prev_state_group"], true),
    need("state_groups_pending_deletion", &["sequence_number", "state_group", "insertion_ts"], &["state_group"], true),
    need("state_groups_persisting", &["state_group"], &["state_group"], false),
    need("event_to_state_groups", &["event_id", "state_group"], &["event_id", "state_group"], false),
    need("events", &["event_id", "stream_ordering"], &["stream_ordering"], false),
    need("event_forward_extremities", &["event_id", "room_id"], &["room_id"], false),
    need("rooms", &["room_id"], &["room_id"], false),
    need("worker_read_write_locks", &["lock_name", "lock_key", "write_lock", "last_renewed_ts"], &[], false),
];

/// The checks that read only the catalogue and Synapse's version. Cheap.
pub fn check_schema(synapse: &Synapse) -> Result<(), Outcome> {
    check_one_database(synapse)?;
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
        let table = synapse.require(need.table)?;
        let missing = need.columns.iter().copied().find(|column| !table.has_column(column));
        // We put rows of these tables back as we know them, so a further column would be lost.
        let extra = table.columns().iter().map(String::as_str).find(|column| !need.columns.contains(column));
        if let Some(column) = missing.or(extra.filter(|_| need.written)) {
            return Err(reasons::missing_column(&table.name, column));
        }
        need.indexed.iter().try_for_each(|column| table.require_index(&[column]))?;
    }
    synapse.state().outside_compressor_heads(&[])?;
    if version > NEWEST_KNOWN_SCHEMA { check_no_new_references(synapse) } else { Ok(()) }
}

/// Whether the tables that we change can take it, in this transaction.
pub fn check_writable(synapse: &Synapse) -> Result<(), Outcome> {
    NEEDS.iter().filter(|need| need.written).try_for_each(|need| synapse.require(need.table)?.writable())
}

/// What work on one room needs besides.
pub fn check_room_index(synapse: &Synapse) -> Result<(), Outcome> {
    synapse.require("state_groups")?.require_index(&["room_id"])
}

/// Whether we can still take our marks back, when [`check_schema`] or [`check_writable`] has refused.
pub fn can_release_marks(synapse: &Synapse) -> bool {
    let marks = synapse.require("state_groups_pending_deletion");
    marks.and_then(|marks| marks.require_index(&["state_group"]).and(marks.writable())).is_ok()
}

pub fn check_one_database(synapse: &Synapse) -> Result<(), Outcome> {
    match ["events", "event_to_state_groups", "state_groups"].into_iter().find(|name| synapse.table(name).is_none()) {
        Some(name) => Err(reasons::split_databases(format!("Table {} is missing", synapse.qualified(name)))),
        None => Ok(()),
    }
}

/// A Synapse newer than we know may refer to groups from a new place.
fn check_no_new_references(synapse: &Synapse) -> Result<(), Outcome> {
    let known: Vec<_> = NEEDS
        .iter()
        .flat_map(|need| need.columns.iter().map(|column| format!("{}.{column}", need.table)))
        .chain(["ex_outlier_stream.state_group".to_owned()])
        .collect();
    let suspect: Option<String> = Sql::private().planned_freely().optional(
        "SELECT c.relname || '.' || a.attname
         FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
         WHERE c.relnamespace = $1 AND c.relkind IN ('r', 'p') AND c.relname || '.' || a.attname <> ALL ($2)
           AND (a.attname ~ 'state_?group|(^|_)sgs?(_|$)'
                OR (a.attname ~ 'group' OR c.relname ~ 'state_group' AND c.relname <> 'state_groups_persisting')
                   AND a.atttypid = ANY ('{int4, int8, _int4, _int8}'::regtype[])
                OR EXISTS (SELECT FROM pg_constraint k WHERE k.conrelid = c.oid AND a.attnum = ANY (k.conkey)
                           AND k.confrelid = to_regclass($3)))
         ORDER BY 1",
        &[&synapse.namespace, &known, &synapse.qualified("state_groups")],
    );
    suspect.map_or(Ok(()), |column| Err(reasons::unknown_reference(column)))
}

/// The checks that read rows: a database that is half loaded, or a stale copy, makes live groups look like garbage.
pub fn check_contents(synapse: &Synapse) -> Result<(), Outcome> {
    if !hooks::guard("contents_check") {
        return Ok(());
    }
    let has_groups = synapse.state().highest_id().is_some();
    let newest_used = ascending(synapse.used_groups_downwards().take(SAMPLED_GROUPS));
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

pub fn sequence_behind(synapse: &Synapse) -> Option<&'static str> {
    [("state_group_id_seq", "state_groups", "id"), ("events_stream_seq", "events", "stream_ordering")]
        .into_iter()
        .find(|(sequence, table, column)| {
            // The table first: the sequence may move on between the two reads.
            let highest: Option<i64> =
                synapse.sql.one(&format!("SELECT max({column})::bigint FROM $schema.{table}"), &[]);
            synapse.sequence_value(sequence).is_none_or(|value| Some(value) < highest)
        })
        .map(|(sequence, ..)| sequence)
}
