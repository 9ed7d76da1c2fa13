//! The streams' rows of `prune_check()`.

use std::time::Duration;

use crate::outcome::{Finding, Outcome};
use crate::pg::Timestamp;
use crate::synapse::streams::{CACHE_TABLE, INBOUND_LOGS, Rows, SYNAPSE_CACHE_RETENTION, TABLES};
use crate::synapse::{Store, Synapse};
use crate::tasks::common::holds;
use crate::{settings, words};

/// A worker can be out of touch for minutes without anyone noticing.
const SHORTEST_SAFE_RETENTION: Duration = Duration::from_secs(3600);

pub fn findings() -> Vec<Finding> {
    let mut findings = vec![retention(), long_holds()];
    if let Some(synapse) = Synapse::locate().ok().filter(|synapse| !synapse.is_elsewhere(Store::Main)) {
        findings.extend(tables(&synapse));
    }
    findings
}

fn retention() -> Finding {
    let retention = settings::STREAM_RETENTION.duration();
    let stated = format!("synapse_prune.stream_retention is {}", words::duration(retention));
    if retention < SHORTEST_SAFE_RETENTION {
        Finding::warning(
            "stream_retention",
            format!("{stated}. A worker that is out of touch for longer keeps stale caches, access tokens included."),
            "Set it to 1h or more, unless Synapse runs without workers.",
        )
    } else if retention > SYNAPSE_CACHE_RETENTION {
        Finding::warning(
            "stream_retention",
            format!("{stated}, but Synapse itself removes cache invalidations after 7d."),
            "Do not count on older rows of the stream caches. The other streams keep the whole retention.",
        )
    } else {
        Finding::ok("stream_retention", stated + ".")
    }
}

fn long_holds() -> Finding {
    let limit = Timestamp::now() + SYNAPSE_CACHE_RETENTION;
    match holds::on(CACHE_TABLE.stream).into_iter().find(|hold| hold.expires_at > limit) {
        Some(hold) => Finding::warning(
            "stream_holds",
            format!(
                "The hold \"{}\" lasts until {}, but Synapse itself removes cache invalidations after 7d.",
                hold.name, hold.expires_at
            ),
            "Have the reader move its hold as it reads, and ask prune_has_gap() after a long pause.",
        ),
        None => Finding::ok("stream_holds", "No hold outlasts Synapse's own clean-up."),
    }
}

fn tables(synapse: &Synapse) -> Vec<Finding> {
    let mut checks = Vec::new();
    for table in TABLES.iter().filter(|table| table.rule().is_some_and(|rule| settings::task_is_on(rule.task))) {
        checks.push(Rows::open(synapse, table).and_then(|rows| rows.map_or(Ok(()), |rows| rows.table.writable())));
    }
    for log in INBOUND_LOGS.iter().filter(|log| settings::task_is_on(log.name)) {
        checks.push(synapse.table(log.name).map_or(Ok(()), |table| table.readable().and_then(|()| table.writable())));
    }
    let mut refusals: Vec<Outcome> = checks.into_iter().filter_map(Result::err).collect();
    refusals.dedup_by(|a, b| a.cause == b.cause);
    if refusals.is_empty() {
        return vec![Finding::ok("stream_tables", "The catalogue shows nothing against the stream tasks that are on.")];
    }
    refusals.into_iter().map(|refusal| Finding::refused("stream_tables", refusal)).collect()
}
