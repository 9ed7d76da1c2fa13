//! Compares what is published of a table with what its shapes use. Reads only: the task, its dry run, the view and
//! `prune_check()` all use the same verdict.

use super::publication::MAX_FILTERS;
use super::store;
use super::subset::Subset;
use super::table::Table;
use crate::outcome::{Outcome, reasons};
use crate::pg::Timestamp;
use crate::pg::publishing::SERVER_MAJOR;
use crate::settings;

pub enum Verdict {
    /// Nothing to alter.
    UpToDate,
    /// Too little is published, or it no longer suits the table. `has_gap` if a shape may be missing changes.
    Widen { to: Subset, has_gap: bool },
    /// After the linger. `None` drops the table from the publication.
    Shrink { to: Option<Subset> },
    /// Unpublish it now, because writes to it fail. If shapes use it, this is why they cannot be served.
    DropNow(Option<Outcome>),
    /// It needs a change that only an administrator can make possible.
    Blocked(Outcome),
}

pub struct Plan {
    pub published: Option<Subset>,
    pub is_used: bool,
    pub verdict: Verdict,
    /// Sentences on why more or less is published than the shapes ask for.
    pub notes: Vec<String>,
    pub lingering: Option<(Timestamp, bool)>,
}

impl Plan {
    pub fn make(table: &Table) -> Self {
        let (id, oid) = (table.publication.id, table.relation.oid);
        let (published, is_used, mut notes) = (table.published(), store::has_shapes(id, oid), Vec::new());
        let verdict = match &published {
            None if !is_used => Verdict::UpToDate,
            Some(published) if !is_used && table.breaks_writes(published) => {
                notes.push("What is published does not suit its replica identity, so writes to it fail.".into());
                Verdict::DropNow(None)
            }
            Some(_) if !is_used => Verdict::Shrink { to: None },
            Some(_) if let Err(refusal) = table.check_identity() => {
                notes.push(refusal.sentence());
                Verdict::DropNow(Some(refusal))
            }
            _ => serve_shapes(table, published.as_ref().map(|published| &published.subset), &mut notes)
                .unwrap_or_else(Verdict::Blocked),
        };
        let lingering = table.history().lingering();
        Self { published: published.map(|published| published.subset), is_used, verdict, notes, lingering }
    }

    /// When the linger ends, if the task has seen it begin.
    pub fn shrinks_at(&self) -> Option<Timestamp> {
        let (since, was_unused) = self.lingering?;
        let applies = matches!(self.verdict, Verdict::Shrink { .. }) && was_unused != self.is_used;
        applies.then(|| since + settings::PUBLICATION_LINGER.duration())
    }
}

fn serve_shapes(table: &Table, published: Option<&Subset>, notes: &mut Vec<String>) -> Result<Verdict, Outcome> {
    let (publication, whole) = (table.publication, Subset::default());
    if !publication.narrows() && published == Some(&whole) {
        notes.extend(table.safe_superset(&whole).1);
        return Ok(Verdict::UpToDate);
    }
    // Before any of their text is parsed.
    if let Some(role) = store::untrusted_role(publication, table.relation.oid) {
        return Err(reasons::untrusted_shapes(&table.relation.name, role));
    }
    let union_with = |columns, filters| store::union_of_shapes(publication.id, table.relation.oid, columns, filters);
    let (union, hazard) = union_with(publication.narrow_columns, publication.max_filters);
    let (wanted, why_more) = table.safe_superset(&union);
    notes.extend(hazard.filter(|_| SERVER_MAJOR >= 15).map(|hazard| format!("All rows are published: {hazard}.")));
    notes.extend(why_more);
    let Some(published) = published else {
        table.check_kind()?;
        table.check_identity()?;
        table.check_owner()?;
        return Ok(Verdict::Widen { to: wanted, has_gap: true });
    };
    if *published == wanted {
        return Ok(Verdict::UpToDate);
    }
    table.check_owner()?;
    // Keep what is published through the linger, if that is still safe.
    let mut both = wanted.clone();
    both.extend(published);
    let both = table.safe_superset(&both).0;
    Ok(match both == *published {
        true => Verdict::Shrink { to: Some(wanted) },
        false => Verdict::Widen { to: both, has_gap: !published.includes(&union_with(true, MAX_FILTERS as usize).0) },
    })
}
