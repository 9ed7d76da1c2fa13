//! Keeps our work from filling the disk.
//!
//! Even a DELETE takes room, for its WAL. Left alone, the server lets that grow to `max_wal_size`, so on a disk with
//! less to spare we ask for checkpoints, after which the server reuses WAL files.

use crate::outcome::{Finding, Outcome, reasons};
use crate::pg::disk::{self, Wal};
use crate::pg::{Sql, hooks, server};
use crate::{settings, words};

/// WAL may take this fraction of the headroom between two checkpoints.
const WAL_SHARE: i64 = 4;
/// And one batch this fraction of it.
const BATCH_SHARE: i64 = 16;
const LEAST_BATCH_WAL: i64 = 256 << 10;
/// What `reclaim` needs to begin: a new segment of WAL, and as much for the index entries of the rows that it moves.
const ROOM_FOR_RECLAIM: i64 = 32 << 20;
/// We suggest no reserve that is smaller than a segment of WAL.
const LEAST_RESERVE_MB: i64 = 16;

/// The free space that we leave alone. Unless it is set: a fiftieth of the disk, from 64 MB to 1 GB.
pub fn reserve() -> i64 {
    match settings::MIN_FREE_SPACE.get() {
        bytes @ 0.. => bytes,
        _ => (disk::data_file_system().map_or(i64::MAX, |disk| disk.size) / 50).clamp(64 << 20, 1 << 30),
    }
}

/// Call before a batch locks, deletes or writes. `bytes` is what it will add to the data files, beyond its WAL.
pub fn ensure(bytes: i64) -> Result<(), Outcome> {
    let Some(shortage) = shortage(bytes, true) else { return Ok(()) };
    let holders = why_wal_is_held();
    Err(reasons::low_disk_space(shortage.cause(), holders, shortage.remedy()))
}

/// [`ensure`], for a task that adds rows before any space comes back.
pub fn ensure_leaving_room_for_reclaim(bytes: i64) -> Result<(), Outcome> {
    ensure(bytes + if hooks::guard("room_for_reclaim") { ROOM_FOR_RECLAIM } else { 0 })
}

/// For the watcher of another process's work, who must not wait for a checkpoint.
pub fn has_run_out() -> bool {
    shortage(0, false).is_some()
}

/// Bytes that the data files may still grow by.
pub fn headroom() -> i64 {
    disk::free_for_data().unwrap_or(i64::MAX) - reserve()
}

/// Bytes that WAL may still grow by.
pub fn wal_headroom() -> i64 {
    disk::free_for_wal().unwrap_or(i64::MAX) - reserve()
}

/// The new files, and as much again for sorting and for WAL.
pub fn has_room_for_rewrite(staying_bytes: i64) -> bool {
    ensure(3 * staying_bytes).is_ok() && wal_headroom() >= staying_bytes.min(2 * Wal::limit())
}

/// Whether WAL could use up the headroom before the server starts a checkpoint of its own accord.
pub fn is_tight() -> bool {
    wal_headroom() < Wal::limit()
}

/// Whether the tasks that add rows must wait until `reclaim` has made room.
pub fn must_reclaim_first() -> bool {
    (is_tight() || headroom() < Wal::limit()) && hooks::guard("reclaim_first")
}

/// Measures the WAL of one batch. A batch that is sized by time alone can write more than a tight disk has left.
pub struct Meter(i64);

impl Meter {
    pub fn start() -> Self {
        Self(disk::wal_written())
    }

    /// The most units of work that a batch has room for, when this one has done `units`.
    pub fn fitting(&self, units: i64) -> i64 {
        let written = disk::wal_written() - self.0;
        // A batch that found little to do says nothing about the next.
        if written < LEAST_BATCH_WAL {
            return i64::MAX;
        }
        ((units as f64 * batch_wal(wal_headroom()) as f64 / written as f64) as i64).max(1)
    }

    pub fn is_spent(&self) -> bool {
        disk::wal_written() - self.0 > batch_wal(wal_headroom())
    }
}

fn batch_wal(headroom: i64) -> i64 {
    (headroom / BATCH_SHARE).max(LEAST_BATCH_WAL)
}

struct Shortage {
    place: &'static str,
    free: i64,
    needed: i64,
}

impl Shortage {
    /// Suggests a reserve of a quarter of what would be left, which leaves the rest for WAL.
    fn remedy(&self) -> String {
        let lacking = words::bytes(reserve() + self.needed - self.free);
        let megabytes = ((self.free - self.needed) / 4) >> 20;
        if megabytes < LEAST_RESERVE_MB {
            return format!("Free {lacking} outside the database, but never a file in pg_wal; then CALL prune_all().");
        }
        let database = server::quoted_database_name();
        format!(
            "Free {lacking}, or as a superuser run \
             ALTER DATABASE {database} SET synapse_prune.min_free_space = '{megabytes}MB' and connect again; \
             then CALL prune_all()."
        )
    }

