"""Offline, the cache table is copied without its old rows, and all other work commits batch by batch."""

import os
import signal

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.database import OWNER, PAUSE_LOCK
from pg_test.support.harm import no_harm
from pg_test.support.state import assert_clean, checksums, index_left_behind
from pg_test.support.waiting import wait_until

CACHE, STATE = "cache_invalidation_stream_by_instance", "state_groups_state"
PRUNE_CACHE = "CALL prune_all('{cache_invalidation}', offline => true)"
PRUNE_STATE = "CALL prune_all('{state_groups, compress}', offline => true)"
ABOUT = """SELECT relowner, relacl, reloptions, ARRAY(SELECT (indexrelid, pg_get_indexdef(indexrelid), indisvalid)::text
                                                      FROM pg_index WHERE indrelid = c.oid ORDER BY 1)
           FROM pg_class c WHERE oid = %s::regclass"""


def workload(cluster):
    return templates.workload(cluster, groups=3000, cache_rows=30_000)


def small_tables_count(db):
    db.set(reclaim_min_size="64kB")
    return db


@pytest.fixture
def db(cluster, new_db):
    return small_tables_count(new_db(workload(cluster)))


def file_of(db, table):
    return db.value("SELECT pg_relation_filenode(%s)", [table])


def test_the_cache_table_ends_as_after_deletes_with_less_wal(new_cluster):
    cluster = new_cluster(autovacuum=False)  # so that nothing else writes WAL
    db, deleting = (small_tables_count(cluster.create_database(workload(cluster))) for _ in range(2))
    for each in (db, deleting):
        each.execute(f"""GRANT SELECT ON {CACHE} TO pg_monitor; ALTER TABLE {CACHE} SET (fillfactor = 90);
                         ALTER TABLE {CACHE} ADD gone int DEFAULT 1, ADD added text DEFAULT 'default';
                         ALTER TABLE {CACHE} DROP gone;
                         UPDATE {CACHE} SET keys = ARRAY(SELECT md5(n::text) FROM generate_series(1, 500) n)
                         WHERE stream_id = (SELECT max(stream_id) FROM {CACHE})""")
    old_file, about = file_of(db, CACHE), db.row(ABOUT, [CACHE])
    wal = []
    for each, call in [(db, PRUNE_CACHE), (deleting, "CALL prune_all('{cache_invalidation}')")]:
        each.close()
        each.execute("CHECKPOINT")
        start = each.value("SELECT pg_current_wal_insert_lsn()::text")
        each.execute(call)
        wal.append(each.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [start]))
    assert file_of(db, CACHE) != old_file and db.row(ABOUT, [CACHE]) == about and wal[0] < wal[1] / 4
    assert checksums(db, CACHE, "synapse_prune.stream_losses") == checksums(
        deleting, CACHE, "synapse_prune.stream_losses"
    )
    removed = "SELECT rows_removed FROM prune_status WHERE task = 'cache_invalidation'"
    assert db.value(removed) == deleting.value(removed) > 25_000
    assert db.value("SELECT bytes_given_back FROM prune_history WHERE task = 'cache_invalidation'") > 1 << 20
    db.execute("CREATE EXTENSION amcheck")
    db.execute("SELECT bt_index_parent_check(indexrelid, true) FROM pg_index WHERE indrelid = %s::regclass", [CACHE])


@pytest.mark.guard("range_delete_check")
def test_a_young_row_among_the_old_ones_keeps_those_after_it(db):
    db.execute(f"UPDATE {CACHE} SET invalidation_ts = extract(epoch FROM now()) * 1000 WHERE stream_id = 20000")
    later = f"SELECT count(*) FROM {CACHE} WHERE stream_id >= 20000"
    before = db.value(later)
    db.execute(PRUNE_CACHE)
    with no_harm():
        assert db.value(later) == before
    assert db.value(f"SELECT count(*) FROM {CACHE} WHERE stream_id < 19000") == 0


@pytest.mark.guard("rewrite_compared")
def test_a_copy_that_lacks_a_row_is_not_swapped_in(cluster, new_db, db, guard_off):
    deleting, old_file = new_db(workload(cluster)), file_of(db, CACHE)
    for each in (db, deleting):
        each.execute("SELECT prune_hold('reader', 'caches', 25000)")
    db.set(test_without=f"copy_is_whole,{guard_off}")
    db.execute(PRUNE_CACHE)
    deleting.execute("CALL prune_all('{cache_invalidation}')")
    with no_harm():
        assert checksums(db, CACHE) == checksums(deleting, CACHE)
    assert file_of(db, CACHE) == old_file


