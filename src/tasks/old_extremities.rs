//! The task `old_extremities`: removes the copies of a room's forward extremities that were replaced an hour ago.

use std::time::Duration;

use super::common::block_pass::BlockPass;
use crate::contract::{Access, Batch, Counted, Estimate, Next, Progress, Run, Spec, Subject, TableUse, Task};
use crate::outcome::Outcome;
use crate::pg::Timestamp;
use crate::synapse::Store;
use crate::synapse::extremities::{EVENTS_INDEX, INDEX, TABLE, sets_replaced_by};
use crate::synapse::inventory::EVENTS;
use crate::{settings, words};

const NAME: &str = "old_extremities";
/// Far longer than a worker that answers a join can lag behind.
const AGE: Duration = Duration::from_secs(3600);
const ROWS_PER_SECOND: f64 = 500e3;

pub struct OldExtremities;

impl Task for OldExtremities {
    fn spec(&self) -> Spec {
        Spec::new(NAME, Subject::Store(Store::Main))
    }

    fn tables(&self) -> Vec<TableUse> {
        vec![
            TableUse { table: TABLE, access: Access::Prune, index: INDEX },
            TableUse { table: EVENTS, access: Access::Read, index: EVENTS_INDEX },
        ]
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn start(&self) -> Box<dyn Run> {
        // A shorter retention says that no worker lags that far.
        let age = AGE.min(settings::STREAM_RETENTION.duration());
        Box::new(Removal { age, pass: BlockPass::new(age) })
    }
}

struct Removal {
    age: Duration,
    pass: BlockPass,
}

impl Run for Removal {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let progress = self.pass.step(batch, &sets_replaced_by(Timestamp::now() - self.age, batch.synapse()?)?)?;
        let age = words::duration(self.age);
        let detail = match progress.next {
            Next::Done => format!("Each room keeps the sets of extremities that it has had in the last {age}."),
            Next::More => format!("Going through the sets of extremities that were replaced over {age} ago."),
            _ => progress.detail,
        };
        Ok(Progress { detail, ..progress })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        counted.estimate(counted.live_rows() / ROWS_PER_SECOND, "Old lists of rooms' forward extremities.")
    }
}
