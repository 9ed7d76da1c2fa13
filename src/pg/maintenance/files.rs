//! The files of this database's relations, as the file system has them.

use std::ffi::CStr;
use std::fs;

use pgrx::pg_sys;

use crate::pg::{Oid, Sql, server};

/// One segment of one fork.
#[derive(Clone, Copy)]
pub struct RelationFile {
    pub tablespace: Oid,
    pub filenode: Oid,
    pub bytes: i64,
}

/// In every tablespace. Those of temporary tables are left out: the server removes them after a crash.
pub fn all() -> Vec<RelationFile> {
    let tablespaces: Vec<Oid> =
        Sql::as_extension_owner().rows("SELECT oid FROM pg_tablespace WHERE spcname <> 'pg_global'", &[]);
    tablespaces.into_iter().flat_map(in_tablespace).collect()
}

fn in_tablespace(tablespace: Oid) -> impl Iterator<Item = RelationFile> {
    // SAFETY: returns a string.
    let directory = unsafe { CStr::from_ptr(pg_sys::GetDatabasePath(server::database(), tablespace)) };
    fs::read_dir(&*directory.to_string_lossy()).into_iter().flatten().flatten().filter_map(move |entry| {
        let filenode = entry.file_name().to_str()?.split(['_', '.']).next()?.parse::<u32>().ok()?.into();
        Some(RelationFile { tablespace, filenode, bytes: entry.metadata().ok()?.len().cast_signed() })
    })
}

/// The files that the server makes from now on have higher numbers than this, until the counter wraps around.
pub fn last_filenode() -> Oid {
    // SAFETY: takes the lock that it needs, on a primary.
    unsafe { pg_sys::GetNewObjectId() }
}

/// Removes all files of this number when the transaction commits, as DROP TABLE does: from the buffers too, and on
/// standbys. Raises an error if a relation has that number.
pub fn remove_at_commit(tablespace: Oid, filenode: Oid) {
    const NOT_TEMPORARY: i32 = -1;
    let is_unused = "SELECT pg_filenode_relation($1, $2) IS NULL";
    assert!(Sql::as_extension_owner().one::<bool>(is_unused, &[&tablespace, &filenode]), "file {filenode} is in use");
    let mut relation = pg_sys::RelationData { rd_backend: NOT_TEMPORARY, ..Default::default() };
    #[cfg(any(feature = "pg14", feature = "pg15"))]
    {
        relation.rd_node = pg_sys::RelFileNode { spcNode: tablespace, dbNode: server::database(), relNode: filenode };
    }
    #[cfg(not(any(feature = "pg14", feature = "pg15")))]
    {
        relation.rd_locator =
            pg_sys::RelFileLocator { spcOid: tablespace, dbOid: server::database(), relNumber: filenode };
    }
    // SAFETY: it copies those two fields, and finds no open file to close. The commit's record needs a transaction id.
    unsafe {
        pg_sys::GetCurrentTransactionId();
        pg_sys::RelationDropStorage(&mut relation);
    }
}
