//! Synapse's `main` store in another database, reached through `synapse_prune.main_server`.
//!
//! The protocol stays the same: Synapse's handshake is all in the state database, and each query on the main one runs
//! in a new snapshot. But the link can lead to the wrong database, or to a copy. So we trust it only as far as
//! [`Synapse::newest_confirmed_group`].

use super::groups::{GROUPS, REFERENCES};
use super::preconditions::NEEDS;
use super::state_store::ascending;
use super::{Store, Synapse};
use crate::outcome::{Outcome, reasons};
use crate::pg::link::{self, Link};
use crate::pg::{Sql, Timestamp, hooks};
use crate::settings;

/// Among this many groups that are in use, at least one was made for an event that uses it.
const GROUPS_COMPARED: i64 = 100;
/// A main database counts as a stale copy if more groups than this are unknown to it, after [`MAX_IDLE`] with no event.
const MAX_UNKNOWN_GROUPS: i64 = 100;
const MAX_IDLE: std::time::Duration = std::time::Duration::from_secs(600);

impl Synapse {
    /// Whether the main store is read through a link.
    pub fn is_split(&self) -> bool {
        !self.is_remote() && !settings::main_server().is_empty()
    }

    pub(super) fn is_remote(&self) -> bool {
        self.sql.is_remote()
    }

    /// Whether this store's tables are in another database than this one.
    pub fn is_elsewhere(&self, store: Store) -> bool {
        let (has_events, has_groups) = (self.table_id("events").is_some(), self.table_id(GROUPS).is_some());
        match store {
            Store::Main => self.is_split() || (has_groups && !has_events),
            Store::State => has_events && !has_groups,
        }
    }

    pub(super) fn database_of(&self, store: Store) -> Result<&Self, Outcome> {
        if store == Store::State || !self.is_split() {
            return Ok(self);
        }
        if let Some(main) = self.main_database.get() {
            return Ok(main);
        }
        let link = Link::find(&settings::main_server()).ok_or_else(reasons::no_main_server)?;
        let main = Self::locate_with(Sql::over(link))
            .map_err(|_| reasons::wrong_main_database("It has no Synapse tables, or has them in several schemas"))?;
        Ok(self.main_database.get_or_init(|| Box::new(main)))
    }

    /// Whether the main database is usable as the main store. Reads only its catalogue.
    pub(super) fn check_main_database(&self) -> Result<(), Outcome> {
        let main = self.database_of(Store::Main)?;
        let tables = NEEDS.iter().filter(|need| need.store == Store::Main).map(|need| need.table);
        let names: Vec<_> = tables.chain(["schema_version", "events_stream_seq"]).collect();
        let (is_standby, role, unreadable, has_events, indexes): (bool, String, Option<String>, bool, i64) =
            main.sql.one(
                "SELECT pg_is_in_recovery(), quote_ident(current_user),
                    string_agg(oid::regclass::text, ', ') FILTER (WHERE NOT has_table_privilege(oid, 'SELECT')
                                                                     OR NOT has_schema_privilege($1, 'USAGE')),
                    count(*) FILTER (WHERE relname = 'events') > 0,
                    (SELECT count(*) FROM pg_class c JOIN pg_index ON indrelid = c.oid
                     JOIN pg_attribute ON attrelid = c.oid AND attnum = indkey[0]
                     WHERE relnamespace = $1 AND relname = $3::name AND attname = 'state_group' AND indisvalid)
             FROM pg_class WHERE relnamespace = $1 AND relname = ANY ($2::name[])",
                &[&main.namespace, &names, &REFERENCES],
            );
        if is_standby && hooks::guard("main_is_primary") {
            Err(reasons::main_is_standby())
        } else if !has_events {
            Err(reasons::wrong_main_database("It has no table events"))
        } else if let Some(tables) = unreadable {
            Err(reasons::main_lacks_rights(role, tables))
        } else if indexes > 1 {
            // The audit could check one index, and the planner there choose the other.
            Err(reasons::main_has_twin_indexes(main.qualified(REFERENCES)))
        } else {
            Ok(())
        }
    }

    /// The highest group that was made for an event which, by the main database, uses it. Event ids are hashes or
    /// random, so the Synapse that made this group wrote to that very database.
    pub(super) fn newest_confirmed_group(&self) -> Option<i64> {
        *self.newest_confirmed_group.get_or_init(|| {
            let used = ascending(self.main().highest_referenced(GROUPS_COMPARED));
            if !hooks::guard("confirmed_group") {
                return used.last().copied();
            }
            self.main().highest_used_by_own_event(self.state().view().labels(&used))
        })
    }

    /// Whether the main database belongs to these state tables, as they are now.
    pub(super) fn check_main_rows(&self) -> Result<(), Outcome> {
        let is_in_use = self.state().highest_id().is_some() && !self.main().highest_referenced(1).is_empty();
        if !is_in_use {
            return Ok(());
        }
        let Some(confirmed) = self.newest_confirmed_group() else {
            return Err(reasons::wrong_main_database("Its newest events do not fit the state groups here"));
        };
        let unknown = self.state().ids_between(confirmed + 1, i64::MAX, MAX_UNKNOWN_GROUPS + 1).len() as i64;
        if unknown > MAX_UNKNOWN_GROUPS && self.main().last_event_time() < Some(Timestamp::now() - MAX_IDLE) {
            return Err(reasons::stale_main_database(MAX_UNKNOWN_GROUPS));
        }
        Ok(())
    }

    /// The clients of the main database, each as a few words that identify it. Our own are left out.
    pub fn clients_of_main_database(&self) -> Result<Vec<String>, Outcome> {
        // To a role that may only read, the type of another role's process is hidden.
        Ok(self.database_of(Store::Main)?.sql.rows(
            "SELECT format('process %s of the main database (user %s)', pid, usename) FROM pg_stat_activity
             WHERE datname = current_database() AND usesysid IS NOT NULL AND application_name <> $1
               AND coalesce(backend_type, 'client backend') = 'client backend'",
            &[&link::NAME],
        ))
    }
}
