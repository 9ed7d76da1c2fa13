//! Findings from the catalogue.

use crate::outcome::Outcome;
use crate::pg::Sql;
use crate::synapse::{NEWEST_KNOWN_SCHEMA, Store, Synapse, indexes, preconditions};
use crate::tasks::{self, Finding};

pub fn examine(synapse: &Synapse) -> Vec<Finding> {
    let unless = |name, result: Result<(), Outcome>, fine: &str| {
        result.map_or_else(|refusal| Finding::refused(name, refusal), |()| Finding::ok(name, fine))
    };
    let known = match synapse.schema_version().unwrap_or_default() {
        version @ ..=NEWEST_KNOWN_SCHEMA => format!("Synapse's schema is version {version}."),
        version => {
            format!("Synapse's schema (version {version}) is newer than this extension, but has all that it needs.")
        }
    };
    let mut findings = vec![invalid_indexes(synapse), collation()];
    if synapse.is_elsewhere(Store::State) {
        findings.push(Finding::ok("state_database", tasks::STATE_ELSEWHERE));
    } else {
        let schema = preconditions::check_schema(synapse).and_then(|()| preconditions::check_writable(synapse));
        let stores = match synapse.is_split() {
            true => "The state is here, and the main database can be read.",
            false => "The tables of state and of events are both here.",
        };
        findings.push(unless("schema", schema, &known));
        findings.push(unless("state_database", preconditions::check_stores(synapse), stores));
    }
    findings.extend(missing_indexes(synapse));
    findings
}

/// A missing index is an error if a task that needs it is on.
fn missing_indexes(synapse: &Synapse) -> Vec<Finding> {
    let (mut findings, mut present) = (Vec::new(), 0);
    for needed in indexes::needed() {
        // A missing table or column is for other findings, or is one that this release of Synapse lacks.
        let Some(table) = synapse.table(needed.table) else { continue };
        if !needed.columns.iter().all(|column| table.has_column(column)) {
            continue;
        }
        let Err(refusal) = table.require_index(&needed.columns) else {
            present += 1;
            continue;
        };
        let detail = format!("{}, which the task {} needs.", refusal.cause, needed.task);
        let finding = if tasks::is_on(needed.task) { Finding::error } else { Finding::warning };
        findings.push(finding("missing_indexes", detail, refusal.remedy));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("missing_indexes", format!("The {present} indexes that the tasks need are there.")));
    }
    findings
}

fn invalid_indexes(synapse: &Synapse) -> Finding {
    let invalid = synapse.invalid_indexes(20);
    match invalid.first() {
        None => Finding::ok("invalid_indexes", "No index in Synapse's schema is invalid."),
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
    let collation: String = Sql::as_extension_owner().one(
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
