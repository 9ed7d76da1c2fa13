//! Findings on Synapse's sequences, which a restore or a switchover by logical replication can leave behind.

use super::catching;
use crate::outcome::Finding;
use crate::pg::quote_literal;
use crate::synapse::Synapse;
use crate::synapse::sequences::{self, Sequence, Verdict};
use crate::words;

const NAME: &str = "sequences";

pub fn examine(synapse: &Synapse) -> Vec<Finding> {
    let mut findings: Vec<_> =
        sequences::all().iter().flat_map(|each| catching(NAME, || check(synapse, each))).collect();
    let ahead = findings.extract_if(.., |finding| finding.hint.is_none()).count();
    findings.dedup_by(|a, b| a.detail == b.detail);
    if findings.is_empty() {
        let sequences = words::count(ahead as i64, "sequence");
        let detail = format!("The {sequences} that Synapse checks are ahead of their tables and of stream_positions.");
        findings.push(Finding::ok(NAME, detail));
    }
    findings
}

fn check(synapse: &Synapse, sequence: &Sequence) -> Option<Finding> {
    let name = synapse.qualified(sequence.name);
    Some(match sequence.check(synapse) {
        Err(refusal) => Finding::refused(NAME, refusal),
        Ok(Verdict::Unused) => return None,
        Ok(Verdict::Ahead) => Finding::ok(NAME, name),
        Ok(Verdict::Missing) => Finding::error(
            NAME,
            format!("Sequence {name} is missing."),
            "Let any restore finish, and start Synapse once so that it completes its schema.",
        ),
        Ok(Verdict::Behind { last_value, highest, table, stops_synapse }) => {
            let harm = if stops_synapse { "Synapse will not start" } else { "ids can repeat until Synapse restarts" };
            let literal = quote_literal(&name);
            Finding::error(
                NAME,
                format!("Sequence {name} is at {last_value}, but {table} has reached {highest}, so {harm}."),
                format!(
                    "Let any restore finish. With Synapse stopped, run: \
                     SELECT setval({literal}, greatest(last_value, {highest})) FROM {name};"
                ),
            )
        }
    })
}
