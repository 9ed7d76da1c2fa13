"""Task state_groups removes exactly the garbage, by each driver, and says what it waits for."""

import re
from datetime import datetime, timedelta

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, TASK, Graph, assert_clean, checksums, pass_grace, row_count
from pg_test.support.waiting import wait_until

SOURCES = {
    "fixture": templates.fixture,
    "workload": lambda cluster: templates.workload(cluster, groups=5000, cache_rows=1000),
}


@pytest.fixture(params=SOURCES)
def source(request):
    return SOURCES[request.param]


def test_offline_calls_remove_what_the_dry_run_counts(cluster, new_db, source):
    db = new_db(source(cluster))
    before, rows = db.oracle(), row_count(db)
    dry = db.prune(TASK, dry_run=True, offline=True)
    assert (dry.status, row_count(db)) == ("done", rows)
    assert f"{before.garbage:,} state groups" in dry.detail

    real = db.prune_until_settled(TASK, offline=True, budget="0s")  # one batch a call, so every stage resumes
    assert (real.status, real.remaining) == ("done", 0)
    assert real.rows_removed == dry.rows_removed == rows - row_count(db)
    assert_clean(db, before)
    assert db.prune(TASK, offline=True).rows_removed == 0


def test_live_protocol_with_default_settings(cluster, new_db, source):
    db = new_db(source(cluster))
    before, rows = db.oracle(), row_count(db)
    dry = db.prune(TASK, dry_run=True)

    first = db.prune(TASK, budget="1min")
    assert (first.status, first.rows_removed) == ("waiting", 0)
    said = re.match(rf"{before.garbage:,} state groups are marked, and can be removed after (.*?), once", first.detail)
    in_an_hour = db.value("SELECT now()") + timedelta(hours=1)
    assert abs(datetime.fromisoformat(said[1]) - in_an_hour) < timedelta(seconds=10)
    assert db.prune(TASK, dry_run=True).rows_removed == dry.rows_removed  # our own marks do not count

    pass_grace(db, later_event=False)
    quiet = db.prune(TASK, budget="1min")
    assert quiet.status == "waiting" and "has stored no event since" in quiet.detail

    pass_grace(db)
    with db.connect(OWNER) as owner:
        owner.execute("CALL prune_all(ARRAY['state_groups'])")
    status = db.row("SELECT * FROM prune_status WHERE task = %s", [TASK])
    assert (status.status, status.rows_removed) == ("done", dry.rows_removed)
    assert rows - row_count(db) == dry.rows_removed
    assert_clean(db, before)


def test_the_worker_gets_there_too(new_cluster, source):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0, prune_tasks=TASK)
    db = cluster.create_database(source(cluster), extension=False)
    before = db.oracle()
    db.execute("CREATE EXTENSION synapse_prune")
    cluster.wait_for_log(rf"state_groups: done, .* rows removed\. Removed {before.garbage:,} state groups", timeout=90)
    assert_clean(db, before)
    deleted = "SELECT n_tup_del FROM pg_stat_user_tables WHERE relid = 'state_groups_state'::regclass"
    wait_until(lambda: db.value(deleted) == before.garbage_rows, "autovacuum to be told of the deletes")


def test_a_dry_run_and_a_rollback_leave_no_trace(fixture_db):
    db = fixture_db
    before = checksums(db)
    with db.session.transaction():
        assert db.value("SELECT sum(rows_removed) FROM prune_now(dry_run => true)") > 0
        assert db.value("SELECT pg_current_xact_id_if_assigned()") is None
    for offline in (True, False):
        with db.session.transaction(force_rollback=True):
            db.execute("SELECT prune_now(offline => %s)", [offline])
            assert checksums(db) != before
        assert checksums(db) == before


def test_a_dry_run_cut_short_says_that_it_is_an_estimate(workload_db):
    db = workload_db(groups=5000, cache_rows=1000)
    exact, rough = db.prune(TASK, dry_run=True), db.prune(TASK, dry_run=True, budget="0s")
    assert rough.status == "more" and "estimate" in rough.detail
    assert exact.rows_removed / 3 < rough.rows_removed < exact.rows_removed * 3


