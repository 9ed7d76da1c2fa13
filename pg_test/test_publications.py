"""What a real slot receives as shapes come and go."""

import time

import pytest

from pg_test.support.slot import Service
from pg_test.support.waiting import wait_until

TABLES = "; ".join(f"CREATE TABLE {name} (id int PRIMARY KEY, x text, y text)" for name in "abc")


def write(service, *ids):
    for table in "abc":
        service.execute(f"INSERT INTO {table} SELECT id, 'x', 'y' FROM unnest(ARRAY{list(ids)}) id")


def test_only_tables_in_use_are_sent_through_adds_removes_a_restart_and_an_empty_sync(new_cluster):
    cluster = new_cluster()
    service = Service.start(cluster.create_database(), TABLES)
    slot = service.slot()
    write(service, 1)
    assert slot.ids() == []
    assert [service.add("a1", "a"), service.add("a2", "a"), service.add("b1", "b")] == [True, False, True]
    write(service, 2)
    assert slot.ids() == [("a", 2), ("b", 2)]
    assert [service.remove("a1"), service.remove("b1"), service.remove("b1")] == [True, True, False]
    assert service.prune()[1:3] == ("done", 1)
    write(service, 3)
    assert slot.ids() == [("a", 3)]

    cluster.restart()
    assert service.prune()[1:3] == ("done", 0)
    write(service, 4)
    assert slot.ids() == [("a", 4)]
    recovered = [{"id": "c1", "table": "c"}, {"id": "b1", "table": "public.b", "columns": None}]
    assert [service.sync(recovered), service.sync(recovered)] == [(2, 1, 2), (0, 0, 0)]
    service.prune()
    write(service, 5)
    assert slot.ids() == [("b", 5), ("c", 5)]
    assert service.sync([]) == (0, 2, 0) and service.prune().rows_removed == 2
    write(service, 6)
    assert slot.ids() == [] and service.db.value("SELECT state FROM prune_publications") == "empty"


def test_columns_and_rows_grow_and_shrink_with_the_shapes(empty_db):
    service = Service.start(empty_db, TABLES, columns=True, filters=True, max_filters=2)
    slot = service.slot()

    def check(ids, columns):
        service.execute("TRUNCATE a; INSERT INTO a SELECT id, 'x', 'y' FROM generate_series(1, 5) id")
        service.execute("UPDATE a SET x = 'z'; DELETE FROM a")
        changes = slot.changes()
        ids, columns = (ids, columns) if service.narrows else ([1, 2, 3, 4, 5], "id x y")
        assert [int(change.row["id"]) for change in changes] == ids * 3
        assert {" ".join(change.row) for change in changes} == {columns}

    service.add("one", "a", columns=["x"], filter="id = 1")
    check([1], "id x")
    service.add("big", "a", columns=["y"], filter="id > 2 + 2")
    check([1, 5], "id x y")
    service.add("two", "a", columns=["x"], filter="id IN (2, 7)")
    check([1, 2, 3, 4, 5], "id x y")
    assert ("more than 2 different filters" if service.narrows else "need PostgreSQL 15") in service.view("a").detail
    service.remove("big")
    assert service.view("a").state == ("narrowing" if service.narrows else "published")
    service.prune()
    check([1, 2], "id x")
    row = service.view("a")
    assert (row.shapes, row.state, row.gap_closed_at) == (2, "published", None)
    expected = (["id", "x"], "(id = 1) OR (id = ANY ('{2,7}'::integer[]))") if service.narrows else (None, None)
    assert (row.columns, row.filter) == expected
    service.sync([{"id": "none", "table": "a", "columns": ["id"], "filter": "false"}, {"id": "all", "table": "b"}])
    service.add("three", "a", columns=["id"], filter="id = 3")
    service.prune()
    check([3], "id")


def test_by_default_tables_are_published_whole(empty_db):
    service = Service.start(empty_db, TABLES)
    slot = service.slot()
    service.add("one", "a", columns=["x"], filter="id = 1")
    write(service, 2)
    assert slot.changes() == [("insert", "a", {"id": "2", "x": "x", "y": "y"})]
    service.call("prune_publication_manage", filters=True)
    service.prune()
    assert service.view("a").filter == ("(id = 1)" if service.narrows else None)
    service.call("prune_publication_manage")
    service.prune()
    assert (service.view("a").filter, service.view("a").gap_closed_at) == (None, None)


def test_a_reader_gets_the_columns_that_its_filter_needs(empty_db):
    service = Service.start(empty_db, TABLES, columns=True)
    service.add("one", "a", columns=["id"], filter="y LIKE 'y%'")
    assert service.view("a").columns == (["id", "y"] if service.narrows else None)


def test_churn_within_the_linger_runs_no_ddl(empty_db):
    service = Service.start(empty_db, TABLES, filters=True)
    empty_db.set(publication_linger="1s")
    service.add("first", "a", filter="id = 1")
    before, deadlines = service.catalogue(), []
    for shape in ["first", "second"]:
        assert not service.add(shape, "a", filter="1 + 0 = 1 AND ID=1")
        service.remove(shape)
        outcome = service.prune()
        assert (outcome.status, outcome.remaining, service.view("a").state) == ("waiting", 1, "dropping")
        deadlines.append(service.view("a").shrinks_at)
    assert deadlines[0] < deadlines[1] == empty_db.value("SELECT max(waits_until) FROM prune_status")
    assert service.catalogue() == before
    wait_until(lambda: service.prune().status == "done")
    assert service.members() == [] and empty_db.value("SELECT now()") >= deadlines[1]


