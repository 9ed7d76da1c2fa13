"""The task cache_invalidation."""

import time

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import index_left_behind

TASK = "cache_invalidation"
TABLE = "cache_invalidation_stream_by_instance"
DAY = 86_400_000
OLD, YOUNG = 10 * DAY, DAY


def add(db, first, last, age, writer="master", step=1):
    """Rows that are `age` milliseconds old, or have no time."""
    db.execute(
        f"""INSERT INTO {TABLE} SELECT n, %s, 'f', '{{k}}', (extract(epoch FROM now()) * 1000)::bigint - %s::bigint
            FROM generate_series(%s::bigint, %s, %s) n""",
        [writer, age, first, last, step],
    )
    db.execute("SELECT setval('cache_invalidation_stream_seq', max(stream_id)) FROM " + TABLE)


def ids(db):
    return db.column(f"SELECT stream_id FROM {TABLE} ORDER BY 1")


def buffers_read(db, query):
    (plan,) = db.value(f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) {query}")
    return plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]


@pytest.mark.guard("stream_age", "newest_row")
def test_old_rows_go_up_to_the_first_young_one(db):
    add(db, 2, 10, OLD, "retired")
    add(db, 20, 30, OLD, step=2)
    add(db, 40, 40, YOUNG)
    add(db, 41, 43, OLD, "slow clock")
    outcome = db.prune(TASK, offline=True)
    with no_harm():
        assert {10, 40, 41, 42, 43} <= set(ids(db))
    assert ids(db) == [10, 40, 41, 42, 43]
    assert (outcome.status, outcome.rows_removed, outcome.remaining) == ("done", 14, 0)


@pytest.mark.guard("range_delete_check")
@pytest.mark.parametrize("age", [YOUNG, -DAY])
def test_one_young_row_in_a_backlog_stops_it(db, age):
    add(db, 2, 14_999, OLD)
    add(db, 15_000, 15_000, age)
    add(db, 15_001, 40_000, OLD)
    dry = db.prune(TASK, dry_run=True)
    db.prune_until_settled(TASK)
    with no_harm():
        assert 15_000 in ids(db)
    assert ids(db) == list(range(15_000, 40_001)) and dry.rows_removed == 14_998


@pytest.mark.parametrize("writer_index", [True, False])
def test_a_backlog_goes_as_the_dry_run_said(workload_db, writer_index):
    db = workload_db(groups=10, cache_rows=100_000)
    if not writer_index:
        db.execute("DROP INDEX cache_invalidation_stream_by_instance_instance_index")
    old = db.value(
        f"""SELECT count(*) FROM {TABLE} WHERE stream_id < (SELECT min(stream_id) FROM {TABLE}
            WHERE invalidation_ts > extract(epoch FROM now() - interval '7 days') * 1000)"""
    )
    near = pytest.approx(old, abs=3)  # a row comes of age every few seconds
    estimate = db.prune(TASK, dry_run=True, budget="0")
    assert (estimate.status, estimate.rows_removed) == ("more", pytest.approx(old, rel=0.02))
    assert db.prune(TASK, dry_run=True).rows_removed == near
    db.execute("CALL prune_all(ARRAY[%s])", [TASK])
    assert 100_000 - len(ids(db)) == near


def test_a_run_of_rows_with_no_time_takes_the_next_date(db):
    add(db, 2, 45_000, None)
    add(db, 45_001, 45_001, OLD)
    add(db, 45_002, 45_003, None)
    add(db, 45_004, 45_004, YOUNG)
    assert db.prune(TASK, dry_run=True).rows_removed == 45_000
    outcome = db.prune_until_settled(TASK, budget="0")
    assert ids(db) == [45_002, 45_003, 45_004]
    assert outcome.status == "waiting"
    assert "Row 45002" in outcome.detail


@pytest.mark.parametrize("age", [None, -100 * DAY])
def test_a_sample_dates_a_row_that_has_no_usable_time(db, age):
    add(db, 2, 5, age)
    db.set(stream_retention="1s")
    assert db.prune(TASK).status == "waiting"
    assert len(ids(db)) == 4
    time.sleep(1.05)
    assert db.prune(TASK).status == "done"
    assert ids(db) == [5]


