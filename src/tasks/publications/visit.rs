//! The task's work on one table. It plans without locks and, only if there is something to write, again under them.

use std::time::{Duration, Instant};

use super::history::TableHistory;
use super::plan::{Plan, Verdict};
use super::publication::Publication;
use super::store;
use super::table::Table;
use crate::outcome::Outcome;
use crate::pg::publishing::locks::{self, Access};
use crate::pg::{Oid, Timestamp, hooks};
use crate::settings;
use crate::storage::space;

const LOCK_TIMEOUT: Duration = Duration::from_millis(50);

pub enum Visit {
    Unchanged,
    Lingers(Timestamp),
    Dropped,
    DroppedInUse(Outcome),
    Narrowed,
    Widened,
    Blocked(Outcome),
}

/// Sets `has_locked` before it takes locks, so that the caller knows of them after an error too.
pub fn table(publication: &Publication, oid: Oid, is_dry_run: bool, has_locked: &mut bool) -> Result<Visit, Outcome> {
    let table = Table::load(publication, oid);
    let plan = table.as_ref().map(Plan::make);
    if is_dry_run {
        return Ok(plan.map_or(Visit::Unchanged, result_of));
    }
    if let Some(visit) = plan.and_then(|plan| without_writing(publication, oid, plan)) {
        return Ok(visit);
    }
    *has_locked = true;
    lock_and_reload(publication).map_or(Ok(Visit::Unchanged), |publication| act(&publication, oid))
}

/// Locks the registry, and returns the publication if it is still ours to alter on the same terms.
pub fn lock_and_reload(seen: &Publication) -> Option<Publication> {
    locks::registry(seen.oid, Access::Shared, LOCK_TIMEOUT);
    Publication::find(seen.oid).filter(|now| (now.id, now.owner) == (seen.id, seen.owner) && now.check_kind().is_ok())
}

fn result_of(plan: Plan) -> Visit {
    match plan.verdict {
        Verdict::UpToDate => Visit::Unchanged,
        Verdict::Widen { .. } => Visit::Widened,
        Verdict::Shrink { to: Some(_) } => Visit::Narrowed,
        Verdict::DropNow(Some(refusal)) => Visit::DroppedInUse(refusal),
        Verdict::Shrink { to: None } | Verdict::DropNow(None) => Visit::Dropped,
        Verdict::Blocked(refusal) => Visit::Blocked(refusal),
    }
}

/// `None` if there is something to write.
fn without_writing(publication: &Publication, table: Oid, plan: Plan) -> Option<Visit> {
    let has_stale_gap = || TableHistory { publication: publication.id, table }.gap_closed_at().is_some();
    match plan.verdict {
        Verdict::Shrink { .. } => plan.shrinks_at().filter(|at| *at > Timestamp::now()).map(Visit::Lingers),
        Verdict::UpToDate if !plan.is_used && has_stale_gap() => None,
        Verdict::UpToDate | Verdict::Blocked(_) if plan.lingering.is_none() => Some(result_of(plan)),
        _ => None,
    }
}

/// Decides again with adds locked out, and carries that out.
fn act(publication: &Publication, oid: Oid) -> Result<Visit, Outcome> {
    let history = TableHistory { publication: publication.id, table: oid };
    if hooks::guard("membership_lock") {
        locks::membership(publication.oid, oid, Access::Exclusive, LOCK_TIMEOUT);
    }
    let Some(table) = Table::load(publication, oid) else {
        store::mark_lost(publication.id, oid);
        history.forget();
        return Ok(Visit::Unchanged);
    };
    let plan = Plan::make(&table);
    match plan.verdict {
        Verdict::UpToDate | Verdict::Blocked(_) => {
            history.clear_unneeded(plan.is_used);
            return Ok(result_of(plan));
        }
        Verdict::Shrink { .. } => {
            space::ensure(0)?;
            let now = Timestamp::now();
            let due = plan.shrinks_at().unwrap_or_else(|| {
                history.start_linger(now, !plan.is_used);
                now + settings::PUBLICATION_LINGER.duration()
            });
            if due > now {
                return Ok(Visit::Lingers(due));
            }
        }
        // A repair is small, and too urgent to wait for free space.
        Verdict::Widen { .. } | Verdict::DropNow(_) => {}
    }
    locks::definition(publication.oid, LOCK_TIMEOUT);
    let Some(table) = table.lock_definition(LOCK_TIMEOUT) else { return Ok(Visit::Unchanged) };
    // The table or the publication may have been altered before we had these locks.
    let plan = Plan::make(&table);
    hooks::pause_in_statement("before_alter_publication");
    match &plan.verdict {
        Verdict::UpToDate | Verdict::Blocked(_) => {}
        Verdict::Shrink { .. } if plan.shrinks_at().is_none_or(|due| due > Timestamp::now()) => {
            return Ok(Visit::Lingers(Timestamp::now()));
        }
        Verdict::Shrink { to } => table.publish(true, to.as_ref()),
        Verdict::DropNow(_) => table.publish(true, None),
        Verdict::Widen { to, has_gap } => {
            table.lock_out_writers(Instant::now() + LOCK_TIMEOUT);
            table.publish(plan.published.is_some(), Some(to));
            if *has_gap {
                history.close_gap();
            }
        }
    }
    history.clear_unneeded(plan.is_used);
    Ok(result_of(plan))
}