def test_a_row_that_the_index_has_lost_is_copied_too(db):
    with index_left_behind(db, CACHE, "stream_id"):
        db.execute(f"INSERT INTO {CACHE} VALUES (99999, 'master', 'hidden', '{{}}', 1)")
    old_file = file_of(db, CACHE)
    db.execute(PRUNE_CACHE)
    assert file_of(db, CACHE) != old_file and db.value(f"SELECT cache_func FROM {CACHE} WHERE stream_id = 99999")


def test_a_cancelled_call_keeps_what_it_has_removed_and_the_next_goes_on(db):
    db.execute("""CREATE SEQUENCE deleted; GRANT USAGE ON deleted TO PUBLIC;
                   CREATE FUNCTION cancel() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER AS $$ BEGIN
                       IF nextval('public.deleted') = 400 THEN PERFORM pg_cancel_backend(pg_backend_pid()); END IF;
                       RETURN old;
                   END $$;
                   CREATE TRIGGER cancel BEFORE DELETE ON state_groups FOR EACH ROW EXECUTE FUNCTION cancel()""")
    before = db.oracle()
    db.set(batch_time="1ms")
    db.close()
    with pytest.raises(psycopg.errors.QueryCanceled):
        db.execute(PRUNE_STATE)
    told = db.value("SELECT rows_removed FROM prune_status WHERE task = 'state_groups'")
    assert told > 0 and before.garbage - 400 < db.oracle().garbage < before.garbage
    db.close()
    db.execute(PRUNE_STATE)
    assert_clean(db, before)


LISTENERS = {
    "trigger": f"""CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
                   AS $$ BEGIN INSERT INTO public.heard VALUES (old.stream_id); RETURN old; END $$;
                   CREATE TRIGGER note BEFORE DELETE ON {CACHE} FOR EACH ROW EXECUTE FUNCTION note()""",
    "key": f"""INSERT INTO heard SELECT stream_id FROM {CACHE};
               ALTER TABLE heard ADD FOREIGN KEY (id) REFERENCES {CACHE} (stream_id) ON DELETE CASCADE""",
    "publication": f"ALTER TABLE {CACHE} REPLICA IDENTITY FULL; CREATE PUBLICATION feed FOR TABLE {CACHE}",
}


@pytest.mark.guard("rewrite_listeners")
@pytest.mark.parametrize("listener", LISTENERS)
def test_whoever_must_hear_of_each_row_does(db, listener):
    db.execute(f"CREATE TABLE heard (id bigint PRIMARY KEY); ALTER TABLE heard OWNER TO {OWNER}; {LISTENERS[listener]}")
    old_file = file_of(db, CACHE)
    db.execute(PRUNE_CACHE)
    left, heard = db.value(f"SELECT count(*) FROM {CACHE}"), db.value("SELECT count(*) FROM heard")
    with no_harm():
        assert heard == {"trigger": 30_000 - left, "key": left, "publication": 0}[listener]
        assert file_of(db, CACHE) == old_file
    assert left < 5000


@pytest.mark.guard("rewrite_readers")
def test_a_standbys_query_keeps_its_rows(new_cluster):
    cluster = new_cluster(hot_standby_feedback=True)
    db = small_tables_count(cluster.create_database(workload(cluster)))
    standby = cluster.standby()
    cluster.wait_for_replay(standby)
    with standby.database(db.name).connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        wait_until(lambda: cluster.admin.value("SELECT count(backend_xmin) FROM pg_stat_replication"), "its feedback")
        db.execute(PRUNE_CACHE)
        cluster.wait_for_replay(standby)
        with no_harm():
            assert reader.execute(f"SELECT count(*) FROM {CACHE}").fetchone()[0] == 30_000


def test_a_prepared_transaction_means_deletes(new_cluster):
    cluster = new_cluster(max_prepared_transactions=1)
    db = small_tables_count(cluster.create_database(workload(cluster)))
    db.execute(f"BEGIN; SELECT count(*) FROM {CACHE}; PREPARE TRANSACTION 'reader'")
    old_file = file_of(db, CACHE)
    db.execute(PRUNE_CACHE)
    assert file_of(db, CACHE) == old_file and db.value(f"SELECT count(*) FROM {CACHE}") < 5000


