//! The rows of `prune_publications`.

use super::plan::{Plan, Verdict};
use super::publication::Publication;
use super::store;
use super::subset::Subset;
use super::table::Table;
use crate::pg::{Oid, Sql, Timestamp, transaction};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum State {
    Published,
    Narrowing,
    Dropping,
    Widening,
    Broken,
    Blocked,
    Lost,
    Empty,
    #[default]
    Unknown,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Published => "published",
            Self::Narrowing => "narrowing",
            Self::Dropping => "dropping",
            Self::Widening => "widening",
            Self::Broken => "broken",
            Self::Blocked => "blocked",
            Self::Lost => "lost",
            Self::Empty => "empty",
            Self::Unknown => "unknown",
        }
    }
}

#[derive(Default)]
pub struct Row {
    pub publication: String,
    pub table: Option<Oid>,
    pub table_name: Option<String>,
    pub shapes: i64,
    pub state: State,
    pub columns: Option<Vec<String>>,
    pub filter: Option<String>,
    pub shrinks_at: Option<Timestamp>,
    pub gap_closed_at: Option<Timestamp>,
    pub detail: Option<String>,
}

pub fn rows() -> Vec<Row> {
    Publication::all().iter().flat_map(rows_of).collect()
}

fn rows_of(publication: &Publication) -> Vec<Row> {
    let blank = |state, detail| Row { publication: publication.name.clone(), state, detail, ..Row::default() };
    if let Err(refusal) = publication.check_kind() {
        return vec![blank(State::Blocked, Some(refusal.sentence()))];
    }
    let mut rows = Vec::new();
    for oid in store::tables(publication) {
        // One locked table must not hold up the others' rows.
        let row = transaction::catching(|| publication.as_owner().in_frame(|| row_of(&Table::load(publication, oid)?)));
        rows.extend(row.unwrap_or_else(|error| {
            Some(Row {
                table: Some(oid),
                table_name: Sql::as_extension_owner().one("SELECT $1::regclass::text", &[&oid]),
                shapes: store::count(publication.id, oid),
                ..blank(State::Unknown, Some(format!("The table could not be examined: {}.", error.message)))
            })
        }));
    }
    for (name, shapes) in store::lost(publication.id) {
        let detail = "The table was dropped. A new one of the same name is not published until its shapes are added.";
        rows.push(Row { table_name: Some(name), shapes, ..blank(State::Lost, Some(detail.into())) });
    }
    if rows.is_empty() {
        rows.push(blank(State::Empty, Some("The publication has no tables and no shapes.".into())));
    }
    rows
}

fn row_of(table: &Table) -> Option<Row> {
    let (id, oid, plan) = (table.publication.id, table.relation.oid, Plan::make(table));
    let (state, next_step) = match &plan.verdict {
        Verdict::UpToDate if !plan.is_used => return None,
        Verdict::UpToDate => (State::Published, None),
        Verdict::Shrink { to: None } => {
            (State::Dropping, Some("It has no shape, and goes after synapse_prune.publication_linger.".into()))
        }
        Verdict::Shrink { to: Some(to) } => {
            (State::Narrowing, Some(format!("After synapse_prune.publication_linger it narrows to {}.", describe(to))))
        }
        Verdict::Widen { to, .. } => (State::Widening, Some(format!("The next run publishes {}.", describe(to)))),
        Verdict::DropNow(_) => (State::Broken, Some("The next run takes it out of the publication.".into())),
        Verdict::Blocked(refusal) if plan.published.is_some() => (State::Blocked, Some(refusal.sentence())),
        Verdict::Blocked(refusal) => (State::Blocked, Some(format!("It is not published. {}", refusal.sentence()))),
    };
    let shrinks_at = plan.shrinks_at();
    let sentences: Vec<String> = plan.notes.into_iter().chain(next_step).collect();
    let published = plan.published.unwrap_or_else(Subset::nothing);
    Some(Row {
        publication: table.publication.name.clone(),
        table: Some(oid),
        table_name: Some(table.relation.name.clone()),
        shapes: store::count(id, oid),
        state,
        filter: published.filter(),
        columns: published.columns.map(Vec::from_iter),
        shrinks_at,
        gap_closed_at: table.history().gap_closed_at(),
        detail: (!sentences.is_empty()).then(|| sentences.join(" ")),
    })
}

fn describe(subset: &Subset) -> String {
    let columns = subset.columns.clone().map(|columns| format!("the columns {}", Vec::from_iter(columns).join(", ")));
    let rows = subset.filter().map(|filter| format!("rows where {filter}"));
    format!("{} of {}", columns.as_deref().unwrap_or("all columns"), rows.as_deref().unwrap_or("all rows"))
}
