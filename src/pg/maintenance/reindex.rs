//! Rebuilds an index while the table is in use, without making any other statement fail.
//!
//! The steps are those of REINDEX CONCURRENTLY, but for two:
//!
//! - The copy stops being unique once it is built. Before PostgreSQL 19, `ON CONFLICT` takes no unfinished index for
//!   an arbiter, so a unique copy makes upserts fail. The original keeps the key unique, and the file is the same.
//! - The two exchange their files, not their names. `pg_dump` lists indexes in its snapshot but reads their definitions
//!   from the newest catalogue, so it loses one whose id changes. The copy is never valid, so no dump lists it.
//!
//! A copy's name ends in `_prune_ccnew`. It depends on the extension, so that DROP EXTENSION drops it.

use std::time::{Duration, Instant};

use pgrx::pg_sys;

use crate::pg::lock::{Lock, Until};
use crate::pg::transaction::{self, Commits, without_snapshot};
use crate::pg::{Oid, Sql, hooks, server};

const SHARE_UPDATE_EXCLUSIVE: i32 = pg_sys::ShareUpdateExclusiveLock as i32;
const ACCESS_EXCLUSIVE: i32 = pg_sys::AccessExclusiveLock as i32;
/// It tries to lock the two indexes for this long, or as long as it has worked.
const MIN_TIME_FOR_SWAP: Duration = Duration::from_secs(5);
/// Lets the statements that queued behind a failed try run.
const SLEEP_BETWEEN_TRIES: Duration = Duration::from_millis(250);

/// After an error, abort, and drop the copy later.
pub(super) fn rebuild(index: Oid) {
    let began = Instant::now();
    let Some((table, copy)) = in_transaction(|| {
        let table = lock_table_of(index)?;
        // ALTER INDEX does not lock the table.
        Lock::table(index, SHARE_UPDATE_EXCLUSIVE).acquire(Until::Released);
        Some((table, create_copy(table, index)))
    }) else {
        return;
    };
    show_progress(table, index);
    wait_for_lockers(table, pg_sys::ShareLock as i32);
    in_transaction(|| build(table, copy));
    wait_for_lockers(table, pg_sys::ShareLock as i32);
    add_missing_entries(table, copy);
    hooks::pause("index_copied");
    swap_files_when_free(index, copy, began.elapsed().max(MIN_TIME_FOR_SWAP));
    Lock::table(index, SHARE_UPDATE_EXCLUSIVE).release();
    drop_concurrently(copy);
    Lock::table(table, SHARE_UPDATE_EXCLUSIVE).release();
    // SAFETY: writes this process's own entry.
    unsafe { pg_sys::pgstat_progress_end_command() }
}

/// Does nothing if the index has gone.
pub(super) fn drop_copy(copy: Oid) {
    if let Some(table) = in_transaction(|| lock_table_of(copy)) {
        drop_concurrently(copy);
        Lock::table(table, SHARE_UPDATE_EXCLUSIVE).release();
    }
}

/// In `pg_stat_progress_create_index`, until the end or an abort. The server fills in the rest.
fn show_progress(table: Oid, index: Oid) {
    // SAFETY: writes this process's own entry.
    unsafe {
        pg_sys::pgstat_progress_start_command(pg_sys::ProgressCommandType::PROGRESS_COMMAND_CREATE_INDEX, table);
        let command = pg_sys::PROGRESS_CREATEIDX_COMMAND_REINDEX_CONCURRENTLY;
        pg_sys::pgstat_progress_update_param(pg_sys::PROGRESS_CREATEIDX_COMMAND as i32, command.into());
        // pgrx takes this position for an id, by its name.
        let position = u32::from(pg_sys::PROGRESS_CREATEIDX_INDEX_OID) as i32;
        pg_sys::pgstat_progress_update_param(position, u32::from(index).into());
    }
}

fn in_transaction<T>(work: impl FnOnce() -> T) -> T {
    Commits::Worker.transaction(work)
}

/// Takes a session lock on the index's table, and returns the table. `None` if the index has gone.
fn lock_table_of(index: Oid) -> Option<Oid> {
    // SAFETY: a catalogue lookup that takes any id.
    let table_of_index = || Some(unsafe { pg_sys::IndexGetRelation(index, true) }).filter(|id| *id != Oid::INVALID);
    let table = table_of_index()?;
    Lock::table(table, SHARE_UPDATE_EXCLUSIVE).acquire(Until::Released);
    if table_of_index() != Some(table) {
        Lock::table(table, SHARE_UPDATE_EXCLUSIVE).release();
        return None;
    }
    Some(table)
}

