//! Reads, locks and deletes the rows of many ids at once, by [`Scan`]. Everything read through one [`Lookup`] is of
//! one snapshot, taken after the tables were locked. In each call the first of `columns` is the key, and `ids` ascend.
//!
//! Where several indexes lead with the key, any of them may be the damaged one, and Synapse may read through another
//! than we do. So each is asked, and they must agree.

mod walk;

use rustc_hash::FxHashSet;
pub use walk::Keys;
use walk::{MANY_IDS, MAX_GAP, Then, walk_except, walk_keys, walk_runs};

use super::Synapse;
use crate::outcome::{Outcome, reasons};
use crate::pg::report::{Code, fail};
use crate::pg::scan::{self, Access, Scan, Snapshot, Strength};
use crate::pg::{Fields, Oid, Sql, hooks};

const COUNTED_AT_ONCE: usize = 64;
/// Few enough bits that no table's sum overflows.
const CHECKSUM_MASK: i64 = (1 << 24) - 1;

pub struct Lookup<'a> {
    synapse: &'a Synapse,
    snapshot: Snapshot,
}

impl<'a> Lookup<'a> {
    /// A snapshot from before a table's lock would show it empty, if it was rewritten while we waited.
    pub fn new(synapse: &'a Synapse, tables: &[&str]) -> Self {
        let ids = tables.iter().filter_map(|table| synapse.table_id(table));
        for table in ids.filter(|_| hooks::guard("lock_before_snapshot")) {
            scan::lock_for_reading(table);
        }
        Self { synapse, snapshot: Snapshot::take() }
    }

    /// See [`Snapshot::while_active`].
    pub fn lend_snapshot<T>(&self, work: impl FnOnce() -> T) -> T {
        self.snapshot.while_active(work)
    }

    /// Those of `ids` that the table has.
    pub fn present(&self, table: &str, column: &str, ids: &[i64]) -> Vec<i64> {
        let mut answers = self.present_by_index(table, column, ids);
        self.require_agreement(table, &answers);
        answers.swap_remove(0).1
    }

    /// The same, for when a damaged index must not stop us: a match in any index counts.
    pub fn present_in_any_index(&self, table: &str, column: &str, ids: &[i64]) -> Vec<i64> {
        self.present_by_index(table, column, ids).into_iter().flat_map(|(_, found)| found).collect()
    }

    fn present_by_index(&self, table: &str, column: &str, ids: &[i64]) -> Vec<(Oid, Vec<i64>)> {
        let max_gap = self.max_gap(ids);
        self.with_indexes(table, column, |id, indexes| {
            self.ask_each(id, indexes, column, |scan| {
                let mut found = Vec::new();
                walk_runs(scan, ids, max_gap, &mut collect_keys(&mut found));
                found
            })
        })
    }

    /// The keys from `low` to `high` that the table has, other than `except`.
    pub fn keys_except(&self, table: &str, column: &str, except: &[i64], low: i64, high: i64) -> Vec<i64> {
        let mut found = Vec::new();
        self.with_scan(table, &[column], Access::Read, None, |scan| {
            walk_except(scan, except, low, high, &mut collect_keys(&mut found));
        });
        found
    }

    /// The key of the `count`th index entry from `low`, unless it is past `high`.
    pub fn nth_key(&self, table: &str, column: &str, low: i64, high: i64, count: i64) -> Option<i64> {
        self.with_scan(table, &[column], Access::Read, None, |scan| {
            scan.seek(low, high);
            std::iter::from_fn(|| scan.next_key())
                .nth(count.max(1) as usize - 1)
                .filter(|key| (low..=high).contains(key))
        })
    }

    /// How far apart these ids of groups may be and share a descent. For a few, that is not worth finding out.
    fn max_gap(&self, ids: &[i64]) -> i64 {
        let wide_gaps = ids.windows(2).filter(|pair| pair[1].saturating_sub(pair[0]) > MAX_GAP).count();
        let are_far_apart = wide_gaps >= (MANY_IDS / 4).max(ids.len() / 2);
        if are_far_apart { MAX_GAP.saturating_mul(self.synapse.state().id_spacing()) } else { MAX_GAP }
    }

    /// Reads all rows from `lowest` up through each index, and if `against_table` without one. Returns the damage.
    pub fn compare_indexes(&self, table: &str, column: &str, lowest: i64, against_table: bool) -> Option<Outcome> {
        let answers = self.with_indexes(table, column, |table, indexes| {
            let indexes = if against_table || indexes.len() > 1 { indexes } else { &[] };
            self.ask_each(table, indexes, column, |scan| checksum(scan, Keys::Between(lowest, i64::MAX)))
        });
        if !against_table {
            return self.disagreement(table, &answers);
        }
        // Naming ctid keeps the planner from an index-only scan.
        let query = format!(
            "SELECT count(ctid), coalesce(sum({column} & {CHECKSUM_MASK}), 0)::bigint FROM $schema.{table} WHERE {column} + 0 >= $1"
        );
        let truth: (i64, i64) =
            self.snapshot.while_active(|| self.synapse.sql.planned_freely().in_one_snapshot().one(&query, &[&lowest]));
        let (index, _) = answers.iter().find(|(_, answer)| *answer != truth)?;
        Some(reasons::damaged_index(
            self.synapse.qualified(table),
            format!("{} disagrees with the table", index_name(*index)),
        ))
    }

