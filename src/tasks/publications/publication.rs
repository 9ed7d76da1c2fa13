//! Which publications are ours to alter, and who may ask for that.

use std::collections::HashSet;
use std::sync::LazyLock;
use std::time::Duration;

use crate::outcome::{Outcome, reasons};
use crate::pg::publishing::locks::{self, Access};
use crate::pg::publishing::{SERVER_MAJOR, input};
use crate::pg::report::{Code, fail};
use crate::pg::{Oid, Sql, hooks, quote_identifier, quote_literal, server};
use crate::{contract, words};

/// Each filter is evaluated for each changed row.
pub const MAX_FILTERS: i32 = 256;

/// How long a call waits for a lock while no writer waits for the call. Longer than the default `deadlock_timeout`,
/// after which an autovacuum is cancelled.
pub fn lock_timeout() -> Duration {
    locks::session_timeout().unwrap_or(Duration::from_secs(5))
}

#[derive(Clone)]
pub struct Publication {
    pub id: i64,
    pub oid: Oid,
    pub name: String,
    pub owner: Oid,
    pub narrow_columns: bool,
    pub max_filters: usize,
    /// It publishes UPDATE or DELETE, which then fail on a table without a fitting replica identity.
    pub needs_identity: bool,
    pub via_root: bool,
    pub sends_stored_generated: bool,
    /// We know its OID and its present name. Not so after a restore, `pg_upgrade` or a rename.
    pub is_oid_recorded: bool,
    publishes_all: bool,
}

/// Whether `p` publishes relations without naming them.
const ALL_TABLES: &str = match SERVER_MAJOR {
    14 => "p.puballtables",
    15..=18 => "(p.puballtables OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid))",
    _ => "(p.puballtables OR p.puballsequences OR EXISTS (SELECT FROM pg_publication_namespace WHERE pnpubid = p.oid))",
};

fn managed_query(condition: &str) -> String {
    let stored_generated = if SERVER_MAJOR >= 18 { "p.pubgencols = 's'" } else { "false" };
    format!(
        "SELECT m.id, p.oid, p.pubname::text, p.pubowner, m.narrow_columns, m.max_filters, p.pubupdate OR p.pubdelete,
                p.pubviaroot, {stored_generated}, o.oid IS NOT NULL AND m.name = p.pubname, {ALL_TABLES}, m.restored_by
         FROM synapse_prune.publications m
         LEFT JOIN synapse_prune.publication_oids o ON o.publication = m.id AND o.cluster = $1
         JOIN pg_publication p ON coalesce(p.oid = o.oid, p.pubname = m.name)
         WHERE {condition}"
    )
}

impl Publication {
    pub fn all() -> Vec<Self> {
        static QUERY: LazyLock<String> = LazyLock::new(|| managed_query("true"));
        Self::load(&QUERY, None)
    }

    pub fn find(oid: Oid) -> Option<Self> {
        static QUERY: LazyLock<String> = LazyLock::new(|| managed_query("p.oid = $2"));
        Self::load(&QUERY, Some(oid)).pop()
    }

    fn load(query: &'static str, oid: Option<Oid>) -> Vec<Self> {
        type Row = (i64, Oid, String, Oid, bool, i32, bool, bool, bool, bool, bool, Option<String>);
        let rows: Vec<Row> = Sql::as_extension_owner().rows(query, &[&server::system_identifier(), &oid]);
        let read = |row: Row| {
            let publication = Self {
                id: row.0,
                oid: row.1,
                name: row.2,
                owner: row.3,
                narrow_columns: row.4,
                max_filters: row.5.clamp(0, MAX_FILTERS) as usize,
                needs_identity: row.6,
                via_root: row.7,
                sends_stored_generated: row.8,
                is_oid_recorded: row.9,
                publishes_all: row.10,
            };
            row.11.is_none_or(|role| publication.trusts(&role)).then_some(publication)
        };
        let (mut found, mut seen): (Vec<_>, _) = (rows.into_iter().filter_map(read).collect(), HashSet::new());
        found.sort_by_key(|publication| (publication.oid.to_u32(), !publication.is_oid_recorded, publication.id));
        found.retain(|publication| seen.insert(publication.oid));
        found
    }

