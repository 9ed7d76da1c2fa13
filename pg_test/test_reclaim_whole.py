"""The task reclaim on all of Synapse's tables: long values, search indexes, small tables, and tables that refill."""

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.bloat import STATE, checksum, invalid_indexes, last_run, reclaim, size, utility_workers
from pg_test.support.database import OWNER
from pg_test.support.waiting import wait_until

CALL = "CALL prune_all('{reclaim}')"
# Text that does not compress, of about 32 times this length.
NOISE = "(SELECT string_agg(md5(n || '-' || i), '') FROM generate_series(1, {}) i)"


@pytest.fixture
def db(cluster, new_db):
    return new_db(templates.schema(cluster))


def total(db, table):
    return db.value("SELECT pg_total_relation_size(%s)", [table])


def toast_of(db, table):
    return db.value("SELECT reltoastrelid::regclass::text FROM pg_class WHERE oid = %s::regclass", [table])


def bloat_event_json(db, rows=900, length="70 + n % 7 * 60"):
    db.execute("ALTER TABLE event_json SET (autovacuum_enabled = off)")
    db.execute(
        f"""INSERT INTO event_json SELECT n, '!room', '{{}}', {NOISE.format(length)} FROM generate_series(1, {rows}) n;
            DELETE FROM event_json WHERE event_id::int % 3 <> 0"""
    )


def add_table(db, name, rows):
    """Three rows in four are dead."""
    db.connect(OWNER).execute(f"""
        CREATE TABLE {name} WITH (autovacuum_enabled = off) AS SELECT n, md5(n::text) FROM generate_series(1, {rows}) n;
        DELETE FROM {name} WHERE n % 4 <> 0""")
    return size(db, name)


def test_long_values_and_their_index_shrink_for_the_owner(db):
    bloat_event_json(db)
    index = f"{toast_of(db, 'event_json')}_index"
    rows, before, index_before = checksum(db, "event_json"), total(db, "event_json"), size(db, index)
    db.set(reclaim_min_size="32kB")
    db.connect(OWNER).execute(CALL)
    assert (last_run(db)[0], checksum(db, "event_json")) == ("done", rows)
    db.execute("CREATE EXTENSION amcheck")
    assert db.rows("SELECT * FROM verify_heapam('event_json', check_toast => true)") == []
    ours = total(db, "event_json")
    assert ours < before / 2 and size(db, index) < index_before / 2
    assert reclaim(db)[1].startswith("No table")
    db.execute("VACUUM FULL event_json")
    assert ours <= 1.1 * total(db, "event_json")


def test_long_values_of_any_type_keep_every_byte(db):
    text = NOISE.format(90)
    db.connect(OWNER).execute(f"""
        CREATE DOMAIN names AS text[];
        CREATE TABLE "odd % name" WITH (autovacuum_enabled = off) AS
        SELECT n, CASE WHEN n % 5 <> 0 THEN {text} END::varchar(9000) AS "a %s", to_json({text}) AS j,
               array_fill({text}, ARRAY[1, 1], ARRAY[-3, 7]) AS grid, ARRAY[{text}, NULL]::names AS names,
               convert_to(repeat({text}, 9), 'UTF8') AS compressed, {text} AS dropped
        FROM generate_series(1, 240) n;
        ALTER TABLE "odd % name" DROP dropped;
        DELETE FROM "odd % name" WHERE n <= 180""")
    table = '"odd % name"'
    rows, before = checksum(db, table), total(db, table)
    assert (reclaim(db)[0], checksum(db, table)) == ("done", rows)
    assert total(db, table) < before / 3


def test_an_old_snapshot_still_reads_long_values_and_a_newer_one_is_not_overwritten(db):
    bloat_event_json(db)
    db.execute("VACUUM event_json")
    db.set(test_without="open_transactions")  # as for a snapshot that is taken just before the commit
    rows, reader, toast = checksum(db, "event_json"), db.connect(), toast_of(db, "event_json")
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    with db.paused("rows_moved"):
        job = db.background(CALL)
        db.wait_until_paused()  # by now it knows the TID of every row that it means to rewrite
        db.execute("UPDATE event_json SET json = upper(json) WHERE event_id = '600'")
        changed = checksum(db, "event_json")
    job.result()
    assert tuple(reader.execute(bloat.checksum_query("event_json")).fetchone()) == rows
    reader.execute("COMMIT")
    before = size(db, toast)
    assert (reclaim(db)[0], checksum(db, "event_json")) == ("done", changed)
    assert size(db, toast) < before / 2


def test_an_interrupted_rebuild_of_a_toast_index_leaves_nothing(db):
    bloat_event_json(db)
    db.execute("ALTER TABLE event_json SET (vacuum_truncate = off)")
    db.execute("VACUUM event_json")
    db.execute("REINDEX INDEX event_json_event_id_key")
    db.set(reclaim_min_size="32kB")
    reader = db.connect()
    reader.execute("BEGIN")
    reader.execute(f"SELECT FROM {toast_of(db, 'event_json')} LIMIT 0")  # its lock keeps the copy from being dropped
    job = db.background(CALL)
    wait_until(lambda: "pg_toast" in str(invalid_indexes(db)) and db.is_blocked(utility_workers(db)[0][0]))
    db.execute("SELECT pg_cancel_backend(%s)", [job.pid])
    wait_until(lambda: not utility_workers(db))
    reader.execute("COMMIT")
    assert "pg_toast" in invalid_indexes(db)[0]
    assert (reclaim(db)[0], invalid_indexes(db)) == ("done", [])


