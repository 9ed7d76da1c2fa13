//! Keeps out of the way of `synapse_auto_compressor`.

use crate::outcome::{Outcome, reasons};
use crate::pg::{Sql, hooks, server};
use crate::synapse::Synapse;

pub fn has_tables(synapse: &Synapse) -> bool {
    synapse.table("state_compressor_state").is_some()
}

/// The tool takes no lock and sets no `application_name`. But for as long as it runs, it keeps a connection whose last
/// statement was on one of its own tables.
pub fn check_absent(synapse: &Synapse) -> Result<(), Outcome> {
    if !has_tables(synapse) || !hooks::guard("outside_compressor") {
        return Ok(());
    }
    let sql = Sql::private();
    sql.execute("SELECT pg_stat_clear_snapshot()", &[]);
    let process: Option<i32> = sql.optional(
        "SELECT pid FROM pg_stat_get_activity(NULL)
         WHERE datid = $1 AND pid <> pg_backend_pid() AND backend_type = 'client backend'
           AND query ~ 'state_compressor_(state|progress|total_progress)' AND query !~* '^\\s*drop\\s'",
        &[&server::database()],
    );
    process.map_or(Ok(()), |process| Err(reasons::outside_compressor(process)))
}
