//! `synapse_auto_compressor`, which many servers run from cron.

use super::StateStore;
use crate::outcome::{Outcome, reasons};
use crate::pg::{hooks, server};

const HEADS: &str = "state_compressor_state";

impl StateStore<'_> {
    pub fn has_outside_compressor_tables(&self) -> bool {
        self.synapse.table_id(HEADS).is_some()
    }

    /// Those of these groups that its next run will build on.
    pub fn outside_compressor_heads(&self, ids: &[i64]) -> Result<Vec<i64>, Outcome> {
        if !self.has_outside_compressor_tables() {
            return Ok(Vec::new());
        }
        let table = self.synapse.require(HEADS)?;
        if !self.sql().one::<bool>("SELECT has_table_privilege($1, 'SELECT')", &[&table.oid]) {
            return Err(reasons::unreadable_compressor_table(&table.name, server::role_name(self.synapse.owner)));
        }
        let query = "SELECT current_head FROM $schema.state_compressor_state WHERE current_head = ANY ($1)";
        Ok(self.sql().planned_freely().rows(query, &[&ids.to_vec()]))
    }

    /// The tool takes no lock and sets no `application_name`. But for as long as it runs, it keeps a connection whose
    /// last statement was on one of its own tables.
    pub fn keep_outside_compressor_out(&self) -> Result<(), Outcome> {
        if !self.has_outside_compressor_tables() || !hooks::guard("outside_compressor") {
            return Ok(());
        }
        let process: Option<i32> = server::activity().optional(
            "SELECT pid FROM pg_stat_get_activity(NULL)
             WHERE datid = $1 AND pid <> pg_backend_pid() AND backend_type = 'client backend'
               AND query ~ 'state_compressor_(state|progress|total_progress)' AND query !~* '^\\s*drop\\s'",
            &[&server::database()],
        );
        process.map_or(Ok(()), |process| Err(reasons::outside_compressor(process)))
    }
}