def test_the_search_index_is_rebuilt_even_if_its_table_shrank_in_an_earlier_run(db):
    index = "event_search_fts_idx"
    db.execute("""
        INSERT INTO event_search (event_id, vector) SELECT n, md5(n::text)::tsvector FROM generate_series(1, 30000) n;
        DELETE FROM event_search WHERE event_id::int % 5 <> 0""")
    db.execute("VACUUM event_search")
    db.set(test_without="open_transactions")  # so that the old snapshot stops the run only after the moves
    table, before, reader = size(db, "event_search"), size(db, index), db.connect()
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
    assert reclaim(db)[0] == "waiting"
    reader.execute("COMMIT")
    db.execute("VACUUM event_search")
    assert size(db, "event_search") < table / 3 and size(db, index) >= before
    assert reclaim(db)[0] == "done" and size(db, index) < before / 3
    assert reclaim(db)[1].startswith("No table")


@pytest.mark.parametrize(
    ("setting", "shrunk"),
    [
        (None, f"one two {STATE}"),
        ("", STATE),
        ("ONE", f"one {STATE}"),
        (' "public"."two",', f"two {STATE}"),
        ("-one", f"two {STATE}"),
        (f"public.*, -public.{STATE}, - two", "one"),
        ("other.one", STATE),
    ],
)
def test_reclaim_tables_chooses(cluster, new_db, setting, shrunk):
    db = new_db(bloat.bloated(cluster))
    before = {"one": add_table(db, "one", 30_000), "two": add_table(db, "two", 30_000), STATE: size(db)}
    if setting is not None:
        db.set(reclaim_tables=setting)
    status, detail = reclaim(db)
    assert (status, [name for name, was in before.items() if size(db, name) < was]) == ("done", shrunk.split())
    assert ("does not have" in detail) == (setting == "other.one")


@pytest.mark.parametrize(("max_wal_size", "first"), [("32MB", "large"), ("2000TB", "small")])
def test_the_largest_gain_comes_first_unless_the_disk_is_tight(new_cluster, max_wal_size, first):
    cluster = new_cluster(max_wal_size=max_wal_size, prune_min_free_space=0)
    db = cluster.create_database(templates.schema(cluster))
    before = {"large": add_table(db, "large", 60_000), "small": add_table(db, "small", 30_000)}
    assert reclaim(db)[0] == "done"
    assert min(before, key=lambda name: db.value(f"SELECT max(xmin::text::int) FROM {name}")) == first


def test_small_tables_count_together(db):
    sizes = {"small0": add_table(db, "small0", 7000)}
    assert reclaim(db)[1].startswith("No table")
    sizes |= {f"small{n}": add_table(db, f"small{n}", 7000) for n in (1, 2, 3)}
    assert reclaim(db)[0] == "done"
    assert all(size(db, name) < was / 2 for name, was in sizes.items())


def test_what_cannot_shrink_is_named_with_its_size_but_briefly(db):
    for n in range(7):
        add_table(db, f"sent{n}", 30_000 + 2000 * n)
    db.execute("CREATE PUBLICATION feed FOR ALL TABLES")
    status, detail = reclaim(db)
    assert status == "done" and "kB stay in sent6. Its rows are not moved: publication feed" in detail
    assert "sent1" not in detail and "kB stay in 2 more tables" in detail


def test_the_worker_leaves_a_table_that_refills_and_a_call_does_not(new_cluster):
    cluster = new_cluster(
        preload=True,
        prune_enabled=False,
        prune_tasks="reclaim",
        prune_interval="1s",
        prune_duty_cycle=100,
        max_wal_size="32MB",
        prune_min_free_space=0,
    )
    db = cluster.create_database(templates.schema(cluster))
    before = add_table(db, "queue", 40_000)
    cluster.reload(prune_enabled=True)
    cluster.wait_for_log("reclaim: Gave")
    db.execute("""INSERT INTO queue SELECT -n, md5(n::text) FROM generate_series(1, 30000) n;
                  DELETE FROM queue WHERE n < 0 AND n > -30000""")
    refilled = size(db, "queue")
    db.close()  # reports the changes to the statistics
    wait_until(lambda: "stay in queue. It grew back" in last_run(db)[1])
    assert size(db, "queue") == refilled > 0.8 * before
    assert reclaim(db)[0] == "done" and size(db, "queue") < before / 2


def test_a_statement_timeout_says_what_to_type(db):
    add_table(db, "one", 30_000)
    with db.paused("rows_moved"), pytest.raises(psycopg.errors.QueryCanceled) as error:
        caller = db.connect()
        caller.execute("SET statement_timeout = '500ms'")
        caller.execute(CALL)
    assert "SET statement_timeout = 0" in error.value.diag.message_hint