def test_a_long_dead_chain_goes_in_one_cycle_and_live_deltas_stay_deltas(db):
    graph = Graph(db)
    db.set(batch_time="1ms")
    chain = graph.chain(3000)
    graph.event(graph.group(graph.base))
    live_rows = db.value("SELECT count(*) FROM state_groups_state WHERE state_group <> ALL (%s)", [chain])
    assert db.prune_until_settled(TASK).status == "waiting"
    pass_grace(db)
    assert db.prune_until_settled(TASK).status == "done"
    assert graph.existing(*chain) == []
    assert db.value("SELECT count(*) FROM state_groups_state") == live_rows


def test_leftovers_go_unless_something_leads_to_them(db):
    graph = Graph(db)
    parent = graph.group(graph.base)
    gone, still_read, marked = graph.group(parent), graph.group(graph.base), graph.group(graph.base)
    graph.refer(still_read)
    graph.event(graph.group(graph.base))
    highest = graph.group(graph.base)
    db.execute("INSERT INTO state_groups_pending_deletion (state_group, insertion_ts) VALUES (%s, 1)", [marked])
    db.execute("DELETE FROM state_groups WHERE id = ANY (%s)", [[gone, still_read, marked, highest]])
    outcome = db.prune(TASK, offline=True)
    assert outcome.status == "done" and "left of 3 state groups" in outcome.detail
    assert graph.existing(parent) == []  # in the same cycle, although an edge led to it
    for table in STATE_TABLES[1:]:
        left = db.column(f"SELECT state_group FROM {table} WHERE state_group NOT IN (SELECT id FROM state_groups)")
        assert left == ([] if "pending" in table else [still_read]), table


def test_a_leap_of_the_sequence_is_crossed_and_searched(db):
    graph = Graph(db)
    low = graph.group(graph.base)
    db.execute("SELECT setval('state_group_id_seq', 5000000)")
    left_behind = graph.group(graph.base)
    db.execute(f"DELETE FROM state_groups WHERE id = {left_behind}; SELECT setval('state_group_id_seq', 10000000)")
    graph.event(graph.group(graph.base))
    assert db.prune_until_settled(TASK, offline=True).status == "done"
    assert graph.existing(low) == [] and db.oracle().clean


@pytest.mark.parametrize(("task", "most_reads_per_row"), [(TASK, 15), ("compress", 8)])
def test_statistics_at_their_worst_cause_no_scan_of_a_whole_table(workload_db, task, most_reads_per_row):
    db = workload_db(groups=5000, cache_rows=1000)
    tables = [*STATE_TABLES, "event_to_state_groups", "events"]
    db.execute("ALTER TABLE state_groups_state ALTER state_group SET (n_distinct = 1); ANALYZE state_groups_state")
    db.execute("UPDATE pg_class SET reltuples = 0 WHERE relname = ANY (%s)", [tables])
    db.set(state_grace=0, batch_time="1ms")  # so that a scan in each batch would show
    rows = row_count(db)
    with db.connect() as caller, caller.transaction():
        assert db.prune(task, on=caller, budget="5min").status == "done"
        # Index entries too, so a scan of a whole index for each id would show.
        read = """SELECT sum(pg_stat_get_xact_tuples_returned(c.oid)) FROM pg_class c
                  LEFT JOIN pg_index ON indexrelid = c.oid WHERE coalesce(indrelid, c.oid) = ANY (%s::regclass[])"""
        assert 0 < caller.execute(read, [tables]).fetchone()[0] < most_reads_per_row * rows


@pytest.mark.parametrize("offline", [True, False])
def test_one_room_only(fixture_db, offline):
    db = fixture_db
    db.set(tasks=TASK)
    per_room = "SELECT room_id, count(*) FROM state_groups GROUP BY 1 ORDER BY 2 DESC"
    before = dict(db.rows(per_room))
    room = next(iter(before))
    dry = db.prune(TASK, room=room, dry_run=True)
    if not offline:
        assert db.prune(TASK).status == "waiting"  # so other rooms' groups are due as well
        pass_grace(db)
    rows = db.rows("SELECT * FROM prune_now(room => %s, offline => %s)", [room, offline])
    assert [(row.task, row.status, row.rows_removed) for row in rows if row.status != "off"] == [
        (TASK, "done", dry.rows_removed)
    ]
    assert [name for name, groups in db.rows(per_room) if groups != before[name]] == [room]


