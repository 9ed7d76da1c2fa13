"""Rebuilding an index: nobody can tell, and no copy stays."""

import psycopg
import pytest

from pg_test.support import bloat
from pg_test.support.bloat import STATE, STATE_INDEX, begin, invalid_indexes, last_run, reclaim, size, utility_workers
from pg_test.support.database import Database
from pg_test.support.harm import no_harm
from pg_test.support.waiting import wait_until

CALL = "CALL prune_all('{reclaim}')"
COPY = f"{STATE_INDEX}_prune_ccnew"
INDEXES = (
    f"SELECT indexrelid, pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = '{STATE}'::regclass ORDER BY 1"
)


@pytest.fixture
def db(cluster, new_db):
    """Its only job is the index."""
    db = new_db(bloat.bloated(cluster))
    db.execute(f"VACUUM {STATE}")
    db.execute(f"ALTER TABLE {STATE} SET (vacuum_truncate = off)")
    return db


def stuck_reindex(db):
    """Starts a run whose reindex has made its copy of the index, and waits for the writer that is returned too."""
    writer = begin(db, f"LOCK {STATE} IN ROW EXCLUSIVE MODE", "READ COMMITTED")
    job = db.background(CALL)
    wait_until(lambda: COPY in invalid_indexes(db) and utility_workers(db))
    return job, writer


def leave_a_copy(db):
    job, writer = stuck_reindex(db)
    db.execute("SELECT pg_terminate_backend(%s)", [job.pid])
    wait_until(lambda: not utility_workers(db), "the reindex to end with its parent", timeout=3)
    writer.close()
    assert COPY in invalid_indexes(db)


def check_index(db, index):
    db.execute("CREATE EXTENSION IF NOT EXISTS amcheck")
    db.execute("SELECT bt_index_parent_check(%s, heapallindexed => true)", [index])


def add_gated_table(db):
    """A bloated table with a primary key. Before a writer who has set `test.gate` enters a key, it waits for lock 1."""
    db.execute("""SET ROLE synapse;
                  CREATE FUNCTION gate(int) RETURNS int IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN
                      IF current_setting('test.gate', true) = 'on' THEN PERFORM pg_advisory_xact_lock_shared(1); END IF;
                      RETURN $1;
                  END $$;
                  CREATE TABLE keys (key int) WITH (vacuum_truncate = off);
                  CREATE INDEX gated ON keys (gate(key)) WHERE key < 0;
                  ALTER TABLE keys ADD PRIMARY KEY (key);
                  INSERT INTO keys SELECT generate_series(1, 60000);
                  DELETE FROM keys WHERE key % 4 <> 0;
                  RESET ROLE""")
    db.execute("VACUUM keys")
    db.set(reclaim_tables=f"keys, -{STATE}", reclaim_min_size="256kB")


@pytest.mark.guard("copy_is_not_unique")
def test_two_upserts_of_one_key_meet_beside_the_copy(db, guard_off):
    """The first has looked for the key in vain when the second enters it."""
    if guard_off and db.cluster.major >= 19:
        pytest.skip("PostgreSQL 19 takes a unique copy for an arbiter")
    add_gated_table(db)
    upsert, gate, slow = "INSERT INTO keys VALUES (-1) ON CONFLICT (key) DO NOTHING", db.connect(), db.connect()
    gate.execute("SELECT pg_advisory_lock(1)")
    slow.execute("SET test.gate = on")
    with db.paused("index_copied"):
        job = db.background(CALL)
        db.wait_until_paused()
        first = db.background(upsert, on=slow).wait_until_blocked()
        db.execute(upsert)
        gate.close()
        with no_harm(psycopg.errors.UniqueViolation):
            first.result()
    job.result()
    assert (last_run(db)[0], db.column("SELECT key FROM keys WHERE key < 0")) == ("done", [-1])


