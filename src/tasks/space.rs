//! Never fill the disk that we came to empty.

use super::Halt;
use crate::pg::disk;
use crate::{settings, words};

/// Call before a batch deletes or writes. `bytes` is what it will add to the data files, beyond its WAL.
pub fn ensure(bytes: i64) -> Result<(), Halt> {
    let needed = settings::MIN_FREE_SPACE.get().saturating_add(bytes);
    match [c"base", c"pg_wal"].into_iter().filter_map(disk::free_bytes).min() {
        Some(free) if free < needed => Err(Halt::Waiting {
            detail: format!("Only {} is free, less than synapse_prune.min_free_space.", words::bytes(free)),
            until: None,
        }),
        _ => Ok(()),
    }
}
