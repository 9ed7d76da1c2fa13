"""The background worker: how it starts, follows its settings, gets out of the way, and comes back."""

import os
import re
import signal
import time
from datetime import timedelta

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, Graph, assert_clean
from pg_test.support.waiting import wait_until

WORKER = "SELECT * FROM pg_stat_activity WHERE backend_type = 'synapse_prune worker' AND datname = %s"
LAUNCHER = "SELECT min(pid) FROM pg_stat_activity WHERE backend_type = 'synapse_prune launcher'"
QUICK = {"preload": True, "prune_interval": "1s", "prune_state_grace": 0, "prune_tasks": TASK}
BRIEF_GROUPS = 100  # a first sweep takes at most 83 groups if it is brief, and otherwise 333
CRAWLING = QUICK | {"prune_duty_cycle": 1, "prune_batch_time": "1ms"}  # stays connected, and mostly rests


def status(db, task=TASK):
    return db.row("SELECT * FROM prune_status WHERE task = %s", [task])


def wait_for(db, wanted, words=""):
    def reached():
        row = status(db)
        return row.status == wanted and words in row.detail and row

    return wait_until(reached, f"the status {wanted} ({words})", timeout=90)


def worker_finding(db):
    return db.row("SELECT * FROM prune_check() WHERE name = 'worker'")


def resting_worker(db):
    def find():
        return [row for row in db.cluster.admin.rows(WORKER, [db.name]) if row.query == "resting"]

    return wait_until(find, "the worker to rest")[0]


def fixture_in(cluster, **options):
    return cluster.create_database(templates.fixture(cluster), **options)


def backlog_in(cluster):
    return cluster.create_database(templates.workload(cluster, groups=5000, cache_rows=1000))


@pytest.mark.parametrize("extension_first", [True, False])
def test_preloading_and_create_extension_in_either_order(new_cluster, extension_first):
    cluster = new_cluster(autovacuum=False)  # all else by default, so ten minutes between rounds
    db = fixture_in(cluster, extension=extension_first)
    if extension_first:
        assert "not preloaded" in status(db).detail and status(db).next_run is None
    cluster.restart(shared_preload_libraries="synapse_prune")
    if not extension_first:
        commits = "SELECT xact_commit FROM pg_stat_database WHERE datname = %s"
        wait_until(lambda: cluster.admin.value(commits, [db.name]), "a worker to find no extension, and exit")
        db.execute("CREATE EXTENSION synapse_prune")
    wait_for(db, "waiting", "are marked")
    cluster.wait_for_log(rf'database "{db.name}": .*state_groups: waiting\. 412 state groups are marked')
    wait_until(lambda: status(db).next_run > db.value("SELECT now()") + timedelta(minutes=9), "the round to end")
    assert worker_finding(db).severity == "ok"


def test_settings_take_effect_on_reload(new_cluster):
    cluster = new_cluster(**QUICK | {"prune_interval": "1h", "prune_enabled": False})
    db = fixture_in(cluster)
    before = db.oracle()
    cluster.reload(prune_enabled=True, prune_databases="another, postgres")
    wait_until(lambda: "does not serve" in worker_finding(db).detail, "the launcher to drop the database")
    assert db.oracle() == before and status(db).last_run is None
    cluster.reload(prune_databases=f"another, {db.name},")
    wait_for(db, "done")
    assert_clean(db, before)


def test_a_reload_reaches_a_worker_in_mid_backlog(new_cluster):
    cluster = new_cluster(**CRAWLING)
    db = backlog_in(cluster)
    resting_worker(db)
    cluster.reload(prune_enabled=False)
    wait_until(lambda: not cluster.admin.rows(WORKER, [db.name]), "the worker to leave")
    assert db.oracle().garbage > 0 and "paused" in worker_finding(db).detail
    cluster.reload(prune_enabled=True, prune_duty_cycle=100, prune_batch_time="100ms")
    wait_for(db, "done")


def test_it_rests_by_the_duty_cycle_and_holds_nothing_meanwhile(new_cluster):
    db = backlog_in(new_cluster(**CRAWLING))
    resting_worker(db)
    seen = [row for _ in range(100) if not time.sleep(0.01) for row in db.cluster.admin.rows(WORKER, [db.name])]
    idle = [row for row in seen if (row.query, row.xact_start, row.backend_xmin) == ("resting", None, None)]
    assert len(idle) > len(seen) / 2 > 0