@pytest.mark.guard("copy_is_validated")
def test_the_new_file_has_the_rows_that_were_written_meanwhile_and_keeps_the_key_unique(db):
    add_gated_table(db)
    before, index = size(db, "keys_pkey"), db.value("SELECT 'keys_pkey'::regclass::oid")
    first = begin(db, "LOCK keys IN ROW EXCLUSIVE MODE", "READ COMMITTED")
    job = db.background(CALL)
    wait_until(lambda: invalid_indexes(db) and db.is_blocked(utility_workers(db)[0][0]))
    during_build = begin(db, "INSERT INTO keys VALUES (2)", "READ COMMITTED")
    first.execute("INSERT INTO keys VALUES (1); COMMIT")
    wait_until(lambda: db.value("SELECT indisready FROM pg_index WHERE NOT indisvalid"))
    during_build.execute("INSERT INTO keys VALUES (3); COMMIT")
    job.result()
    with no_harm(psycopg.errors.DataCorrupted):
        check_index(db, "keys_pkey")
    for key in (1, 2, 3, 4):
        with pytest.raises(psycopg.errors.UniqueViolation):
            db.execute("INSERT INTO keys VALUES (%s)", [key])
    assert size(db, "keys_pkey") < before / 2 and db.value("SELECT 'keys_pkey'::regclass::oid") == index
    assert (last_run(db)[0], invalid_indexes(db)) == ("done", [])


@pytest.mark.parametrize("rebuilder", ["reclaim", "REINDEX CONCURRENTLY"])
def test_a_dump_whose_snapshot_is_from_just_before_the_swap_has_the_index(db, rebuilder):
    def dump(*options):
        lines = db.cluster.run("pg_dump", "--schema-only", "--table", STATE, *options, db.name).splitlines()
        return [line for line in lines if not line.startswith("\\")]

    def export_snapshot():
        db.execute("SELECT pg_current_xact_id()")  # so that the rebuild need not wait for the new snapshot
        exporter = begin(db)
        return exporter, exporter.execute("SELECT pg_export_snapshot()").fetchone()[0]

    right, before = dump(), size(db, STATE_INDEX)
    if rebuilder == "reclaim":
        with db.paused("index_copied"):
            job = db.background(CALL)
            db.wait_until_paused()
            exporter, snapshot = export_snapshot()
        wait_until(lambda: size(db, STATE_INDEX) < before / 2 and not invalid_indexes(db))
        assert dump("--snapshot", snapshot) == right
    else:
        # The control: the same order of events does harm beside the server's own command.
        older = begin(db)
        job = db.background(f"REINDEX INDEX CONCURRENTLY {STATE_INDEX}").wait_until_blocked()
        exporter, snapshot = export_snapshot()
        older.close()
        job.result()
        assert dump("--snapshot", snapshot) != right
    exporter.close()
    job.result()


def test_the_swap_does_not_ask_for_the_table_that_a_dump_has_locked(db):
    """The workers of a parallel dump lock it again with NOWAIT."""
    before = size(db, STATE_INDEX)
    with db.paused("index_copied"):
        job = db.background(CALL)
        db.wait_until_paused()
        leader = begin(db, f"LOCK {STATE} IN ACCESS SHARE MODE")
    wait_until(lambda: size(db, STATE_INDEX) < before / 2)
    begin(db, f"LOCK {STATE} IN ACCESS SHARE MODE NOWAIT").close()
    leader.close()
    job.result()
    assert (last_run(db)[0], invalid_indexes(db)) == ("done", [])


def test_an_index_that_long_transactions_keep_using_is_left_and_they_are_not_held_up(db):
    before, read = db.rows(INDEXES), f"SET LOCAL lock_timeout = '1s'; SELECT FROM {STATE} WHERE state_group = 3"
    with db.paused("index_copied"):
        job = db.background(CALL)
        db.wait_until_paused()
        reader = begin(db, read, "READ COMMITTED")
    while not job.done:
        reader, last = begin(db, read, "READ COMMITTED"), reader
        last.close()
        db.execute("SELECT pg_sleep(0.4)")
    status, detail = last_run(db)
    assert status == "waiting" and "kept using the index" in detail and "offline => true) gives back" in detail
    assert db.rows(INDEXES) == before


