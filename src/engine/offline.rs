//! Runs the tasks of one table in a single transaction, which ends by rewriting the table without the rows that went.

use super::record::Record;
use super::{Report, gates};
use crate::outcome::{Outcome, Status, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::transaction::{self, Caught, Commits};
use crate::pg::{activity, hooks, lock_wait, report};
use crate::synapse::Synapse;
use crate::tasks::offline_rewrite::OfflineRewrite;
use crate::tasks::reclaim::orphans;
use crate::tasks::{Request, Spec, reclaim};
use crate::words;

enum RolledBack {
    /// No work had been done.
    NotBegun,
    Failed(Outcome),
}

impl From<Caught> for RolledBack {
    fn from(error: Caught) -> Self {
        Self::Failed(error.into())
    }
}

/// `run` runs the tasks as its argument asks. `None` if nothing was changed, and they should run as usual.
pub fn with_rewrite(
    specs: &[&Spec],
    request: &Request,
    run: impl FnOnce(&Request) -> Vec<Report>,
) -> Option<Vec<Report>> {
    let attempt = || {
        let synapse = Synapse::locate().map_err(|_| RolledBack::NotBegun)?;
        // Whatever stands in the way now, the usual path reports it.
        let begun = transaction::attempt(|| {
            gates::check_install().and_then(|()| gates::check_may_write()).and_then(|()| gates::check_alone())?;
            OfflineRewrite::begin(&synapse, specs)
        });
        let rewrite = begun.ok().flatten().ok_or(RolledBack::NotBegun)?;
        let reports = run(&Request { commits: Commits::AfterRewrite, ..request.clone() });
        finish(rewrite, request).map_err(RolledBack::Failed)?;
        Ok(reports)
    };
    let announce =
        || gates::check_install().and_then(|()| gates::check_may_write()).map(|()| orphans::expect_rewrite());
    request.commits.transaction(|| transaction::attempt(announce)).ok()?;
    match request.commits.transaction(|| transaction::attempt(attempt)) {
        Ok(reports) => {
            // Autovacuum has seen none of these rows go. A failure only leaves the statistics as they were.
            let _ = request.commits.transaction(|| transaction::attempt(|| OfflineRewrite::analyze(specs)));
            Some(reports)
        }
        Err(RolledBack::NotBegun) => None,
        Err(RolledBack::Failed(outcome)) => {
            report::notice(format!(
                "The rewrite of a table was undone, so its rows are deleted one by one. {}.",
                outcome.cause
            ));
            None
        }
    }
}

fn finish(rewrite: OfflineRewrite, request: &Request) -> Result<(), Outcome> {
    if hooks::guard("rewrite_alone") {
        gates::check_alone()?;
    }
    let (table, bytes_given_back) = rewrite.finish()?;
    if hooks::guard("rewrite_alone") {
        // An older snapshot would see the new rows beside the old edges. New connections now wait for our commit.
        lock_wait::up_to(gates::TIME_TO_DISCONNECT, || Lock::connections().acquire(Until::TransactionEnds));
        gates::check_alone()?;
        if !activity::has_no_other_readers() {
            return Err(reasons::other_clients("a standby or a prepared transaction", "see pg_stat_replication"));
        }
    }
    if bytes_given_back > 0 {
        let summary =
            format!("Rewrote {table}, which gave {} back to the file system.", words::bytes(bytes_given_back));
        let rewritten = Report { summary, bytes_given_back, ..Report::new(reclaim::NAME, Status::Done) };
        Record::begin().save(&rewritten, request.commits);
        report::notice(rewritten.sentence());
    }
    Ok(())
}
