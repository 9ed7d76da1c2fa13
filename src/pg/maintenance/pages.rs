//! Reads chosen pages of a table or B-tree and says how full they are, as pgstattuple does for all of them.

use std::ops::Range;

use pgrx::{PgRelation, pg_sys, varlena};

use super::open;
use super::placement::Tid;
use crate::pg::{Oid, buffer, server};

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
    let (relation, horizon) = open_heap(table);
    read(&relation, choose, |buffer, block| {
        let mut counts = HeapPage::default();
        // SAFETY: `read` passes a locked page of this heap. Each row's header lies within that page.
        let dead_pointers = unsafe {
            for_each_version(table, buffer, block, horizon, |_, row, state| {
                // The versions of a row within one page share their index entries.
                let has_own_entries = u32::from((*row.t_data).t_infomask2) & pg_sys::HEAP_HOT_UPDATED == 0;
                if is_live(state) {
                    counts.live_rows += 1;
                    counts.live_bytes += (pg_sys::MAXALIGN(row.t_len as usize) + LINE_POINTER_BYTES) as i64;
                } else if has_own_entries {
                    counts.dead_rows += 1;
                    counts.recent_rows += i64::from(state != pg_sys::HTSV_Result::HEAPTUPLE_DEAD);
                }
            })
        };
        HeapPage { dead_rows: counts.dead_rows + dead_pointers, ..counts }
    })
}

/// The heap, and the oldest transaction whose deletes vacuum must leave alone.
fn open_heap(table: Oid) -> (PgRelation, pg_sys::TransactionId) {
    let relation = open(table);
    // SAFETY: the relation is open.
    unsafe {
        assert!(relation.rd_tableam == pg_sys::GetHeapamTableAmRoutine(), "{} is no heap", relation.name());
        let horizon = pg_sys::GetOldestNonRemovableTransactionId(relation.as_ptr());
        (relation, horizon)
    }
}

/// For each live chunk in these pages of a TOAST table, its page and the id of its value.
pub fn toast_chunks(toast: Oid, pages: Range<u32>) -> Vec<(u32, u32)> {
    let mut chunks = Vec::new();
    // The first column is `chunk_id`, which is passed by value.
    for_each_live_row(toast, pages, 0, |row, values| chunks.extend(values[0].map(|id| (row.page, id.value() as u32))));
    chunks
}

/// A value that is stored in a TOAST table.
pub struct ToastPointer {
    pub row: Tid,
    pub column: i16,
    /// The `chunk_id` of its chunks.
    pub value: u32,
}

/// The length of a table in pages, and the TOAST pointers of the live rows in these pages.
pub fn toast_pointers(table: Oid, pages: Range<u32>) -> (u32, Vec<ToastPointer>) {
    /// A pointer starts with a byte that marks it as one, and a tag.
    const HEADER_BYTES: usize = 2;
    let relation = open(table);
    let is_varlena: Vec<bool> = relation.tuple_desc().iter().map(|column| column.attlen == -1).collect();
    let mut pointers = Vec::new();
    let length = for_each_live_row(table, pages, pg_sys::HEAP_HASEXTERNAL, |row, values| {
        for ((column, value), &is_varlena) in (1..).zip(values).zip(&is_varlena) {
            let Some(value) = value.filter(|_| is_varlena) else { continue };
            // SAFETY: a varlena within the locked page. One that is external there is a pointer to disk, unaligned.
            unsafe {
                if varlena::varatt_is_1b_e(value.cast_mut_ptr()) {
                    let pointer = value.cast_mut_ptr::<u8>().add(HEADER_BYTES).cast::<pg_sys::varatt_external>();
                    pointers.push(ToastPointer { row, column, value: pointer.read_unaligned().va_valueid.into() });
                }
            }
        }
    });
    (length, pointers)
}

