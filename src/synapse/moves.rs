//! Moves rows of Synapse's tables without changing a value.
//!
//! A row is moved by an UPDATE that changes nothing. Unlike a DELETE and INSERT, that leaves a link from the old
//! version to the new: a READ COMMITTED writer follows it, `FOR KEY SHARE` neither waits nor fails, and no foreign key
//! acts. Rows are found by TID, never through an index.
//!
//! Since no value changes, triggers, rules and foreign keys need not fire. As in logical replication,
//! `session_replication_role = replica` switches them off.

use std::collections::BTreeSet;
use std::ops::Range;

use super::additions::UpdateEffects;
use super::{Store, Synapse};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::placement::{self, Tid};
use crate::pg::{Oid, Sql, hooks};

/// When Synapse releases a lock, its trigger looks for the other holders with `SKIP LOCKED`. It would overlook a row
/// that is being moved, and fail without a retry.
const READ_WITH_SKIP_LOCKED: [&str; 2] = ["worker_read_write_locks", "worker_read_write_locks_mode"];

/// A table that is locked so that nobody can add a trigger or a rule before this transaction ends.
pub struct MovableTable {
    sql: Sql,
    oid: Oid,
    /// An UPDATE that changes nothing, without its WHERE clause.
    update: String,
    /// With its schema, and quoted.
    name: String,
    has_triggers: bool,
}

impl Synapse {
    /// The plain tables in Synapse's schema that its role has the rights to.
    pub fn all_tables(&self) -> Vec<(Oid, String)> {
        Sql::as_extension_owner().planned_freely().rows(
            "SELECT oid, relname::text FROM pg_class
             WHERE relnamespace = $1 AND relkind = 'r' AND pg_has_role($2, relowner, 'USAGE') ORDER BY relname",
            &[&self.namespace, &self.owner],
        )
    }

    pub fn can_see_purges(&self) -> bool {
        self.database_of(Store::Main).and_then(|main| main.require("worker_read_write_locks")).is_ok()
    }

    pub fn lock_for_moves(&self, name: &str) -> Result<MovableTable, Outcome> {
        self.sql.planned_freely().execute(&format!("LOCK ONLY {} IN ROW EXCLUSIVE MODE", self.qualified(name)), &[]);
        let table = self.require(name)?;
        let effects = UpdateEffects::of(table.oid);
        if let Some(obstacle) = obstacle_in(name, &effects) {
            return Err(reasons::move_gave_way(name, format!("now {obstacle}")));
        }
        let column: String = Sql::as_extension_owner().one(
            "SELECT quote_ident(attname) FROM pg_attribute
             WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped AND attidentity = '' AND attgenerated = ''
             ORDER BY attlen < 0, attnum LIMIT 1",
            &[&table.oid],
        );
        Ok(MovableTable {
            sql: self.sql.clone(),
            update: format!("UPDATE ONLY {} SET {column} = {column}", table.name),
            oid: table.oid,
            name: table.name,
            has_triggers: effects.has_triggers,
        })
    }
}

/// Why the rows of this table must not be moved.
pub fn obstacle(table: Oid, name: &str) -> Option<String> {
    obstacle_in(name, &UpdateEffects::of(table))
}

fn obstacle_in(name: &str, effects: &UpdateEffects) -> Option<String> {
    if READ_WITH_SKIP_LOCKED.contains(&name) && hooks::guard("lock_tables_stay") {
        return Some("Synapse would overlook a lock whose row is being moved".into());
    }
    if !hooks::guard("move_obstacles") {
        return None;
    }
    if let Some(trigger) = &effects.fires_on_replica {
        return Some(format!("{trigger} would fire even with session_replication_role = replica"));
    }
    if let Some(column) = &effects.generated_column {
        return Some(format!("column {column} would be computed again"));
    }
    if let Some(publication) = &effects.publication {
        return Some(format!("publication {publication} would send each move to its subscribers"));
    }
    // Only a superuser may switch triggers off, so code that could write elsewhere must not run while they are.
    if effects.has_triggers
        && let Some(caller) = &effects.calls_user_code
    {
        return Some(format!("{caller} calls a function that must not run while triggers are off"));
    }
    None
}

impl MovableTable {
    /// All moves must happen within `work`.
    pub fn without_triggers<T>(&self, work: impl FnOnce() -> T) -> T {
        let as_replica = self.has_triggers && hooks::guard("moves_fire_no_trigger");
        placement::with_settings_for_moves(as_replica, work)
    }

    /// Writes a new version of each row in these pages. Returns the new TIDs.
    pub fn rewrite_pages(&self, pages: &Range<u32>) -> Vec<Tid> {
        self.sql.rows(
            &format!("{} WHERE ctid >= $1 AND ctid < $2 RETURNING ctid", self.update),
            &[&Tid::start_of(pages.start), &Tid::start_of(pages.end)],
        )
    }

    /// Gives these rows fresh copies of their values in these columns. Returns how many of the rows were found.
    ///
    /// An UPDATE leaves a TOASTed value in place if it gets the old pointer. Putting a value into an array and taking
    /// it out again detoasts it, byte for byte, whatever its type. Any UPDATE drops a dropped column's value.
    pub fn copy_long_values(&self, rows: &[Tid], columns: &BTreeSet<i16>) -> usize {
        let assignments: Option<String> = Sql::as_extension_owner().one(
            "SELECT string_agg(format(CASE WHEN typtype = 'b' AND typcategory = 'A' THEN '%1$I = array_cat(%1$I, NULL)'
                                           ELSE '%1$I = (ARRAY[%1$I])[1]' END, attname), ', ' ORDER BY attnum)
             FROM pg_attribute JOIN pg_type t ON t.oid = atttypid WHERE attrelid = $1 AND attnum = ANY ($2)",
            &[&self.oid, &Vec::from_iter(columns.iter().copied())],
        );
        let Some(assignments) = assignments else { return self.rewrite_rows(rows).len() };
        let update = format!("UPDATE ONLY {} SET {assignments} WHERE ctid = ANY ($1)", self.name);
        self.sql.execute(&update, &[&rows.to_vec()]) as usize
    }

    /// Writes a new version of each of these rows. Returns the new TIDs.
    pub fn rewrite_rows(&self, rows: &[Tid]) -> Vec<Tid> {
        self.sql.rows(&format!("{} WHERE ctid = ANY ($1) RETURNING ctid", self.update), &[&rows.to_vec()])
    }
}
