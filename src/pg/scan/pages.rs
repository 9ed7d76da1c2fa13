//! Reads the rows of index entries later and a page at a time, as a bitmap scan does.
//!
//! That is safe for the same reasons: a row that has taken an entry's place meanwhile is too new for our snapshot, and
//! our lock on the table keeps the file from being cut.

use std::ptr::null_mut;

use pgrx::{itemptr, pg_sys};

use super::{Position, Scan};
use crate::pg::server;

/// Where an index entry points, as block and offset.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place(u32, u16);

impl Scan<'_> {
    pub fn entry(&self) -> Place {
        assert!(self.at == Position::AtEntry);
        // SAFETY: the scan is at an entry.
        let (block, offset) = itemptr::item_pointer_get_both(unsafe { (*self.scan).xs_heaptid });
        Place(block, offset)
    }

    /// Stops at the visible row of each earlier [`Self::entry`] of this scan, in the table's order, until `visit`
    /// returns false. Returns whether it never did. The index then goes on from where it was.
    pub fn revisit(&mut self, places: &mut [Place], mut visit: impl FnMut(&mut Self) -> bool) -> bool {
        places.sort_unstable();
        let mut rows = Vec::new();
        places.chunk_by(|a, b| a.0 == b.0).all(|page| {
            server::check_for_interrupts();
            self.read_page(page, &mut rows);
            rows.drain(..).all(|row| {
                // SAFETY: a heap's slot is of this kind, and has this place for the row's header. Our pin keeps the
                // row where it is, and the slot takes one of its own.
                unsafe {
                    let header = &raw mut (*self.slot.cast::<pg_sys::BufferHeapTupleTableSlot>()).base.tupdata;
                    header.write(row);
                    pg_sys::ExecStoreBufferHeapTuple(header, self.slot, self.page_buffer);
                }
                self.at = Position::AtRow;
                visit(self)
            })
        })
    }

    /// Pins the page of these places, and adds their visible rows.
    fn read_page(&mut self, places: &[Place], rows: &mut Vec<pg_sys::HeapTupleData>) {
        // SAFETY: the pin is ours until the next page, and visibility is judged under the page's lock. The search
        // checks each offset against the page.
        unsafe {
            let (buffer, snapshot) =
                (pg_sys::ReleaseAndReadBuffer(self.page_buffer, self.table, places[0].0), (*self.scan).xs_snapshot);
            self.page_buffer = buffer;
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as _);
            for &Place(block, offset) in places {
                let (mut place, mut row) = (pg_sys::ItemPointerData::default(), pg_sys::HeapTupleData::default());
                itemptr::item_pointer_set_all(&mut place, block, offset);
                if pg_sys::heap_hot_search_buffer(&mut place, self.table, buffer, snapshot, &mut row, null_mut(), true)
                {
                    rows.push(row);
                }
            }
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_UNLOCK as _);
        }
    }
}
