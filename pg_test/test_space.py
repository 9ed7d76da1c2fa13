"""Pruning on a disk that is nearly or quite full."""

import os
import re
import shutil
import subprocess
import warnings
from collections.abc import Iterator
from pathlib import Path

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.bloat import STATE, STATE_INDEX, checksum, invalid_indexes, reclaim, size
from pg_test.support.harm import no_harm
from pg_test.support.installation import server_account, server_directory
from pg_test.support.waiting import wait_until

MB = 1 << 20
MORE_THAN_ANY_DISK = "2000TB"


@pytest.fixture
def disk() -> Iterator[Path]:
    """A tmpfs that belongs to the server's user.

    It is mounted in a namespace of its own and reached through /proc, so it vanishes however the test ends.
    """
    directory, account = server_directory(), server_account()
    owner = f",uid={account['user']},gid={account['group']}" if account else ""
    # Root mounts it, then holds it as the server's user, who can reach only a process of its own through /proc.
    hold = f"setpriv --reuid {account['user']} --regid {account['group']} --clear-groups cat" if account else "cat"
    script = f'mount -t tmpfs -o size=400m,mode=700{owner} tmpfs "$0" && exec {hold}'
    command = ["unshare", "--mount", *([] if account else ["--map-root-user"]), "sh", "-c", script, str(directory)]
    pipe = subprocess.PIPE
    try:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, bufsize=0) as holder:
            assert holder.stdin and holder.stdout and holder.stderr
            try:
                holder.stdin.write(b"\n")
                mounted = bool(holder.stdout.readline())
            except BrokenPipeError:
                mounted = False
            if not mounted:
                reason = f"NOT TESTED ON A FULL DISK: cannot mount a tmpfs: {holder.stderr.read().decode().strip()}"
                warnings.warn(reason, stacklevel=1)
                pytest.skip(reason)
            yield Path(f"/proc/{holder.pid}/root{directory}")
    finally:
        directory.rmdir()


def free(disk: Path) -> int:
    return shutil.disk_usage(disk).free


def fill(disk: Path, leave: int) -> Path:
    """Take all but `leave` bytes with one file, and return it."""
    ballast = disk / "ballast"
    with ballast.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, free(disk) - leave)
    return ballast


def write_wal(cluster, segments):
    for _ in range(segments):
        cluster.admin.execute("SELECT pg_logical_emit_message(true, 'filler', ''), pg_switch_wal()")
    cluster.admin.execute("CHECKPOINT")


@pytest.mark.guard("free_space")
def test_the_quarantine_takes_none_of_the_space_that_is_to_stay_free(fixture_db):
    db, taken = fixture_db, "SELECT pg_total_relation_size('synapse_prune.quarantine')"
    db.set(min_free_space=MORE_THAN_ANY_DISK)
    before, outcome = db.value(taken), db.prune("state_groups", offline=True)
    with no_harm():
        assert db.value(taken) == before
    assert outcome.status == "waiting" and "min_free_space" in outcome.detail


def test_work_waits_at_min_free_space_and_names_what_holds_the_wal(new_cluster):
    cluster = new_cluster(archive_mode=True, archive_command="false", wal_keep_size="64MB")
    db = cluster.create_database(bloat.bloated(cluster))
    db.execute("SELECT pg_create_physical_replication_slot('forgotten', true)")
    write_wal(cluster, 4)
    db.set(min_free_space=MORE_THAN_ANY_DISK)
    before = size(db)
    status, detail = reclaim(db)
    assert (status, size(db)) == ("waiting", before)
    for words in ["min_free_space", "pg_drop_replication_slot('forgotten')", "archive_command", "wal_keep_size"]:
        assert words in detail
    db.execute(re.findall(r"ALTER DATABASE .*?MB'", detail)[0])
    db.close()
    assert reclaim(db)[0] == "done" and size(db) < before / 2


def test_the_doctor_names_a_full_disk_and_what_holds_vacuum_back(new_cluster):
    cluster = new_cluster(max_prepared_transactions=1)
    db = cluster.create_database(templates.schema(cluster))

    def check(name):
        return db.row("SELECT severity, detail FROM prune_check() WHERE name = %s", [name])

    db.set(min_free_space="1MB")
    assert check("free_space").severity == check("vacuum_horizon").severity == "ok"
    db.set(min_free_space=MORE_THAN_ANY_DISK)
    db.execute("BEGIN; CREATE TABLE t (); PREPARE TRANSACTION 'forgotten'")
    assert check("free_space").severity == check("vacuum_horizon").severity == "warning"
    assert "Prepared transaction 'forgotten'" in check("vacuum_horizon").detail


