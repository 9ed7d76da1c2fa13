//! When an offline run may copy the rows that stay, rather than delete those that go. That writes far less.

use super::reclaim::{self, parts, survey};
use super::sizes::{self, Size};
use super::{Spec, Target, space};
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::report::Code;
use crate::pg::{activity, hooks};
use crate::settings;
use crate::synapse::Synapse;
use crate::synapse::table_rewrite::TableRewrite;

/// A table of less than this many times `reclaim_min_size` is not worth it.
const LEAST_SIZE_FACTOR: i64 = 8;
const LEAST_SHARE: f64 = 0.5;

pub struct OfflineRewrite<'a> {
    rewrite: TableRewrite<'a>,
    size: Size,
}

impl<'a> OfflineRewrite<'a> {
    /// For tasks with the same table. `None` if they should delete as usual.
    pub fn begin(synapse: &'a Synapse, specs: &[&Spec]) -> Result<Option<Self>, Outcome> {
        let Some(Target { table: name, key, .. }) = specs.first().and_then(|spec| spec.target) else { return Ok(None) };
        let parts = parts::of_table(synapse.require(name)?.oid, LEAST_SIZE_FACTOR * settings::RECLAIM_MIN_SIZE.get());
        if parts.is_empty() || !activity::has_no_other_readers() {
            return Ok(None);
        }
        let share: f64 = specs.iter().filter_map(|spec| Some((spec.target?.share)(spec, synapse))).sum();
        if share < LEAST_SHARE {
            return Ok(None);
        }
        let size = sizes::measure_table(parts[0].table, survey::THOROUGH).expect("it has parts");
        let keeps_reclaim_out = super::runner_lock(reclaim::NAME).try_acquire(Until::TransactionEnds);
        if !(keeps_reclaim_out && space::has_room_for_rewrite(staying_bytes(&size, share))) {
            return Ok(None);
        }
        Ok(synapse.begin_rewrite(name, key)?.map(|rewrite| Self { rewrite, size }))
    }

    /// Call it once the rewrite has committed.
    pub fn analyze(specs: &[&Spec]) -> Result<(), Outcome> {
        let Some(target) = specs.first().and_then(|spec| spec.target) else { return Ok(()) };
        Synapse::locate()?.analyze(target.table)
    }

    /// Returns the table's name and the bytes that it gives back at commit. After `Err`, roll back.
    pub fn finish(self) -> Result<(String, i64), Outcome> {
        let Self { rewrite, size } = self;
        let (name, rows) = (rewrite.table.name.clone(), rewrite.rows_left_out());
        if rows == 0 {
            return Ok((name, 0));
        }
        let no_room = || reasons::no_room(format!("There is no room for a copy of what stays in {name}"), "");
        if !space::has_room_for_rewrite(staying_bytes(&size, rows as f64 / size.live_rows.max(1) as f64)) {
            return Err(no_room());
        }
        let table_lock = Lock::table_exclusive(rewrite.table.oid);
        rewrite.finish(|| {
            hooks::pause_in_statement("rewrite_copy");
            if table_lock.has_waiters() && hooks::guard("rewrite_gives_way") {
                let client = reasons::other_clients("a client", format!("it is waiting for {name}"));
                client.raise_as(Code::ERRCODE_LOCK_NOT_AVAILABLE);
            }
            if space::has_run_out() {
                no_room().raise_as(Code::ERRCODE_DISK_FULL);
            }
        })?;
        Ok((name, size.total_bytes - size.heap.table_bytes()))
    }
}

fn staying_bytes(size: &Size, share: f64) -> i64 {
    (size.live_bytes() as f64 * (1.0 - share.min(1.0))) as i64
}