def test_a_shape_expires_unless_it_is_renewed(empty_db):
    service = Service.start(empty_db, TABLES)
    service.sync([{"id": "a", "table": "a", "expires_in": "50 ms"}, {"id": "c", "table": "c", "expires_in": "1 day"}])
    service.add("b", "b", expires_in="50 ms")
    service.add("b", "b", expires_in="1 hour")
    time.sleep(0.06)
    assert empty_db.column("SELECT state FROM prune_shapes ORDER BY shape_id") == ["expired", "live", "live"]
    assert "Removed 1 expired shape. Stopped publishing 1 table." in service.prune().detail
    assert service.members() == empty_db.column("SELECT shape_id FROM prune_shapes ORDER BY 1") == ["b", "c"]


def test_only_publications_that_were_handed_over_are_touched(empty_db):
    service = Service.start(empty_db, TABLES + "; CREATE PUBLICATION other FOR TABLE a", "FOR TABLE a, b")
    assert "has 2 tables without a shape" in empty_db.notices[-1].message
    assert not service.add("a", "a") and service.call("prune_publication_manage") == 1
    service.prune()
    assert service.members() == Service(empty_db, "other").members() == ["a"]
    assert [service.call("prune_publication_unmanage") for _ in range(2)] == [1, 0]
    assert service.prune().status == "done" and service.members() == ["a"]
    assert empty_db.rows("TABLE prune_publications") == empty_db.rows("TABLE synapse_prune.shapes") == []


def test_a_dry_run_and_a_rollback_leave_no_trace(empty_db):
    service = Service.start(empty_db, TABLES, "FOR TABLE a, b")
    service.add("gone", "b", expires_in="1 ms")
    before = service.catalogue(), empty_db.rows("TABLE synapse_prune.shapes")
    with empty_db.session.transaction(force_rollback=True):
        assert service.prune(dry_run=True).rows_removed == 3
        assert empty_db.value("SELECT pg_current_xact_id_if_assigned()") is None
        assert service.prune().rows_removed == 3 and service.members() == []
        service.add("c", "c", on=empty_db.session)
    assert (service.catalogue(), empty_db.rows("TABLE synapse_prune.shapes")) == before
    assert empty_db.rows("TABLE synapse_prune.lingering_tables") == empty_db.rows("TABLE prune_history") == []


@pytest.mark.parametrize("via_root", [False, True])
def test_a_partitioned_table_covers_partitions_to_come(empty_db, via_root):
    tables = """CREATE TABLE t (id int PRIMARY KEY, x text) PARTITION BY RANGE (id);
                CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (10)"""
    service = Service.start(empty_db, tables, f"WITH (publish_via_partition_root = {via_root})", filters=True)
    slot = service.slot()
    service.add("odd", "t", filter="id IN (1, 11)")
    service.execute("CREATE TABLE high PARTITION OF t FOR VALUES FROM (10) TO (20)")
    service.execute("INSERT INTO t VALUES (1), (2), (11)")
    if via_root:
        assert slot.ids() == ([("t", 1), ("t", 11)] if service.narrows else [("t", 1), ("t", 2), ("t", 11)])
    else:
        service.add("part", "low", filter="id = 2")
        service.execute("INSERT INTO t VALUES (3)")
        assert slot.ids() == [("low", 1), ("low", 2), ("high", 11), ("low", 3)]
        assert ("publish_via_partition_root" if service.narrows else "PostgreSQL 15") in service.view("t").detail
    service.sync([])
    service.prune()
    assert service.members() == []


def test_the_worker_comes_back_when_the_linger_ends_and_then_writes_nothing(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1h", prune_tasks="publications", autovacuum=False)
    db = cluster.create_database()
    service = Service.start(db, TABLES, "FOR TABLE a, b", filters=True)
    service.add("a", "a")
    service.add("c", "c", filter="id = 1")
    db.execute("""CREATE FUNCTION tell() RETURNS event_trigger LANGUAGE plpgsql AS
                      $$ BEGIN RAISE WARNING 'altered by %', current_user; END $$;
                  CREATE EVENT TRIGGER tell ON ddl_command_end WHEN TAG IN ('ALTER PUBLICATION')
                      EXECUTE FUNCTION tell()""")
    db.set(publication_linger="1s")
    db.execute("SELECT synapse_prune.wake_worker()")
    wait_until(lambda: service.members() == ["a", "c"], "the worker to drop b")
    assert "altered by synapse" in cluster.log and "altered by postgres" not in cluster.log

    def next_transaction_after_a_round():
        due = "SELECT next_run FROM prune_status WHERE task = 'publications' AND next_run > now() + '30 min'"
        before = wait_until(lambda: db.rows(due))
        db.execute("SELECT synapse_prune.wake_worker()")
        wait_until(lambda: db.rows(due) not in ([], before), "a round")
        return db.value("SELECT pg_snapshot_xmax(pg_current_snapshot())::text")

    next_transaction_after_a_round()
    assert next_transaction_after_a_round() == next_transaction_after_a_round()