    /// Whether to accept rows that this role wrote directly into our tables, as a restore does.
    pub fn trusts(&self, role: &str) -> bool {
        let role = Sql::as_extension_owner().optional("SELECT oid FROM pg_roles WHERE rolname = $1::name", &[&role]);
        !hooks::guard("restored_rows") || role.is_some_and(|role| server::has_rights_of(role, self.owner))
    }

    pub fn quoted(&self) -> String {
        quote_identifier(&self.name)
    }

    /// For whatever reads a filter or alters the publication.
    #[allow(clippy::disallowed_methods, reason = "ALTER PUBLICATION takes no parameters")]
    pub fn as_owner(&self) -> Sql {
        Sql::as_role(self.owner).planned_freely()
    }

    /// Whether anything less than whole tables can be published.
    pub fn narrows(&self) -> bool {
        SERVER_MAJOR >= 15 && (self.narrow_columns || self.max_filters > 0)
    }

    pub fn check_kind(&self) -> Result<(), Outcome> {
        if self.publishes_all { Err(refusal(&self.name)) } else { Ok(()) }
    }

    /// For a SQL call: checks the caller's rights, and locks the registry.
    pub fn open(name: &str, access: Access) -> Self {
        Self::find(lock_as_owner(name, access))
            .unwrap_or_else(|| reasons::not_managed(quote_identifier(name), quote_literal(name)).raise())
    }
}

pub(super) fn check_isolation() -> Result<(), Outcome> {
    contract::check_isolation("fresh_snapshot")
}

/// [`Publication::check_kind`], for one that may not be managed yet.
pub(super) fn check_kind_of(oid: Oid, name: &str) -> Result<(), Outcome> {
    static QUERY: LazyLock<String> =
        LazyLock::new(|| format!("SELECT {ALL_TABLES} FROM pg_publication p WHERE oid = $1"));
    if Sql::as_extension_owner().optional(&QUERY, &[&oid]) == Some(true) { Err(refusal(name)) } else { Ok(()) }
}

fn refusal(name: &str) -> Outcome {
    reasons::publishes_all_tables(quote_identifier(name))
}

pub(super) fn lock_as_owner(name: &str, access: Access) -> Oid {
    let Some((oid, owner)) = input::publication_named(name) else {
        let message = format!("publication \"{}\" does not exist", words::shortened(name));
        fail(Code::ERRCODE_UNDEFINED_OBJECT, message, "Give its name as pg_publication has it, without double quotes.");
    };
    let caller = server::current_role();
    if !server::has_rights_of(caller, owner) {
        let (caller, owner) = (server::role_name(caller), server::role_name(owner));
        let publication = format!("publication {}", quote_identifier(name));
        reasons::lacks_rights(caller, owner, publication).raise_as(Code::ERRCODE_INSUFFICIENT_PRIVILEGE);
    }
    locks::registry(oid, access, lock_timeout());
    oid
}

pub(super) fn record_oid(id: i64, oid: Oid, name: &str) {
    Sql::as_extension_owner().execute(
        "WITH named AS (UPDATE synapse_prune.publications SET name = $3 WHERE id = $1 AND name <> $3)
         INSERT INTO synapse_prune.publication_oids VALUES ($1, $2, $4)
         ON CONFLICT (publication) DO UPDATE SET oid = $2, cluster = $4",
        &[&id, &oid, &name, &server::system_identifier()],
    );
}

/// A row of `synapse_prune.publications` without a publication that we may alter.
pub struct Orphan {
    pub id: i64,
    pub name: String,
    /// Otherwise the row came from a dump, and its publication may be yet to come.
    pub was_dropped: bool,
}

pub fn orphans() -> Vec<Orphan> {
    // Read first, so that a publication which becomes managed meanwhile is not taken for an orphan.
    let rows: Vec<(i64, String, bool)> = Sql::as_extension_owner().rows(
        "SELECT id, name, EXISTS (SELECT FROM synapse_prune.publication_oids o WHERE publication = id AND cluster = $1
                                  AND NOT EXISTS (SELECT FROM pg_publication p WHERE p.oid = o.oid))
         FROM synapse_prune.publications ORDER BY id",
        &[&server::system_identifier()],
    );
    let managed: HashSet<_> = Publication::all().iter().map(|publication| publication.id).collect();
    let orphans = rows.into_iter().filter(|row| !managed.contains(&row.0));
    orphans.map(|(id, name, was_dropped)| Orphan { id, name, was_dropped }).collect()
}