/// Creates the catalogue entries of the copy, and does not build it.
fn create_copy(table: Oid, index: Oid) -> Oid {
    let extension = server::extension().filter(|id| Lock::extension(*id).try_acquire(Until::TransactionEnds));
    let extension = extension.and(server::extension()).expect("the extension is being dropped");
    // SAFETY: the first phase of ReindexRelationConcurrently, with the table's lock held. The index's expressions may
    // be evaluated, so that is done as the owner.
    unsafe {
        let heap = pg_sys::table_open(table, SHARE_UPDATE_EXCLUSIVE);
        let (schema, tablespace) = ((*(*heap).rd_rel).relnamespace, pg_sys::get_rel_tablespace(index));
        let original = pg_sys::get_rel_name(index);
        let name = pg_sys::ChooseRelationName(original, std::ptr::null(), c"prune_ccnew".as_ptr(), schema, false);
        let copy = Sql::as_role((*(*heap).rd_rel).relowner).in_frame(|| {
            #[cfg(not(feature = "pg19"))]
            return pg_sys::index_concurrently_create_copy(heap, index, tablespace, name);
            #[cfg(feature = "pg19")]
            {
                let flags = pg_sys::INDEX_CREATE_CONCURRENT | pg_sys::INDEX_CREATE_SKIP_BUILD;
                pg_sys::index_create_copy(heap, flags as u16, index, tablespace, name)
            }
        });
        pg_sys::table_close(heap, pg_sys::NoLock as i32);
        let extension = pg_sys::ObjectAddress { classId: pg_sys::ExtensionRelationId, ..address(extension) };
        pg_sys::recordDependencyOn(&address(copy), &extension, pg_sys::DependencyType::DEPENDENCY_AUTO_EXTENSION);
        copy
    }
}

fn address(relation: Oid) -> pg_sys::ObjectAddress {
    pg_sys::ObjectAddress { classId: pg_sys::RelationRelationId, objectId: relation, objectSubId: 0 }
}

/// Holds no snapshot meanwhile, which would hold up vacuum and other index builds.
fn wait_for_lockers(relation: Oid, mode: i32) {
    without_snapshot(|| Lock::table(relation, mode).wait_for_holders());
}

/// The build is still that of a unique index, so it fails if a damaged original has admitted a duplicate. Writers fill
/// the copy from this commit on.
fn build(table: Oid, copy: Oid) {
    // SAFETY: the second phase, with a snapshot. The server switches to the table's owner.
    unsafe { pg_sys::index_concurrently_build(table, copy) };
    if hooks::guard("copy_is_not_unique") {
        Sql::as_superuser().execute("UPDATE pg_index SET indisunique = false WHERE indexrelid = $1", &[&copy]);
    }
}

/// Indexes the rows that were written during the build. Then waits for the snapshots that still see older rows.
fn add_missing_entries(table: Oid, copy: Oid) {
    // SAFETY: the third phase. The transaction's snapshot is active until it ends.
    let oldest = in_transaction(|| unsafe {
        let snapshot = pg_sys::GetActiveSnapshot();
        if hooks::guard("copy_is_validated") {
            pg_sys::validate_index(table, copy, snapshot);
        }
        (*snapshot).xmin
    });
    // SAFETY: in a transaction that has no snapshot.
    without_snapshot(|| unsafe { pg_sys::WaitForOlderSnapshots(oldest, false) });
}

/// Locks only the indexes, as ALTER INDEX SET TABLESPACE does. A request for the table would fail a parallel dump.
fn swap_files_when_free(index: Oid, copy: Oid, max_wait: Duration) {
    let began = Instant::now();
    loop {
        // Long transactions are awaited here, where nobody queues behind us. The lock request below is brief.
        wait_for_lockers(index, ACCESS_EXCLUSIVE);
        match in_transaction(|| transaction::catching(|| swap_files(index, copy))) {
            Ok(()) => return,
            Err(error) if error.is_contention() && began.elapsed() < max_wait => server::sleep(SLEEP_BETWEEN_TRIES),
            Err(error) => error.raise(),
        }
    }
}

fn swap_files(index: Oid, copy: Oid) {
    let sql = Sql::as_superuser();
    // SAFETY: what REINDEX does before it replaces an index's file.
    sql.in_frame(|| unsafe {
        for id in [index, copy] {
            let relation = pg_sys::index_open(id, ACCESS_EXCLUSIVE);
            pg_sys::TransferPredicateLocksToHeapRelation(relation);
            pg_sys::index_close(relation, pg_sys::NoLock as i32);
        }
    });
    let swapped = sql.execute(
        "UPDATE pg_class c SET (relfilenode, reltablespace, relpages, reltuples) = (
             SELECT relfilenode, reltablespace, relpages, reltuples FROM pg_class other
             WHERE other.oid = CASE c.oid WHEN $1 THEN $2 ELSE $1 END)
         WHERE c.oid IN ($1, $2)",
        &[&index, &copy],
    );
    assert_eq!(swapped, 2, "an index has gone while it was locked");
    // Others wait for these locks. The drop of the old file flushes this commit before it removes anything.
    transaction::skip_flush_at_commit();
}

/// As DROP INDEX CONCURRENTLY, which commits as it goes.
fn drop_concurrently(copy: Oid) {
    // SAFETY: what RemoveRelations does, with the table's lock held. `PortalContext` outlasts the commits, and the
    // server pops our snapshot at the first.
    without_snapshot(|| unsafe {
        assert!(!pg_sys::PortalContext.is_null(), "not inside Utility::run");
        pg_sys::CurrentMemoryContext = pg_sys::PortalContext;
        pg_sys::PushActiveSnapshot(pg_sys::GetTransactionSnapshot());
        let flags = pg_sys::PERFORM_DELETION_CONCURRENTLY | pg_sys::PERFORM_DELETION_INTERNAL;
        let objects = pg_sys::new_object_addresses();
        pg_sys::add_exact_object_address(&address(copy), objects);
        pg_sys::performMultipleDeletions(objects, pg_sys::DropBehavior::DROP_RESTRICT, flags as i32);
    });
}
