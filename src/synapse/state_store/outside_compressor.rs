//! `synapse_auto_compressor`, which many servers run from cron.
//!
//! It reads a chunk of a room, garbage included, and later writes new edges and rows with no lock and no check that
//! the groups still exist. So no group may be removed or rewritten between its read and its write. Two facts of its
//! source let us prove that none is:
//!
//! 1. Every run, the first included, begins with `CREATE TABLE IF NOT EXISTS` in Synapse's schema. That takes a lock on
//!    the schema, also if the table exists.
//! 2. From then until it ends, a run keeps that connection open, and sends only statements on its own tables there.
//!
//! We lock the schema until we commit, and *then* look for such a connection. A run that began before our lock has
//! ended, or is seen. One that begins after it reads nothing before our commit.

use super::StateStore;
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::{hooks, server, transaction};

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

    /// After `Ok`, no run of it is under way, and none begins until this (sub)transaction ends.
    pub fn keep_outside_compressor_out(&self) -> Result<(), Outcome> {
        if hooks::guard("outside_compressor_starts") {
            let lock = || self.sql().in_frame(|| Lock::schema(self.synapse.namespace).acquire(Until::TransactionEnds));
            transaction::catching(lock).map_err(|error| Outcome { error: Some(error), ..reasons::schema_in_use() })?;
        }
        if !hooks::guard("outside_compressor") {
            return Ok(());
        }
        let suspect: Option<(i32, bool)> = server::activity().optional(
            "SELECT pid, state IS NOT DISTINCT FROM 'disabled' FROM pg_stat_get_activity(NULL)
             WHERE datid = $1 AND pid <> pg_backend_pid() AND backend_type = 'client backend'
               AND (query ~ 'state_compressor_(state|progress|total_progress)' AND query !~* '^\\s*drop\\s'
                    OR $2 AND state = 'disabled')",
            &[&server::database(), &self.has_outside_compressor_tables()],
        );
        match suspect {
            Some((process, true)) => Err(reasons::activity_hidden(process)),
            Some((process, false)) => Err(reasons::outside_compressor(process)),
            None => Ok(()),
        }
    }
}
