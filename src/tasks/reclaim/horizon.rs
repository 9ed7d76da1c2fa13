//! Vacuum removes a row only once no snapshot can see it. This waits for that, and names who is in the way.

use std::time::{Duration, Instant};

use super::job::{Context, POLL, Step};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::pages::NextXid;
use crate::pg::{Oid, Sql, Timestamp, server};
use crate::tasks::Finding;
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
        if next_xid.is_passed(table) {
            return Ok(Step::Finished);
        }
        if began.elapsed() < context.patience() && !*context.held_back {
            return Ok(POLL);
        }
        let holder = oldest_holder();
        let is_standby = holder.as_ref().is_some_and(|holder| holder.is_streaming);
        if is_standby && began.elapsed() < PATIENCE_WITH_STANDBYS && !*context.held_back {
            return Ok(POLL);
        }
        *context.held_back = true;
        Err(holder
            .map_or_else(|| reasons::old_snapshot("A transaction", "The next run goes on from here."), Holder::outcome))
    }
}

struct Holder {
    who: String,
    remedy: String,
    since: Option<Timestamp>,
    /// In transactions.
    age: i32,
    is_streaming: bool,
    /// No process stands behind it, so it will not end by itself.
    is_abandoned: bool,
}

impl Holder {
    fn outcome(self) -> Outcome {
        let since = self.since.map(|since| format!(", open since {since},")).unwrap_or_default();
        reasons::old_snapshot(format!("{}{since}", self.who), self.remedy)
    }
}

/// A writer in another database counts too: every snapshot taken here must allow for it.
fn oldest_holder() -> Option<Holder> {
    let (who, remedy, since, age, is_streaming, is_abandoned) = Sql::as_extension_owner().planned_freely().optional(
        "SELECT who, remedy, since, age, is_streaming, is_abandoned FROM (
             SELECT format('The transaction of process %s', pid),
                    format('Let it end, or run SELECT pg_terminate_backend(%s).', pid), xact_start,
                    greatest(age(backend_xid), CASE WHEN datid = $1 THEN age(backend_xmin) END), false, false
             FROM pg_stat_activity
             WHERE pid <> pg_backend_pid() AND datid IS NOT NULL
               AND pid NOT IN (SELECT pid FROM pg_stat_progress_vacuum)
           UNION ALL
             SELECT format('Standby %L', application_name), 'End its long queries, or turn hot_standby_feedback off.',
                    NULL, age(backend_xmin), true, false
             FROM pg_stat_replication
           UNION ALL
             SELECT format('Prepared transaction %L', gid),
                    format('Run COMMIT PREPARED or ROLLBACK PREPARED in database %I.', database), prepared,
                    age(transaction), false, true
             FROM pg_prepared_xacts
           UNION ALL
             SELECT format('Replication slot %L', slot_name),
                    format('Let its standby catch up, or run SELECT pg_drop_replication_slot(%L).', slot_name),
                    NULL, age(xmin), active, NOT active
             FROM pg_replication_slots) holder(who, remedy, since, age, is_streaming, is_abandoned)
         WHERE age IS NOT NULL ORDER BY age DESC, since LIMIT 1",
        &[&server::database()],
    )?;
    Some(Holder { who, remedy, since, age, is_streaming, is_abandoned })
}

/// The row `vacuum_horizon` of `prune_check()`.
pub fn finding() -> Finding {
    const NAME: &str = "vacuum_horizon";
    let is_old = |holder: &Holder| {
        holder.is_abandoned
            || holder.age >= OLD_IN_TRANSACTIONS
            || holder.since.is_some_and(|since| Timestamp::now().since(since) >= OLD)
    };
    match oldest_holder().filter(is_old).map(Holder::outcome) {
        Some(outcome) => Finding::warning(NAME, outcome.cause + ".", outcome.remedy),
        None => Finding::ok(NAME, format!("No snapshot has held vacuum back for {} or more.", words::duration(OLD))),
    }
}
