//! Free space on the server's file systems, and the write-ahead log's share of it.
//!
//! Paths are relative to the data directory, which is every backend's working directory.

use std::ffi::{CStr, CString, c_int};
use std::fs;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use pgrx::pg_sys;

use super::{Sql, guc, server, transaction};

const WAL_DIRECTORY: &str = "pg_wal";

/// Bytes that the server can still write on the fullest file system that has files of this database.
pub fn free_for_data() -> Option<i64> {
    let database = u32::from(server::database()).to_string();
    let versions = entries(Path::new("pg_tblspc")).flat_map(|tablespace| entries(&tablespace));
    let directories = versions.chain([PathBuf::from("base")]).map(|parent| parent.join(&database));
    // The database's own directory has this file, and is slow to list.
    let has_files = |directory: &PathBuf| directory.join("PG_VERSION").exists() || entries(directory).next().is_some();
    directories.filter(has_files).filter_map(|path| free_bytes(&path)).min()
}

pub fn free_for_wal() -> Option<i64> {
    free_bytes(Path::new(WAL_DIRECTORY))
}

fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// In bytes. The blocks that are reserved for root count as neither used nor free.
pub struct FileSystem {
    pub size: i64,
    pub used: i64,
    pub(super) free: i64,
}

/// The one that has the data directory.
pub fn data_file_system() -> Option<FileSystem> {
    file_system(c"base")
}

pub fn wal_is_beside_data() -> bool {
    let device = |path| fs::metadata(path).ok().map(|metadata| metadata.dev());
    device("base") == device(WAL_DIRECTORY)
}

pub fn database_bytes() -> i64 {
    Sql::as_extension_owner().one("SELECT pg_database_size($1)", &[&server::database()])
}

fn free_bytes(path: &Path) -> Option<i64> {
    file_system(&CString::new(path.as_os_str().as_bytes()).ok()?).map(|disk| disk.free)
}

/// A signal handler may call this: unlike `statvfs`, `statfs` is a bare system call.
pub(super) fn file_system(path: &CStr) -> Option<FileSystem> {
    let mut stats = MaybeUninit::<libc::statfs>::uninit();
    // SAFETY: `stats` is read only after the call has filled it.
    let stats = unsafe { (libc::statfs(path.as_ptr(), stats.as_mut_ptr()) == 0).then(|| stats.assume_init()) }?;
    let bytes = |blocks| i64::try_from(i128::from(blocks).checked_mul(stats.f_frsize.into())?).ok();
    let size = bytes(stats.f_blocks)?;
    Some(FileSystem { size, used: size - bytes(stats.f_bfree)?, free: bytes(stats.f_bavail)? })
}

/// The size of the log's files, also on a standby.
pub fn wal_bytes() -> i64 {
    segment_numbers().len() as i64 * segment_bytes()
}

fn segment_bytes() -> i64 {
    guc::integer(c"wal_segment_size")
}

fn segment_numbers() -> Vec<i64> {
    let segment_bytes = segment_bytes();
    let number = |path: PathBuf| segment_number(path.file_name()?.to_str()?, segment_bytes);
    entries(Path::new(WAL_DIRECTORY)).filter_map(number).collect()
}

/// The write-ahead log of a primary, in bytes.
pub struct Wal {
    pub segment: i64,
    pub total: i64,
    /// Recycled segments, which the server fills before it takes more of the disk.
    pub spare: i64,
    /// Full segments since the last checkpoint began, which the next one may let the server recycle.
    pub since_checkpoint: i64,
}

impl Wal {
    pub fn measure() -> Self {
        // SAFETY: two reads of shared memory under their own locks.
        let (written, redo) = unsafe { (pg_sys::GetXLogInsertRecPtr(), pg_sys::GetRedoRecPtr()) };
        let (segment, numbers) = (segment_bytes(), segment_numbers());
        let current = written.cast_signed() / segment;
        Self {
            segment,
            total: numbers.len() as i64 * segment,
            spare: numbers.iter().filter(|&&number| number > current).count() as i64 * segment,
            since_checkpoint: (current - redo.cast_signed() / segment) * segment,
        }
    }

    /// `max_wal_size`: how far the server lets it grow before it starts a checkpoint by itself.
    pub fn limit() -> i64 {
        guc::integer(c"max_wal_size") << 20
    }
}

/// Bytes of WAL that this process has written.
pub fn wal_written() -> i64 {
    // SAFETY: a plain variable.
    unsafe { pg_sys::pgWalUsage.wal_bytes }.cast_signed()
}

/// Has the WAL writer write what this transaction has logged so far. Otherwise we would, once the buffers are full, or
/// the next client to commit.
pub fn wake_wal_writer() {
    // SAFETY: what an asynchronous commit does. The position is that of a finished record.
    unsafe { pg_sys::XLogSetAsyncXactLSN(pg_sys::XactLastRecEnd) }
}

/// Flushes the log up to this process's last commit. Returns the bytes that nobody else had flushed yet.
pub fn flush_last_commit() -> i64 {
    // SAFETY: what a synchronous commit does, on a primary. The position is that of a finished record.
    unsafe {
        #[cfg(feature = "pg14")]
        let flushed = pg_sys::GetFlushRecPtr();
        #[cfg(not(feature = "pg14"))]
        let flushed = pg_sys::GetFlushRecPtr(std::ptr::null_mut());
        pg_sys::XLogFlush(pg_sys::XactLastCommitEnd);
        pg_sys::XactLastCommitEnd.saturating_sub(flushed).cast_signed()
    }
}

/// A segment's name is its timeline, then its number in two halves, each as eight hexadecimal digits.
fn segment_number(name: &str, segment_bytes: i64) -> Option<i64> {
    let half = |range| i64::from_str_radix(name.get(range)?, 16).ok();
    (name.len() == 24).then(|| Some(half(8..16)? * ((1 << 32) / segment_bytes) + half(16..24)?))?
}

unsafe extern "C-unwind" {
    fn RequestCheckpoint(flags: c_int);
}

#[cfg(not(feature = "pg19"))]
const AT_FULL_SPEED: u32 = pg_sys::CHECKPOINT_IMMEDIATE;
#[cfg(feature = "pg19")]
const AT_FULL_SPEED: u32 = pg_sys::CHECKPOINT_FAST;

/// Starts a checkpoint at full speed. Waits for it if asked to, unless this transaction may hold row locks.
pub fn checkpoint(wait: bool) {
    let flags = AT_FULL_SPEED | if wait && !transaction::has_id() { pg_sys::CHECKPOINT_WAIT } else { 0 };
    // SAFETY: what the CHECKPOINT command does. The boundary turns the server's error into an unwind.
    unsafe { pg_sys::ffi::pg_guard_ffi_boundary(|| RequestCheckpoint(flags as c_int)) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::segment_number;

    proptest! {
        #![proptest_config(crate::pg::seeded())]

        #[test]
        fn a_segment_is_found_by_its_name_and_no_other_file_is(timeline: u32, position: u64, size_bits in 20..=30) {
            let segment_bytes = 1_i64 << size_bits;
            let name = format!("{timeline:08X}{:08X}{:08X}", position >> 32, (position as u32) >> size_bits);
            prop_assert_eq!(segment_number(&name, segment_bytes), Some((position >> size_bits) as i64));
            for other in [format!("{name}.partial"), format!("{timeline:08X}.history"), format!("a{}a", "é".repeat(11))] {
                prop_assert_eq!(segment_number(&other, segment_bytes), None);
            }
        }
    }
}
