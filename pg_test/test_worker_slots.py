"""Few slots in max_worker_processes, and the worker without preloading."""

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.bloat import STATE, STATE_INDEX, checksum, invalid_indexes, size
from pg_test.support.changing_room import Shape
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import assert_clean
from pg_test.support.waiting import wait_until

# The replication launcher takes the other.
ONE_FREE = {"max_worker_processes": 2, "prune_interval": "1s", "prune_state_grace": 0}
PROCESSES = "SELECT backend_type FROM pg_stat_activity WHERE backend_type ~ 'synapse_prune|logical repl' ORDER BY 1"
RESTART = "restarts to change database"


def finding(db):
    return db.row("SELECT * FROM prune_check() WHERE name = 'worker'")


def slow_to_rebuild(cluster):
    """A bloated database in which rebuilding one index takes as long as a client holds advisory lock 1."""
    db = cluster.create_database(bloat.bloated(cluster), extension=False)
    db.execute(f"""CREATE FUNCTION gate(text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
                       WHILE current_setting('max_parallel_maintenance_workers') = '0' -- only in our statements
                         AND EXISTS (SELECT FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid) = (0, 1))
                       LOOP
                           PERFORM pg_sleep(0.05);
                       END LOOP;
                       RETURN $1;
                   END $$;
                   CREATE INDEX gated ON {STATE} (gate(event_id));
                   DELETE FROM {STATE} WHERE state_group % 9 <> 0;
                   ALTER DATABASE {db.name} SET synapse_prune.reclaim_min_size = '64kB'""")
    return db


def wait_for_rebuild(cluster):
    query = "SELECT min(pid) FROM pg_stat_activity WHERE query ~ '^REINDEX.*gated' AND wait_event = 'PgSleep'"
    return wait_until(lambda: cluster.admin.value(query), "the rebuild", timeout=60)


@pytest.mark.parametrize("slots", [2, 3])
def test_the_worker_prunes_compresses_and_reclaims(new_cluster, slots):
    cluster = new_cluster(preload=True, **ONE_FREE | {"max_worker_processes": slots, "prune_duty_cycle": 100})
    db = cluster.create_database(templates.workload(cluster, groups=3000, cache_rows=1000), extension=False)
    Shape(1000, 60, 1).fill(db)
    before, sizes = db.oracle(), (size(db), size(db, STATE_INDEX))
    db.execute("CREATE EXTENSION synapse_prune")
    wait_until(lambda: size(db) < sizes[0] / 2 and size(db, STATE_INDEX) < sizes[1] / 2, "smaller files", timeout=60)
    assert_clean(db, before)
    assert "logical replication launcher" in db.column(PROCESSES) and finding(db).severity == "ok"
    assert "WARNING:  you don't own" not in cluster.log and "ERROR" not in cluster.log

    restarts = cluster.log.count(RESTART)
    last_round = "SELECT max(last_run) FROM prune_status"
    for _ in range(2):
        seen = db.value(last_round)
        wait_until(lambda seen=seen: db.value(last_round) > seen, "another round")
    assert cluster.log.count(RESTART) == restarts, "it stays where it is between rounds"
    db.execute(f"ALTER DATABASE {db.name} SET synapse_prune.tasks = '-reclaim, +abandoned_rooms'")
    ran = "SELECT count(*) FROM prune_history WHERE task = 'abandoned_rooms'"
    wait_until(lambda: db.value(ran), "a round with the new setting")
    db.close()
    cluster.admin.execute(f"DROP DATABASE {db.name}")


@pytest.mark.parametrize("is_paused", [True, False])
def test_a_call_reclaims_through_the_launcher(new_cluster, is_paused):
    cluster = new_cluster(preload=True, **ONE_FREE, prune_enabled=not is_paused, prune_tasks="positions")
    db = cluster.create_database(bloat.bloated(cluster))
    rows, before = checksum(db), (size(db), size(db, STATE_INDEX))
    with db.connect(OWNER) as owner:
        owner.execute("CALL prune_all('{reclaim}')")
    assert checksum(db) == rows and size(db) < before[0] / 2 and size(db, STATE_INDEX) < before[1] / 2
    assert [notice for notice in db.notices if notice.severity == "WARNING"] == []


