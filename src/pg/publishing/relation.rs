//! What the server's own cache says of a table. UPDATE checks the replica identity against the same cache.

use std::collections::BTreeSet;

use pgrx::{PgTupleDesc, pg_sys};

use super::owned;
use crate::pg::{Oid, quote_identifier};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Generated {
    No,
    Stored,
    Virtual,
}

pub struct Column {
    pub number: i16,
    pub name: String,
    pub generated: Generated,
}

pub enum Identity {
    Missing,
    Key(BTreeSet<String>),
    Full,
}

pub struct Relation {
    pub oid: Oid,
    /// With its schema, and quoted where SQL needs it.
    pub name: String,
    pub owner: Oid,
    /// A table of a user's, plain or partitioned, whose changes reach the WAL.
    pub is_publishable: bool,
    pub is_partitioned: bool,
    pub is_partition: bool,
    pub columns: Vec<Column>,
    pub identity: Identity,
    /// The identity is the primary key, as it will be for a new partition.
    pub has_default_identity: bool,
}

impl Relation {
    /// `None` if there is no such relation. Waits for an exclusive lock on it to end, and keeps no lock.
    pub fn describe(oid: Oid) -> Option<Self> {
        let lock = pg_sys::AccessShareLock as _;
        // SAFETY: the relation is open and locked until all is copied.
        unsafe {
            let relation = pg_sys::try_relation_open(oid, lock);
            let class = &*relation.as_ref()?.rd_rel;
            let is_partitioned = class.relkind as u8 == pg_sys::RELKIND_PARTITIONED_TABLE;
            let is_table = is_partitioned || class.relkind as u8 == pg_sys::RELKIND_RELATION;
            let describe_column = |column: &pg_sys::FormData_pg_attribute| Column {
                number: column.attnum,
                name: owned(column.attname.data.as_ptr()),
                generated: match column.attgenerated as u8 {
                    0 => Generated::No,
                    b's' => Generated::Stored,
                    _ => Generated::Virtual,
                },
            };
            let descriptor = PgTupleDesc::from_pg_unchecked((*relation).rd_att);
            let columns: Vec<_> =
                descriptor.iter().filter(|column| !column.attisdropped).map(describe_column).collect();
            let identity = if class.relreplident as u8 == pg_sys::REPLICA_IDENTITY_FULL {
                Identity::Full
            } else if is_table && pg_sys::RelationGetReplicaIndex(relation) != Oid::INVALID {
                let kind = pg_sys::IndexAttrBitmapKind::INDEX_ATTR_BITMAP_IDENTITY_KEY;
                let key: Vec<_> = column_numbers(pg_sys::RelationGetIndexAttrBitmap(relation, kind)).collect();
                Identity::Key(columns.iter().filter(|c| key.contains(&c.number)).map(|c| c.name.clone()).collect())
            } else {
                Identity::Missing
            };
            let schema = owned(pg_sys::get_namespace_name(class.relnamespace));
            let described = Self {
                oid,
                name: format!(
                    "{}.{}",
                    quote_identifier(&schema),
                    quote_identifier(&owned(class.relname.data.as_ptr()))
                ),
                owner: class.relowner,
                is_publishable: is_table
                    && class.relpersistence as u8 == pg_sys::RELPERSISTENCE_PERMANENT
                    && oid.to_u32() >= pg_sys::FirstNormalObjectId,
                is_partitioned,
                is_partition: class.relispartition,
                columns,
                identity,
                has_default_identity: class.relreplident as u8 == pg_sys::REPLICA_IDENTITY_DEFAULT,
            };
            pg_sys::relation_close(relation, lock);
            Some(described)
        }
    }

    pub fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn numbered<'a>(&'a self, numbers: &'a BTreeSet<i16>) -> impl Iterator<Item = &'a Column> {
        self.columns.iter().filter(|column| numbers.contains(&column.number))
    }
}

/// # Safety
/// `set` must be NULL or a set of columns, offset as the server does to make room for system columns.
pub(super) unsafe fn column_numbers(set: *const pg_sys::Bitmapset) -> impl Iterator<Item = i16> {
    // SAFETY: the caller's promise.
    let next = move |after: &i32| Some(unsafe { pg_sys::bms_next_member(set, *after) }).filter(|member| *member >= 0);
    std::iter::successors(next(&-1), next).map(|member| (member + pg_sys::FirstLowInvalidHeapAttributeNumber) as i16)
}
