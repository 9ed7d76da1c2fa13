//! Reads, locks and deletes the rows of many ids at once, by [`Scan`]. Everything read through one [`Lookup`] is of
//! one snapshot, taken after the tables were locked. In each call the first of `columns` is the key, and `ids` ascend.

use rustc_hash::FxHashSet;

use super::Synapse;
use crate::outcome::reasons;
use crate::pg::report::{Code, fail};
use crate::pg::scan::{self, Access, Place, Scan, Snapshot, Strength};
use crate::pg::{Fields, hooks};

/// Ids this close share a descent of the tree.
const NEAR: i64 = 16;
/// After passing over this many entries, a new descent is cheaper.
const MOST_SKIPPED: u32 = 48;
/// Beside this many ids, one more descent costs little.
const MANY: usize = 128;
/// With this many dead index entries, an id is worth a second pass that marks them.
const MANY_DEAD: usize = 4096;
const COUNTED_AT_ONCE: usize = 64;

pub struct Lookup<'a> {
    synapse: &'a Synapse,
    snapshot: Snapshot,
}

#[derive(Clone, Copy)]
pub enum Keys<'a> {
    Each(&'a [i64]),
    /// Where an id can have thousands of rows. They are visited in the table's order, so each page once.
    Bulky(&'a [i64]),
    Between(i64, i64),
}

enum Then {
    NextEntry,
    NextKey,
    Stop,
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

    /// Those of `ids` that the table has.
    pub fn present(&self, table: &str, column: &str, ids: &[i64]) -> Vec<i64> {
        let mut found = Vec::new();
        self.walk(table, &[column], Access::Read, Keys::Each(ids), |scan, id| {
            if !scan.is_visible() {
                return Then::NextEntry;
            }
            found.push(id);
            Then::NextKey
        });
        found
    }

    /// How many of `ids`, which may be in any order, have at most `entries` index entries together.
    pub fn fitting(&self, table: &str, column: &str, ids: &[i64], entries: i64) -> usize {
        self.scanning(table, &[column], Access::Read, |scan| {
            let mut left = entries;
            let mut fit = |ids: &[i64]| {
                let (mut ids, mut count) = (ids.to_vec(), 0);
                ids.sort_unstable();
                let fits = walk_runs(scan, &ids, &mut |_, _| {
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
        self.scanning(table, &columns, Access::Read, |scan| {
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
    /// `is_meant` rejects: the caller must then roll back.
    pub fn delete(
        &self,
        table: &str,
        columns: &[&str],
        keys: Keys,
        mut is_meant: impl FnMut(i64, Fields) -> bool,
    ) -> Result<i64, i64> {
        let (mut deleted, mut for_sql, mut rejected) = (0, Vec::new(), None);
        let checks_key = hooks::guard("returning_check");
        self.walk(table, columns, Access::Delete, keys, |scan, id| {
            let verdict = scan.row().map(|row| {
                if checks_key {
                    self.check_key(table, id, row);
                }
                is_meant(id, row)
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

    fn scanning<T>(&self, table: &str, columns: &[&str], access: Access, work: impl FnOnce(&mut Scan) -> T) -> T {
        let Some(table) = self.synapse.table_id(table) else {
            fail(Code::ERRCODE_UNDEFINED_TABLE, format!("table {table} is gone"), "Let Synapse's migration finish.")
        };
        self.synapse.sql.in_frame(|| work(&mut Scan::open(table, columns, access, &self.snapshot)))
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
        self.scanning(table, columns, access, |scan| match keys {
            Keys::Between(low, high) => {
                scan.seek(low, high);
                while let Some(key) = scan.next_key() {
                    if matches!(visit(scan, key), Then::Stop) {
                        return false;
                    }
                }
                true
            }
            Keys::Each(ids) => walk_runs(scan, ids, &mut visit),
            Keys::Bulky(ids) => walk_bulky(scan, ids, &mut visit),
        })
    }
}

fn walk_bulky(scan: &mut Scan, ids: &[i64], visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    let (mut key, mut places, mut littered) = (0, Vec::new(), Vec::new());
    let mut visit_all = |scan: &mut Scan, key, places: &mut Vec<Place>| {
        let dead = scan.revisit(places, |scan| !matches!(visit(scan, key), Then::Stop));
        littered.extend((dead >= Some(MANY_DEAD)).then_some(key));
        places.clear();
        dead.is_some()
    };
    let mut gather = |scan: &mut Scan, next| {
        let (place, last) = (scan.entry(), std::mem::replace(&mut key, next));
        let goes_on = last == next || visit_all(scan, last, &mut places);
        places.push(place);
        if goes_on { Then::NextEntry } else { Then::Stop }
    };
    let is_whole = walk_runs(scan, ids, &mut gather) && visit_all(scan, key, &mut places);
    // Only a scan that goes from each entry straight to its row marks the dead ones, which later scans then skip.
    walk_runs(scan, &littered, &mut |scan, _| {
        scan.is_visible();
        Then::NextEntry
    });
    is_whole
}

fn walk_runs(scan: &mut Scan, ids: &[i64], visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    assert!(ids.is_sorted());
    // A small table, such as that of the marks, often has nothing in the whole span.
    if ids.len() >= MANY {
        scan.seek(ids[0], ids[ids.len() - 1]);
        if scan.next_key().is_none() {
            return true;
        }
    }
    ids.chunk_by(|a, b| b.saturating_sub(*a) <= NEAR).all(|run| walk_run(scan, run, visit))
}

fn walk_run(scan: &mut Scan, mut wanted: &[i64], visit: &mut impl FnMut(&mut Scan, i64) -> Then) -> bool {
    let (last, mut skipped) = (wanted[wanted.len() - 1], 0);
    scan.seek(wanted[0], last);
    while let Some(key) = scan.next_key() {
        while wanted.first().is_some_and(|id| *id < key) {
            wanted = &wanted[1..];
        }
        match wanted.first() {
            None => break,
            Some(&id) if id == key => {
                skipped = 0;
                match visit(scan, key) {
                    Then::NextEntry => {}
                    Then::NextKey => wanted = &wanted[1..],
                    Then::Stop => return false,
                }
            }
            Some(&id) if skipped == MOST_SKIPPED => {
                skipped = 0;
                scan.seek(id, last);
            }
            Some(_) => skipped += 1,
        }
    }
    true
}
