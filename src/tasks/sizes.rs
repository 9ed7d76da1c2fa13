//! The size of each table, and how much of it is dead.

use crate::pg::{Oid, Sql, report, transaction};
use crate::synapse::groups::{ROWS, STATE_TABLES};
use crate::synapse::{Synapse, streams};
use crate::tasks::reclaim::parts::{self, Kind, Part};
use crate::tasks::reclaim::survey::{QUICK, Surveyor, THOROUGH};
use crate::tasks::{compress, state_groups};

/// The largest files get a larger sample, since their error is the error of the whole.
const THOROUGH_TABLES: usize = 5;

pub struct Size {
    /// Bare for Synapse's tables, and with the schema for ours.
    pub relation: String,
    pub heap: Part,
    pub total_bytes: i64,
    pub index_bytes: i64,
    pub live_rows: i64,
    /// What rewriting the table and its indexes would give back.
    pub dead_bytes: i64,
}

impl Size {
    pub fn live_bytes(&self) -> i64 {
        self.total_bytes - self.dead_bytes
    }
}

/// Every table in Synapse's schema and our two large ones, largest first.
pub fn measure(synapse: &Synapse) -> Vec<Size> {
    transaction::catching(|| measure_all(synapse)).unwrap_or_else(|error| {
        if !error.is_contention() {
            error.raise()
        }
        let hint = "Try again when the VACUUM FULL, ALTER TABLE or the like has ended; pg_locks shows it.";
        report::fail(error.code, "another transaction has locked one of Synapse's tables", hint)
    })
}

fn measure_all(synapse: &Synapse) -> Vec<Size> {
    let all = synapse.all_tables().into_iter().chain(parts::own_tables());
    let all: Vec<_> = all.map(|(table, _)| parts::of_table(table, 0)).filter(|parts| !parts.is_empty()).collect();
    let mut tables: Vec<_> = all.iter().map(|parts| (parts[0].table_bytes(), parts.as_slice())).collect();
    tables.sort_by_key(|&(bytes, _)| -bytes);
    let sized = |(rank, (total_bytes, parts))| {
        measure_parts(parts, total_bytes, Surveyor::new(if rank < THOROUGH_TABLES { THOROUGH } else { QUICK }))
    };
    tables.into_iter().enumerate().map(sized).collect()
}

/// From a sample of so many pages of each of its files. `None` if it is no plain table.
pub fn measure_table(table: Oid, pages: u32) -> Option<Size> {
    let parts = parts::of_table(table, 0);
    Some(measure_parts(&parts, parts.first()?.table_bytes(), Surveyor::new(pages)))
}

fn measure_parts(parts: &[Part], total_bytes: i64, mut surveyor: Surveyor) -> Size {
    let heap = parts[0].clone();
    let index_bytes = Sql::as_extension_owner().one("SELECT coalesce(pg_indexes_size($1), 0)", &[&heap.table]);
    let relation = if heap.is_ours { heap.name.clone() } else { heap.table_name.clone() };
    let mut size = Size { relation, heap, total_bytes, index_bytes, live_rows: 0, dead_bytes: 0 };
    for part in parts {
        let survey = surveyor.survey(part);
        size.dead_bytes += survey.slack;
        if part.kind == Kind::Heap {
            size.live_rows = survey.live_rows;
        }
    }
    size
}

/// The bytes that `rows` take, with their index entries, if they are spread over these tables as all rows are.
pub fn bytes_of_rows(sizes: &[Size], tables: &[&str], rows: i64) -> i64 {
    let sizes = sizes.iter().filter(|size| tables.contains(&size.relation.as_str()));
    let (all_bytes, all_rows) = sizes.fold((0, 0), |sum, size| (sum.0 + size.live_bytes(), sum.1 + size.live_rows));
    (all_bytes as f64 * (rows as f64 / all_rows.max(1) as f64).min(1.0)) as i64
}

/// Whether the rows that this task counts are in this table.
pub fn removes_from(task: &str, table: &str) -> bool {
    match task {
        state_groups::NAME => STATE_TABLES.contains(&table),
        compress::NAME => table == ROWS,
        _ => streams::task_of(table) == Some(task),
    }
}

/// The average size of the rows that this task counts, with their index entries. Zero if it has no tables.
pub fn bytes_per_row(synapse: &Synapse, task: &str) -> f64 {
    let (mut bytes, mut rows) = (0, 0);
    for (table, _) in synapse.all_tables().into_iter().filter(|(_, name)| removes_from(task, name)) {
        let Some(size) = measure_table(table, QUICK) else { continue };
        (bytes, rows) = (bytes + size.live_bytes(), rows + size.live_rows);
    }
    bytes as f64 / rows.max(1) as f64
}
