//! What the task does with one table: it looks without locks, and only if there is something to write, again with them.

use std::time::{Duration, Instant};

use super::notes::Notes;
use super::plan::{Plan, Verdict};
use super::publication::Publication;
use super::store;
use super::table::Table;
use crate::outcome::Outcome;
use crate::pg::publishing::locks::{self, Access};
use crate::pg::{Oid, Timestamp, hooks};
use crate::settings;
use crate::storage::space;

const PATIENCE: Duration = Duration::from_millis(50);

/// What came of visiting a table.
pub enum Visit {
    Left,
    Lingers(Timestamp),
    Dropped,
    Withdrawn(Outcome),
    Narrowed,
    Widened,
    Blocked(Outcome),
}

/// Sets `has_locked` before it takes locks, so that the caller knows of them after an error too.
pub fn table(publication: &Publication, oid: Oid, is_dry_run: bool, has_locked: &mut bool) -> Result<Visit, Outcome> {
    let table = Table::load(publication, oid);
    let plan = table.as_ref().map(Plan::make);
    if is_dry_run {
        return Ok(plan.map_or(Visit::Left, foresee));
    }
    if let Some(visit) = plan.and_then(|plan| without_writing(publication, oid, plan)) {
        return Ok(visit);
    }
    *has_locked = true;
    relock(publication).map_or(Ok(Visit::Left), |publication| act(&publication, oid))
}

/// Locks the registry, and returns the publication if it is still ours to alter on the same terms.
pub fn relock(seen: &Publication) -> Option<Publication> {
    locks::registry(seen.oid, Access::Shared, PATIENCE);
    Publication::find(seen.oid).filter(|now| (now.id, now.owner) == (seen.id, seen.owner) && now.check_kind().is_ok())
}

fn foresee(plan: Plan) -> Visit {
    match plan.verdict {
        Verdict::Settled => Visit::Left,
        Verdict::Widen { .. } => Visit::Widened,
        Verdict::Shrink { to: Some(_) } => Visit::Narrowed,
        Verdict::Withdraw(Some(refusal)) => Visit::Withdrawn(refusal),
        Verdict::Shrink { to: None } | Verdict::Withdraw(None) => Visit::Dropped,
        Verdict::Blocked(refusal) => Visit::Blocked(refusal),
    }
}

/// `None` if there is something to write.
fn without_writing(publication: &Publication, table: Oid, plan: Plan) -> Option<Visit> {
    let has_stale_gap = || Notes { publication: publication.id, table }.gap_closed_at().is_some();
    match plan.verdict {
        Verdict::Shrink { .. } => plan.shrinks_at().filter(|at| *at > Timestamp::now()).map(Visit::Lingers),
        Verdict::Settled if !plan.is_used && has_stale_gap() => None,
        Verdict::Settled | Verdict::Blocked(_) if plan.lingering.is_none() => Some(foresee(plan)),
        _ => None,
    }
}

/// Decides again with adds locked out, and carries that out.
fn act(publication: &Publication, oid: Oid) -> Result<Visit, Outcome> {
    let notes = Notes { publication: publication.id, table: oid };
    if hooks::guard("membership_lock") {
        locks::membership(publication.oid, oid, Access::Exclusive, PATIENCE);
    }
    let Some(table) = Table::load(publication, oid) else {
        store::mark_lost(publication.id, oid);
        notes.forget();
        return Ok(Visit::Left);
    };
    let plan = Plan::make(&table);
    match plan.verdict {
        Verdict::Settled | Verdict::Blocked(_) => {
            notes.settle(plan.is_used);
            return Ok(foresee(plan));
        }
        Verdict::Shrink { .. } => {
            space::ensure(0)?;
            let now = Timestamp::now();
            let due = plan.shrinks_at().unwrap_or_else(|| {
                notes.start_linger(now, !plan.is_used);
                now + settings::PUBLICATION_LINGER.duration()
            });
            if due > now {
                return Ok(Visit::Lingers(due));
            }
        }
        // A repair is small, and too urgent to wait for free space.
        Verdict::Widen { .. } | Verdict::Withdraw(_) => {}
    }
    locks::definition(publication.oid, PATIENCE);
    let Some(table) = table.pin(PATIENCE) else { return Ok(Visit::Left) };
    // The table or the publication may have been altered before we had these locks.
    let plan = Plan::make(&table);
    hooks::pause_in_statement("before_alter_publication");
    match &plan.verdict {
        Verdict::Settled | Verdict::Blocked(_) => {}
        Verdict::Shrink { .. } if plan.shrinks_at().is_none_or(|due| due > Timestamp::now()) => {
            return Ok(Visit::Lingers(Timestamp::now()));
        }
        Verdict::Shrink { to } => table.publish(true, to.as_ref()),
        Verdict::Withdraw(_) => table.publish(true, None),
        Verdict::Widen { to, has_gap } => {
            table.raise_barrier(Instant::now() + PATIENCE);
            table.publish(plan.published.is_some(), Some(to));
            if *has_gap {
                notes.close_gap();
            }
        }
    }
    notes.settle(plan.is_used);
    Ok(foresee(plan))
}
