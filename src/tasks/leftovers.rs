//! The task `leftovers`: removes the rows of purged rooms and deleted devices, and expired tokens, a table at a time.

use super::common::block_pass::BlockPass;
use super::common::holds;
use crate::contract::{self, Access, Batch, Counted, Estimate, Next, Progress, Run, Spec, Subject, TableUse, Task};
use crate::outcome::{Item, Outcome, Status};
use crate::pg::{DAY, hooks};
use crate::synapse::leftovers::{INBOX, LeftoverTable, TABLES};
use crate::synapse::streams::Stream;
use crate::synapse::{Store, Synapse};
use crate::words;

const NAME: &str = "leftovers";
const ROWS_PER_SECOND: f64 = 200e3;

pub struct Leftovers;

impl Task for Leftovers {
    fn spec(&self) -> Spec {
        Spec::new(NAME, Subject::Store(Store::Main))
    }

    fn tables(&self) -> Vec<TableUse> {
        let pruned = TABLES.iter().map(|table| TableUse {
            table: table.name,
            access: Access::Prune,
            index: if table.name == INBOX { &["stream_id"] } else { &[] },
        });
        let needs = TABLES.iter().flat_map(|table| table.rule.needs());
        pruned.chain(needs.map(|&(table, index)| TableUse { table, access: Access::Read, index })).collect()
    }

    fn plan_step(&self) -> Option<&'static str> {
        Some(NAME)
    }

    fn start(&self) -> Box<dyn Run> {
        Box::<Removal>::default()
    }
}

#[derive(Default)]
struct Removal {
    pass: Option<BlockPass>,
    counts: RunCounts,
}

#[derive(Clone, Copy, Default)]
struct RunCounts {
    tables_done: usize,
    /// In the order of [`TABLES`].
    rows: [i64; TABLES.len()],
}

impl RunCounts {
    fn by_table(&self) -> impl Iterator<Item = (&'static str, i64)> {
        TABLES.iter().map(|table| table.name).zip(self.rows)
    }
}

impl Run for Removal {
    fn step(&mut self, batch: &Batch) -> Result<Progress, Outcome> {
        let synapse = batch.synapse()?;
        synapse.require_known_schema()?;
        if !batch.request.is_dry_run() {
            contract::check_isolation("isolation_check")?;
        }
        self.counts = batch.counts();
        let mut progress = Progress { rows_removed: 0, remaining: Some(0), detail: String::new(), next: Next::Done };
        // An error in one table must not undo the work on another, so a batch that has removed rows ends there.
        while progress.next == Next::Done
            && progress.rows_removed == 0
            && let Some(table) = TABLES.get(self.counts.tables_done)
        {
            let item = Item::Table(synapse.qualified(table.name));
            if !batch.is_set_aside(&item) {
                batch.work_on(Some(item.clone()));
                let blame =
                    |outcome: Outcome| if outcome.status == Status::Waiting { outcome } else { outcome.about(item) };
                progress = self.step_in(batch, synapse, table).map_err(blame)?.unwrap_or(progress);
            }
            self.counts.rows[self.counts.tables_done] += progress.rows_removed;
            if progress.next == Next::Done {
                (self.pass, self.counts.tables_done) = (None, self.counts.tables_done + 1);
            }
        }
        batch.count(|counts| *counts = self.counts);
        if progress.next == Next::Done && self.counts.tables_done < TABLES.len() {
            progress.next = Next::More;
        }
        Ok(Progress { detail: words::sentences([self.summary(batch, progress.next), progress.detail]), ..progress })
    }

    fn estimate(&self, counted: &Counted) -> Estimate {
        let mut rows: Vec<_> = self.counts.by_table().collect();
        // The budget has cut the count short in this table.
        if let Some((_, unfinished)) = rows.get_mut(self.counts.tables_done) {
            *unfinished += counted.rows - self.counts.rows.iter().sum::<i64>();
        }
        counted.estimate_by_table(
            rows,
            counted.rows as f64 / ROWS_PER_SECOND,
            "Rows of purged rooms and deleted devices.",
        )
    }
}

impl Removal {
    /// `None` if this release of Synapse lacks the table.
    fn step_in(
        &mut self,
        batch: &Batch,
        synapse: &Synapse,
        table: &LeftoverTable,
    ) -> Result<Option<Progress>, Outcome> {
        let held_after = if table.name == INBOX { lowest_hold(batch)? } else { None };
        let Some(rows) = table.open(synapse, held_after.unwrap_or(i64::MAX))? else { return Ok(None) };
        self.pass.get_or_insert_with(|| BlockPass::new(DAY)).step(batch, &rows).map(Some)
    }

    fn summary(&self, batch: &Batch, next: Next) -> String {
        let found = self.counts.by_table().filter(|(_, rows)| *rows > 0);
        let found: Vec<_> = found.map(|(table, rows)| format!("{} in {table}", words::count(rows, "row"))).collect();
        match next {
            _ if !found.is_empty() => format!("Left over: {}.", found.join(", ")),
            Next::Done if batch.is_hindered() => String::new(),
            Next::Done => "Nothing was left over when the tables were last read.".into(),
            _ => "Looking for rows of purged rooms and deleted devices.".into(),
        }
    }
}

/// On the stream that the inbox belongs to.
fn lowest_hold(batch: &Batch) -> Result<Option<i64>, Outcome> {
    if !batch.request.is_dry_run() {
        holds::lock_table()?;
    }
    let held = holds::on(Stream::named("to_device").expect("it is in the catalogue"));
    Ok(held.iter().map(|hold| hold.stream_id).min().filter(|_| hooks::guard("stream_holds")))
}