    /// How many of `ids`, which may be in any order, have at most `entries` index entries together.
    pub fn fitting(&self, table: &str, column: &str, ids: &[i64], entries: i64) -> usize {
        self.with_scan(table, &[column], Access::Read, None, |scan| {
            let mut left = entries;
            let mut fit = |ids: &[i64]| {
                let (mut ids, mut count) = (ids.to_vec(), 0);
                ids.sort_unstable();
                let fits = walk_runs(scan, &ids, self.max_gap(&ids), &mut |_, _| {
                    count += 1;
                    if count > left { Then::Stop } else { Then::NextEntry }
                });
                left -= if fits { count } else { 0 };
                fits
            };
            let whole: usize = ids.chunks(COUNTED_AT_ONCE).take_while(|chunk| fit(chunk)).map(<[_]>::len).sum();
            whole + ids[whole..].chunks(1).take_while(|id| fit(id)).count()
        })
    }

    /// Visits each row with the key that led to it, until `visit` returns false. Returns whether it never did.
    pub fn rows(&self, table: &str, columns: &[&str], keys: Keys, mut visit: impl FnMut(i64, Fields) -> bool) -> bool {
        let checks_key = hooks::guard("returning_check");
        self.walk(table, columns, Access::Read, keys, |scan, id| {
            let Some(row) = scan.row() else { return Then::NextEntry };
            if checks_key {
                self.check_key(table, id, row);
            }
            if visit(id, row) { Then::NextEntry } else { Then::Stop }
        })
    }

    /// An index scan does not compare a row with its key, so a damaged index can lead a correct DELETE to a live row.
    fn check_key(&self, table: &str, key: i64, row: Fields) {
        if row.get::<Option<i64>>(0) != Some(key) {
            let evidence = format!("looking for {key} led to another row");
            reasons::damaged_index(self.synapse.qualified(table), evidence).raise_as(Code::ERRCODE_INDEX_CORRUPTED);
        }
    }

    /// Starts at `ids`, in any order, and follows each row from its first column to its second. Returns the ids reached,
    /// those at the start included, in order. It gives up once there are `limit` of them.
    pub fn follow(
        &self,
        table: &str,
        columns: [&str; 2],
        ids: &[i64],
        limit: usize,
        mut visit: impl FnMut(i64, i64),
    ) -> Vec<i64> {
        let mut seen = FxHashSet::default();
        let mut reached: Vec<_> = ids.iter().copied().filter(|id| seen.insert(*id)).collect();
        self.with_scan(table, &columns, Access::Read, None, |scan| {
            let mut done = 0;
            while done < reached.len() && reached.len() < limit {
                let from = reached[done];
                scan.seek(from, from);
                while reached.len() < limit && scan.next_key().is_some() {
                    if let Some(to) = scan.row().map(|row| row.get(1)) {
                        visit(from, to);
                        reached.extend(seen.insert(to).then_some(to));
                    }
                }
                done += 1;
            }
        });
        reached.sort_unstable();
        self.with_indexes(table, columns[0], |id, indexes| {
            self.require_same_rows(table, id, indexes, columns[0], &reached)
        });
        reached
    }

    /// Locks the row of each id without waiting, in a table where they are unique. Returns the ids locked.
    pub fn lock(&self, table: &str, column: &str, ids: &[i64], strength: Strength) -> Vec<i64> {
        let mut locked = Vec::new();
        self.walk(table, &[column], Access::Lock, Keys::Each(ids), |scan, id| {
            if scan.row().is_some_and(|row| row.get::<i64>(0) == id) && scan.try_lock(strength) {
                locked.push(id);
            }
            Then::NextEntry
        });
        locked
    }

    /// Deletes the rows of these keys, and returns their number. The error is the key of the first row that
    /// `is_expected` rejects: the caller must then roll back.
    pub fn delete(
        &self,
        table: &str,
        columns: &[&str],
        keys: Keys,
        mut is_expected: impl FnMut(i64, Fields) -> bool,
    ) -> Result<i64, i64> {
        let (mut deleted, mut for_sql, mut rejected) = (0, Vec::new(), None);
        let checks_key = hooks::guard("returning_check");
        self.walk(table, columns, Access::Delete, keys, |scan, id| {
            let verdict = scan.row().map(|row| {
                if checks_key {
                    self.check_key(table, id, row);
                }
                is_expected(id, row)
            });
            match verdict {
                Some(false) => {
                    rejected = Some(id);
                    return Then::Stop;
                }
                Some(true) if scan.has_triggers_or_rules() => for_sql.push(scan.ctid()),
                Some(true) => deleted += i64::from(scan.delete()),
                None => {}
            }
            Then::NextEntry
        });
        if rejected.is_none() && !for_sql.is_empty() {
            deleted = self
                .synapse
                .sql
                .execute(&format!("DELETE FROM ONLY $schema.{table} WHERE ctid = ANY ($1::tid[])"), &[&for_sql]);
            if deleted != for_sql.len() as i64 && hooks::guard("all_deleted") {
                let hint = "If this happens again, look for a trigger or a rule on the table.";
                fail(
                    Code::ERRCODE_TRIGGERED_DATA_CHANGE_VIOLATION,
                    format!("not all rows of {table} were deleted"),
                    hint,
                );
            }
        }
        rejected.map_or(Ok(deleted), Err)
    }

