//! Where rows are, and where new ones go. The free space map is only a hint, and each vacuum corrects it.

use std::ops::Range;

use pgrx::itemptr::{item_pointer_get_both, item_pointer_set_all};
use pgrx::{IntoDatum, pg_sys};

use super::open;
use crate::pg::values::{Cell, Column};
use crate::pg::{Oid, guc};

/// The position of a row version.
#[derive(Clone, Copy)]
pub struct Tid {
    pub page: u32,
    pub(super) slot: u16,
}

impl Tid {
    pub fn start_of(page: u32) -> Self {
        Self { page, slot: 0 }
    }
}

impl IntoDatum for Tid {
    fn into_datum(self) -> Option<pg_sys::Datum> {
        let mut pointer = pg_sys::ItemPointerData::default();
        item_pointer_set_all(&mut pointer, self.page, self.slot);
        pointer.into_datum()
    }

    fn type_oid() -> Oid {
        pg_sys::TIDOID
    }
}

impl Column for Tid {
    fn sql_type() -> Oid {
        pg_sys::TIDOID
    }

    fn read(cell: Cell) -> Self {
        assert!(cell.oid == pg_sys::TIDOID && !cell.is_null, "a column of type {} is no tid", cell.oid);
        // SAFETY: a tid is passed by reference, and its row is still in memory.
        let (page, slot) =
            item_pointer_get_both(unsafe { cell.datum.cast_mut_ptr::<pg_sys::ItemPointerData>().read() });
        Self { page, slot }
    }
}

/// After our commit, every backend forgets the page that it was filling, and takes the first with free space.
pub fn fill_from_the_front(table: Oid) {
    let relation = open(table);
    // SAFETY: the relation is open. Both calls are safe beside readers and writers.
    unsafe {
        pg_sys::FreeSpaceMapVacuum(relation.as_ptr());
        pg_sys::CacheInvalidateRelcache(relation.as_ptr());
    }
}

/// Keeps new rows out of these pages until their free space is next recorded, as by a vacuum.
pub fn mark_pages_full(table: Oid, pages: Range<u32>) {
    let relation = open(table);
    for page in pages {
        // SAFETY: the relation is open, and the map takes any page number.
        unsafe { pg_sys::RecordPageWithFreeSpace(relation.as_ptr(), page, 0) };
    }
}

/// Runs `work`, which moves rows. `as_replica` keeps ordinary triggers, rules and foreign keys from firing.
pub fn with_settings_for_moves<T>(as_replica: bool, work: impl FnOnce() -> T) -> T {
    // Keep a GIN index's pending list short, or one batch, or one of Synapse's inserts, must flush a long one.
    let pending_list = (c"gin_pending_list_limit", c"64kB");
    let role = as_replica.then_some((c"session_replication_role", c"replica"));
    guc::with_settings([pending_list].into_iter().chain(role), work)
}
