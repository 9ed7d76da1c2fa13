//! Shapes and managed publications.

mod json;

use pgrx::prelude::*;

use crate::pg::publishing::SERVER_MAJOR;
use crate::pg::report::{bad_argument, notice, required};
use crate::pg::{Oid, Timestamp, quote_identifier};
use crate::tasks::publications::publication::MAX_FILTERS;
use crate::tasks::publications::shape::{MAX_COLUMNS, Request};
use crate::tasks::publications::{handover, overview, widen};
use crate::{settings, words};

const MAX_EXPIRY_DAYS: u64 = 3650;

/// The first argument of every call here.
fn publication_name(name: Option<&str>) -> &str {
    super::require_current_install();
    required("publication", name, "Give the name of a publication.")
}

fn expiry(expires_in: Interval) -> Timestamp {
    let duration = super::duration("expires_in", expires_in, "1 hour");
    if duration.is_zero() || duration.as_secs() > MAX_EXPIRY_DAYS * 86_400 {
        let message = format!("expires_in must be above zero and at most {MAX_EXPIRY_DAYS} days");
        bad_argument(message, "For a shape that never expires, give NULL.");
    }
    Timestamp::now() + duration
}

#[pg_extern(sql = false)]
fn prune_publication_manage(
    publication: Option<&str>,
    columns: Option<bool>,
    filters: Option<bool>,
    max_filters: Option<i32>,
) -> i64 {
    let name = publication_name(publication);
    let columns = required("columns", columns, "Give true or false.");
    let filters = required("filters", filters, "Give true or false.");
    let hint = "Each filter is evaluated for each changed row, so a few dozen is plenty.";
    let max_filters = required("max_filters", max_filters, hint);
    if !(1..=MAX_FILTERS).contains(&max_filters) {
        bad_argument(format!("max_filters must be from 1 to {MAX_FILTERS}"), hint);
    }
    let unused = handover::manage(name, columns, if filters { max_filters } else { 0 });
    if unused > 0 {
        notice(format!(
            "publication {} has {} without a shape, which will be dropped from it unless shapes are added within {}",
            quote_identifier(name),
            words::count(unused, "table"),
            words::duration(settings::PUBLICATION_LINGER.duration())
        ));
    }
    if SERVER_MAJOR < 15 && (columns || filters) {
        notice("column lists and row filters need PostgreSQL 15, so whole tables are published");
    }
    unused
}

#[pg_extern(sql = false)]
fn prune_publication_unmanage(publication: Option<&str>) -> i64 {
    handover::unmanage(publication_name(publication))
}

#[pg_extern(sql = false)]
fn prune_shape_add<'a>(
    publication: Option<&str>,
    shape_id: Option<&'a str>,
    relation: Option<Oid>,
    columns: Option<Array<'a, &'a str>>,
    filter: Option<&'a str>,
    expires_in: Option<Interval>,
) -> bool {
    let column = |name| required("a column's name", name, "For all columns, give NULL in place of the array.");
    let request = Request {
        id: required("shape_id", shape_id, "Give the shape a name, by which to remove it."),
        table: required("relation", relation, "Give a table's name."),
        // One too many is enough to be refused.
        columns: columns.as_ref().map(|names| names.iter().take(MAX_COLUMNS + 1).map(column).collect()),
        filter,
        expires_at: expires_in.map(expiry),
    };
    widen::add(publication_name(publication), &request)
}

#[pg_extern(sql = false)]
fn prune_shape_remove(publication: Option<&str>, shape_id: Option<&str>) -> bool {
    widen::remove(publication_name(publication), required("shape_id", shape_id, "Give the id that it was added with."))
}

#[pg_extern(sql = false)]
fn prune_shapes_sync(
    publication: Option<&str>,
    shapes: Option<pgrx::AnyElement>,
) -> TableIterator<'static, (name!(added, i64), name!(removed, i64), name!(tables_widened, i64))> {
    let name = publication_name(publication);
    let text = json::argument(shapes);
    let entries = json::parse(&text);
    let synced = widen::sync(name, &json::resolve(&entries));
    TableIterator::once((synced.added, synced.removed, synced.tables_widened))
}

#[pg_extern(sql = false)]
#[allow(clippy::type_complexity, reason = "pgrx needs the columns spelt out")]
fn published_tables() -> TableIterator<
    'static,
    (
        name!(publication, String),
        name!(relation, Option<Oid>),
        name!(table_name, Option<String>),
        name!(shapes, i64),
        name!(state, &'static str),
        name!(columns, Option<Vec<String>>),
        name!(filter, Option<String>),
        name!(shrinks_at, Option<TimestampWithTimeZone>),
        name!(gap_closed_at, Option<TimestampWithTimeZone>),
        name!(detail, Option<String>),
    ),
> {
    super::require_current_install();
    TableIterator::new(overview::rows().into_iter().map(|row| {
        (
            row.publication,
            row.table,
            row.table_name,
            row.shapes,
            row.state.name(),
            row.columns,
            row.filter,
            row.shrinks_at.and_then(Timestamp::into_timestamp),
            row.gap_closed_at.and_then(Timestamp::into_timestamp),
            row.detail,
        )
    }))
}
