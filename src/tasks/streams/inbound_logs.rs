//! The tasks for the tables in which Synapse notes what other servers have sent.
//!
//! The releases that never prune `device_federation_inbox` have no index on its time either. So a pass goes through
//! the table by block, which needs no index, and the worker begins at most one a day.

use crate::contract::{Access, Batch, Counted, Estimate, Next, Progress, Run, Spec, Subject, TableUse, Task};
use crate::outcome::Outcome;
use crate::pg::{DAY, Timestamp, hooks};
use crate::synapse::Store;
use crate::synapse::streams::InboundLog;
use crate::tasks::common::block_pass::BlockPass;
use crate::{settings, words};

struct Removal {
    log: &'static InboundLog,
    pass: BlockPass,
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

    fn start(&self) -> Box<dyn Run> {
        Box::new(Removal { log: self.0, pass: BlockPass::new(DAY) })
    }
}

impl Run for Removal {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let least = if hooks::guard("least_retention") { self.log.min_retention } else { Default::default() };
        let retention = settings::STREAM_RETENTION.duration().max(least);
        let Some(rows) = self.log.rows_before(Timestamp::now() - retention, batch.synapse()?)? else {
            let detail = format!("Passed over {}: this Synapse lacks it.", self.log.name);
            return Ok(Progress { rows_removed: 0, remaining: Some(0), detail, next: Next::Done });
        };
        let (progress, age) = (self.pass.step(batch, &rows)?, words::duration(retention));
        let detail = match progress.next {
            Next::Done => format!("The rows left were younger than {age} when the table was last read."),
            Next::More => format!("Going through the rows older than {age}."),
            _ => progress.detail,
        };
        Ok(Progress { detail, ..progress })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        super::estimate(counted)
    }
}
