//! Empties the end of a TOAST table.
//!
//! Its chunks cannot be updated: PostgreSQL reads them with a snapshot that sees every version, so a reader would find
//! each twice. Instead the row that owns a value is given a fresh copy of it, which is an ordinary UPDATE. Nothing
//! leads from a chunk to its owner, so the table is read once to find the owners of the last pages.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use rustc_hash::FxHashMap;

use crate::pg::maintenance::pages;
use crate::pg::maintenance::placement::Tid;
use crate::storage::parts::Part;
use crate::synapse::moves::MovableTable;

/// Bounds memory to about 30 MB. With more values than this, the table is read once for each such number.
const MAX_VALUES: usize = 900_000;
/// Between two looks at the clock.
const PAGES_AT_ONCE: u32 = 64;

/// The rows that own the values in some last pages of a TOAST table.
pub struct Owners {
    /// The first of those pages.
    pub first_page: u32,
    stage: Stage,
    /// By the id of a value whose owner has yet to be found, the last page that holds a chunk of it.
    last_pages: FxHashMap<u32, u32>,
    /// Each owner after that page; sorted once all are found.
    rows: Vec<(u32, Tid)>,
    /// The numbers of the columns that hold the values.
    columns: BTreeSet<i16>,
}

enum Stage {
    ListValues,
    ReadTable { next_page: u32 },
    Found,
}

impl Owners {
    /// For the pages before `end`.
    pub fn new(end: u32) -> Self {
        let (last_pages, rows, columns) = Default::default();
        Self { first_page: end, stage: Stage::ListValues, last_pages, rows, columns }
    }

    pub fn are_found(&self) -> bool {
        matches!(self.stage, Stage::Found)
    }

    /// Goes on with the search, for the pages from `target` on.
    pub fn search(&mut self, toast: &Part, target: u32, deadline: Instant) {
        loop {
            match self.stage {
                Stage::ListValues => self.list_values(toast, target),
                Stage::ReadTable { next_page } => self.read_table(toast, next_page),
                Stage::Found => return,
            }
            if Instant::now() >= deadline {
                return;
            }
        }
    }

    fn list_values(&mut self, toast: &Part, target: u32) {
        let start = self.first_page.saturating_sub(PAGES_AT_ONCE).max(target);
        for (page, value) in pages::toast_chunks(toast.oid, start..self.first_page) {
            let last_page = self.last_pages.entry(value).or_default();
            *last_page = page.max(*last_page);
        }
        self.first_page = start;
        if start == target || self.last_pages.len() >= MAX_VALUES {
            self.stage = Stage::ReadTable { next_page: 0 };
        }
    }

    fn read_table(&mut self, toast: &Part, start: u32) {
        let next_page = start.saturating_add(PAGES_AT_ONCE);
        let (length, pointers) = pages::toast_pointers(toast.table, start..next_page);
        for pointer in pointers {
            if let Some(last_page) = self.last_pages.remove(&pointer.value) {
                self.rows.push((last_page, pointer.row));
                self.columns.insert(pointer.column);
            }
        }
        self.stage = Stage::ReadTable { next_page };
        if next_page >= length || self.last_pages.is_empty() {
            self.rows.sort_unstable_by_key(|&(last_page, _)| last_page);
            self.stage = Stage::Found;
        }
    }

    /// Copies the values that end in these pages. Returns how many rows that took, or `None` if a copy found no room
    /// nearer the start.
    ///
    /// A row that has changed since it was found is missed, and its value waits for the next pass. If another row has
    /// taken its TID, that one gets a copy of its own values, which does no harm.
    pub fn move_values(&self, table: &MovableTable, toast: &Part, emptied: &Range<u32>) -> Option<usize> {
        let position = |page| self.rows.partition_point(|&(last_page, _)| last_page < page);
        let owners = &self.rows[position(emptied.start)..position(emptied.end)];
        let rows: Vec<Tid> = owners.iter().map(|&(_, row)| row).collect();
        let length_and_last_page = || {
            let (length, last) = pages::of_heap(toast.oid, |length| vec![length.saturating_sub(1)]);
            (length, last.first().map_or(0, |page| page.live_rows))
        };

        let (length_before, last_chunks_before) = length_and_last_page();
        let moved = if rows.is_empty() { 0 } else { table.copy_long_values(&rows, &self.columns) };
        // When the free space map has nothing, the server tries the last page and then adds one.
        let (length, last_chunks) = length_and_last_page();
        if length > length_before || last_chunks > last_chunks_before {
            return None;
        }
        // Earlier copies have come this far up the file.
        let (_, left) = pages::of_heap(toast.oid, |_| emptied.clone().collect());
        if moved == rows.len() && left.iter().any(|page| page.live_rows > 0) {
            return None;
        }
        Some(moved)
    }
}
