"""What a rewrite leaves: right statistics, and after a crash no file without a relation."""

import pytest

from pg_test.support import templates
from pg_test.support.bloat import STATE, checksum, reclaim
from pg_test.support.harm import no_harm
from pg_test.support.waiting import wait_until
from pg_test.support.workload import cache_rows_script

CACHE = "cache_invalidation_stream_by_instance"
OFFLINE = "CALL prune_all(offline => true)"
ORPHANS = """
    SELECT file FROM format('base/%s/', (SELECT oid FROM pg_database WHERE datname = current_database())) directory,
                     pg_ls_dir(directory) file, pg_stat_file(directory || file)
    WHERE file ~ '^[0-9]' AND size > 0 AND pg_filenode_relation(0, substring(file FROM '^[0-9]+')::oid) IS NULL"""


def with_cache_rows(cluster):
    db = cluster.create_database(templates.schema(cluster))
    db.execute(f"ALTER TABLE {CACHE} SET (autovacuum_enabled = off)")
    db.execute(cache_rows_script(60_000, days=30))
    db.execute(f"ANALYZE {CACHE}")
    db.set(reclaim_min_size="64kB")
    return db


def pretend_crash(db):
    """As if a rewrite had begun now."""
    db.execute("INSERT INTO synapse_prune.rewrites SELECT lo_create(0)")


def crash_in_rewrite(db):
    """The rewrite has copied the rows, and is building the indexes."""
    db.execute(f"""CREATE FUNCTION stall(bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
                       IF current_setting('test.stall', true) = 'on' THEN PERFORM pg_sleep(60); END IF;
                       RETURN $1;
                   END $$;
                   CREATE INDEX stalls ON {CACHE} (stall(stream_id));
                   ALTER DATABASE {db.name} SET test.stall = on""")
    db.close()
    db.background(OFFLINE)
    admin = db.cluster.admin
    wait_until(lambda: admin.value("SELECT EXISTS (SELECT FROM pg_stat_activity WHERE wait_event = 'PgSleep')"))
    admin.execute(f"ALTER DATABASE {db.name} RESET test.stall")
    db.cluster.restart("immediate")
    db.close()


@pytest.mark.parametrize("by", ["our rewrite", "VACUUM FULL"])
def test_the_next_run_removes_what_a_crash_has_left(new_cluster, by):
    db = with_cache_rows(new_cluster())
    db.cluster.admin.execute("SELECT pg_create_logical_replication_slot('idle', 'pgoutput')")
    if by == "VACUUM FULL":
        db.prune_until_settled("cache_invalidation")
    crash_in_rewrite(db)
    rows = checksum(db, CACHE)
    assert db.column(ORPHANS)
    status, detail = reclaim(db)
    assert (status, db.column(ORPHANS), checksum(db, CACHE)) == ("done", [], rows) and "Gave" in detail
    db.cluster.restart("immediate")
    db.close()
    assert (db.column(ORPHANS), checksum(db, CACHE)) == ([], rows)


@pytest.mark.guard("own_orphans")
def test_an_older_file_without_a_relation_stays(db):
    db.execute("CREATE TABLE lost AS SELECT 1")
    path = db.value("SELECT pg_relation_filepath('lost')")
    db.execute("CHECKPOINT; DELETE FROM pg_class WHERE relname = 'lost'")
    pretend_crash(db)
    reclaim(db)
    with no_harm():
        assert (db.cluster.data / path).stat().st_size > 0


@pytest.mark.guard("orphans_have_no_maker")
def test_the_file_of_a_table_that_is_being_created_stays(db):
    pretend_crash(db)
    with db.connect(autocommit=False) as maker:
        maker.execute("CREATE TABLE new AS SELECT 1 AS n")
        (path,) = maker.execute("SELECT pg_relation_filepath('new')").fetchone()
        status, _ = reclaim(db)
    with no_harm():
        assert (db.cluster.data / path).stat().st_size > 0
    assert (status, reclaim(db)[0], db.value("TABLE new")) == ("waiting", "done", 1)


@pytest.mark.parametrize("table", [CACHE, STATE], ids=["our rewrite", "VACUUM FULL"])
def test_statistics_are_right_after_a_rewrite(cluster, new_db, table):
    db = new_db(templates.workload(cluster, groups=3000, cache_rows=30_000))
    db.execute(f"ALTER TABLE {table} SET (autovacuum_enabled = off)")
    db.execute(f"ANALYZE {table}")
    db.set(reclaim_min_size="64kB")
    file = db.value("SELECT pg_relation_filenode(%s)", [table])
    db.close()  # reports the writes to the statistics
    db.execute(OFFLINE)
    assert db.value("SELECT pg_relation_filenode(%s)", [table]) != file
    assert not db.rows("TABLE synapse_prune.rewrites")
    rows, key = checksum(db, table)[0], "stream_id" if table == CACHE else "state_group"
    counts = "SELECT reltuples, n_live_tup, n_dead_tup FROM pg_class JOIN pg_stat_user_tables ON relid = oid"
    db.close()
    right = pytest.approx((rows, rows, 0), abs=100)
    wait_until(lambda: tuple(db.row(f"{counts} WHERE oid = %s::regclass", [table])) == right, timeout=5)
    lowest = "SELECT (histogram_bounds::text::bigint[])[1] FROM pg_stats WHERE tablename = %s AND attname = %s"
    assert db.value(lowest, [table, key]) >= db.value(f"SELECT min({key}) FROM {table}") - 100