def first_batch_beside_a_writer(db):
    def write_and_look():
        db.execute("SELECT pg_current_xact_id()")
        return db.column("SELECT size FROM synapse_prune.quarantine WHERE id = 1")

    return wait_until(write_and_look, "the first groups to go")[0]


@pytest.mark.parametrize(("duty_cycle", "is_brief"), [(99, True), (100, False)])
def test_beside_other_writers_its_batches_are_brief_unless_it_may_take_all_the_time(new_cluster, duty_cycle, is_brief):
    db = backlog_in(new_cluster(**QUICK | {"prune_duty_cycle": duty_cycle, "prune_batch_time": "1min"}))
    assert (first_batch_beside_a_writer(db) <= BRIEF_GROUPS) == is_brief


def test_its_step_shows_in_pg_stat_activity(new_cluster):
    cluster = new_cluster(**QUICK)
    db = fixture_in(cluster, extension=False)
    with db.paused("sweep_checked"):
        db.execute("CREATE EXTENSION synapse_prune")
        db.wait_until_paused()
        assert cluster.admin.row(WORKER, [db.name]).query == "state_groups: removing groups"


def test_idle_rounds_write_nothing_and_log_nothing(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0, autovacuum=False)
    db = fixture_in(cluster)
    wait_for(db, "done")
    next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text"

    def three_quiet_rounds():
        before = db.value(next_xid), cluster.log
        for _ in range(3):
            last = status(db).last_run
            wait_until(lambda last=last: status(db).last_run > last, "another round")
        return (db.value(next_xid), cluster.log) == before

    wait_until(three_quiet_rounds, "rounds that write nothing", timeout=60)


@pytest.mark.parametrize("how", ["terminate", "cancel", "crash", "launcher"])
def test_it_comes_back(new_cluster, how):
    cluster = new_cluster(**QUICK | {"prune_interval": "1h"})
    db = fixture_in(cluster, extension=False)
    before = db.oracle()
    with db.paused("sweep_checked"):
        db.execute("CREATE EXTENSION synapse_prune")
        pid = db.wait_until_paused()
        if how == "crash":
            os.kill(pid, signal.SIGKILL)
            cluster.wait_for_log("reinitializing")
            cluster.admin.close_if_broken()
        elif how == "launcher":
            db.execute("SELECT pg_terminate_backend(unnest(%s::int[]))", [[db.value(LAUNCHER), pid]])
        else:
            db.execute(f"SELECT pg_{how}_backend(%s)", [pid])
            cluster.wait_for_log("ended early; next try in 1s")
            db.execute(f"SELECT pg_{how}_backend(%s)", [db.wait_until_paused()])
            cluster.wait_for_log("ended early; next try in 2s")
    wait_for(db, "done")
    assert_clean(db, before)


def test_one_tasks_error_is_reported_and_stops_nothing_else(new_cluster):
    cluster = new_cluster(**QUICK | {"prune_tasks": "state_groups, reclaim"})
    db = fixture_in(cluster, extension=False)
    db.execute("""CREATE FUNCTION boom() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'boom'; END $$;
                  CREATE TRIGGER boom BEFORE DELETE ON state_groups EXECUTE FUNCTION boom()""")
    before = db.oracle()
    db.execute("CREATE EXTENSION synapse_prune")
    wait_for(db, "failed", "boom")
    wait_until(lambda: status(db, "reclaim").status == "done", "the next task")
    assert db.oracle() == before
    db.execute("DROP TRIGGER boom ON state_groups")
    wait_for(db, "done")


def test_shutdown_ends_even_a_worker_that_waits_for_a_lock(new_cluster):
    cluster = new_cluster(**QUICK, max_prepared_transactions=1)
    db = fixture_in(cluster, extension=False)
    db.execute("BEGIN; SELECT pg_advisory_xact_lock(7331, 1); PREPARE TRANSACTION 'outlasts the shutdown'")
    db.set(test_pause="sweep_checked")
    db.execute("CREATE EXTENSION synapse_prune")
    db.wait_until_paused()
    cluster.stop("fast")
    assert re.search(r'terminating background worker "synapse_prune worker"', cluster.log)


@pytest.mark.guard("leave_database")
@pytest.mark.parametrize("command", ["DROP DATABASE {}", "CREATE DATABASE copy TEMPLATE {}"])
def test_it_leaves_a_database_that_is_wanted(new_cluster, command):
    cluster = new_cluster(**CRAWLING)
    db = backlog_in(cluster)
    db.close()
    resting_worker(db)
    job = cluster.admin.background(command.format(db.name))
    wait_until(lambda: job.done, "the command to end")
    with no_harm():
        assert "is being accessed by other users" not in cluster.log


