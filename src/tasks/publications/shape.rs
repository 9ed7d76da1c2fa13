//! Shapes as callers give them, and the checks before they are stored. All of it runs as the caller.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::subset::{Selection, Subset};
use super::table::Table;
use crate::outcome::{OrRaise, reasons};
use crate::pg::publishing::{self, Filter};
use crate::pg::report::{Code, bad_argument, fail};
use crate::pg::transaction::Caught;
use crate::pg::{Oid, Timestamp, quote_identifier, server};
use crate::words;

const MAX_ID_BYTES: usize = 255;
const MAX_FILTER_BYTES: usize = 8192;
/// As many as a table can have.
pub const MAX_COLUMNS: usize = 1600;

pub struct Request<'a> {
    pub id: &'a str,
    pub table: Oid,
    pub columns: Option<Vec<&'a str>>,
    pub filter: Option<&'a str>,
    pub expires_at: Option<Timestamp>,
}

pub struct Shape<'a> {
    pub request: &'a Request<'a>,
    pub table_name: &'a str,
    pub subset: Subset,
    pub hazard: Option<&'static str>,
}

pub fn check_id(id: &str) {
    if id.is_empty() || id.len() > MAX_ID_BYTES {
        let hint = "Use a short name or a hash that your service can give again.";
        bad_argument(format!("a shape's id must have from 1 to {MAX_ID_BYTES} bytes"), hint);
    }
}

impl Request<'_> {
    pub(super) fn check_sizes(&self) {
        check_id(self.id);
        if self.filter.is_some_and(|filter| filter.len() > MAX_FILTER_BYTES) {
            let message = format!("the filter of shape \"{}\" has more than {MAX_FILTER_BYTES} bytes", self.id);
            fail(Code::ERRCODE_PROGRAM_LIMIT_EXCEEDED, message, "Leave it out, and filter in the reader.");
        }
        if self.filter.is_some_and(|filter| filter.trim().is_empty()) {
            bad_argument(format!("the filter of shape \"{}\" is empty", self.id), "For every row, give NULL.");
        }
        if self.columns.as_ref().is_some_and(|columns| !(1..=MAX_COLUMNS).contains(&columns.len())) {
            let message = format!("shape \"{}\" must have from 1 to {MAX_COLUMNS} columns", self.id);
            bad_argument(message, "For all columns, give NULL.");
        }
    }
}

/// Raises an error for the first request that cannot be served. All must be for this table.
pub(super) fn check<'a>(table: &'a Table, requests: &[&'a Request<'a>]) -> Vec<Shape<'a>> {
    table.check_kind().and_then(|()| table.check_identity()).or_raise();
    if table.relation.is_partition && table.publication.via_root {
        reasons::partition_via_root(&table.relation.name).raise();
    }
    let (mut indexes, mut texts, mut ids) = (FxHashMap::default(), Vec::new(), Vec::new());
    for (id, text) in requests.iter().filter_map(|request| Some((request.id, request.filter?))) {
        indexes.entry(text).or_insert_with(|| {
            texts.push(text);
            ids.push(id);
            texts.len() - 1
        });
    }
    let filters = publishing::inspect_filters(table.relation.oid, &texts).unwrap_or_else(|(index, error)| {
        let message = format!("the filter of shape \"{}\" cannot be used: {}", ids[index], error.message);
        let hint = format!("Give one condition on the columns of {}, without the word WHERE.", table.relation.name);
        Caught { message, hint: error.hint.or(Some(hint)), ..error }.raise()
    });
    let shape = |request: &&'a Request<'a>| {
        server::check_for_interrupts();
        let filter = request.filter.map(|text| &filters[indexes[text]]);
        let terms = filter.and_then(|filter| filter.terms.clone());
        let subset = Subset { columns: columns(table, request, filter), terms };
        Shape { request, table_name: &table.relation.name, subset, hazard: filter.and_then(|filter| filter.hazard) }
    };
    requests.iter().map(shape).collect()
}

/// A reader gets other shapes' rows too, so it needs the columns of its filter to tell which are its own.
fn columns(table: &Table, request: &Request, filter: Option<&Filter>) -> Selection {
    let mut columns = BTreeSet::new();
    for &name in request.columns.as_ref()? {
        let (id, relation) = (request.id, &table.relation);
        let Some(column) = relation.column(name) else {
            let name = words::shortened(name);
            fail(
                Code::ERRCODE_UNDEFINED_COLUMN,
                format!("column \"{name}\" of shape \"{id}\" does not exist in {}", relation.name),
                "Give each name as the table has it, with its capitals and without double quotes.",
            );
        };
        if !table.sends(column) {
            reasons::generated_column(quote_identifier(name), id).raise();
        }
        columns.insert(name.to_owned());
    }
    if let Some(filter) = filter {
        if filter.columns.contains(&0) {
            return None;
        }
        let read = table.relation.numbered(&filter.columns).filter(|column| table.sends(column));
        columns.extend(read.map(|column| column.name.clone()));
    }
    Some(columns)
}
