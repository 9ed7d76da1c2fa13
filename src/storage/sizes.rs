//! The size of each table, and how much of it is dead.

use std::collections::BTreeMap;

use super::parts::{self, Kind, Part};
use super::survey::{QUICK, Survey, Surveyor, THOROUGH};
use crate::pg::transaction::{self, Caught};
use crate::pg::{Oid, Sql, server};
use crate::synapse::Synapse;
use crate::synapse::inventory::Relation;
use crate::words;

/// The largest files get a larger sample, since their error is the error of the whole.
const THOROUGH_TABLES: usize = 5;
/// A table outside Synapse's schema is listed from this size.
const LARGE_BYTES: i64 = 1 << 20;
/// With less than this, nobody asks why a table or a database is so large.
pub const WORTH_EXPLAINING: i64 = 50 << 20;

pub fn pointer_to_explain(bytes_that_stay: i64) -> Option<&'static str> {
    (bytes_that_stay >= WORTH_EXPLAINING).then_some("prune_explain() says why the rest stays.")
}

pub struct Size {
    /// Bare for Synapse's tables, and with the schema for ours.
    pub relation: String,
    pub heap: Part,
    pub total_bytes: i64,
    pub index_bytes: i64,
    pub live_rows: i64,
    /// What rewriting the table and its indexes would give back.
    pub dead_bytes: i64,
    /// Of each of its files.
    pub surveys: Vec<(Oid, Survey)>,
}

impl Size {
    pub fn live_bytes(&self) -> i64 {
        self.total_bytes - self.dead_bytes
    }
}

/// A table whose pages were not sampled.
pub struct Unmeasured {
    pub oid: Oid,
    pub relation: String,
    /// In all, and of its indexes, unless not even that can be had.
    pub bytes: Option<(i64, i64)>,
    /// The end of a sentence.
    pub why: String,
    /// The attempt has failed, so a total lacks something.
    pub is_set_aside: bool,
}

#[derive(Default)]
pub struct Measured {
    /// Largest first.
    pub sizes: Vec<Size>,
    pub unmeasured: Vec<Unmeasured>,
}

/// Every table in Synapse's schema, our two that grow with the work, and any other that is large.
pub(super) fn measure(synapse: &Synapse) -> Measured {
    let own: Vec<_> = parts::own_tables().into_iter().map(|(table, _)| table).collect();
    let (mut tables, mut unmeasured) = (Vec::new(), Vec::new());
    for relation in synapse.relations() {
        let is_wanted = relation.is_in_schema || own.contains(&relation.oid);
        let bytes = match transaction::catching(|| bytes_on_disk(relation.oid)) {
            Ok(bytes) => bytes,
            Err(error) => {
                unmeasured.extend(is_wanted.then(|| Unmeasured::after(&error, relation, None)));
                continue;
            }
        };
        let why = match relation {
            _ if !is_wanted && bytes.0 < LARGE_BYTES => continue,
            _ if !is_wanted => "it is not in Synapse's schema",
            Relation { is_heap: false, .. } => "it is no plain table",
            Relation { is_unlogged: true, .. } if server::is_standby() => {
                "it is unlogged, so a standby has no rows of it"
            }
            _ => {
                tables.push((relation, bytes));
                continue;
            }
        };
        let Relation { oid, name: relation, .. } = relation;
        unmeasured.push(Unmeasured { oid, relation, bytes: Some(bytes), why: why.into(), is_set_aside: false });
    }
    tables.sort_by_key(|(_, (total_bytes, _))| -total_bytes);
    let mut sizes = Vec::new();
    for (rank, (relation, bytes)) in tables.into_iter().enumerate() {
        let pages = if rank < THOROUGH_TABLES { THOROUGH } else { QUICK };
        match transaction::catching(|| measure_table(relation.oid, pages)) {
            Ok(size) => sizes.extend(size),
            Err(error) => unmeasured.push(Unmeasured::after(&error, relation, Some(bytes))),
        }
    }
    Measured { sizes, unmeasured }
}

