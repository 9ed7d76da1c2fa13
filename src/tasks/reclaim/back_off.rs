//! Has the worker wait twice as long after each vacuum or rebuild that gave nothing back.
//!
//! A try is counted as it begins, so one that ends in a crash or with `work_hours` counts too.

use std::time::Duration;

use crate::pg::{DAY, Sql, Timestamp, hooks, transaction};
use crate::settings;
use crate::storage::parts::Part;

const LONGEST_WAIT: Duration = DAY.saturating_mul(7);

/// When the worker may work on this file again, if not now.
pub fn next_try(part: &Part) -> Option<Timestamp> {
    let (tries, tried_at): (i32, Timestamp) = Sql::as_extension_owner().optional(
        "SELECT tries, tried_at FROM synapse_prune.vain_tries WHERE relation = $1 AND size <= $2",
        &[&part.oid, &part.bytes],
    )?;
    let due = tried_at + wait_after(tries, settings::INTERVAL.duration());
    (due > Timestamp::now() && hooks::guard("back_off")).then_some(due)
}

fn wait_after(tries: i32, interval: Duration) -> Duration {
    interval.saturating_mul(2_u32.saturating_pow(tries.cast_unsigned())).min(LONGEST_WAIT)
}

/// On a full disk the work must go on without this, so an error is dropped.
pub fn count_try(part: &Part) {
    let _ = transaction::catching(|| {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.vain_tries AS last VALUES ($1, $2, 1, clock_timestamp())
             ON CONFLICT (relation) DO UPDATE
             SET size = $2, tries = CASE WHEN last.size <= $2 THEN last.tries + 1 ELSE 1 END, tried_at = excluded.tried_at",
            &[&part.oid, &part.bytes],
        )
    });
}

/// Forgets the tries if the file has shrunk. Otherwise the wait begins now.
pub fn end_try(part: &Part) {
    let _ = transaction::catching(|| {
        let sql = Sql::as_extension_owner();
        sql.execute(
            "DELETE FROM synapse_prune.vain_tries WHERE relation = $1 AND coalesce(pg_relation_size($1), 0) < size",
            &[&part.oid],
        );
        sql.execute(
            "UPDATE synapse_prune.vain_tries SET tried_at = clock_timestamp() WHERE relation = $1",
            &[&part.oid],
        )
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_a_week() {
        let minutes = [1, 2, 5, 11, 500].map(|tries| wait_after(tries, Duration::from_secs(300)).as_secs() / 60);
        assert_eq!(minutes, [10, 20, 160, 10_080, 10_080]);
    }
}