def test_an_idle_round_before_vacuum_reads_little_and_writes_nothing(db):
    db.execute(f"ALTER TABLE {TABLE} SET (autovacuum_enabled = off)")
    add(db, 2, 2, OLD, "retired")
    add(db, 3, 200_000, OLD)
    add(db, 200_001, 210_000, YOUNG)
    db.execute("CALL prune_all(ARRAY[%s])", [TASK])
    bookmark = db.rows("SELECT xmin, * FROM synapse_prune.stream_bookmarks")
    db.prune(TASK)
    assert buffers_read(db, f"SELECT prune_now(ARRAY['{TASK}'])") < 200
    assert buffers_read(db, f"SELECT min(stream_id) FROM {TABLE} WHERE stream_id > 2") > 500
    assert db.rows("SELECT xmin, * FROM synapse_prune.stream_bookmarks") == bookmark


def test_a_row_that_commits_late_goes_when_the_walk_begins_again(db):
    add(db, 10, 20_000, OLD)
    db.prune_until_settled(TASK)
    add(db, 5, 5, OLD)
    add(db, 20_001, 20_001, YOUNG)
    db.execute("UPDATE synapse_prune.stream_bookmarks SET began_at = began_at - interval '25 hours'")
    db.prune(TASK)
    assert ids(db) == [20_001]


@pytest.mark.parametrize("victim", [100, 15_000])
def test_a_damaged_index_removes_nothing_by_mistake(db, victim):
    """The entry of an old id is left pointing at the place where a writer's newest row then lands."""
    add(db, 2, 30_000, OLD)
    place = db.value(f"SELECT ctid FROM {TABLE} WHERE stream_id = %s", [victim])
    with index_left_behind(db, TABLE, "stream_id"):
        db.execute(f"DELETE FROM {TABLE} WHERE stream_id = %s", [victim])
        db.execute(f"VACUUM (INDEX_CLEANUP ON) {TABLE}")
        for extra in range(50_000, 51_000):
            add(db, extra, extra, OLD)
            if db.value(f"SELECT count(*) FROM {TABLE} WHERE ctid = %s::tid", [place]):
                break

    outcome = db.prune_until_settled(TASK)
    assert outcome.status == "failed"
    assert "REINDEX" in outcome.detail
    db.execute(f"REINDEX TABLE {TABLE}")
    assert {extra, victim + 1} <= set(ids(db))
    assert db.prune_until_settled(TASK).status == "done"
    assert ids(db) == [extra]


def test_a_rollback_leaves_no_trace(db):
    add(db, 2, 100, OLD)
    with db.connect(OWNER, autocommit=False) as connection:
        assert db.prune(TASK, on=connection).rows_removed == 98
        db.prune("positions", on=connection)
        connection.rollback()
    assert len(ids(db)) == 99
    for table in ("samples", "writers", "bookmarks", "losses"):
        assert db.rows(f"SELECT FROM synapse_prune.stream_{table}") == []


def test_a_dry_run_works_on_a_standby(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database(templates.fixture(cluster))
    db.set(stream_retention=0)
    standby = cluster.standby()
    cluster.wait_for_replay(standby)
    tasks = db.column("SELECT task FROM prune_stream_tables WHERE task IS NOT NULL") + ["positions"]
    query = "SELECT task, status, rows_removed FROM prune_now(%s, dry_run => %s, budget => '1min')"
    foreseen = standby.database(db.name).rows(query, [tasks, True])
    assert foreseen == db.rows(query, [tasks, False])
    assert {row.task for row in foreseen if row.rows_removed} >= {TASK, "deleted_pushers", "push_rules"}


def test_a_table_that_takes_no_delete_is_refused(db):
    add(db, 2, 100, OLD)
    db.execute(f"ALTER TABLE {TABLE} REPLICA IDENTITY NOTHING; CREATE PUBLICATION everything FOR ALL TABLES")
    outcome = db.prune(TASK)
    assert (outcome.status, len(ids(db))) == ("refused", 99)
    assert "REPLICA IDENTITY" in outcome.detail
    assert db.prune("positions").status == "done"


def test_it_gives_way_to_a_row_lock(db):
    add(db, 2, 100, OLD)
    with db.connect(autocommit=False) as other:
        other.execute(f"SELECT FROM {TABLE} WHERE stream_id = 50 FOR UPDATE")
        assert db.prune(TASK).status == "waiting"
    assert db.prune(TASK).rows_removed == 98
