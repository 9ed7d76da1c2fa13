//! Findings from the catalogue.

use std::collections::HashSet;

use crate::contract;
use crate::outcome::{Finding, Outcome};
use crate::pg::Sql;
use crate::synapse::inventory::InvalidIndex;
use crate::synapse::{NEWEST_KNOWN_SCHEMA, Store, Synapse, preconditions};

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
    let mut findings = invalid_indexes(synapse);
    findings.push(collation());
    // Before "schema", which would give the same cause under a vaguer name.
    findings.extend(missing_indexes(synapse));
    findings.extend(table_owners(synapse));
    if synapse.is_elsewhere(Store::State) {
        findings.push(Finding::ok("state_database", contract::STATE_ELSEWHERE));
    } else {
        let schema = preconditions::check_schema(synapse).and_then(|()| preconditions::check_writable(synapse));
        let stores = match synapse.is_split() {
            true => "The state is here, and the main database can be read.",
            false => "The tables of state and of events are both here.",
        };
        findings.push(unless("state_database", preconditions::check_stores(synapse), stores));
        findings.push(unless("schema", schema, &known));
    }
    findings
}

/// A missing index is an error if a task that needs it is on.
fn missing_indexes(synapse: &Synapse) -> Vec<Finding> {
    let (mut findings, mut present) = (Vec::new(), 0);
    // The hint is the same for each task that needs the index, and a second one would only cost space.
    let (mut tasks, mut named) = (Vec::from_iter(contract::tasks()), HashSet::new());
    tasks.sort_by_cached_key(|task| !task.is_on());
    let uses = tasks.into_iter().flat_map(|task| task.tables().into_iter().map(move |needed| (task, needed)));
    for (task, needed) in
        uses.filter(|(_, needed)| !needed.index.is_empty() && named.insert((needed.table, needed.index)))
    {
        // A missing table or column is for other findings, or is one that this release of Synapse lacks.
        let Some(table) = synapse.table(needed.table) else { continue };
        if !needed.index.iter().all(|column| table.has_column(column)) {
            continue;
        }
        let Err(refusal) = table.require_index(needed.index) else {
            present += 1;
            continue;
        };
        let detail = format!("{}, which the task {} needs.", refusal.cause, task.name());
        let finding = if task.is_on() { Finding::error } else { Finding::warning };
        findings.push(finding("missing_indexes", detail, refusal.remedy));
    }
    if findings.is_empty() {
        findings.push(Finding::ok("missing_indexes", format!("The {present} indexes that the tasks need are there.")));
    }
    findings
}

fn invalid_indexes(synapse: &Synapse) -> Vec<Finding> {
    const NAME: &str = "invalid_indexes";
    let finding = |InvalidIndex { name, table, is_leftover }| match is_leftover {
        true => Finding::warning(
            NAME,
            format!("Index {name} of {table} is invalid: a reindex was cut short."),
            format!("As a superuser, run DROP INDEX CONCURRENTLY {name}."),
        ),
        false => Finding::warning(
            NAME,
            format!("Index {name} of {table} is invalid, and so unused."),
            format!("Let Synapse's background updates finish; failing that, run REINDEX INDEX CONCURRENTLY {name}."),
        ),
    };
    let findings: Vec<_> = synapse.invalid_indexes().into_iter().map(finding).collect();
    if findings.is_empty() { vec![Finding::ok(NAME, "No index of Synapse's tables is invalid.")] } else { findings }
}

fn table_owners(synapse: &Synapse) -> Vec<Finding> {
    const NAME: &str = "table_owners";
    let refusals = synapse.unowned_tables().into_iter().filter_map(|(table, _)| synapse.check_owns(table).err());
    let finding = |refusal: Outcome| Finding::warning(NAME, refusal.cause + ".", refusal.remedy);
    let findings: Vec<_> = refusals.map(finding).collect();
    if findings.is_empty() {
        vec![Finding::ok(NAME, "Synapse's role owns the tables that it writes to.")]
    } else {
        findings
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
        "Dump it, and restore it into a database that is made from template0 with the locale C.",
    )
}
