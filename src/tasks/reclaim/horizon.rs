//! Vacuum removes a row only once no snapshot can see it. This waits for that, and names who is in the way.

use std::time::{Duration, Instant};

use super::job::{Context, POLL, Step};
use crate::outcome::{Finding, Outcome, reasons};
use crate::pg::maintenance::pages::NextXid;
use crate::pg::{Oid, Timestamp, activity, quote_literal, server};
use crate::words;

/// A standby reports its snapshots only every ten seconds.
const PATIENCE_WITH_STANDBYS: Duration = Duration::from_secs(25);
/// From these ages, `prune_check()` warns.
const OLD: Duration = Duration::from_secs(600);
const OLD_IN_TRANSACTIONS: i32 = 1_000_000;

/// A wait for all transactions that are open at its first step.
#[derive(Default)]
pub struct HorizonWait(Option<(NextXid, Instant)>);

impl HorizonWait {
    pub fn step(&mut self, table: Oid, context: &mut Context) -> Result<Step, Outcome> {
        let (next_xid, began) = *self.0.get_or_insert_with(|| (NextXid::now(), Instant::now()));
        if next_xid.is_behind_horizon(table) {
            return Ok(Step::Finished);
        }
        if began.elapsed() < context.patience() && !*context.met_old_snapshot {
            return Ok(POLL);
        }
        let holder = oldest_holder();
        let is_standby = holder.as_ref().is_some_and(|holder| holder.is_streaming);
        if is_standby && began.elapsed() < PATIENCE_WITH_STANDBYS && !*context.met_old_snapshot {
            return Ok(POLL);
        }
        *context.met_old_snapshot = true;
        let gone = || reasons::old_snapshot("A transaction that was just ending", "The next run goes on from here.");
        Err(holder.map_or_else(gone, |holder| holder.outcome))
    }
}

struct Holder {
    outcome: Outcome,
    since: Option<Timestamp>,
    /// In transactions.
    age: i32,
    is_streaming: bool,
    /// It belongs to no process, so it will not end by itself.
    is_abandoned: bool,
}

/// A writer in another database counts too: every snapshot taken here must allow for it.
fn oldest_holder() -> Option<Holder> {
    let (kind, name, about, since, age): (String, String, String, Option<Timestamp>, i32) =
        activity::sql().planned_freely().optional(
            "SELECT * FROM (
                 SELECT 'process', pid::text, coalesce(nullif(application_name, ''), backend_type), xact_start,
                        greatest(age(backend_xid), CASE WHEN datid = $1 THEN age(backend_xmin) END)
                 FROM pg_stat_activity
                 WHERE pid <> pg_backend_pid() AND datid IS NOT NULL
                   AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
               UNION ALL
                 SELECT 'standby', application_name, '', NULL, age(backend_xmin) FROM pg_stat_replication
               UNION ALL
                 SELECT 'prepared', gid, quote_ident(database), prepared, age(transaction) FROM pg_prepared_xacts
               UNION ALL
                 SELECT CASE WHEN active THEN 'slot' ELSE 'idle slot' END, slot_name, '', NULL, age(xmin)
                 FROM pg_replication_slots
               UNION ALL
                 SELECT 'setting', '', '', NULL, nullif(current_setting('vacuum_defer_cleanup_age', true)::int, 0)
             ) holder(kind, name, about, since, age)
             WHERE age IS NOT NULL ORDER BY age DESC, since LIMIT 1",
            &[&server::database()],
        )?;
    let open = since.map(|since| format!(", open since {since},")).unwrap_or_default();
    let held_by = |who: String, remedy: &str| reasons::old_snapshot(who + &open, remedy);
    let quoted = quote_literal(&name);
    let outcome = match kind.as_str() {
        "process" if about == "pg_dump" => held_by(
            format!("The backup by pg_dump in process {name}"),
            "Let it finish; the next run goes on from here.",
        ),
        "process" => held_by(
            format!("The transaction of process {name} ({about})"),
            &format!("Let it end, or as a superuser run SELECT pg_terminate_backend({name})."),
        ),
        "standby" => held_by(format!("Standby {quoted}"), "End its long queries, or turn hot_standby_feedback off."),
        "prepared" => held_by(
            format!("Prepared transaction {quoted}"),
            &format!(
                "Have its owner finish it. To give up its changes, as a superuser in database {about} run ROLLBACK PREPARED {quoted}."
            ),
        ),
        "slot" => held_by(format!("Replication slot {quoted}"), "End the long queries on its standby."),
        "idle slot" => held_by(
            format!("Replication slot {quoted}"),
            &format!(
                "Start its standby. If that is gone for good, as a superuser run SELECT pg_drop_replication_slot({quoted})."
            ),
        ),
        _ => reasons::cleanup_deferred(words::count(age.into(), "transaction")),
    };
    let is_streaming = matches!(kind.as_str(), "standby" | "slot");
    Some(Holder { outcome, since, age, is_streaming, is_abandoned: !is_streaming && kind != "process" })
}

/// The row `vacuum_horizon` of `prune_check()`.
pub fn finding() -> Finding {
    const NAME: &str = "vacuum_horizon";
    let is_old = |holder: &Holder| {
        holder.is_abandoned
            || holder.age >= OLD_IN_TRANSACTIONS
            || holder.since.is_some_and(|since| Timestamp::now().since(since) >= OLD)
    };
    match oldest_holder().filter(is_old).map(|holder| holder.outcome) {
        Some(outcome) => Finding::warning(NAME, outcome.cause + ".", outcome.remedy),
        None => Finding::ok(NAME, format!("No snapshot has held vacuum back for {} or more.", words::duration(OLD))),
    }
}
