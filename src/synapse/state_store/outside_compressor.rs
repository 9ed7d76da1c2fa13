//! `synapse_auto_compressor`, which many servers run from cron.
//!
//! It reads a chunk of a room, garbage included, and later writes new edges and rows with no lock and no check that
//! the groups still exist. Behind a pooler nothing shows that it is running, so we rely on its tables alone:
//!
//! 1. It rewrites only groups above the room's `last_compressed`, or any group of a room that it has not begun.
//! 2. It builds only on those, on the heads that it has saved, and on their ancestors.
//! 3. It saves `last_compressed` and the heads in one transaction, after its last write.
//! 4. Every run, the first included, begins with `CREATE TABLE IF NOT EXISTS`, which takes a lock on the schema. So while
//!    we hold that lock, no run can start that our reading of the tables has not allowed for.

use rustc_hash::{FxHashMap, FxHashSet};

use super::StateStore;
use crate::outcome::{Outcome, reasons};
use crate::pg::lock::{Lock, Until};
use crate::pg::{Sql, hooks, server, transaction};
use crate::synapse::groups::EDGES;

const HEADS: &str = "state_compressor_state";
const PROGRESS: &str = "state_compressor_progress";

/// The tool's progress in some rooms. Edges must be read after this: it may have added one just before it moved on.
#[derive(Default)]
pub struct CompressorProgress {
    last_compressed: FxHashMap<String, i64>,
    heads: FxHashSet<i64>,
}

impl CompressorProgress {
    pub fn has_yet_to_reach(&self, group: i64, room: &str) -> bool {
        self.last_compressed.get(room).is_none_or(|last| group > *last) && hooks::guard("outside_compressor")
    }

    pub fn is_head(&self, group: i64) -> bool {
        self.heads.contains(&group) && hooks::guard("outside_compressor_heads")
    }
}

impl StateStore<'_> {
    pub fn has_outside_compressor_tables(&self) -> bool {
        self.synapse.table_id(HEADS).is_some() || self.outside_compressor_table_elsewhere().is_some()
    }

    /// Those that exist, with their schemas and quoted.
    pub fn outside_compressor_tables(&self) -> Vec<String> {
        let heads = self.outside_compressor_table_elsewhere().filter(|_| self.synapse.table_id(HEADS).is_none());
        Sql::as_superuser().rows(
            "SELECT oid::regclass::text FROM pg_class
             WHERE relname = ANY ($1::name[]) AND relkind = 'r'
               AND relnamespace = (SELECT relnamespace FROM pg_class WHERE oid = to_regclass($2))
             ORDER BY 1",
            &[
                &vec![HEADS, PROGRESS, "state_compressor_total_progress"],
                &heads.unwrap_or_else(|| self.synapse.qualified(HEADS)),
            ],
        )
    }

    /// The tool creates its tables in the first schema of its `search_path`, which need not be Synapse's.
    fn outside_compressor_table_elsewhere(&self) -> Option<String> {
        self.synapse.catalogue.optional(
            "SELECT c.oid::regclass::text FROM pg_class c
             WHERE relname = $1::name AND relkind = 'r' AND relpersistence <> 't'
               AND has_table_privilege(relowner, $3::oid, 'INSERT')
               AND NOT EXISTS (SELECT FROM pg_class WHERE relname = $2::name AND relnamespace = c.relnamespace OFFSET 0)",
            &[&HEADS, &EDGES, &self.synapse.table_id(EDGES)],
        )
    }

    /// Whether we can read its tables, if there are any.
    pub fn check_outside_compressor_tables(&self) -> Result<(), Outcome> {
        if let Some(table) = self.outside_compressor_table_elsewhere().filter(|_| hooks::guard("compressor_elsewhere"))
        {
            return Err(reasons::compressor_table_elsewhere(table));
        }
        if self.synapse.table_id(HEADS).is_none() {
            return Ok(());
        }
        let mut unreadable = Vec::new();
        for name in [HEADS, PROGRESS].into_iter().filter(|name| self.synapse.table_id(name).is_some()) {
            let table = self.synapse.require(name)?;
            if !self.sql().one::<bool>("SELECT has_table_privilege($1, 'SELECT')", &[&table.oid]) {
                unreadable.push(table.name);
            }
        }
        if unreadable.is_empty() {
            return Ok(());
        }
        Err(reasons::unreadable_compressor_table(unreadable.join(", "), server::role_name(self.synapse.owner)))
    }

    /// `None` if the tool has no tables here.
    pub fn outside_compressor_progress(&self, rooms: Vec<&str>) -> Result<Option<CompressorProgress>, Outcome> {
        self.check_outside_compressor_tables()?;
        if self.synapse.table_id(HEADS).is_none() {
            return Ok(None);
        }
        let mut progress = CompressorProgress::default();
        // Its first run creates one table after the other.
        if self.synapse.table_id(PROGRESS).is_some() {
            // As the tool does, count a room as begun only if both tables have it.
            self.sql().planned_freely().for_each(
                "SELECT room_id, last_compressed, current_head
                 FROM $schema.state_compressor_state JOIN $schema.state_compressor_progress USING (room_id)
                 WHERE room_id = ANY ($1)",
                &[&rooms],
                |(room, last, head): (String, i64, Option<i64>)| {
                    progress.last_compressed.insert(room, last);
                    progress.heads.extend(head);
                },
            );
        }
        Ok(Some(progress))
    }

    /// After `Ok`, no run of it begins until this (sub)transaction ends.
    pub fn keep_outside_compressor_from_starting(&self) -> Result<(), Outcome> {
        if !hooks::guard("outside_compressor_starts") {
            return Ok(());
        }
        let lock = || self.sql().in_frame(|| Lock::schema(self.synapse.namespace).acquire(Until::TransactionEnds));
        transaction::catching(lock).map_err(|error| Outcome { error: Some(error), ..reasons::schema_in_use() })
    }
}
