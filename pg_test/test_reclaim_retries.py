"""What moving rows costs transactions that run as Synapse's do: at REPEATABLE READ, with five tries or with one."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import psycopg
import pytest
from psycopg.errors import ForeignKeyViolation, SerializationFailure

from pg_test.support import bloat, templates
from pg_test.support.api import CLIENT
from pg_test.support.bloat import STATE, begin, last_page, last_run, reclaim, size
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

CALL = "CALL prune_all('{reclaim}')"
DELETE_LAST = f"DELETE FROM {STATE} WHERE state_group = 6000"
LAST_ROW = f"SELECT max(ctid)::text FROM {STATE}"


@pytest.fixture
def db(cluster, new_db):
    db = new_db(bloat.bloated(cluster))
    db.execute(f"VACUUM {STATE}")
    return db


@contextmanager
def never_quiet(db):
    """Some transaction is open at each instant, though none for long: each ends once the next has begun."""
    stop, connections = threading.Event(), [db.connect(), db.connect()]

    def overlap():
        while not stop.wait(0.005):
            connections[0].execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
            connections[1].rollback()
            connections.reverse()

    with ThreadPoolExecutor() as pool:
        running = pool.submit(overlap)
        try:
            yield
        finally:
            stop.set()
        running.result()
    for connection in connections:
        connection.close()


@pytest.mark.guard("open_transactions")
@pytest.mark.parametrize("first", ["SELECT 1", f"SELECT count(*) FROM {STATE}"], ids=["elsewhere", "same_table"])
def test_a_transaction_that_has_only_read_so_far_can_still_write(db, first):
    before = last_page(db)
    with db.paused("rows_moved"):
        job = db.background(CALL)
        db.wait_until_paused()
        reader = begin(db, first)
    wait_until(lambda: job.done or last_page(db) != before)
    with no_harm(SerializationFailure):
        reader.execute(DELETE_LAST)
    status, detail = last_run(db)
    assert status == "waiting" and f"open transaction of process {reader.info.backend_pid}" in detail


@pytest.mark.guard("starting_synapse")
def test_no_commit_falls_into_the_transactions_of_a_new_connection(db):
    """A migration's follow each other at once, and none is retried."""
    before = last_page(db)
    with never_quiet(db):
        status, detail = reclaim(db)
    with no_harm():
        assert last_page(db) == before
    assert status == "waiting" and "open transaction" in detail


@pytest.mark.guard("open_transactions")
def test_on_a_server_that_is_never_quiet_a_transaction_is_retried_once_at_most(db, guard_off):
    """Its every try reads for longer than a batch takes, and then wants the row that is the next to move."""
    db.set(test_without=f"starting_synapse,{guard_off}", batch_time="10ms")
    before, connection, tries = size(db), db.connect(), [0]

    def is_moved_meanwhile(go_on):
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        (row,) = connection.execute(LAST_ROW).fetchone()
        deadline = time.monotonic() + 0.3
        while db.value(LAST_ROW) == row and time.monotonic() < deadline:
            go_on()
            time.sleep(0.02)
        try:  # a wait for the row would make the batch give way
            connection.execute(f"SELECT FROM {STATE} WHERE ctid = %s::tid FOR UPDATE SKIP LOCKED", [row])
        except SerializationFailure:
            return True
        finally:
            connection.rollback()
        return False

    with never_quiet(db):
        with db.paused("rows_moved") as go_on:  # or all rows could move during one try
            job = db.background(CALL)
            db.wait_until_paused()
            while not job.done and sum(tries) < 12:
                tries[-1] += 1
                if not is_moved_meanwhile(go_on):
                    tries.append(0)
        with no_harm():
            assert max(tries) <= 2
        job.result()
        wait_until(lambda: reclaim(db)[0] == "done")
    assert size(db) < before / 2


@pytest.mark.guard("lock_tables_stay")
def test_a_lock_can_be_released_whatever_reclaim_does(cluster, new_db):
    db = new_db(templates.schema(cluster))
    take = """INSERT INTO worker_read_write_locks SELECT 'read lock', %s || n, 'master', false, %s, 1
              FROM generate_series(1, %s::int) n"""
    for args in [("!room", "first", 500), ("!gone", "gone", 6000), ("!room", "second", 500)]:
        db.execute(take, args)
    db.execute("DELETE FROM worker_read_write_locks WHERE token = 'gone'")
    db.set(reclaim_min_size="64kB", reclaim_tables="worker_read_write_locks")
    with db.paused("rows_moved"):
        job = db.background(CALL)
        wait_until(lambda: job.done or db.value("SELECT bool_or(NOT granted) FROM pg_locks WHERE classid = 7331"))
        with no_harm(ForeignKeyViolation, psycopg.errors.LockNotAvailable):
            synapse = begin(db, "SET lock_timeout = '1s'")
            synapse.execute("DELETE FROM worker_read_write_locks WHERE token = 'first'; COMMIT")
    assert "would overlook a lock" in last_run(db)[1]


def test_a_real_synapse_leaves_a_large_room_whose_rows_are_being_moved(cluster, new_db):
    db, table = new_db(templates.schema(cluster)), "current_state_events"
    fill = f"""INSERT INTO {table} (event_id, room_id, type, state_key, membership)
               SELECT '$' || md5(%(room)s || n), %(room)s, 'm.room.member', '@' || n || ':example.org', 'leave'
               FROM generate_series(1, 30000) n"""
    db.set(reclaim_tables=table, batch_time="10ms")
    with Homeserver(db) as homeserver:
        api = homeserver.api
        user = api.register("leaver")
        room = api.create_room(user)
        for room_id in ["!earlier:example.org", room]:
            db.execute(fill, {"room": room_id})
        db.execute(f"DELETE FROM {table} WHERE room_id LIKE '!earlier%'")
        db.execute(f"VACUUM ANALYZE {table}")
        with db.paused("rows_moved"):
            job = db.background(CALL)
            db.wait_until_paused()
        api.call(user, "POST", f"{CLIENT}/rooms/{room}/leave")
        job.result()
        assert db.value(f"SELECT count(*) FROM {table}") == 0
        assert api.errors == [] and not re.search(r"TXN OPERROR.* [1-4]/5", homeserver.log(), re.S)
