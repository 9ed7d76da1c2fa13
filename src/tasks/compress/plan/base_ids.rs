//! The ids of our bases, which rise with the size of their state, and the greatest depth of a base.

/// Synapse's processes pass ids to each other in JSON, where larger numbers are not portable.
pub const LOWEST_ID: i64 = -(1 << 52);
const NUMBER_BITS: u32 = 32;
/// Every base has a lower id.
pub const ID_BOUND: i64 = -(1 << NUMBER_BITS);
const MAX_KEYS: usize = (1 << 20) - 2;

pub fn is_base(id: i64) -> bool {
    (LOWEST_ID..ID_BOUND).contains(&id)
}

pub fn base_id(size: usize, number: i64) -> i64 {
    LOWEST_ID + ((size.min(MAX_KEYS) as i64) << NUMBER_BITS) + number.rem_euclid(1 << NUMBER_BITS)
}

/// The number of keys in the state of this base.
pub fn size(base: i64) -> usize {
    ((base - LOWEST_ID) >> NUMBER_BITS) as usize
}

pub fn max_depth(max_hops: usize) -> usize {
    max_hops / 4
}
