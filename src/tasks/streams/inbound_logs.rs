//! The tasks for the tables in which Synapse notes what other servers have sent.
//!
//! The releases that never prune `device_federation_inbox` have no index on its time either. So a pass goes through
//! the table by block, which needs no index, and the worker begins at most one a day.

use super::bookmark::Bookmark;
use super::give_way;
use crate::contract::{Access, Batch, Counted, Estimate, Next, Progress, Run, Spec, Subject, TableUse, Task};
use crate::outcome::{Finding, Outcome};
use crate::pg::{DAY, Timestamp, hooks};
use crate::storage::space;
use crate::synapse::Store;
use crate::synapse::streams::{InboundLog, LogRows};
use crate::{settings, words};

const NO_STREAM: &str = "";

struct Pass {
    log: &'static InboundLog,
    /// `passed` counts blocks, and is zero between passes.
    bookmark: Option<Bookmark>,
    rows_removed: i64,
    blocks_read: i64,
}

pub struct LogTask(pub &'static InboundLog);

impl Task for LogTask {
    fn spec(&self) -> Spec {
        Spec { on_by_default: false, ..Spec::new(self.0.name, Subject::Store(Store::Main)) }
    }

    fn tables(&self) -> Vec<TableUse> {
        vec![TableUse { table: self.0.name, access: Access::Prune, index: &[] }]
    }

    fn plan_step(&self) -> Option<&'static str> {
        super::plan_step(self.0.name)
    }

    fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }

    fn start(&self) -> Box<dyn Run> {
        Box::new(Pass { log: self.0, bookmark: None, rows_removed: 0, blocks_read: 0 })
    }
}

fn done(rows_removed: i64, detail: String) -> Result<Progress, Outcome> {
    Ok(Progress { rows_removed, remaining: Some(0), detail, next: Next::Done })
}

impl Run for Pass {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let name = self.log.name;
        let Some(rows) = LogRows::open(batch.synapse()?, self.log)? else {
            return done(0, format!("Passed over {name}: this Synapse lacks it."));
        };
        rows.table.writable()?;
        let least = if hooks::guard("least_retention") { self.log.min_retention } else { Default::default() };
        let retention = settings::STREAM_RETENTION.duration().max(least);
        let (cutoff, age) = ((Timestamp::now() - retention).unix_ms(), words::duration(retention));
        let (blocks, all_young) = (rows.table.blocks(), format!("The rows left are younger than {age}."));
        let bookmark = self.bookmark.get_or_insert_with(|| Bookmark::load(NO_STREAM, name).unwrap_or_default());
        if bookmark.passed == 0 {
            if batch.request.by_worker() && Timestamp::now() < bookmark.began_at + DAY {
                return done(0, format!("The table is next looked at after {}.", bookmark.began_at + DAY));
            }
            if !rows.may_have_older(cutoff) {
                return done(0, all_young);
            }
            bookmark.began_at = Timestamp::now();
        }

        let is_dry_run = batch.request.is_dry_run();
        let size = batch.size("reading blocks", 200, 10_000).max(10);
        if !is_dry_run {
            space::ensure(0)?;
            if let Some(rest) = give_way::rest_needed(name) {
                let detail = give_way::DETAIL.into();
                return Ok(Progress { rows_removed: 0, remaining: None, detail, next: Next::Rest(rest) });
            }
        }
        let end = bookmark.passed + size;
        let removed = rows.delete_older(bookmark.passed..end, cutoff, is_dry_run);
        let next_block = if end < blocks { end } else { 0 };
        bookmark.passed = next_block;
        let mut rest = None;
        if !is_dry_run {
            bookmark.save(NO_STREAM, name);
            rest = give_way::rest_needed(name);
        }
        if next_block == 0 {
            return done(removed, all_young);
        }
        (self.rows_removed, self.blocks_read) = (self.rows_removed + removed, self.blocks_read + size);
        let per_block = self.rows_removed as f64 / self.blocks_read as f64;
        Ok(Progress {
            rows_removed: removed,
            remaining: Some((per_block * (blocks - next_block) as f64) as i64),
            detail: format!("Going through the rows older than {age}."),
            next: rest.map_or(Next::More, Next::Rest),
        })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        super::estimate(counted)
    }
}
