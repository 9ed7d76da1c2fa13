//! Findings from the catalogue.

use crate::outcome::Outcome;
use crate::pg::Sql;
use crate::synapse::{NEWEST_KNOWN_SCHEMA, Synapse, state};
use crate::tasks::Finding;

pub fn examine(synapse: &Synapse) -> Vec<Finding> {
    let unless = |name, result: Result<(), Outcome>, fine: &str| {
        result.map_or_else(|refusal| Finding::refused(name, refusal), |()| Finding::ok(name, fine))
    };
    let indexes = state::NEEDS.iter().try_for_each(|need| {
        let Some(table) = synapse.table(need.table) else { return Ok(()) };
        need.indexed.iter().try_for_each(|column| table.require_index(&[column]))
    });
    let schema = state::check_schema(synapse).and_then(|()| state::check_writable(synapse));
    let known = match synapse.schema_version().unwrap_or_default() {
        version @ ..=NEWEST_KNOWN_SCHEMA => format!("Synapse's schema is version {version}."),
        version => format!("Synapse's schema (version {version}) is newer than we know, but has all that we rely on."),
    };
    vec![
        unless("schema", schema, &known),
        unless("state_database", state::check_one_database(synapse), "Synapse's state and events are both here."),
        unless("missing_indexes", indexes, "The state tables have the indexes that we search by."),
        invalid_indexes(synapse),
        collation(),
    ]
}

fn invalid_indexes(synapse: &Synapse) -> Finding {
    let invalid = synapse.invalid_indexes(20);
    match invalid.first() {
        None => Finding::ok("invalid_indexes", "No index is invalid."),
        Some(first) => Finding::warning(
            "invalid_indexes",
            format!("Invalid, and so unused: {}.", invalid.join(", ")),
            format!(
                "Unless it is being built right now, run REINDEX INDEX CONCURRENTLY {first}; \
                 drop one whose name ends in _ccnew or _ccold."
            ),
        ),
    }
}

fn collation() -> Finding {
    let collation: String = Sql::private().one(
        "SELECT CASE WHEN to_jsonb(d) ->> 'datlocprovider' = 'i' THEN 'one of ICU' ELSE datcollate::text END
         FROM pg_database d WHERE datname = current_database()",
        &[],
    );
    if ["C", "POSIX"].contains(&collation.as_str()) {
        return Finding::ok("collation", "The database's collation is C.");
    }
    Finding::warning(
        "collation",
        format!(
            "The database's collation is {collation}, so an upgrade of the operating system can damage its indexes."
        ),
        "Dump it, and restore it into one made with CREATE DATABASE ... LOCALE 'C' TEMPLATE template0.",
    )
}