    fn cause(&self) -> String {
        let (free, reserve) = (words::bytes(self.free), words::bytes(reserve()));
        let work = match self.needed {
            0 => String::new(),
            needed => format!(" plus the {} that the next step needs", words::bytes(needed)),
        };
        format!(
            "The {} file system has {free} free, less than synapse_prune.min_free_space ({reserve}){work}",
            self.place
        )
    }
}

fn shortage(bytes: i64, patient: bool) -> Option<Shortage> {
    if !hooks::guard("free_space") {
        return None;
    }
    let reserve = reserve();
    let lacks = |place, free: Option<i64>, needed: i64| {
        free.filter(|free| free - reserve < needed).map(|free| Shortage { place, free, needed })
    };
    let mut next_segment = 0;
    if is_tight() && !server::is_standby() {
        let mut wal = Wal::measure();
        if checkpoint_helps(&wal, wal_headroom()) && hooks::guard("early_checkpoint") {
            disk::checkpoint(patient);
            wal = Wal::measure();
        }
        next_segment = if wal.spare == 0 { wal.segment } else { 0 };
    }
    lacks("data", disk::free_for_data(), bytes).or_else(|| lacks("WAL", disk::free_for_wal(), next_segment))
}

/// Whether WAL is about to grow by more than its share, or could shrink by all that is lacking.
fn checkpoint_helps(wal: &Wal, headroom: i64) -> bool {
    let may_grow = wal.spare <= wal.segment + headroom / BATCH_SHARE && wal.since_checkpoint >= headroom / WAL_SHARE;
    wal.since_checkpoint > 0 && headroom > -wal.total && (may_grow || headroom < 0)
}

/// Sentences, each followed by a space.
pub fn why_wal_is_held() -> String {
    wal_holders().into_iter().map(|(holder, remedy)| format!("{holder} {remedy} ")).collect()
}

/// Whatever keeps more than two segments of WAL that the server itself no longer needs, each with its remedy.
fn wal_holders() -> Vec<(String, String)> {
    let holders: Vec<(String, String, i64)> = Sql::as_superuser().planned_freely().rows(
        "WITH segment(bytes) AS (SELECT pg_size_bytes(current_setting('wal_segment_size')))
         SELECT kind, name, held::bigint FROM segment, LATERAL (
             SELECT CASE WHEN active THEN 'slow slot' ELSE 'idle slot' END, quote_literal(slot_name),
                    (pg_control_checkpoint()).redo_lsn - restart_lsn
             FROM pg_replication_slots
           UNION ALL
             SELECT 'archiver', '', count(*) * bytes FROM pg_ls_archive_statusdir() WHERE name LIKE '%.ready'
           UNION ALL
             SELECT 'setting', '', least(pg_size_bytes(current_setting('wal_keep_size')), sum(size))
             FROM pg_ls_waldir()) holder(kind, name, held)
         WHERE held > 2 * bytes ORDER BY held DESC LIMIT 3",
        &[],
    );
    let describe = |(kind, name, held): (String, String, i64)| {
        let (who, remedy) = match kind.as_str() {
            "idle slot" => (
                format!("The idle replication slot {name}"),
                format!("Start its consumer, or as a superuser run SELECT pg_drop_replication_slot({name})."),
            ),
            "slow slot" => (format!("Replication slot {name}"), "Let its consumer catch up.".into()),
            "archiver" => (
                "The archiver, which fails or lags,".into(),
                "See pg_stat_archiver and the server's log, and repair archive_command.".into(),
            ),
            _ => ("The setting wal_keep_size".into(), "Lower it, unless a standby relies on it.".into()),
        };
        (format!("{who} holds {} of WAL.", words::bytes(held)), remedy)
    };
    holders.into_iter().map(describe).collect()
}

/// The row `free_space` of `prune_check()`. Starts no checkpoint.
pub fn finding() -> Finding {
    const NAME: &str = "free_space";
    let places = [("data", disk::free_for_data()), ("WAL", disk::free_for_wal())];
    let Some((free, place)) = places.into_iter().filter_map(|(place, free)| Some((free?, place))).min() else {
        return Finding::warning(NAME, "The file systems do not say how much is free.", "Watch the disk yourself.");
    };
    let (mut details, mut hints): (Vec<_>, Vec<_>) = wal_holders().into_iter().unzip();
    if free < reserve() {
        let shortage = Shortage { place, free, needed: 0 };
        details.insert(0, format!("{}. Pruning waits.", shortage.cause()));
        hints.push(shortage.remedy());
        return Finding::warning(NAME, details.join(" "), hints.join(" "));
    }
    details.insert(0, format!("The {place} file system has {} free.", words::bytes(free)));
    Finding::ok(NAME, details.join(" "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checkpoints_are_asked_for_only_when_they_help() {
        let helps = |spare, since_checkpoint, headroom| {
            checkpoint_helps(&Wal { segment: 16, total: 320, spare, since_checkpoint }, headroom)
        };
        assert!(helps(0, 32, 100) && helps(160, 32, -100));
        assert!(!helps(160, 32, 100), "recycled segments are left");
        assert!(!helps(0, 32, 900), "the log is within its share");
        assert!(!helps(0, 0, -100), "there has just been one");
        assert!(!helps(0, 32, -1000), "the whole log is less than what is lacking");
    }
}
