"""The task reclaim beside other transactions, and cut short."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from pg_test.support import bloat, served_state, templates
from pg_test.support.bloat import STATE, begin, checksum, last_page, last_run, reclaim, size, utility_workers
from pg_test.support.community import Community
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import Homeserver
from pg_test.support.state import TASK, Graph, take_purge_lock
from pg_test.support.waiting import wait_until
from pg_test.support.workload import cache_rows_script

CALL = "CALL prune_all('{reclaim}')"
LAST_GROUP = 6000


@pytest.fixture
def db(cluster, new_db):
    return new_db(bloat.bloated(cluster))


def test_a_group_that_is_being_moved_can_be_locked_as_synapse_locks_it(db):
    db.execute(f"TRUNCATE {STATE}")
    db.execute("INSERT INTO state_groups SELECT n, '!room', md5(n::text) FROM generate_series(1, 30000) n")
    db.execute("DELETE FROM state_groups WHERE id <= 25000")
    lock, place = "SELECT id FROM state_groups WHERE id = 30000 FOR KEY SHARE", "SELECT max(ctid) FROM state_groups"
    before = db.value(place)
    with db.paused("rows_moved"):
        job = db.background(CALL)
        db.wait_until_paused()
        during = begin(db, "SET lock_timeout = '1s'")
        assert during.execute(lock).fetchall() == [(30000,)]
        during.close()
    job.result()
    assert last_run(db)[0] == "done" and db.value(place) != before


def test_an_old_snapshot_is_named(db):
    rows, before = checksum(db), size(db)
    db.execute(f"VACUUM {STATE}")
    reader = begin(db)
    status, detail = reclaim(db)
    assert status == "waiting" and f"process {reader.info.backend_pid}" in detail
    reader.close()
    assert reclaim(db)[0] == "done"
    assert size(db) < before / 2 and checksum(db) == rows


@pytest.mark.guard("move_gives_way")
def test_a_writer_that_waits_for_a_move_need_not_start_again(db, guard_off):
    db.set(test_without=f"open_transactions,{guard_off}")  # which would roll the batch back too, only later
    with db.paused("rows_moved"):
        job = db.background(CALL)
        db.wait_until_paused()
        writer = begin(db)
        delete = db.background(f"DELETE FROM {STATE} WHERE state_group = {LAST_GROUP}", on=writer).wait_until_blocked()
    with no_harm(psycopg.errors.SerializationFailure):
        delete.result()
    writer.execute("COMMIT")
    job.result()
    assert (last_run(db)[0], db.value(f"SELECT max(state_group) FROM {STATE}")) == ("done", LAST_GROUP - 3)


@pytest.mark.guard("purge_check")
def test_it_stands_back_when_a_purge_begins_and_while_it_lasts(db, guard_off):
    db.set(test_without=f"open_transactions,{guard_off}")  # which would spare this one transaction of a purge too
    before = last_page(db)
    with db.paused("rows_moved"):
        job = db.background(CALL)
        db.wait_until_paused()
        take_purge_lock(db, "!room")
        purge = begin(db)
    job.result()
    with no_harm(psycopg.errors.SerializationFailure):
        purge.execute(f"DELETE FROM {STATE} WHERE state_group = {LAST_GROUP}")
    purge.execute("ROLLBACK")
    assert (last_run(db)[0], last_page(db)) == ("waiting", before)
    status, detail = reclaim(db)
    assert (status, last_page(db)) == ("waiting", before) and "purging" in detail
    db.execute("DELETE FROM worker_read_write_locks")
    assert reclaim(db)[0] == "done" and last_page(db) < before / 2


def make_reindex_endless(db, table, column, dead):
    """Leaves the table one job: to rebuild an index, which takes a minute for each row."""
    db.execute(f"""CREATE FUNCTION slow(n bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql AS 'BEGIN RETURN n; END';
                   CREATE INDEX ON {table} (slow({column}), md5({column}::text));
                   DELETE FROM {table} WHERE {dead};
                   ALTER TABLE {table} SET (vacuum_truncate = off);
                   CREATE OR REPLACE FUNCTION slow(n bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql
                     AS 'BEGIN PERFORM pg_sleep(60); RETURN n; END'""")


@pytest.mark.guard("upkeep_beside_utility")
def test_the_worker_looks_after_the_quarantine_during_a_long_utility(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_tasks="reclaim", prune_interval="1s")
    db = cluster.create_database(templates.schema(cluster))
    graph = Graph(db)
    late = graph.group(graph.base)
    graph.event(graph.group(graph.base))
    db.prune(TASK, offline=True)
    dead = graph.group(graph.base)
    graph.event(graph.group(graph.base))
    db.prune(TASK)
    db.execute(cache_rows_script(60_000, days=1))
    make_reindex_endless(db, "cache_invalidation_stream_by_instance", "stream_id", "stream_id > 100")
    cluster.reload(prune_enabled=True, prune_reclaim_min_size="100kB")
    utility = wait_until(lambda: "slow" in str(running := utility_workers(db)) and running)
    assert (graph.existing(late), graph.marked()) == ([], [dead])

    graph.refer(late)
    db.close()  # reports the write to the statistics
    with suppress(TimeoutError):
        wait_until(lambda: graph.existing(late), timeout=15)
    with no_harm():
        assert graph.existing(late) == [late]
    assert utility_workers(db) == utility


def test_a_crash_loses_nothing_and_the_workers_utility_lets_the_database_be_dropped(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_tasks="reclaim", prune_interval="1s")
    db = cluster.create_database(bloat.bloated(cluster))
    rows, before = checksum(db), size(db)
    with db.paused("rows_moved"):
        db.background(CALL)
        db.wait_until_paused()
        cluster.stop("immediate")
        cluster.start()
    assert checksum(db) == rows
    assert reclaim(db)[0] == "done"
    assert checksum(db) == rows and size(db) < before / 2

    other = cluster.create_database(bloat.bloated(cluster))
    make_reindex_endless(other, STATE, "state_group", "state_group > 3000")
    other.close()
    cluster.reload(prune_enabled=True, prune_reclaim_min_size="100kB")
    wait_until(lambda: "slow" in str(utility_workers(other)))
    cluster.admin.execute(f"DROP DATABASE {other.name}")


def test_the_file_shrinks_under_a_client_that_keeps_adding_rows(db):
    before, stop = size(db), threading.Event()

    def insert():
        connection, count = db.connect(), 0
        while not stop.wait(0.002):
            connection.execute(f"INSERT INTO {STATE} VALUES (7000, '!room', 'new', %s, '$event')", [count])
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        inserted = pool.submit(insert)
        try:
            assert reclaim(db)[0] == "done"
        finally:
            stop.set()
    assert db.value(f"SELECT count(*) FROM {STATE} WHERE type = 'new'") == inserted.result()
    assert size(db) < before / 2


def test_a_running_synapse_does_not_notice(cluster, new_db):
    db = new_db(templates.schema(cluster))
    tables = [STATE, "event_json"]
    for table in tables:
        db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    db.set(reclaim_min_size="64kB")
    with Homeserver(db) as homeserver:
        bloat.add_state(db, 30_000)
        db.execute(f"UPDATE {STATE} SET state_group = -1 - state_group")
        db.execute("INSERT INTO event_json SELECT n, '!gone', '{}', repeat('x', 900) FROM generate_series(1, 5000) n")
        community = Community(homeserver.api, users=3)
        community.run(steps=30)
        db.execute(f"DELETE FROM {STATE} WHERE state_group < 0; DELETE FROM event_json WHERE room_id = '!gone'")
        before = [size(db, table) for table in tables]
        with community.chatting():
            wait_until(lambda: reclaim(db)[0] == "done")
        assert all(size(db, table) < was / 4 for table, was in zip(tables, before, strict=True))
        assert served_state.digest(homeserver.api)
        assert homeserver.api.errors == []
    assert db.oracle().broken == 0


@pytest.mark.guard("back_off")
def test_a_vacuum_that_gave_nothing_back_is_repeated_ever_more_rarely(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_tasks="reclaim", prune_interval="1s")
    db = cluster.create_database(bloat.bloated(cluster))
    db.execute(f"DROP INDEX {bloat.STATE_INDEX}; DELETE FROM {STATE} WHERE state_group > 300")
    before, reader = size(db), begin(db, f"LOCK {STATE} IN ACCESS SHARE MODE", "READ COMMITTED")
    cluster.reload(prune_enabled=True, prune_duty_cycle=100)
    tries = "SELECT max(tries) FROM synapse_prune.vain_tries"
    wait_until(lambda: db.value(tries) == 1)
    db.execute("UPDATE synapse_prune.vain_tries SET tries = 10")
    details = "SELECT count(*) FROM prune_status WHERE status = 'waiting' AND detail ~ 'at growing intervals'"
    wait_until(lambda: db.value(details) or db.value(tries) > 10)
    with no_harm():
        assert db.value(tries) == 10
    reader.close()
    assert reclaim(db)[0] == "done" and size(db) < before / 2 and db.value(tries) is None