def stopped_after_the_rewrite(db, call):
    """Starts the call, which rests for a second once the new file is written. Offline, nobody could hold a pause."""
    db.execute(f"""CREATE FUNCTION slow(bigint) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
                       IF current_setting('application_name') = 'rewriter' THEN
                           PERFORM set_config('application_name', 'indexing', false), pg_sleep(1);
                       END IF;
                       RETURN $1;
                   END $$;
                   CREATE INDEX ON {CACHE} (slow(stream_id))""")
    db.close()
    caller = db.connect()
    caller.execute("SET application_name = rewriter")
    job = db.background(call, on=caller)
    query = "SELECT min(pid) FROM pg_stat_activity WHERE datname = %s AND application_name = 'indexing'"
    return job, wait_until(lambda: db.cluster.admin.value(query, [db.name]), "the rewrite to reach its indexes")


def refusal_of(db, job):
    job.result()
    return db.value("SELECT detail FROM prune_status WHERE task = 'cache_invalidation'")


@pytest.mark.guard("rewrite_alone")
def test_a_client_that_comes_meanwhile_keeps_its_snapshot(db):
    job, _ = stopped_after_the_rewrite(db, PRUNE_CACHE)
    with db.connect() as client:
        client.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        refusal = refusal_of(db, job)
        with no_harm():
            assert client.execute(f"SELECT count(*) FROM {CACHE}").fetchone()[0] > 25_000
    assert "other client" in refusal


@pytest.mark.parametrize("gives_way", [True, False])
def test_a_client_that_waits_for_the_table_ends_the_copy(new_cluster, gives_way):
    # Offline, only a prepared transaction can hold a pause, and we must be told to overlook it.
    without = "rewrite_readers" if gives_way else "rewrite_readers, rewrite_gives_way"
    cluster = new_cluster(max_prepared_transactions=1, prune_test_without=without)
    db = small_tables_count(cluster.create_database(workload(cluster)))
    db.execute(f"UPDATE {CACHE} SET invalidation_ts = extract(epoch FROM now()) * 1000 WHERE stream_id > 27000")
    db.execute(f"""CREATE FUNCTION tell(bigint) RETURNS bigint LANGUAGE plpgsql IMMUTABLE
                   AS $$ BEGIN RAISE NOTICE 'indexing'; RETURN $1; END $$;
                   CREATE INDEX ON {CACHE} (tell(stream_id)) WHERE stream_id = 29000""")
    db.notices.clear()
    db.execute(f"BEGIN; SELECT pg_advisory_xact_lock({PAUSE_LOCK}); PREPARE TRANSACTION 'pause'")
    db.set(test_pause="rewrite_copy")
    db.close()
    job = db.background(PRUNE_CACHE)
    waiting = "SELECT count(*) FROM pg_locks WHERE NOT granted"
    wait_until(lambda: cluster.admin.value(waiting) == 1, "the copy to begin")
    client = db.background(f"SELECT count(*) FROM {CACHE}", on=db.connect())
    wait_until(lambda: cluster.admin.value(waiting) == 2, "the client to wait")
    db.execute("ROLLBACK PREPARED 'pause'")
    assert client.result()[0][0] > 3000
    assert "other client" in refusal_of(db, job)
    messages = [notice.message for notice in db.notices]
    assert ("indexing" not in messages) == gives_way


def test_a_crash_in_the_rewrite_changes_nothing(new_cluster):
    cluster = new_cluster()
    db = small_tables_count(cluster.create_database(workload(cluster)))
    young = f"SELECT md5(string_agg(t::text, '' ORDER BY stream_id)) FROM {CACHE} t WHERE stream_id > 5000"
    before = db.value(young)
    _, pid = stopped_after_the_rewrite(db, PRUNE_CACHE)
    os.kill(pid, signal.SIGKILL)
    cluster.wait_for_log("reinitializing")
    cluster.admin.close_if_broken()
    db.close()
    assert db.value(young) == before
    db.execute(PRUNE_CACHE)
    after = checksums(db, CACHE)
    cluster.restart("immediate")
    assert checksums(db, CACHE) == after and db.value(f"SELECT count(*) FROM {CACHE}") < 5000


def test_offline_reclaim_moves_no_row(cluster, new_db):
    db = new_db(bloat.bloated(cluster))
    rows, size, old_file = bloat.checksum(db), bloat.size(db), file_of(db, STATE)
    writers = db.column(f"SELECT DISTINCT xmin::text FROM {STATE}")
    db.execute("CALL prune_all('{reclaim}', offline => true)")
    assert bloat.last_run(db)[0] == "done" and file_of(db, STATE) != old_file
    assert bloat.checksum(db) == rows and bloat.size(db) < size * 0.4
    assert db.column(f"SELECT DISTINCT xmin::text FROM {STATE}") == writers