    /// Gives `work` the table's id, and the indexes that lead with the column: at least one.
    fn with_indexes<T>(&self, table: &str, column: &str, work: impl FnOnce(Oid, &[Oid]) -> T) -> T {
        let Some(id) = self.synapse.table_id(table) else {
            reasons::missing_table(self.synapse.qualified(table)).raise()
        };
        self.synapse.sql.in_frame(|| {
            let mut indexes = scan::usable_indexes(id, column);
            if indexes.is_empty() {
                reasons::missing_index(self.synapse.qualified(table), column).raise();
            }
            if !hooks::guard("twin_indexes") {
                indexes.truncate(1);
            }
            work(id, &indexes)
        })
    }

    fn ask_each<T>(&self, table: Oid, indexes: &[Oid], column: &str, ask: impl Fn(&mut Scan) -> T) -> Vec<(Oid, T)> {
        let answer = |index| Scan::with(table, index, &[column], Access::Read, &self.snapshot, &ask);
        indexes.iter().map(|&index| (index, answer(index))).collect()
    }

    fn require_same_rows(&self, name: &str, table: Oid, indexes: &[Oid], column: &str, ids: &[i64]) {
        if indexes.len() > 1 {
            self.require_agreement(
                name,
                &self.ask_each(table, indexes, column, |scan| checksum(scan, Keys::Each(ids))),
            );
        }
    }

    fn require_agreement<T: PartialEq>(&self, table: &str, answers: &[(Oid, T)]) {
        if let Some(damage) = self.disagreement(table, answers) {
            damage.raise_as(Code::ERRCODE_INDEX_CORRUPTED);
        }
    }

    fn disagreement<T: PartialEq>(&self, table: &str, answers: &[(Oid, T)]) -> Option<Outcome> {
        let pair = answers.windows(2).find(|pair| pair[0].1 != pair[1].1)?;
        let evidence = format!("{} and {} disagree", index_name(pair[0].0), index_name(pair[1].0));
        Some(reasons::damaged_index(self.synapse.qualified(table), evidence))
    }

    /// Scans by the first index, once all have agreed on `compared`.
    fn with_scan<T>(
        &self,
        table: &str,
        columns: &[&str],
        access: Access,
        compared: Option<&[i64]>,
        work: impl FnOnce(&mut Scan) -> T,
    ) -> T {
        self.with_indexes(table, columns[0], |id, indexes| {
            if let Some(ids) = compared {
                self.require_same_rows(table, id, indexes, columns[0], ids);
            }
            Scan::with(id, indexes[0], columns, access, &self.snapshot, work)
        })
    }

    /// Visits the index entries of these keys. Returns false if `visit` stopped it.
    fn walk(
        &self,
        table: &str,
        columns: &[&str],
        access: Access,
        keys: Keys,
        mut visit: impl FnMut(&mut Scan, i64) -> Then,
    ) -> bool {
        // A caller that reads a range acts only on the rows returned, never on the absence of others.
        let compared = match keys {
            Keys::Each(ids) | Keys::InHeapOrder(ids) => Some(ids),
            Keys::Between(..) => None,
        };
        let max_gap = self.max_gap(compared.unwrap_or_default());
        self.with_scan(table, columns, access, compared, |scan| walk_keys(scan, keys, max_gap, &mut visit))
    }
}

/// A visitor that adds each key that has a row.
fn collect_keys(found: &mut Vec<i64>) -> impl FnMut(&mut Scan, i64) -> Then {
    move |scan, key| {
        if !scan.is_visible() {
            return Then::NextEntry;
        }
        found.push(key);
        Then::NextKey
    }
}

fn index_name(index: Oid) -> String {
    Sql::as_extension_owner().one("SELECT $1::regclass::text", &[&index])
}

/// The number of rows that the index leads to, and a sum of their keys.
fn checksum(scan: &mut Scan, keys: Keys) -> (i64, i64) {
    let (mut rows, mut sum) = (0, 0);
    walk_keys(scan, keys, MAX_GAP, &mut |scan, key| {
        if scan.is_visible() {
            rows += 1;
            sum += key & CHECKSUM_MASK;
        }
        Then::NextEntry
    });
    (rows, sum)
}
