"""The engine: runners side by side, locks, cancels, crashes, publications, and the record of it all."""

import os
import re
import signal

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, assert_clean, row_count
from pg_test.support.waiting import wait_until

CALL = "CALL prune_all(ARRAY['state_groups'])"
TOTAL = "SELECT total_rows_removed FROM prune_status WHERE task = 'state_groups'"


@pytest.fixture
def backlog(workload_db):
    db = workload_db(groups=5000, cache_rows=1000)
    db.set(state_grace=0, batch_time="5ms")
    return db


def slow_deletes(db, seconds):
    db.execute(f"""
        CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN PERFORM pg_sleep({seconds}); RETURN NULL; END $$;
        CREATE TRIGGER slow BEFORE DELETE ON state_groups EXECUTE FUNCTION slow()""")


def test_two_calls_and_the_worker_at_once_count_each_row_once(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0, prune_batch_time="5ms")
    cluster.reload(prune_tasks="cache_invalidation, state_groups, reclaim")  # compress adds rows as well
    db = cluster.create_database(templates.workload(cluster, groups=5000, cache_rows=1000), extension=False)
    cache = "SELECT count(*) FROM cache_invalidation_stream_by_instance"
    before, rows = db.oracle(), row_count(db) + db.value(cache)
    db.execute("CREATE EXTENSION synapse_prune")
    for job in [db.background("CALL prune_all()") for _ in range(2)]:
        job.result(120)
    wait_until(lambda: db.value("SELECT status FROM prune_status WHERE task = %s", [TASK]) == "done", timeout=90)
    assert_clean(db, before)
    removed = rows - row_count(db) - db.value(cache)
    assert db.value("SELECT sum(rows_removed) FROM prune_history") == removed
    assert db.value("SELECT sum(total_rows_removed) FROM prune_status") == removed
    assert "ERROR" not in cluster.log and db.value("SELECT count(*) FROM prune_history WHERE status = 'failed'") == 0


def test_a_second_runner_is_told_so(backlog):
    with backlog.connect() as first, first.transaction():
        backlog.prune(TASK, on=first, budget="0s")
        outcome = backlog.prune(TASK)
        assert backlog.prune(TASK, dry_run=True).status == "done"
    assert outcome.status == "waiting" and "already being run" in outcome.detail


@pytest.mark.parametrize("table", ["state_groups", "state_groups_state", "synapse_prune.ledger"])
def test_a_held_table_lock_ends_in_a_clear_status(backlog, table):
    before = backlog.oracle()
    with backlog.connect() as holder, holder.transaction():
        holder.execute(f"LOCK {table} IN EXCLUSIVE MODE")
        backlog.execute(CALL)
        status = backlog.row("SELECT * FROM prune_status WHERE task = %s", [TASK])
        assert status.status == "waiting" and f"Process {holder.info.backend_pid}" in status.detail
        assert table in status.detail
    backlog.execute(CALL)
    assert_clean(backlog, before)


@pytest.mark.parametrize("how", ["cancel", "statement_timeout", "crash"])
def test_an_interrupted_call_keeps_its_commits_and_the_next_goes_on(new_cluster, how):
    cluster = new_cluster(prune_state_grace=0, prune_batch_time="5ms")
    cluster.reload(prune_tasks="cache_invalidation, state_groups, reclaim")  # compress adds rows as well
    db = cluster.create_database(templates.workload(cluster, groups=5000, cache_rows=1000))
    before, rows = db.oracle(), row_count(db)
    slow_deletes(db, f"CASE WHEN (SELECT count(*) FROM public.state_groups) < {before.groups - 100} THEN 600 END")
    caller = db.connect()
    caller.execute(f"SET statement_timeout = {8000 * (how == 'statement_timeout')}")
    job = db.background(CALL, on=caller)
    sleeping = "SELECT wait_event = 'PgSleep' FROM pg_stat_activity WHERE pid = %s"
    wait_until(lambda: job.done or db.value(sleeping, [job.pid]), "the slow batch")
    if how == "cancel":
        db.execute("SELECT pg_cancel_backend(%s)", [job.pid])
    elif how == "crash":
        db.execute("CREATE SCHEMA its_commit_flushes_ours")
        os.kill(job.pid, signal.SIGKILL)
        cluster.wait_for_log("reinitializing")
    with pytest.raises(psycopg.OperationalError if how == "crash" else psycopg.errors.QueryCanceled):
        job.result()
    db.close_if_broken()
    assert 0 < db.oracle().garbage < before.garbage and db.value(TOTAL) > 0

    db.execute("DROP TRIGGER slow ON state_groups")
    db.execute(CALL)  # while the cancelled session is still connected, so its lock must be gone
    assert_clean(db, before)
    assert db.value(TOTAL) == rows - row_count(db)


def test_a_cancel_of_prune_now_is_not_swallowed(backlog):
    slow_deletes(backlog, 600)
    before = backlog.oracle()
    backlog.execute("SET statement_timeout = '2s'")
    with pytest.raises(psycopg.errors.QueryCanceled, match="statement timeout"):
        backlog.prune(TASK, budget="1h")
    backlog.execute("RESET statement_timeout")
    assert backlog.oracle() == before


def test_prune_all_tells_how_it_is_going(backlog):
    backlog.set(batch_time="1min")
    slow_deletes(backlog, 3.1)
    backlog.execute(CALL)
    said = [notice.message for notice in backlog.notices if notice.severity == "NOTICE"]
    assert re.match(r"state_groups: [\d,]+ rows removed \(\d+ [kM]B\), about \w+ left", said[0])
    assert re.match(r"state_groups: done, [\d,]+ rows removed", said[-2])


@pytest.mark.guard("all_deleted")
def test_a_trigger_that_keeps_a_group_keeps_its_state_too(fixture_db):
    db = fixture_db
    db.execute("""CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
                  CREATE TRIGGER keep BEFORE DELETE ON state_groups FOR EACH ROW EXECUTE FUNCTION keep()""")
    before, outcome = db.oracle(), db.prune(TASK, offline=True)
    with no_harm():
        assert db.oracle() == before
    assert outcome.status == "failed" and "a trigger or a rule" in outcome.detail


def test_history_is_bounded(db):
    for _ in range(205):
        db.prune("positions")
    assert db.value("SELECT count(*) FROM prune_history") == 200


def test_every_task_answers_and_those_left_out_are_off(fixture_db):
    fixture_db.set(tasks="state_groups")
    answers = {row.task: row.status for row in fixture_db.rows("SELECT * FROM prune_now()")}
    assert answers == dict(fixture_db.rows("SELECT task, status FROM prune_status"))
    assert answers.pop(TASK) == "waiting" and set(answers.values()) == {"off"}


def test_under_a_publication_of_all_tables(fixture_db):
    db = fixture_db
    before = db.oracle()
    db.execute("CREATE PUBLICATION everything FOR ALL TABLES")
    assert db.value("SELECT count(*) FROM prune_now() WHERE status = 'failed'") == 0
    remedies = []
    while (outcome := db.prune(TASK, offline=True)).status == "refused":
        remedies.append(re.search("ALTER TABLE .* FULL", outcome.detail)[0])
        db.execute(remedies[-1])
    assert len(remedies) == 2 and outcome.status == "done"
    assert_clean(db, before)
    assert db.value("SELECT prune_undo('-infinity')") == before.garbage
    keyless = """SELECT relname FROM pg_class WHERE relnamespace = 'synapse_prune'::regnamespace AND relkind = 'r'
                 AND relreplident <> 'f' AND pg_get_replica_identity_index(oid) IS NULL"""
    assert db.column(keyless) == []
