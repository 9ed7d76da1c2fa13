//! Removes a range of a stream table by copying the rows outside it. No index is trusted, or read.

use std::time::Duration;

use super::{Dating, Rows};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::placement::Tid;
use crate::pg::maintenance::rewrite::NewHeap;
use crate::pg::maintenance::statistics;
use crate::pg::{Sql, hooks};

/// Long enough for an autovacuum to be cancelled.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// Few enough that they are still in memory when they are read for the copy.
const PAGES_AT_ONCE: u32 = 4096;
/// Of whole rows. Few enough bits that no table's sum overflows.
const CHECKSUM: &str = "coalesce(sum(hashtextextended(t::text, 0) & 16777215), 0)::bigint";

impl Rows<'_> {
    /// Only a heap without identity or generated columns, and no trigger, key, rule or replication that sees a DELETE.
    pub fn can_be_rewritten(&self) -> bool {
        Sql::as_extension_owner().one(
            "SELECT relam = (SELECT oid FROM pg_am WHERE amname = 'heap')
                AND NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = $1 AND attidentity::text || attgenerated::text <> '')
                AND ($2 OR NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1)
                       AND NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = $1)
                       AND NOT EXISTS (SELECT FROM pg_publication, pg_get_publication_tables(pubname::text) t
                                       WHERE t.relid = $1)
                       AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database()))
             FROM pg_class WHERE oid = $1",
            &[&self.table.oid, &!hooks::guard("rewrite_listeners")],
        )
    }

    /// Returns the number of rows left out. `None` if a row in the range was not written by `cutoff`, or the table can
    /// no longer be rewritten. After that or `Err`, the caller must roll back. `check` is called now and then.
    pub fn rewrite_without_range(
        &self,
        after: i64,
        end: i64,
        cutoff: i64,
        check: impl Fn() -> Result<(), Outcome>,
    ) -> Result<Option<i64>, Outcome> {
        let (sql, table) = (self.synapse.sql.planned_freely(), &self.table.name);
        sql.with_lock_timeout(LOCK_TIMEOUT).execute(&format!("LOCK ONLY {table} IN ACCESS EXCLUSIVE MODE"), &[]);
        if !(self.can_be_rewritten() && matches!(self.dating, Dating::Column(_))) {
            return Ok(None);
        }
        let heap = sql.in_frame(|| NewHeap::for_table(self.table.oid));
        let copy: String = sql.one("SELECT $1::regclass::text", &[&heap.oid()]);
        let in_pages = format!("FROM ONLY {table} t WHERE ctid >= $3 AND ctid < $4");
        let staying = self.sql(&format!("{in_pages} AND ($range) IS NOT TRUE"));
        let count = self.sql(&format!(
            "SELECT count(*), count(*) FILTER (WHERE $range),
                    count(*) FILTER (WHERE ($time <= $5) IS NOT TRUE AND $range) = 0 {in_pages}"
        ));

        let ((low, high), pages) = (self.bounds(after, end), self.table.blocks() as u32);
        let (mut left_out, mut expected) = (0, (0, 0));
        for first in (0..pages).step_by(PAGES_AT_ONCE as usize) {
            let (from, to) = (Tid::start_of(first), Tid::start_of(first.saturating_add(PAGES_AT_ONCE)));
            let (all, going, are_old): (i64, i64, bool) = sql.one(&count, &[&low, &high, &from, &to, &cutoff]);
            if !are_old && hooks::guard("range_delete_check") {
                return Ok(None);
            }
            if going < all {
                // Apart from the count, which would otherwise form each whole row that goes.
                expected.1 += sql.one::<i64>(&format!("SELECT {CHECKSUM} {staying}"), &[&low, &high, &from, &to]);
                sql.execute(&format!("INSERT INTO {copy} SELECT * {staying}"), &[&low, &high, &from, &to]);
            }
            (left_out, expected.0) = (left_out + going, expected.0 + all - going);
            check()?;
        }

        if !hooks::guard("copy_is_whole") {
            sql.execute(&format!("DELETE FROM {copy} WHERE ctid = (SELECT max(ctid) FROM {copy})"), &[]);
        }
        let copied: (i64, i64) = sql.one(&format!("SELECT count(*), {CHECKSUM} FROM {copy} t"), &[]);
        if copied != expected && hooks::guard("rewrite_compared") {
            return Err(reasons::rows_changed(table));
        }
        sql.in_frame(|| heap.swap_in());
        Ok(Some(left_out))
    }

    pub fn analyze(&self) {
        statistics::forget_unreported_rows(self.table.oid);
        self.synapse.sql.planned_freely().execute(&format!("ANALYZE {}", self.table.name), &[]);
    }
}
