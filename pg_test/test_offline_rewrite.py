"""Offline, a table that loses most of its rows is copied without them."""

import os
import signal

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.changing_room import Shape
from pg_test.support.database import OWNER, PAUSE_LOCK
from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, Graph, assert_clean, checksums, index_left_behind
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


def garbage_heap(db):
    """A room whose dead groups have nearly all of the rows. Returns them."""
    graph = Graph(db)
    dead = graph.chain(30)
    graph.event(graph.group(graph.base))
    db.execute(
        f"INSERT INTO {STATE} SELECT id, %s, 'filler', n, md5(n::text) FROM unnest(%s) id, generate_series(1, 300) n",
        [graph.room, dead],
    )
    small_tables_count(db)
    return graph, dead


def test_the_cache_table_ends_as_after_deletes_with_less_wal(cluster, new_db, db):
    deleting = new_db(workload(cluster))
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
    assert db.value("SELECT bytes_given_back FROM prune_history WHERE task = 'reclaim'") > 1 << 20
    db.execute("CREATE EXTENSION amcheck")
    db.execute("SELECT bt_index_parent_check(indexrelid, true) FROM pg_index WHERE indrelid = %s::regclass", [CACHE])


def test_a_table_that_is_pruned_row_by_row_too(db):
    db.execute("""INSERT INTO deleted_pushers SELECT nextval('pushers_sequence'), 'app', md5(n::text), '@u:x', 'master'
                  FROM generate_series(1, 10000) n""")
    db.set(stream_retention=0)
    old_file = file_of(db, "deleted_pushers")
    db.execute("CALL prune_all('{deleted_pushers}', offline => true)")
    assert file_of(db, "deleted_pushers") != old_file
    assert db.column("SELECT stream_id FROM deleted_pushers") == [db.value("SELECT currval('pushers_sequence')")]


def test_state_is_swept_and_compressed_in_one_rewrite(cluster, new_db):
    template = cluster.template("many snapshots", Shape(1000, 60, 1).fill, workload(cluster))
    db, deleting = small_tables_count(new_db(template)), new_db(template)
    before, old_file = db.oracle(), file_of(db, STATE)
    deleting.set(reclaim_min_size="1GB")
    for each in (db, deleting):
        each.set(batch_time="1min")  # so that both have the same windows
        each.execute(PRUNE_STATE)
    assert file_of(db, STATE) != old_file == file_of(deleting, STATE)
    assert_clean(db, before)
    assert db.oracle() == deleting.oracle()
    assert db.value("SELECT prune_undo('-infinity')") == before.garbage and db.oracle().digest == before.digest


def test_the_quarantine_has_what_was_left_out(new_db, cluster):
    db = new_db(templates.schema(cluster))
    garbage_heap(db)
    before, old_file = checksums(db, *STATE_TABLES), file_of(db, STATE)
    db.execute("CALL prune_all('{state_groups}', offline => true)")
    assert file_of(db, STATE) != old_file and db.oracle().clean
    db.execute("SELECT prune_undo('-infinity')")
    assert checksums(db, *STATE_TABLES) == before


@pytest.mark.guard("rewrite_rollback")
def test_rows_of_a_batch_that_was_rolled_back_stay(new_db, cluster):
    db = new_db(templates.schema(cluster))
    garbage_heap(db)
    odd = Graph(db, "!odd:example.org")
    (kept,) = odd.chain(1)
    odd.event(odd.group(odd.base))
    db.execute(f"""CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'pinned'; END $$;
                   CREATE TRIGGER pin BEFORE DELETE ON state_groups FOR EACH ROW WHEN (old.id = {kept})
                   EXECUTE FUNCTION refuse()""")
    old_file = file_of(db, STATE)
    with pytest.raises(Exception, match="state_groups failed"):
        db.execute("CALL prune_all('{state_groups}', offline => true)")
    assert file_of(db, STATE) != old_file and odd.existing(kept) == [kept]
    with no_harm():
        assert db.value(f"SELECT count(*) FROM {STATE} WHERE state_group = %s", [kept]) == 1


@pytest.mark.guard("rewrite_count")
def test_a_row_that_the_index_has_lost_is_not_dropped_unseen(new_db, cluster):
    db = new_db(templates.schema(cluster))
    graph, dead = garbage_heap(db)
    with index_left_behind(db, STATE, "state_group"):
        db.execute(f"INSERT INTO {STATE} VALUES (%s, %s, 'hidden', '', '$hidden')", [dead[0], graph.room])
    db.execute("CALL prune_all('{state_groups}', offline => true)")
    with no_harm():  # it is in neither the table nor the quarantine
        assert db.value(f"SELECT count(*) FROM {STATE} WHERE event_id = '$hidden'") == 1
    assert any("was undone" in notice.message for notice in db.notices)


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


def refusal_of(job):
    try:
        job.result()
    except psycopg.errors.ObjectNotInPrerequisiteState as error:
        return str(error)
    return ""


@pytest.mark.guard("rewrite_alone")
def test_a_client_that_comes_meanwhile_keeps_its_snapshot(db):
    job, _ = stopped_after_the_rewrite(db, PRUNE_CACHE)
    with db.connect() as client:
        client.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        refusal = refusal_of(job)
        with no_harm():
            assert client.execute(f"SELECT count(*) FROM {CACHE}").fetchone()[0] == 30_000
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
    assert client.result() == [(30_000,)]
    assert "other client" in refusal_of(job)
    messages = [notice.message for notice in db.notices]
    assert ("indexing" not in messages) == gives_way


def test_a_crash_in_the_rewrite_changes_nothing(new_cluster):
    cluster = new_cluster()
    db = small_tables_count(cluster.create_database(workload(cluster)))
    before = checksums(db)
    _, pid = stopped_after_the_rewrite(db, PRUNE_CACHE)
    os.kill(pid, signal.SIGKILL)
    cluster.wait_for_log("reinitializing")
    cluster.admin.close_if_broken()
    db.close()
    assert checksums(db) | {"synapse_prune.rewrites": None} == before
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