def test_synapse_in_a_schema_of_its_own(fixture_db):
    db = fixture_db
    before = db.oracle()
    db.execute('DROP EXTENSION synapse_prune; ALTER SCHEMA public RENAME TO "Odd ""name"""; CREATE SCHEMA public')
    db.execute("CREATE EXTENSION synapse_prune")
    outcomes = db.rows("SELECT * FROM prune_now(offline => true)")
    assert [row for row in outcomes if row.status in ("refused", "failed")] == []
    db.execute('ALTER SCHEMA public RENAME TO ours; ALTER SCHEMA "Odd ""name""" RENAME TO public')
    assert_clean(db, before)


@pytest.mark.guard("head_check")
def test_a_damaged_room_is_left_alone_while_the_others_go_on(db):
    rooms = [Graph(db, f"!{n}:example.org") for n in range(3)]
    dead = [graph.group(graph.base) for graph in rooms]
    for graph in rooms:
        graph.event(graph.group(graph.base))
    db.execute("DELETE FROM state_groups_state WHERE state_group = %s", [rooms[0].base])
    outcome = db.prune(TASK, offline=True)
    with no_harm():  # what a repair of the room may need
        assert rooms[0].existing(dead[0]) == dead[:1]
    assert rooms[0].existing(*dead[1:]) == []
    assert outcome.status == "done" and rooms[0].room in outcome.detail


def test_the_worker_finds_new_garbage_and_groups_that_a_purge_orphans(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0, prune_tasks=TASK)
    db = cluster.create_database(templates.schema(cluster))
    with db.session.transaction():
        graph = Graph(db)
        old, leaked = graph.group(graph.base), graph.group(graph.base)
        graph.refer(old)
        graph.event(graph.group(graph.base))
    wait_until(lambda: graph.existing(old, leaked) == [old], "the new garbage to go")
    db.execute("DELETE FROM event_to_state_groups WHERE state_group = %s", [old])
    db.close()  # which reports the delete to the statistics
    wait_until(lambda: graph.existing(old) == [], "the orphaned group to go", timeout=90)


def test_an_outlier_among_the_latest_events_is_no_damage(db):
    graph = Graph(db)
    garbage = graph.chain(2)
    graph.event(graph.group(graph.base))
    outlier = graph.refer(graph.base)
    db.execute("DELETE FROM event_to_state_groups WHERE event_id = %s", [outlier])
    db.execute("INSERT INTO event_forward_extremities VALUES (%s, %s)", [outlier, graph.room])
    assert "incomplete" in db.prune(TASK, offline=True).detail and graph.existing(*garbage) == garbage
    db.execute("UPDATE events SET outlier = true WHERE event_id = %s", [outlier])  # as retention leaves it
    assert db.value("SELECT severity FROM prune_check() WHERE name = 'damaged_rooms'") == "ok"
    assert db.prune(TASK, offline=True).status == "done" and graph.existing(*garbage) == []


@pytest.mark.parametrize("dry_run", [True, False])
def test_one_room_reads_one_room(db, dry_run):
    graph = Graph(db)
    graph.chain(5)
    graph.event(graph.group(graph.base))
    db.execute("""INSERT INTO state_groups SELECT nextval('state_group_id_seq'), '!other' || n % 200, '$e'
                  FROM generate_series(1, 50000) n""")
    db.execute("ANALYZE state_groups")
    read = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
              WHERE relname IN ('state_groups', 'state_groups_pkey', 'state_groups_room_id_idx')"""
    with db.connect(autocommit=False) as caller:
        outcome = db.prune(TASK, on=caller, room=graph.room, dry_run=dry_run)
        assert "5 state groups" in outcome.detail and caller.execute(read).fetchone()[0] < 200