@pytest.mark.parametrize(
    "command",
    [
        "DROP EXTENSION synapse_prune",
        "ALTER TABLE state_groups_state ALTER event_id SET STATISTICS 10, ALTER type SET NOT NULL",
        "BEGIN; LOCK synapse_prune.runs, synapse_prune.ledger, synapse_prune.last_runs, state_groups; COMMIT",
    ],
)
def test_schema_changes_get_their_locks(new_cluster, command):
    cluster = new_cluster(**QUICK | {"prune_duty_cycle": 100, "prune_batch_time": "1ms"})
    db = backlog_in(cluster)
    wait_until(lambda: db.value("SELECT count(*) FROM synapse_prune.ledger"), "the worker to be at work")
    db.execute("SET lock_timeout = '10s'")
    db.execute(command)
    workers = {row.pid for row in cluster.admin.rows(WORKER, [db.name])}
    wait_until(lambda: workers.isdisjoint(row.pid for row in cluster.admin.rows(WORKER, [db.name])), "its round to end")
    assert not re.search("ERROR|ended early", cluster.log)


def test_it_gives_a_task_up_to_a_sql_call(new_cluster):
    db = backlog_in(new_cluster(**CRAWLING))
    resting_worker(db)
    db.execute("SET synapse_prune.batch_time = '100ms'")
    assert db.prune(TASK, offline=True, budget="1min").status == "done"


def test_it_idles_on_a_standby_and_takes_over(new_cluster):
    primary = new_cluster(**QUICK | {"prune_enabled": False})
    name = fixture_in(primary).name
    standby = primary.standby(prune_enabled=True)
    db = standby.database(name)
    before = db.oracle()
    assert "standby" in worker_finding(db).detail and db.value(LAUNCHER) is None
    assert db.prune(TASK, dry_run=True).rows_removed > 0
    assert "Prune on the primary" in db.prune(TASK).detail
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="standby"):
        db.execute("CALL prune_all()")
    db.execute("SELECT pg_promote()")
    wait_for(db, "done")
    assert_clean(db, before)


def test_it_rests_while_a_standby_lags(new_cluster):
    primary = new_cluster(**QUICK | {"prune_max_replica_lag": "64kB"})
    standby = primary.standby()
    standby.admin.execute("SELECT pg_wal_replay_pause()")
    db = fixture_in(primary)
    wait_for(db, "waiting", "max_replica_lag")
    assert db.oracle().garbage == 412
    standby.admin.execute("SELECT pg_wal_replay_resume()")
    wait_for(db, "done")


def test_heavy_work_waits_for_work_hours(new_cluster):
    cluster = new_cluster(**QUICK | {"prune_tasks": "positions, state_groups", "timezone": "Asia/Tokyo"})

    def window(start, end):
        query = "SELECT to_char(now() + %s * interval '1 h', 'HH24:MI')"
        return f"{cluster.admin.value(query, [start])}-{cluster.admin.value(query, [end])}"

    cluster.reload(prune_work_hours=window(2, -1))
    db = fixture_in(cluster)
    row = wait_for(db, "waiting", "work_hours")
    assert abs(row.waits_until - db.value("SELECT now()") - timedelta(hours=2)) < timedelta(minutes=2)
    assert status(db, "positions").status == "done" and db.oracle().garbage == 412
    cluster.reload(prune_work_hours=window(-1, 1))
    wait_for(db, "done")


def test_a_library_newer_than_the_sql_makes_it_wait(new_cluster):
    cluster = new_cluster(**QUICK)
    db = cluster.create_database(templates.schema(cluster))
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'synapse_prune'")
    set_version = "UPDATE pg_extension SET extversion = %s WHERE extname = 'synapse_prune'"
    db.execute(set_version, ["0.0.1"])
    cluster.wait_for_log("the worker waits.*version 0.0.1")
    graph = Graph(db)
    dead = graph.group(graph.base)
    graph.event(graph.group(graph.base))
    cluster.wait_for_log("the worker waits", since=len(cluster.log))
    assert "ALTER EXTENSION synapse_prune UPDATE" in wait_for(db, "waiting").detail and graph.existing(dead) == [dead]
    db.execute(set_version, [version])
    wait_until(lambda: graph.existing(dead) == [], "the worker to go on")
