//! The tasks for the tables in which Synapse notes what other servers have sent.
//!
//! The releases that never prune `device_federation_inbox` have no index on its time either. So a pass goes through
//! the table by block, which needs no index, and the worker begins at most one a day.

use super::bookmark::Bookmark;
use super::give_way;
use crate::outcome::Outcome;
use crate::pg::{DAY, Moment, hooks};
use crate::synapse::streams::{INBOUND_LOGS, InboundLog};
use crate::tasks::{Batch, Next, Progress, Spec, Task, space};
use crate::{settings, words};

const NO_STREAM: &str = "";

struct Pass {
    log: &'static InboundLog,
    /// `passed` counts blocks, and is zero between passes.
    bookmark: Option<Bookmark>,
}

pub fn start(spec: &'static Spec) -> Box<dyn Task> {
    let log = INBOUND_LOGS.iter().find(|log| log.name == spec.name).expect("the task has its table's name");
    Box::new(Pass { log, bookmark: None })
}

fn done(rows_removed: i64, detail: String) -> Result<Progress, Outcome> {
    Ok(Progress { rows_removed, remaining: Some(0), detail, next: Next::Done })
}

impl Task for Pass {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let (synapse, InboundLog { name, time, least_retention, .. }) = (batch.synapse()?, self.log);
        let Some(table) = synapse.table(name).filter(|table| table.has_column(time)) else {
            return done(0, format!("Passed over {name}: this Synapse lacks it."));
        };
        table.readable()?;
        table.writable()?;
        let least = if hooks::guard("least_retention") { *least_retention } else { Default::default() };
        let retention = settings::STREAM_RETENTION.duration().max(least);
        let (cutoff, age) = ((Moment::now() - retention).unix_ms(), words::duration(retention));
        let (blocks, all_young) = (table.blocks(), format!("The rows left are younger than {age}."));
        let bookmark = self.bookmark.get_or_insert_with(|| Bookmark::load(NO_STREAM, name).unwrap_or_default());
        if bookmark.passed == 0 {
            if batch.request.by_worker() && Moment::now() < bookmark.began_at + DAY {
                return done(0, format!("The next pass begins after {}.", bookmark.began_at + DAY));
            }
            let any_old = format!("SELECT EXISTS (SELECT FROM $schema.{name} WHERE {time} < $1)");
            if blocks == 0 || (table.has_index(&[time]) && !synapse.one::<bool>(&any_old, &[&cutoff])) {
                return done(0, all_young);
            }
            bookmark.began_at = Moment::now();
        }

        let (first, size) = (bookmark.passed, batch.size("reading blocks", 200, 10_000).max(10));
        let rows = format!("FROM $schema.{name} WHERE ctid >= $1::tid AND ctid < $2::tid AND {time} + 0 < $3");
        let (from, to) = (format!("({first},0)"), format!("({},0)", first + size));
        let next_block = if first + size < blocks { first + size } else { 0 };
        let mut rest = None;
        let removed = if batch.request.is_dry_run() {
            bookmark.passed = next_block;
            synapse.one(&format!("SELECT count(*) {rows}"), &[&from, &to, &cutoff])
        } else {
            space::ensure(0)?;
            if let Some(rest) = give_way::rest_needed(name) {
                let detail = give_way::DETAIL.into();
                return Ok(Progress { rows_removed: 0, remaining: None, detail, next: Next::Rest(rest) });
            }
            let removed = synapse.execute(&format!("DELETE {rows}"), &[&from, &to, &cutoff]);
            bookmark.passed = next_block;
            bookmark.save(NO_STREAM, name);
            rest = give_way::rest_needed(name);
            removed
        };
        if next_block == 0 {
            return done(removed, all_young);
        }
        let per_block = batch.count("rows", removed) as f64 / batch.count("blocks", size) as f64;
        Ok(Progress {
            rows_removed: removed,
            remaining: Some((per_block * (blocks - next_block) as f64) as i64),
            detail: format!("Going through the rows older than {age}."),
            next: rest.map_or(Next::More, Next::Rest),
        })
    }
}
