//! Deletes the rows of one table by leaving them out of a rewrite at the end of the transaction.
//!
//! While a [`TableRewrite`] is open, deleting one of the table's older rows only notes its key, and [`super::lookup`]
//! passes over such rows as if they were gone. So the tasks decide, check and keep copies exactly as ever. The rewrite
//! must leave out just as many rows as they have seen go: a row that a damaged index hid from them makes it fail.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use roaring::RoaringTreemap;

use super::{Synapse, Table};
use crate::outcome::{Outcome, reasons};
use crate::pg::maintenance::rewrite;
use crate::pg::transaction::Subtransaction;
use crate::pg::{Sql, hooks};

/// Long enough for an autovacuum to give way.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// The keys of the rows that have gone.
#[derive(Default)]
pub(super) struct Keys {
    /// As unsigned numbers.
    each: RoaringTreemap,
    /// From the lowest key of a range to its highest.
    ranges: BTreeMap<i64, i64>,
    rows: i64,
}

impl Keys {
    pub fn add(&mut self, key: i64) {
        self.each.insert(key.cast_unsigned());
        self.rows += 1;
    }

    pub fn range(low: i64, high: i64, rows: i64) -> Self {
        Self { ranges: BTreeMap::from([(low, high)]), rows, ..Self::default() }
    }

    fn contains(&self, key: i64) -> bool {
        let is_in_range = self.ranges.range(..=key).next_back().is_some_and(|(_, high)| key <= *high);
        is_in_range || self.each.contains(key.cast_unsigned())
    }
}

struct LeftOut {
    table: &'static str,
    all: Keys,
    /// What each subtransaction has added to `all`, to be taken back if it is rolled back.
    additions: Vec<(Subtransaction, Keys)>,
}

thread_local! {
    static LEFT_OUT: RefCell<Option<LeftOut>> = const { RefCell::new(None) };
}

impl LeftOut {
    /// This comes before each addition, so those that were rolled back are always the last.
    fn forget_rolled_back(&mut self) {
        let is_void = |(by, _): &mut (Subtransaction, Keys)| by.is_rolled_back() && hooks::guard("rewrite_rollback");
        while let Some((_, keys)) = self.additions.pop_if(is_void) {
            self.all.each -= keys.each;
            self.all.ranges.retain(|low, _| !keys.ranges.contains_key(low));
            self.all.rows -= keys.rows;
        }
    }
}

/// Whether a rewrite of this table is open. Ask before each use of the two functions below.
pub(super) fn is_open(table: &str) -> bool {
    LEFT_OUT.with_borrow_mut(|left_out| {
        left_out.as_mut().filter(|left_out| left_out.table == table).map(LeftOut::forget_rolled_back).is_some()
    })
}

/// Whether the older rows with this key have gone.
pub(super) fn leaves_out(key: i64) -> bool {
    LEFT_OUT.with_borrow(|left_out| left_out.as_ref().is_some_and(|left_out| left_out.all.contains(key)))
}

pub(super) fn leave_out(mut keys: Keys) {
    LEFT_OUT.with_borrow_mut(|left_out| {
        let LeftOut { all, additions, .. } = left_out.as_mut().expect("a rewrite is open");
        keys.each -= &all.each;
        keys.ranges.retain(|low, _| !all.ranges.contains_key(low));
        all.each |= &keys.each;
        all.ranges.extend(&keys.ranges);
        all.rows += keys.rows;
        additions.push((Subtransaction::current(), keys));
    });
}

/// Its transaction must not commit without [`Self::finish`].
pub struct TableRewrite<'a> {
    pub table: Table,
    synapse: &'a Synapse,
    key: i16,
}

impl Synapse {
    /// Locks the table. `None` if somebody must hear of each deleted row, or the table is not of the plain kind.
    pub fn begin_rewrite(&self, name: &'static str, key: &str) -> Result<Option<TableRewrite<'_>>, Outcome> {
        let lock = format!("LOCK ONLY {} IN ACCESS EXCLUSIVE MODE", self.require(name)?.name);
        self.sql.planned_freely().with_lock_timeout(LOCK_TIMEOUT).execute(&lock, &[]);
        let table = self.require(name)?;
        // A foreign key, to or from the table, is a trigger.
        let key: Option<i16> = Sql::as_extension_owner().optional(
            "SELECT attnum FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attname = $2::name
             WHERE c.oid = $1 AND atttypid = 'int8'::regtype AND relam = (SELECT oid FROM pg_am WHERE amname = 'heap')
               AND ($3 OR NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = $1)
                      AND NOT EXISTS (SELECT FROM pg_rewrite WHERE ev_class = $1)
                      AND NOT EXISTS (SELECT FROM pg_publication, pg_get_publication_tables(pubname::text) t
                                      WHERE t.relid = $1)
                      AND NOT EXISTS (SELECT FROM pg_replication_slots WHERE database = current_database()))",
            &[&table.oid, &key, &!hooks::guard("rewrite_listeners")],
        );
        let Some(key) = key else { return Ok(None) };
        LEFT_OUT.set(Some(LeftOut { table: name, all: Keys::default(), additions: Vec::new() }));
        Ok(Some(TableRewrite { table, synapse: self, key }))
    }

    pub fn analyze(&self, name: &str) -> Result<(), Outcome> {
        let statement = format!("ANALYZE {}", self.require(name)?.name);
        self.sql.planned_freely().with_lock_timeout(LOCK_TIMEOUT).execute(&statement, &[]);
        Ok(())
    }
}

impl TableRewrite<'_> {
    /// So far.
    pub fn rows_left_out(&self) -> i64 {
        LEFT_OUT.with_borrow_mut(|left_out| {
            let left_out = left_out.as_mut().expect("a rewrite is open");
            left_out.forget_rolled_back();
            left_out.all.rows
        })
    }

    /// After `Err` the transaction must be rolled back. `between_rows` is called now and then.
    pub fn finish(self, between_rows: impl FnMut()) -> Result<(), Outcome> {
        let expected = self.rows_left_out();
        let keys = LEFT_OUT.take().expect("a rewrite is open").all;
        let copy = || rewrite::without_rows(self.table.oid, self.key, |key| keys.contains(key), between_rows);
        let left_out = self.synapse.sql.in_frame(copy);
        if left_out != expected && hooks::guard("rewrite_count") {
            let evidence = format!("it led to {expected} rows, where the table has {left_out}");
            return Err(reasons::damaged_index(&self.table.name, evidence));
        }
        Ok(())
    }
}

impl Drop for TableRewrite<'_> {
    fn drop(&mut self) {
        LEFT_OUT.set(None);
    }
}
