//! All access to Synapse's tables: what we assume about them, the checks of that, and every statement on them.
//!
//! Tasks must go through this module: their own statements must be literals, the `Sql` that
//! runs as the tables' owner is private, and `clippy.toml` forbids making another.

#![allow(clippy::disallowed_methods, reason = "they are reserved for this module")]

mod additions;
pub mod audit;
mod block_rows;
pub mod contents;
pub mod digest;
pub mod extremities;
pub mod faults;
pub mod groups;
pub mod inventory;
pub mod leftovers;
mod liveness;
mod lookup;
mod main_database;
mod main_store;
pub mod moves;
mod owners;
pub mod preconditions;
pub mod sequences;
pub mod state_store;
pub mod streams;
mod table;

use std::cell::OnceCell;

pub use additions::Additions;
pub use block_rows::BlockRows;
pub use main_store::{MainStore, history, purges, room_locks};
pub use state_store::StateStore;
pub use table::Table;

use crate::outcome::{OrRaise, Outcome, reasons};
use crate::pg::{Oid, Sql, quote_identifier, scan, server};
use crate::settings;

/// The newest `schema_version` whose source we have read: that of Synapse 1.163.
pub const NEWEST_KNOWN_SCHEMA: i32 = 94;

/// The two parts into which Synapse divides its tables.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Store {
    Main,
    State,
}

/// Synapse's tables in this database. Its statements run as their owner, and name them as `$schema.table`.
pub struct Synapse {
    schema: String,
    owner: Oid,
    namespace: Oid,
    sql: Sql,
    /// For statements on the catalogue of the same database.
    catalogue: Sql,
    main_database: OnceCell<Box<Synapse>>,
    newest_confirmed_group: OnceCell<Option<i64>>,
    state_additions: OnceCell<Additions>,
    id_spacing: OnceCell<i64>,
    pins_have_dates: OnceCell<bool>,
}

impl Synapse {
    /// Looks in the catalogue, never along a `search_path`.
    pub fn locate() -> Result<Self, Outcome> {
        Self::locate_with(Sql::as_role(crate::pg::extension_owner()))
    }

    fn locate_with(catalogue: Sql) -> Result<Self, Outcome> {
        let wanted = settings::SCHEMA.get();
        let mut found: Vec<(String, Oid, Oid, bool)> = catalogue.rows(
            "SELECT n.nspname::text, n.oid, c.relowner,
                    r.rolsuper OR pg_has_role(c.relowner, 'pg_database_owner', 'MEMBER')
             FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace JOIN pg_roles r ON r.oid = c.relowner
             WHERE c.relname = 'applied_schema_deltas' AND c.relkind = 'r' AND c.relpersistence <> 't'
               AND $1 IN ('', n.nspname::text)
             ORDER BY 1",
            &[&wanted],
        );
        // Any role can create tables of the same names, so prefer those of a superuser or of the database's owner.
        if found.iter().any(|&(.., trusted)| trusted) {
            found.retain(|&(.., trusted)| trusted);
        }
        match found.as_slice() {
            [(schema, namespace, owner, _)] => Ok(Self {
                schema: schema.clone(),
                owner: *owner,
                namespace: *namespace,
                sql: if catalogue.is_remote() { catalogue.clone() } else { Sql::as_role(*owner) }.in_schema(schema),
                catalogue,
                main_database: OnceCell::new(),
                newest_confirmed_group: OnceCell::new(),
                state_additions: OnceCell::new(),
                id_spacing: OnceCell::new(),
                pins_have_dates: OnceCell::new(),
            }),
            [] if wanted.is_empty() => Err(reasons::no_synapse()),
            [] => Err(reasons::wrong_schema(quote_identifier(&wanted))),
            several => Err(reasons::several_schemas(
                several.iter().map(|found| found.0.as_str()).collect::<Vec<_>>().join(", "),
            )),
        }
    }

    pub fn state(&self) -> StateStore<'_> {
        StateStore { synapse: self }
    }

    /// Raises an error if the main database cannot be reached.
    pub fn main(&self) -> MainStore<'_> {
        MainStore { synapse: self.database_of(Store::Main).or_raise() }
    }

    fn table_id(&self, name: &str) -> Option<Oid> {
        if self.is_remote() { self.table(name).map(|table| table.oid) } else { scan::table_id(name, self.namespace) }
    }

    pub fn check_caller(&self, caller: Oid) -> Result<(), Outcome> {
        if server::has_rights_of(caller, self.owner) {
            return Ok(());
        }
        let (caller, owner) = (server::role_name(caller), server::role_name(self.owner));
        Err(reasons::lacks_rights(caller, owner, "Synapse's tables"))
    }

    /// With its schema, and quoted.
    pub fn qualified(&self, name: &str) -> String {
        format!("{}.{}", quote_identifier(&self.schema), quote_identifier(name))
    }

    pub fn schema_version(&self) -> Result<i32, Outcome> {
        self.require("schema_version")?;
        self.sql
            .optional("SELECT version FROM $schema.schema_version", &[])
            .ok_or_else(|| reasons::half_restored("Synapse's table schema_version is empty"))
    }

    /// The last value drawn from one of Synapse's sequences; `None` if this version has no such sequence.
    pub fn sequence_value(&self, name: &str) -> Option<i64> {
        let exists: bool = self.catalogue.one(
            "SELECT EXISTS (SELECT FROM pg_class WHERE relname = $1::name AND relnamespace = $2 AND relkind = 'S')",
            &[&name, &self.namespace],
        );
        let name = quote_identifier(name);
        exists.then(|| self.sql.one(&format!("SELECT last_value - (NOT is_called)::int FROM $schema.{name}"), &[]))
    }
}
