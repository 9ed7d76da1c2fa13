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

use std::time::Duration;

use super::StateStore;
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::{Sql, Timestamp, activity, hooks, server, transaction};
use crate::settings;

const HEADS: &str = "state_compressor_state";
/// From the tool's read of a chunk to its first write.
const LONGEST_PLANNING: Duration = Duration::from_secs(600);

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
        self.check_outside_compressor_is_visible()?;
        let running: Option<i32> = activity::sql().optional(
            r"SELECT pid FROM pg_stat_get_activity(NULL)
              WHERE datid = $1 AND pid <> pg_backend_pid() AND backend_type = 'client backend'
                AND application_name <> 'psql' AND query ~* '^\s*(create|select|insert|update)\s'
                AND query ~ 'state_compressor_(state|progress|total_progress)'",
            &[&server::database()],
        );
        if let Some(process) = running {
            return Err(reasons::outside_compressor(process));
        }
        match self.end_of_wait_after_restart() {
            Some(end) => Err(reasons::compressor_after_restart(end).until(Some(end))),
            None => Ok(()),
        }
    }

    /// Refuses settings under which a run could go on with no connection that we can recognise.
    pub fn check_outside_compressor_is_visible(&self) -> Result<(), Outcome> {
        if !self.has_outside_compressor_tables() {
            return Ok(());
        }
        let hidden = "SELECT pid FROM pg_stat_get_activity(NULL)
                      WHERE datid = $1 AND pid <> pg_backend_pid() AND backend_type = 'client backend'
                        AND state = 'disabled'";
        if let Some(process) = activity::sql().optional::<i32>(hidden, &[&server::database()]) {
            return Err(reasons::activity_hidden(process));
        }
        let ends_idle_sessions = "SELECT current_setting('idle_session_timeout') <> '0' OR EXISTS (
                                      SELECT FROM pg_db_role_setting, unnest(setconfig) setting
                                      WHERE setdatabase IN (0, $1) AND setting ~ '^idle_session_timeout=.*[1-9]')";
        if Sql::as_extension_owner().one(ends_idle_sessions, &[&server::database()])
            && hooks::guard("idle_session_timeout")
        {
            return Err(reasons::idle_sessions_end());
        }
        Ok(())
    }

    /// A restart cuts off a run that has read and has yet to write, and it then connects anew. Only the background
    /// worker is back soon enough to get in between. The checkpointer is as old as the last restart or crash.
    fn end_of_wait_after_restart(&self) -> Option<Timestamp> {
        if !self.has_outside_compressor_tables() {
            return None;
        }
        let restarted: Timestamp = activity::sql().optional(
            "SELECT checkpointer.backend_start
             FROM pg_stat_get_activity(NULL) checkpointer, pg_stat_get_activity(pg_backend_pid()) own
             WHERE checkpointer.backend_type = 'checkpointer' AND own.backend_type <> 'client backend'",
            &[],
        )?;
        Some(restarted + LONGEST_PLANNING.min(settings::STATE_GRACE.duration())).filter(|end| *end > Timestamp::now())
    }
}
