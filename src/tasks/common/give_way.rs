//! Avoids conflicts with Synapse's own clean-up jobs.
//!
//! They work on the same rows at REPEATABLE READ, and fail whenever we commit the removal of one. The job for the cache
//! table retries at once, and after five failures in a row it stops until Synapse restarts. So we start no batch while
//! it is in a transaction, and sleep after a batch that overlapped with it or blocked anyone.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::pg::{activity, hooks, server};
use crate::synapse::streams;

const REST: Duration = Duration::from_secs(1);
pub const DETAIL: &str = "Making way for another transaction on the same rows, such as Synapse's own clean-up.";

thread_local! {
    /// Outlasts a run, so that calls of `prune_now()` in a loop sleep too.
    static LAST_CONFLICT: Cell<Option<(&'static str, Instant)>> = const { Cell::new(None) };
}

/// How long to leave the table alone, if at all. Ask before a batch deletes, and after.
pub fn rest_needed(table: &'static str) -> Option<Duration> {
    if !hooks::guard("make_way") {
        return None;
    }
    if let Some((last_table, last_time)) = LAST_CONFLICT.get()
        && last_table == table
        && let Some(rest_left) = REST.checked_sub(last_time.elapsed())
    {
        return Some(rest_left);
    }
    if !is_in_use(table) {
        return None;
    }
    LAST_CONFLICT.set(Some((table, Instant::now())));
    Some(REST)
}

fn is_in_use(table: &str) -> bool {
    // The job may fail without ever waiting for us, so it is also recognised by its statements.
    let statements = streams::cleanup_statements(table);
    activity::sql().one(
        "SELECT EXISTS (
             SELECT FROM pg_stat_get_activity(NULL)
             WHERE datid = $1 AND pid <> pg_backend_pid()
               AND (state = 'active' OR xact_start > clock_timestamp() - interval '1 minute')
               AND (query ~ $2
                    OR wait_event = 'transactionid' AND pg_backend_pid() = ANY(pg_blocking_pids(pid))))",
        &[&server::database(), &statements],
    )
}