@pytest.mark.guard("early_checkpoint")
def test_a_nearly_full_disk_ends_with_more_free_space(disk, new_cluster):
    cluster = new_cluster(autovacuum=False, wal_log_hints=True, min_wal_size="32MB", prune_min_free_space="8MB")
    db = cluster.create_database(templates.schema(cluster))
    templates.load_workload(db, groups=2000, cache_rows=500_000)
    db.set(state_grace=0)
    digest = db.oracle().digest
    cluster.stop()
    cluster.run("pg_resetwal", "--wal-segsize=1", cluster.data)  # no recycled WAL to live on, and files to scale
    subprocess.run(["cp", "-a", cluster.data, disk], check=True)
    shutil.rmtree(cluster.data)
    cluster.data.symlink_to(disk / "data")
    (disk / "settings.conf").symlink_to(cluster.directory / "settings.conf")  # PostgreSQL 14 looks in data/..
    fill(disk, leave=40 * MB)
    cluster.start()

    before, start = free(disk), db.value("SELECT pg_current_wal_lsn()::text")
    with no_harm(psycopg.OperationalError):  # WAL fills the disk, and the server or the pruning stops
        db.execute("CALL prune_all()")
        assert free(disk) > before + 50 * MB
    assert db.value("SELECT pg_current_wal_lsn() - %s::pg_lsn", [start]) > before, "more WAL than there was room for"
    assert db.column("SELECT status FROM prune_status WHERE task IN ('cache_invalidation', 'reclaim')") == ["done"] * 2
    assert db.oracle().digest == digest


@pytest.mark.parametrize("estimates", [True, False], ids=["foreseen", "unforeseen"])
def test_a_full_disk_ends_in_a_clear_status_and_the_next_run_goes_on(disk, new_cluster, estimates):
    cluster = new_cluster(prune_min_free_space=0, prune_test_without="" if estimates else "free_space")
    db = cluster.create_database(bloat.bloated(cluster))
    cluster.admin.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
    db.execute(f"GRANT CREATE ON TABLESPACE small TO PUBLIC; ALTER INDEX {STATE_INDEX} SET TABLESPACE small")
    db.execute(f"ALTER TABLE {STATE} SET (vacuum_truncate = off)")
    db.execute("CHECKPOINT")
    rows, before, ballast = checksum(db), size(db, STATE_INDEX), fill(disk, leave=64 * 1024)

    status, detail = reclaim(db)
    assert status == "waiting"
    assert ("no room to rebuild" if estimates else "ran out of disk space") in detail
    assert invalid_indexes(db) == []
    ballast.unlink()
    assert reclaim(db)[0] == "done"
    assert checksum(db) == rows and size(db, STATE_INDEX) < before / 2


@pytest.mark.guard("reclaim_first")
@pytest.mark.parametrize("driver", ["call", "worker"])
def test_on_a_tight_disk_space_comes_back_before_any_task_takes_more(new_cluster, driver):
    tight = {"max_wal_size": "2000TB", "prune_enabled": False, "prune_duty_cycle": 100}
    cluster = new_cluster(preload=True, prune_reclaim_min_size="1MB", **tight)
    db = cluster.create_database(templates.workload(cluster, groups=500, cache_rows=50_000))
    if driver == "call":
        db.execute("CALL prune_all()")
    else:
        cluster.reload(prune_enabled=True)
    first = """SELECT (SELECT min(started_at) FROM prune_history WHERE task = 'reclaim' AND bytes_given_back > 0) r,
                      (SELECT min(started_at) FROM prune_history WHERE task = 'state_groups')"""
    reclaimed, marked = wait_until(lambda: all(row := db.row(first)) and row)
    with no_harm():
        assert reclaimed < marked


@pytest.mark.guard("room_for_reclaim")
def test_the_last_megabytes_above_the_reserve_are_left_to_reclaim(disk, new_cluster):
    cluster = new_cluster(prune_min_free_space="100MB")
    db = cluster.create_database(templates.fixture(cluster))
    cluster.admin.execute(f"CREATE TABLESPACE small LOCATION '{disk}'")
    db.execute("""CREATE TABLE dead TABLESPACE small AS SELECT n, repeat('x', 500) FROM generate_series(1, 80000) n;
                  ALTER TABLE dead OWNER TO synapse, SET (autovacuum_enabled = off);
                  DELETE FROM dead WHERE n % 10 <> 0""")
    fill(disk, leave=102 * MB)
    marks = "SELECT count(*) FROM state_groups_pending_deletion"
    before, outcome = db.value(marks), db.prune("state_groups")
    with no_harm():
        assert db.value(marks) == before
    assert outcome.status == "waiting" and "min_free_space" in outcome.detail
    db.execute("CALL prune_all()")
    assert free(disk) > 135 * MB and db.value(marks) > before
