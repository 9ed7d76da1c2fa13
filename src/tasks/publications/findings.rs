//! This module's rows of `prune_check()`: publications that need an administrator, and slots that hold WAL back.

use super::overview::{self, State};
use super::publication::{self, Publication};
use crate::outcome::Finding;
use crate::pg::{Sql, quote_identifier};
use crate::{settings, words};

pub fn findings() -> Vec<Finding> {
    let mut findings = publications();
    findings.extend(slots());
    findings
}

fn publications() -> Vec<Finding> {
    const NAME: &str = "publications";
    let mut findings = Vec::new();
    for row in overview::rows() {
        let table = row.table_name.map_or_else(String::new, |table| format!(", table {table}"));
        let detail =
            format!("Publication {}{table}: {}", quote_identifier(&row.publication), row.detail.unwrap_or_default());
        let run = "Run SELECT prune_now('{publications}').";
        findings.extend(match row.state {
            State::Broken => Some(Finding::error(NAME, detail, run)),
            State::Widening => Some(Finding::warning(NAME, detail, run)),
            State::Blocked | State::Unknown => Some(Finding::warning(NAME, detail, "See the view prune_publications.")),
            State::Lost => Some(Finding::warning(NAME, detail, "Add its shapes again, or remove them.")),
            State::Published | State::Narrowing | State::Dropping | State::Empty => None,
        });
    }
    for orphan in publication::orphans().iter().filter(|orphan| !orphan.was_dropped) {
        findings.push(Finding::warning(
            NAME,
            format!(
                "Publication {} is on record as managed, but is missing, or its owner did not hand it over.",
                quote_identifier(&orphan.name)
            ),
            "Call prune_publication_manage() to start afresh, or prune_publication_unmanage() to forget it.",
        ));
    }
    if findings.is_empty() {
        let managed = words::count(Publication::all().len() as i64, "managed publication");
        findings.push(Finding::ok(NAME, format!("{managed}; every shape is served.")));
    }
    findings
}

/// All of the server's, since they share one WAL.
fn slots() -> Vec<Finding> {
    const NAME: &str = "replication_slots";
    let slots: Vec<(String, bool, bool, Option<i64>)> = Sql::as_extension_owner().rows(
        "SELECT slot_name::text, active, wal_status IS NOT DISTINCT FROM 'lost',
                (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() ELSE pg_current_wal_lsn() END
                 - restart_lsn)::bigint
         FROM pg_replication_slots ORDER BY 1",
        &[],
    );
    let limit = settings::MAX_REPLICA_LAG.get();
    let judge = |(name, is_active, is_lost, held): &(String, bool, bool, Option<i64>)| {
        let size = words::bytes(held.unwrap_or(0).max(0));
        let problem = match held {
            _ if *is_lost => "has lost WAL that it needed, and cannot go on".to_owned(),
            Some(_) if !is_active => format!("has no reader, and holds back {size} of WAL"),
            Some(held) if limit > 0 && *held > limit => format!("holds back {size} of WAL: its reader is behind"),
            _ => return None,
        };
        let hint = match is_active {
            true => "See to its reader.".to_owned(),
            false => {
                format!(
                    "See to its reader. If that is gone for good, as a superuser run SELECT pg_drop_replication_slot('{name}')."
                )
            }
        };
        Some(Finding::warning(NAME, format!("Slot {name} {problem}."), hint))
    };
    let mut findings: Vec<_> = slots.iter().filter_map(judge).collect();
    if findings.is_empty() {
        let slots = words::count(slots.len() as i64, "replication slot");
        findings.push(Finding::ok(NAME, format!("{slots}; none holds WAL back.")));
    }
    findings
}