def test_cancelling_the_call_stops_the_launchers_statement(new_cluster):
    cluster = new_cluster(preload=True, **ONE_FREE, prune_enabled=False)
    db = slow_to_rebuild(cluster)
    db.execute("CREATE EXTENSION synapse_prune; SELECT pg_advisory_lock(1)")
    call = db.background("CALL prune_all('{reclaim}')")
    launcher = wait_for_rebuild(cluster)
    db.execute("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'CALL%'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        call.result()
    wait_until(lambda: db.value("SELECT query FROM pg_stat_activity WHERE pid = %s", [launcher]) == "resting")
    db.execute("SELECT pg_advisory_unlock(1)")
    assert bloat.reclaim(db)[0] == "done" and invalid_indexes(db) == []


@pytest.mark.guard("utility_gives_way")
def test_alone_it_still_gives_way_to_a_migration(new_cluster):
    cluster = new_cluster(preload=True, **ONE_FREE, prune_tasks="reclaim")
    db = slow_to_rebuild(cluster)
    db.execute("SELECT pg_advisory_lock(1); CREATE EXTENSION synapse_prune")
    wait_for_rebuild(cluster)
    db.execute("SET lock_timeout = '3s'")
    with no_harm(psycopg.errors.LockNotAvailable):
        db.execute(f"ALTER TABLE {STATE} ALTER event_id SET STATISTICS 10")
    db.execute("SELECT pg_advisory_unlock(1)")
    done = "SELECT status = 'done' FROM prune_status WHERE task = 'reclaim'"
    wait_until(lambda: db.value(done) and not invalid_indexes(db), "a later round to finish", timeout=60)
    assert "you don't own" not in cluster.log


def test_alone_it_stops_waiting_for_a_long_transaction(new_cluster):
    cluster = new_cluster(preload=True, **ONE_FREE, prune_tasks="reclaim")
    db = slow_to_rebuild(cluster)
    db.execute("SELECT pg_advisory_lock(1); CREATE EXTENSION synapse_prune")
    wait_for_rebuild(cluster)
    with db.connect(autocommit=False) as writer:
        writer.execute(f"LOCK {STATE} IN ROW EXCLUSIVE MODE")
        db.execute("SELECT pg_advisory_unlock(1)")
        waits = "SELECT count(*) FROM pg_stat_activity WHERE query ~ '^REINDEX.*gated' AND wait_event = 'virtualxid'"
        wait_until(lambda: db.value(waits), "the rebuild to wait for the writer", timeout=60)
        wait_until(lambda: not db.value(waits), "the rebuild to stop waiting", timeout=60)


def test_alone_it_leaves_a_rebuild_for_drop_database(new_cluster):
    cluster = new_cluster(preload=True, **ONE_FREE, prune_tasks="reclaim")
    db = slow_to_rebuild(cluster)
    cluster.admin.execute("SELECT pg_advisory_lock(1)")
    db.execute("CREATE EXTENSION synapse_prune")
    wait_for_rebuild(cluster)
    db.close()
    cluster.admin.execute("SET lock_timeout = '10s'")
    cluster.admin.execute(f"DROP DATABASE {db.name}")


def test_with_no_slot_the_hint_gives_the_number(new_cluster):
    cluster = new_cluster(preload=True, max_worker_processes=1)
    db = cluster.create_database(bloat.bloated(cluster))
    assert "max_worker_processes = 2" in finding(db).hint and "max_worker_processes = 2" in bloat.reclaim(db)[1]
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="max_worker_processes = 2"):
        db.execute("SELECT prune_worker_start()")


@pytest.mark.parametrize("slots", [2, 8])
def test_it_starts_without_a_restart(new_cluster, slots):
    cluster = new_cluster(**ONE_FREE | {"max_worker_processes": slots})
    db = cluster.create_database(templates.fixture(cluster))
    before = db.oracle()
    assert "prune_worker_start()" in finding(db).hint
    with pytest.raises(psycopg.errors.InsufficientPrivilege), db.connect(OWNER) as owner:
        owner.execute("SELECT prune_worker_start()")
    assert db.value("SELECT prune_worker_start()") and not db.value("SELECT prune_worker_start()")
    db.close()
    wait_until(lambda: db.oracle().clean, "the garbage to go", timeout=60)
    assert_clean(db, before)
    assert finding(db).severity == "ok" and 'state="running"} 1' in db.value("SELECT prune_metrics()")
    cluster.restart()
    assert finding(db).severity == "warning"
