//! What other processes are doing.

use pgrx::pg_sys;

use super::{LiteralSql, Sql, hooks, server};

/// The other clients of this database, each as a few words that identify it. Background workers are not clients.
pub fn other_clients() -> Vec<String> {
    sql().rows(
        "SELECT format('process %s (%s)', pid, concat_ws(', ', 'user ' || pg_get_userbyid(usesysid),
                       nullif(application_name, ''), 'from ' || host(client_addr),
                       CASE WHEN state = 'idle' THEN 'idle for ' || date_trunc('second', clock_timestamp() - state_change) END))
         FROM pg_stat_get_activity(NULL)
         WHERE datid = $1 AND backend_type = 'client backend' AND pid <> pg_backend_pid() ORDER BY backend_start",
        &[&server::database()],
    )
}

/// For statements on what other processes are doing now, which must read only the catalogue and the server's views.
/// Clears the server's snapshot of those views, which otherwise lasts for the whole transaction.
pub fn sql() -> LiteralSql {
    // SAFETY: frees the copy, which no row of a result points into.
    unsafe { pg_sys::pgstat_clear_snapshot() };
    // The extension's owner may no longer be a superuser, and then other roles' processes would look idle.
    if hooks::guard("sees_all_sessions") { Sql::as_superuser() } else { Sql::as_extension_owner() }
}

/// Whether nothing outside this database's clients could be reading its tables, or could be held up by their locks.
pub fn has_no_other_readers() -> bool {
    let query = "SELECT NOT EXISTS (SELECT FROM pg_prepared_xacts WHERE database = current_database())
                    AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_type = 'physical')
                    AND NOT EXISTS (SELECT FROM pg_stat_replication WHERE NOT EXISTS (
                                        SELECT FROM pg_replication_slots WHERE active_pid = pid AND slot_type = 'logical'))";
    sql().planned_freely().one(query, &[]) || !hooks::guard("rewrite_readers")
}
