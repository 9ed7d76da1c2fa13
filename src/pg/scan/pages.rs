//! Reads the rows of index entries later and a page at a time, as a bitmap scan does.
//!
//! That is safe for the same reasons: a row that has reused an entry's TID meanwhile is too new for our snapshot, and
//! our lock on the table keeps vacuum from truncating it.

use std::mem;

use pgrx::{itemptr, pg_sys};

use super::{Position, Scan};
use crate::pg::{buffer, server};

/// Where an index entry points: block and offset, in one number that sorts quickly.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct HeapTid(u64);

impl HeapTid {
    fn block(self) -> u32 {
        (self.0 >> 16) as u32
    }

    fn offset(self) -> u16 {
        self.0 as u16
    }
}

impl Scan<'_> {
    pub fn entry(&self) -> HeapTid {
        assert!(self.at == Position::AtEntry);
        // SAFETY: the scan is at an entry.
        let (block, offset) = itemptr::item_pointer_get_both(unsafe { (*self.scan).xs_heaptid });
        HeapTid(u64::from(block) << 16 | u64::from(offset))
    }

    /// Visits the visible row of each earlier [`Self::entry`] of this scan, in the table's order, until `visit`
    /// returns false. If it never did, returns the number of entries whose rows nobody can see any more. The index scan
    /// keeps its position.
    pub fn in_heap_order(&mut self, tids: &mut [HeapTid], mut visit: impl FnMut(&mut Self) -> bool) -> Option<usize> {
        tids.sort_unstable();
        // `rows` point into the pinned page, so the pin is kept where `visit` cannot release it.
        let (mut pin, mut rows, mut dead) = (mem::replace(&mut self.page_buffer, buffer::NONE), Vec::new(), 0);
        let is_complete = tids.chunk_by(|a, b| a.block() == b.block()).all(|page| {
            server::check_for_interrupts();
            dead += self.read_page(&mut pin, page, &mut rows);
            rows.drain(..).all(|row| {
                // SAFETY: a heap's slot is of this kind, and has this place for the row's header. Our pin keeps the
                // row where it is, and the slot takes one of its own.
                unsafe {
                    let header = &raw mut (*self.slot.cast::<pg_sys::BufferHeapTupleTableSlot>()).base.tupdata;
                    header.write(row);
                    pg_sys::ExecStoreBufferHeapTuple(header, self.slot, pin);
                }
                self.at = Position::AtRow;
                visit(self)
            })
        });
        assert!(mem::replace(&mut self.page_buffer, pin) == buffer::NONE, "`visit` has called this function again");
        is_complete.then_some(dead)
    }

    /// Moves `pin` to the page of these TIDs, and adds their visible rows. Returns the number that are dead to all.
    fn read_page(&self, pin: &mut pg_sys::Buffer, tids: &[HeapTid], rows: &mut Vec<pg_sys::HeapTupleData>) -> usize {
        let (table, block, mut dead) = (self.table, tids[0].block(), 0);
        // SAFETY: the pin is ours until the next page, and visibility is checked under the page's lock. The search
        // checks each offset against the page.
        unsafe {
            let (buffer, snapshot) = (pg_sys::ReleaseAndReadBuffer(*pin, table, block), (*self.scan).xs_snapshot);
            *pin = buffer;
            buffer::lock_shared(buffer);
            for heap_tid in tids {
                let (mut tid, mut row, mut is_dead) = Default::default();
                itemptr::item_pointer_set_all(&mut tid, block, heap_tid.offset());
                if pg_sys::heap_hot_search_buffer(&mut tid, table, buffer, snapshot, &mut row, &mut is_dead, true) {
                    rows.push(row);
                }
                dead += usize::from(is_dead);
            }
            buffer::unlock(buffer);
        }
        dead
    }
}