@pytest.mark.guard("utility_gives_way")
def test_a_reindex_stops_for_whoever_waits(db):
    job, writer = stuck_reindex(db)
    client = begin(db, "SET lock_timeout = '2s'", "READ COMMITTED")
    with no_harm(psycopg.errors.LockNotAvailable):
        client.execute(f"LOCK {STATE} IN SHARE UPDATE EXCLUSIVE MODE")
    pid = client.info.backend_pid
    client.close()
    writer.close()
    job.result()
    status, detail = last_run(db)
    assert status == "waiting" and f"because process {pid} was waiting for it" in detail
    assert invalid_indexes(db) == []


@pytest.mark.guard("own_leftovers")
def test_the_next_run_drops_our_leftover_and_no_other(db):
    foreign, before = f"{STATE_INDEX}_ccnew7", size(db, STATE_INDEX)
    leave_a_copy(db)
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.execute(f"CREATE UNIQUE INDEX CONCURRENTLY {foreign} ON {STATE} (type)")
    assert reclaim(db)[0] == "done"
    with no_harm():
        assert foreign in invalid_indexes(db)
    assert invalid_indexes(db) == [foreign]
    assert size(db, STATE_INDEX) < before / 2


@pytest.mark.parametrize(
    "meanwhile",
    [f"VACUUM FULL {STATE}", f"DROP INDEX CONCURRENTLY {STATE_INDEX}", f"ALTER TABLE {STATE} ALTER type TYPE varchar"],
    ids=["made_valid", "no_original", "made_anew"],
)
def test_a_leftover_goes_whatever_has_become_of_it(db, meanwhile):
    leave_a_copy(db)
    db.execute(meanwhile)
    assert db.value("SELECT to_regclass(%s)", [COPY])
    reclaim(db)
    assert db.value("SELECT to_regclass(%s)", [COPY]) is None


def test_an_index_elsewhere_that_poses_as_a_leftover_stays_and_stops_nothing(db):
    db.execute("""CREATE TEMP TABLE other (id int CONSTRAINT other_prune_ccnew PRIMARY KEY);
                  ALTER INDEX other_prune_ccnew DEPENDS ON EXTENSION synapse_prune""")
    assert reclaim(db)[0] == "done" and db.value("SELECT to_regclass('other_prune_ccnew')")


def test_the_doctor_names_a_copy_only_once_it_is_left_over(db):
    severity = "SELECT severity, hint FROM prune_check() WHERE name = 'invalid_indexes'"
    job, writer = stuck_reindex(db)
    wait_until(lambda: db.column("SELECT index_relid::regclass::text FROM pg_stat_progress_create_index"))
    assert db.row(severity).severity == "ok"
    db.execute("SELECT pg_cancel_backend(%s)", [job.pid])
    wait_until(lambda: not utility_workers(db))
    assert f"DROP INDEX CONCURRENTLY public.{COPY}" in db.row(severity).hint
    writer.close()


def test_a_leftover_goes_with_the_extension(db):
    before = db.rows(INDEXES)
    leave_a_copy(db)
    db.execute("DROP EXTENSION synapse_prune")
    assert db.rows(INDEXES) == before


def test_the_swap_outlasts_a_crash_and_reaches_a_standby(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database(bloat.bloated(cluster))
    before, copy = size(db, STATE_INDEX), Database(new_cluster(primary=cluster), db.name)
    query = f"SELECT count(*) FROM {STATE} WHERE state_group = 3"
    assert copy.value(query) == 10
    assert reclaim(db)[0] == "done"
    db.execute(f"INSERT INTO {STATE} VALUES (3, '!room', 'new', '', '$event')")
    wait_until(lambda: copy.value(query) == 11)
    assert size(copy, STATE_INDEX) < before / 2
    cluster.stop("immediate")
    cluster.start()
    db.close()
    check_index(db, STATE_INDEX)
    assert size(db, STATE_INDEX) < before / 2
