"""No change is missed, no write breaks, and no slot stops."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest

from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.slot import Service

TABLE = "CREATE TABLE t (id int PRIMARY KEY, n int, x text)"
PARTITIONED = """CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY HASH (id);
                 CREATE TABLE leaf PARTITION OF t FOR VALUES WITH (MODULUS 1, REMAINDER 0)"""
ADD = "SELECT prune_shape_add('p', 'new', 't')"


def succeeds(action):
    with suppress(psycopg.Error):
        action()
        return True
    return False


def writes_work(service):
    return succeeds(lambda: service.execute("UPDATE t SET n = n; DELETE FROM t WHERE false"))


def skip_where_it_cannot_show(service, guard_off):
    if guard_off and not service.narrows:
        pytest.skip("PostgreSQL 14 is given no filters or column lists, so the guard has nothing to prevent")


@pytest.mark.guard("barrier")
@pytest.mark.parametrize("case", ["table", "partition", "sync", "filter"])
def test_a_writer_in_progress_is_in_the_snapshot_or_in_the_stream(empty_db, case, guard_off):
    service = Service.start(empty_db, PARTITIONED if case == "partition" else TABLE, filters=True)
    slot = service.slot()
    if case == "filter":
        service.add("old", "t", filter="id = 0")
        skip_where_it_cannot_show(service, guard_off)
    writer = empty_db.connect(autocommit=False)
    writer.execute(f"INSERT INTO {'leaf' if case == 'partition' else 't'} VALUES (1)")
    service.execute("SET lock_timeout = '30s'")
    sync = """SELECT prune_shapes_sync('p', '[{"id": "new", "table": "t"}]')"""
    add = empty_db.background(sync if case == "sync" else ADD, on=service.connection)
    if add.blocks():
        writer.commit()
    add.result()
    snapshot = empty_db.column("SELECT id FROM t")
    writer.execute("INSERT INTO t VALUES (2)")
    writer.commit()
    with no_harm():
        assert snapshot + [row for _, row in slot.ids()] == [1, 2]


def test_the_barrier_gives_up_and_a_covered_shape_raises_none(empty_db):
    service = Service.start(empty_db, TABLE)
    with empty_db.connect(autocommit=False) as writer:
        writer.execute("INSERT INTO t VALUES (1)")
        with pytest.raises(psycopg.errors.LockNotAvailable, match=r"another transaction is using public\.t"):
            service.add("new", "t")
        assert service.members() == empty_db.rows("TABLE prune_shapes") == []
        writer.commit()
        service.add("new", "t")
        writer.execute("INSERT INTO t VALUES (2)")
        with empty_db.connect(autocommit=False) as other:
            assert [service.add("one", "t", on=other), service.add("two", "t")] == [False, False]


def test_the_task_passes_over_a_busy_table(empty_db):
    service = Service.start(empty_db, TABLE + "; CREATE TABLE u (id int PRIMARY KEY)", "FOR TABLE t, u")
    with empty_db.connect(autocommit=False) as migration:
        migration.execute("LOCK t")
        outcome = service.prune()
        assert outcome.status == "waiting" and "Skipped public.t in p" in outcome.detail
        assert service.members() == ["t"] and service.view("t").state == "unknown"
    assert service.prune().status == "done" and service.members() == []


@pytest.mark.guard("membership_lock")
def test_an_uncommitted_add_keeps_its_table_in(empty_db):
    service = Service.start(empty_db, TABLE, "FOR TABLE t")
    with empty_db.connect(OWNER, autocommit=False) as adder:
        assert not service.add("new", "t", on=adder)
        service.prune()
    with no_harm():
        assert service.members() == ["t"]


@pytest.mark.guard("membership_lock")
def test_an_add_while_the_task_drops_puts_the_table_back(empty_db):
    service = Service.start(empty_db, TABLE, "FOR TABLE t")
    with empty_db.paused("before_alter_publication"):
        task = empty_db.background("CALL prune_all('{publications}')").wait_until_blocked()
        add = empty_db.background(ADD)
        add.blocks()
    task.result()
    was_added = add.result()
    with no_harm():
        assert service.members() == ["t"]
    assert was_added == [(True,)] and service.view("t").gap_closed_at is None


@pytest.mark.guard("fresh_snapshot")
@pytest.mark.parametrize("stale", ["task", "add"])
def test_an_old_snapshot_is_refused(empty_db, stale):
    service = Service.start(empty_db, TABLE, "FOR TABLE t")
    with empty_db.connect() as old:
        old.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT FROM t")
        if stale == "task":
            service.add("new", "t")
            message = service.prune(on=old).detail
        else:
            service.prune()
            message = ""
            try:
                old.execute(ADD)
            except psycopg.errors.ObjectNotInPrerequisiteState as error:
                message = error.diag.message_hint
        old.execute("COMMIT")
    with no_harm():
        assert bool(service.members()) == bool(empty_db.rows("TABLE prune_shapes"))
    assert "READ COMMITTED" in message


@pytest.mark.guard("barrier")
def test_a_repair_waits_for_writers_too(empty_db):
    service = Service.start(empty_db, TABLE)
    service.add("new", "t")
    service.execute("ALTER PUBLICATION p DROP TABLE t")
    slot = service.slot()
    with empty_db.connect(autocommit=False) as writer:
        writer.execute("INSERT INTO t VALUES (1)")
        first = service.prune()
        if not service.view("t").gap_closed_at:
            writer.commit()
            assert service.prune().status == "done" and service.view("t").gap_closed_at
        snapshot = empty_db.column("SELECT id FROM t")  # as a service reads the table again once the gap is closed
    with no_harm():
        assert snapshot + [row for _, row in slot.ids()] == [1]
    assert first.status == "waiting"


def test_every_live_shape_gets_its_row_while_the_task_races_adds_and_removes(empty_db):
    service = Service.start(empty_db, TABLE, filters=True)
    slot, stop = service.slot(), threading.Event()

    def client(number):
        own, chance, written = Service(empty_db), random.Random(number), []
        own.execute("SET lock_timeout = '30s'")
        for row in range(number * 1000, number * 1000 + 60):
            own.add(str(number), "t", filter=f"id = {row}")
            own.execute(f"INSERT INTO t VALUES ({row})")
            written.append(row)
            own.remove(str(number))
            stop.wait(chance.random() / 50)
        return written

    def task():
        shrunk, connection = 0, empty_db.connect()
        while not stop.is_set():
            outcome = empty_db.prune("publications", on=connection)
            assert outcome.status in ("done", "waiting", "more"), outcome
            shrunk += "Narrowed" in outcome.detail or "Stopped" in outcome.detail
        return shrunk

    with ThreadPoolExecutor(4) as pool:
        pruner = pool.submit(task)
        try:
            written = [row for rows in pool.map(client, range(3)) for row in rows]
        finally:
            stop.set()
    assert pruner.result() > 0
    assert sorted(row for _, row in slot.ids()) == written


@pytest.mark.guard("replica_identity")
@pytest.mark.parametrize(
    "table",
    [
        "CREATE TABLE t (n int)",
        "CREATE TABLE t (n int PRIMARY KEY DEFERRABLE)",
        "CREATE TABLE t (n int PRIMARY KEY); ALTER TABLE t REPLICA IDENTITY NOTHING",
        """CREATE TABLE t (n int) PARTITION BY LIST (n); ALTER TABLE t REPLICA IDENTITY FULL;
           CREATE TABLE leaf PARTITION OF t DEFAULT""",
    ],
    ids=["no key", "deferrable", "nothing", "partition"],
)
def test_a_table_without_a_replica_identity_is_refused(empty_db, table):
    service = Service.start(empty_db, table)
    was_added = succeeds(lambda: service.add("new", "t"))
    with no_harm():
        assert writes_work(service)
    assert not was_added
    with pytest.raises(psycopg.Error, match="has no replica identity"):
        service.sync([{"id": "new", "table": "t"}])
    service.execute("ALTER PUBLICATION p SET (publish = 'insert')")
    assert service.add("new", "t") and writes_work(service)


@pytest.mark.guard("replica_identity")
@pytest.mark.parametrize(
    ("identity", "shape", "published", "why"),
    [
        ("DEFAULT", {"filter": "n = 1"}, (None, None), "not in the replica identity"),
        ("DEFAULT", {"columns": ["n"]}, (["id", "n"], None), ""),
        ("FULL", {"columns": ["id", "n", "x"], "filter": "n = 1"}, (None, "(n = 1)"), "REPLICA IDENTITY FULL"),
    ],
    ids=["filter", "list", "full"],
)
def test_more_is_published_where_less_would_break_writes(empty_db, guard_off, identity, shape, published, why):
    service = Service.start(empty_db, f"{TABLE}; ALTER TABLE t REPLICA IDENTITY {identity}", columns=True, filters=True)
    skip_where_it_cannot_show(service, guard_off)
    service.add("new", "t", **shape)
    service.prune()
    with no_harm():
        assert writes_work(service)
    row = service.view("t")
    assert (row.columns, row.filter) == (published if service.narrows else (None, None))
    assert (why if service.narrows else "PostgreSQL 15") in (row.detail or "")
    assert empty_db.value("SELECT relreplident::text FROM pg_class WHERE relname = 't'") == identity[0].lower()


def test_generated_columns_break_nothing(empty_db):
    table = "CREATE TABLE t (n int, g int GENERATED ALWAYS AS (n + 1) STORED); ALTER TABLE t REPLICA IDENTITY FULL"
    service = Service.start(empty_db, table, columns=True, filters=True)
    assert succeeds(lambda: service.add("all", "t", filter="g = 1")) == (empty_db.cluster.major < 18)
    assert not succeeds(lambda: service.add("named", "t", columns=["g"]))
    assert writes_work(service)
    if empty_db.cluster.major >= 18:
        service.execute("ALTER PUBLICATION p SET (publish_generated_columns = stored)")
        assert service.add("named", "t", columns=["g"]) and writes_work(service)


@pytest.mark.guard("filter_safety")
def test_a_filter_that_can_fail_is_not_published(empty_db, guard_off):
    service = Service.start(empty_db, TABLE, filters=True)
    skip_where_it_cannot_show(service, guard_off)
    slot = service.slot()
    service.add("risky", "t", filter="1 / id > 0")
    service.execute("INSERT INTO t VALUES (0), (1)")
    with no_harm(psycopg.errors.DivisionByZero):
        assert slot.ids() == [("t", 0), ("t", 1)]
    assert ('shape "risky" does more than compare' if service.narrows else "PostgreSQL 15") in service.view("t").detail