impl Unmeasured {
    fn after(error: &Caught, relation: Relation, bytes: Option<(i64, i64)>) -> Self {
        Self { oid: relation.oid, relation: relation.name, bytes, why: why_unread(error), is_set_aside: true }
    }
}

/// The end of a sentence on a table that could not be read.
pub fn why_unread(error: &Caught) -> String {
    if error.is_contention() { "another transaction has locked it".into() } else { error.message.clone() }
}

/// One sentence for each cause, from tables and what [`why_unread`] says of them.
pub fn left_out<'a>(tables: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let mut by_cause: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    tables.into_iter().for_each(|(table, why)| by_cause.entry(why).or_default().push(table));
    words::sentences(by_cause.into_iter().map(|(why, tables)| format!("Left out {}: {why}.", tables.join(", "))))
}

impl Measured {
    pub fn set_aside(&self) -> impl Iterator<Item = (&str, &str)> {
        let set_aside = self.unmeasured.iter().filter(|table| table.is_set_aside);
        set_aside.map(|table| (table.relation.as_str(), table.why.as_str()))
    }
}

/// Every table that is not locked, with its bytes on disk, largest first. It reads no page.
pub fn largest_files(synapse: &Synapse) -> Vec<(String, i64)> {
    let size = |table: Relation| Some((table.name, transaction::catching(|| bytes_on_disk(table.oid)).ok()?.0));
    let mut tables: Vec<_> = synapse.relations().into_iter().filter_map(size).collect();
    tables.sort_by_key(|(_, bytes)| -bytes);
    tables
}

fn bytes_on_disk(table: Oid) -> (i64, i64) {
    let query = "SELECT coalesce(pg_total_relation_size($1), 0), coalesce(pg_indexes_size($1), 0)";
    Sql::as_extension_owner().one(query, &[&table])
}

/// From a sample of so many pages of each of its files. `None` if it is no plain table.
pub fn measure_table(table: Oid, pages: u32) -> Option<Size> {
    let parts = parts::of_table(table, 0);
    let (heap, mut surveyor) = (parts.first()?.clone(), Surveyor::new(pages));
    let (total_bytes, index_bytes) = bytes_on_disk(table);
    let relation = if heap.is_ours { heap.name.clone() } else { heap.table_name.clone() };
    let mut size = Size { relation, heap, total_bytes, index_bytes, live_rows: 0, dead_bytes: 0, surveys: Vec::new() };
    for part in &parts {
        let survey = surveyor.survey(part);
        size.dead_bytes += survey.slack;
        size.surveys.push((part.oid, survey));
        if part.kind == Kind::Heap {
            size.live_rows = survey.live_rows;
        }
    }
    Some(size)
}

/// The bytes that `rows` take, with their index entries, if they are spread over these tables as all rows are.
pub fn bytes_of_rows(sizes: &[Size], tables: &[&str], rows: i64) -> i64 {
    let sizes = sizes.iter().filter(|size| tables.contains(&size.relation.as_str()));
    let (all_bytes, all_rows) = sizes.fold((0, 0), |sum, size| (sum.0 + size.live_bytes(), sum.1 + size.live_rows));
    (all_bytes as f64 * (rows as f64 / all_rows.max(1) as f64).min(1.0)) as i64
}

/// The average size of a row of these tables, with its index entries. Zero if there are none.
pub fn bytes_per_row(synapse: &Synapse, tables: &[&str]) -> f64 {
    let found = synapse.all_tables().into_iter().filter(|(_, name)| tables.contains(&name.as_str()));
    let sizes: Vec<_> = found.filter_map(|(table, _)| measure_table(table, QUICK)).collect();
    sizes.iter().map(Size::live_bytes).sum::<i64>() as f64
        / sizes.iter().map(|size| size.live_rows).sum::<i64>().max(1) as f64
}