/// Visits the live rows that have all of `flags` in their `t_infomask`. Returns the table's length in pages.
fn for_each_live_row(
    table: Oid,
    pages: Range<u32>,
    flags: u32,
    mut visit: impl FnMut(Tid, &[Option<pg_sys::Datum>]),
) -> u32 {
    let (relation, horizon) = open_heap(table);
    let width = relation.tuple_desc().len();
    let (mut datums, mut nulls) = (vec![pg_sys::Datum::null(); width], vec![true; width]);
    // SAFETY: `read` passes a locked page of this heap, and the buffers have a place for each column.
    let inspect = |buffer, page| unsafe {
        for_each_version(table, buffer, page, horizon, |slot, row, state| {
            if is_live(state) && u32::from((*row.t_data).t_infomask) & flags == flags {
                pg_sys::heap_deform_tuple(row, relation.rd_att, datums.as_mut_ptr(), nulls.as_mut_ptr());
                let values: Vec<_> =
                    datums.iter().zip(&nulls).map(|(&datum, &null)| (!null).then_some(datum)).collect();
                visit(Tid { page, slot }, &values);
            }
        });
    };
    read(&relation, |_| pages.collect(), inspect).0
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
    mut inspect: impl FnMut(pg_sys::Buffer, u32) -> T,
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
            buffer::lock_shared(buffer);
            let page = inspect(buffer, block);
            pg_sys::UnlockReleaseBuffer(buffer);
            page
        });
        let pages = pages.collect();
        pg_sys::FreeAccessStrategy(ring);
        (length, pages)
    }
}

fn is_live(state: pg_sys::HTSV_Result::Type) -> bool {
    matches!(state, pg_sys::HTSV_Result::HEAPTUPLE_LIVE | pg_sys::HTSV_Result::HEAPTUPLE_INSERT_IN_PROGRESS)
}

/// Visits each version of a row with its slot and its status for vacuum. Returns the number of dead line pointers.
///
/// # Safety
/// `buffer` must hold a locked heap page.
unsafe fn for_each_version(
    table: Oid,
    buffer: pg_sys::Buffer,
    block: u32,
    horizon: pg_sys::TransactionId,
    mut visit: impl FnMut(u16, &mut pg_sys::HeapTupleData, pg_sys::HTSV_Result::Type),
) -> i64 {
    let mut dead_pointers = 0;
    // SAFETY: a normal line pointer leads to a row within the page.
    unsafe {
        let page = pg_sys::BufferGetPage(buffer);
        let header = page.cast::<pg_sys::PageHeaderData>();
        // A page that was never initialised is all zeros.
        let end = usize::from((*header).pd_lower).saturating_sub(pg_sys::SizeOfPageHeaderData());
        for (slot, pointer) in (1..).zip((*header).pd_linp.as_slice(end / LINE_POINTER_BYTES)) {
            dead_pointers += i64::from(pointer.lp_flags() == pg_sys::LP_DEAD);
            if pointer.lp_flags() != pg_sys::LP_NORMAL {
                continue;
            }
            let (t_len, t_data) = (pointer.lp_len(), page.add(pointer.lp_off() as usize).cast());
            let mut row = pg_sys::HeapTupleData { t_len, t_data, t_tableOid: table, ..Default::default() };
            pgrx::itemptr::item_pointer_set_all(&mut row.t_self, block, slot);
            let state = pg_sys::HeapTupleSatisfiesVacuum(&mut row, horizon, buffer);
            visit(slot, &mut row, state);
        }
    }
    dead_pointers
}

/// The id that the next transaction was to get, at some instant.
#[derive(Clone, Copy)]
pub struct NextXid(u32);

impl NextXid {
    pub fn now() -> Self {
        Self(server::next_transaction_id() as u32)
    }

    /// Whether vacuum may remove all that was deleted from this table before that instant.
    pub fn is_behind_horizon(self, table: Oid) -> bool {
        let relation = open(table);
        // SAFETY: the relation is open.
        let horizon = unsafe { pg_sys::GetOldestNonRemovableTransactionId(relation.as_ptr()) };
        horizon.into_inner().wrapping_sub(self.0).cast_signed() >= 0
    }
}
