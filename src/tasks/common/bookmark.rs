//! Where a walk has got to. Starting there skips the dead index entries that pile up at the old end until a vacuum.

use crate::pg::{Sql, Timestamp};

/// For work that does not follow a stream.
pub const NO_STREAM: &str = "";

/// Ids are ordinals.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Bookmark {
    /// The next row was the one right after this.
    pub passed: i64,
    /// Rows that were passed, but may be their writers' newest.
    pub carried: Vec<i64>,
    /// The rows from `passed` to here have no time.
    pub undated_to: i64,
    /// When the walk last began at the lowest id, and the sequence's value then.
    pub began_at: Timestamp,
    pub began_head: i64,
}

impl Bookmark {
    pub fn at_start(last_value: i64) -> Self {
        Self { began_at: Timestamp::now(), began_head: last_value, ..Self::default() }
    }

    pub fn load(stream: &str, table: &str) -> Option<Self> {
        let (passed, carried, undated_to, began_at, began_head) = Sql::as_extension_owner().optional(
            "SELECT passed, carried, undated_to, began_at, began_head FROM synapse_prune.stream_bookmarks
             WHERE stream = $1 AND relation = $2",
            &[&stream, &table],
        )?;
        Some(Self { passed, carried, undated_to, began_at, began_head })
    }

    pub fn save(&self, stream: &str, table: &str) {
        Sql::as_extension_owner().execute(
            "INSERT INTO synapse_prune.stream_bookmarks VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (stream, relation) DO UPDATE
             SET passed = $3, carried = $4, undated_to = $5, began_at = $6, began_head = $7",
            &[&stream, &table, &self.passed, &self.carried, &self.undated_to, &self.began_at, &self.began_head],
        );
    }

    pub fn is_at_same_place(&self, other: &Self) -> bool {
        (self.passed, &self.carried, self.undated_to) == (other.passed, &other.carried, other.undated_to)
    }
}
