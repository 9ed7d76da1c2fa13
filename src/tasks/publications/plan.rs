//! Compares what is published of a table with what its shapes use. Reads only: the task, its dry run, the view and
//! `prune_check()` all go by the same verdict.

use super::cover::Cover;
use super::publication::MOST_FILTERS;
use super::store;
use super::table::Table;
use crate::outcome::{Outcome, reasons};
use crate::pg::Timestamp;
use crate::pg::publishing::SERVER_MAJOR;
use crate::settings;

pub enum Verdict {
    /// What is published is what should be.
    Settled,
    /// Too little is published, or it no longer suits the table. `has_gap` if a shape may be missing changes.
    Widen { to: Cover, has_gap: bool },
    /// After the linger. `None` takes the table out.
    Shrink { to: Option<Cover> },
    /// Take it out now, because writes to it fail. If shapes use it, this is why they cannot be served.
    Withdraw(Option<Outcome>),
    /// It needs a change that only a person can make possible.
    Blocked(Outcome),
}

pub struct Plan {
    pub published: Option<Cover>,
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
            None if !is_used => Verdict::Settled,
            Some(published) if !is_used && table.breaks_writes(published) => {
                notes.push("What is published does not suit its replica identity, so writes to it fail.".into());
                Verdict::Withdraw(None)
            }
            Some(_) if !is_used => Verdict::Shrink { to: None },
            Some(_) if let Err(refusal) = table.check_identity() => {
                notes.push(refusal.sentence());
                Verdict::Withdraw(Some(refusal))
            }
            _ => serve_shapes(table, published.as_ref().map(|published| &published.cover), &mut notes)
                .unwrap_or_else(Verdict::Blocked),
        };
        let lingering = table.notes().lingering();
        Self { published: published.map(|published| published.cover), is_used, verdict, notes, lingering }
    }

    /// When the linger ends, if the task has seen it begin.
    pub fn shrinks_at(&self) -> Option<Timestamp> {
        let (since, was_unused) = self.lingering?;
        let applies = matches!(self.verdict, Verdict::Shrink { .. }) && was_unused != self.is_used;
        applies.then(|| since + settings::PUBLICATION_LINGER.duration())
    }
}

fn serve_shapes(table: &Table, published: Option<&Cover>, notes: &mut Vec<String>) -> Result<Verdict, Outcome> {
    let (publication, whole) = (table.publication, Cover::default());
    if !publication.narrows() && published == Some(&whole) {
        notes.extend(table.fit(&whole).1);
        return Ok(Verdict::Settled);
    }
    // Before any of their text is parsed.
    if let Some(role) = store::stranger(publication, table.relation.oid) {
        return Err(reasons::untrusted_shapes(&table.relation.name, role));
    }
    let demand_under = |columns, filters| store::demand(publication.id, table.relation.oid, columns, filters);
    let (demand, hazard) = demand_under(publication.narrow_columns, publication.max_filters);
    let (wanted, why_more) = table.fit(&demand);
    notes.extend(hazard.filter(|_| SERVER_MAJOR >= 15).map(|hazard| format!("All rows are published: {hazard}.")));
    notes.extend(why_more);
    let Some(published) = published else {
        table.check_kind()?;
        table.check_identity()?;
        table.check_owner()?;
        return Ok(Verdict::Widen { to: wanted, has_gap: true });
    };
    if *published == wanted {
        return Ok(Verdict::Settled);
    }
    table.check_owner()?;
    // Keep what is published through the linger, if that is still safe.
    let mut both = wanted.clone();
    both.extend(published);
    let both = table.fit(&both).0;
    Ok(match both == *published {
        true => Verdict::Shrink { to: Some(wanted) },
        false => {
            Verdict::Widen { to: both, has_gap: !published.includes(&demand_under(true, MOST_FILTERS as usize).0) }
        }
    })
}
