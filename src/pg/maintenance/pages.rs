//! Reads chosen pages of a table or B-tree and says how full they are, as pgstattuple does for all of them.

use pgrx::{PgRelation, pg_sys};

use super::open;
use crate::pg::{Oid, server};

const LINE_POINTER_BYTES: usize = size_of::<pg_sys::ItemIdData>();

#[derive(Clone, Copy, Default)]
pub struct HeapPage {
    pub live_rows: i64,
    /// With their headers and line pointers.
    pub live_bytes: i64,
    /// Deleted rows that still have index entries.
    pub dead_rows: i64,
    /// Those of them that a snapshot may still need.
    pub recent_rows: i64,
}

/// The length of a table in pages, and the pages that `choose` picks given that length.
pub fn of_heap(table: Oid, choose: impl FnOnce(u32) -> Vec<u32>) -> (u32, Vec<HeapPage>) {
    let relation = open(table);
    // SAFETY: the relation is open. `read` passes a locked page, which is checked to be a heap's.
    unsafe {
        assert!(relation.rd_tableam == pg_sys::GetHeapamTableAmRoutine(), "{} is no heap", relation.name());
        let horizon = pg_sys::GetOldestNonRemovableTransactionId(relation.as_ptr());
        read(&relation, choose, |buffer, block| count_rows(table, buffer, block, horizon))
    }
}

/// The length of a B-tree in pages, and the bytes of entries in each chosen page; 0 for all but leaves.
pub fn of_btree(index: Oid, choose: impl FnOnce(u32) -> Vec<u32>) -> (u32, Vec<i64>) {
    /// `BTPageOpaqueData`, which ends each page.
    #[repr(C)]
    struct Trailer {
        siblings_and_level: [u32; 3],
        flags: u16,
        cycle: u16,
    }
    const LEAF: u16 = 1;
    const DELETED_OR_HALF_DEAD: u16 = 4 | 16;

    let relation = open(index);
    // SAFETY: `read` passes a locked page, and the trailer lies within it whatever it holds.
    read(&relation, choose, |buffer, _| unsafe {
        let page = pg_sys::BufferGetPage(buffer);
        let header = &*page.cast::<pg_sys::PageHeaderData>();
        let trailer = &*page.add(pg_sys::BLCKSZ as usize - size_of::<Trailer>()).cast::<Trailer>();
        if trailer.flags & (LEAF | DELETED_OR_HALF_DEAD) != LEAF {
            return 0;
        }
        let pointers = i64::from(header.pd_lower) - pg_sys::SizeOfPageHeaderData() as i64;
        pointers + i64::from(header.pd_special) - i64::from(header.pd_upper)
    })
}

fn read<T>(
    relation: &PgRelation,
    choose: impl FnOnce(u32) -> Vec<u32>,
    inspect: impl Fn(pg_sys::Buffer, u32) -> T,
) -> (u32, Vec<T>) {
    let fork = pg_sys::ForkNumber::MAIN_FORKNUM;
    // SAFETY: each page is within the file, and is pinned and locked while it is inspected. After an error, the
    // abort of the (sub)transaction releases it.
    unsafe {
        let length = pg_sys::RelationGetNumberOfBlocksInFork(relation.as_ptr(), fork);
        let ring = pg_sys::GetAccessStrategy(pg_sys::BufferAccessStrategyType::BAS_BULKREAD);
        let pages = choose(length).into_iter().filter(|&block| block < length).map(|block| {
            server::check_for_interrupts();
            let mode = pg_sys::ReadBufferMode::RBM_NORMAL;
            let buffer = pg_sys::ReadBufferExtended(relation.as_ptr(), fork, block, mode, ring);
            pg_sys::LockBuffer(buffer, pg_sys::BUFFER_LOCK_SHARE as i32);
            let page = inspect(buffer, block);
            pg_sys::UnlockReleaseBuffer(buffer);
            page
        });
        let pages = pages.collect();
        pg_sys::FreeAccessStrategy(ring);
        (length, pages)
    }
}

/// # Safety
/// `buffer` must hold a locked heap page.
unsafe fn count_rows(table: Oid, buffer: pg_sys::Buffer, block: u32, horizon: pg_sys::TransactionId) -> HeapPage {
    use pg_sys::HTSV_Result::{HEAPTUPLE_DEAD, HEAPTUPLE_INSERT_IN_PROGRESS, HEAPTUPLE_LIVE};
    let mut counts = HeapPage::default();
    // SAFETY: a normal line pointer leads to a row within the page.
    unsafe {
        let page = pg_sys::BufferGetPage(buffer);
        let header = page.cast::<pg_sys::PageHeaderData>();
        // A page that was never initialised is all zeros.
        let end = usize::from((*header).pd_lower).saturating_sub(pg_sys::SizeOfPageHeaderData());
        for (offset, pointer) in (1..).zip((*header).pd_linp.as_slice(end / LINE_POINTER_BYTES)) {
            counts.dead_rows += i64::from(pointer.lp_flags() == pg_sys::LP_DEAD);
            if pointer.lp_flags() != pg_sys::LP_NORMAL {
                continue;
            }
            let (t_len, t_data) = (pointer.lp_len(), page.add(pointer.lp_off() as usize).cast());
            let mut row = pg_sys::HeapTupleData { t_len, t_data, t_tableOid: table, ..Default::default() };
            pgrx::itemptr::item_pointer_set_all(&mut row.t_self, block, offset);
            match pg_sys::HeapTupleSatisfiesVacuum(&mut row, horizon, buffer) {
                HEAPTUPLE_LIVE | HEAPTUPLE_INSERT_IN_PROGRESS => {
                    counts.live_rows += 1;
                    counts.live_bytes += (pg_sys::MAXALIGN(t_len as usize) + LINE_POINTER_BYTES) as i64;
                }
                // The versions of a row within one page share their index entries.
                _ if u32::from((*t_data).t_infomask2) & pg_sys::HEAP_HOT_UPDATED != 0 => {}
                state => {
                    counts.dead_rows += 1;
                    counts.recent_rows += i64::from(state != HEAPTUPLE_DEAD);
                }
            }
        }
    }
    counts
}

/// The id that the next transaction was to get, at some instant.
#[derive(Clone, Copy)]
pub struct NextXid(u32);

impl NextXid {
    pub fn now() -> Self {
        // SAFETY: takes the lock that it needs.
        Self(unsafe { pg_sys::ReadNextFullTransactionId() }.value as u32)
    }

    /// Whether vacuum may remove all that was deleted from this table before that instant.
    pub fn is_passed(self, table: Oid) -> bool {
        let relation = open(table);
        // SAFETY: the relation is open.
        let horizon = unsafe { pg_sys::GetOldestNonRemovableTransactionId(relation.as_ptr()) };
        horizon.into_inner().wrapping_sub(self.0).cast_signed() >= 0
    }
}
