"""In a deadlock we give way, however patient the call is, and whatever the server's deadlock_timeout."""

import time

import psycopg
import pytest

from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.slot import Service
from pg_test.support.waiting import wait_until

TABLES = "CREATE TABLE a (id int PRIMARY KEY, v int); CREATE TABLE b (id int PRIMARY KEY, v int)"
SYNC = """SELECT prune_shapes_sync('p', '[{"id": "a", "table": "a"}, {"id": "b", "table": "b"}]')"""
ADD = "SELECT prune_shape_add('p', 'b', 'b')"
HOLD = "SELECT prune_hold('reader', 'caches', 5)"
DEADLOCK_TIMEOUT = 0.4


def set_deadlock_timeout(db, seconds):
    db.execute(f"ALTER DATABASE {db.name} SET deadlock_timeout = '{round(seconds * 1000)}ms'")


def sqlstate(background):
    try:
        background.result()
    except psycopg.Error as error:
        return error.sqlstate
    return None


def deadlock(db, theirs_first, ours, theirs_then, ours_first=None):
    """Another transaction closes a cycle after our own deadlock_timeout has passed. Returns our statement."""
    set_deadlock_timeout(db, DEADLOCK_TIMEOUT)
    other, own = db.connect(autocommit=False), db.connect(autocommit=False)
    other.execute(theirs_first)
    if ours_first:
        own.execute(ours_first)
    call = db.background(ours, on=own).wait_until_blocked()
    time.sleep(DEADLOCK_TIMEOUT * 1.1)
    migration = db.background(theirs_then, on=other)
    wait_until(lambda: call.done or migration.done)
    if call.done:
        own.rollback()
    with no_harm(psycopg.errors.DeadlockDetected):
        migration.result()
    other.commit()
    return call


@pytest.mark.guard("give_way")
@pytest.mark.parametrize(
    "steps",
    [
        ("CREATE INDEX ON b (v)", SYNC, "CREATE INDEX ON a (v)"),
        # On PostgreSQL 14 only the comment locks the publication.
        ("CREATE INDEX ON b (v)", ADD, "ALTER PUBLICATION p ADD TABLE a; COMMENT ON PUBLICATION p IS 'a too'"),
        ("INSERT INTO b VALUES (1)", SYNC, "INSERT INTO a VALUES (1)", "SET lock_timeout = '30s'"),
        ("LOCK b", ADD, "LOCK a", "SELECT prune_shape_add('p', 'a', 'a')"),
    ],
    ids=["two_indexes", "alter_publication", "writer_and_lock_timeout", "earlier_call"],
)
def test_widening_never_aborts_a_migration(empty_db, steps):
    service = Service.start(empty_db, TABLES)
    assert sqlstate(deadlock(empty_db, *steps)) == "55P03"
    assert "b" not in service.members() and empty_db.rows("TABLE prune_shapes") == []


@pytest.mark.guard("give_way")
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("LOCK synapse_prune.stream_holds IN SHARE MODE", HOLD),
        ("LOCK synapse_prune.stream_holds IN SHARE MODE", "SELECT prune_release('reader')"),
        ("SELECT prune_now('{state_groups}')", "SELECT prune_undo('-infinity')"),
    ],
    ids=["hold", "release", "undo"],
)
def test_a_patient_call_gives_way_to_whoever_waits_for_its_caller(db, theirs, ours):
    db.execute(TABLES)
    assert sqlstate(deadlock(db, theirs, ours, "LOCK a", ours_first="LOCK a")) == "55P03"


def test_prune_now_stops_waiting_for_a_runner_that_waits_for_it(db):
    db.execute(TABLES)
    set_deadlock_timeout(db, DEADLOCK_TIMEOUT)
    other, own = db.connect(autocommit=False), db.connect(autocommit=False)
    other.execute("SELECT prune_now('{state_groups}')")
    own.execute("LOCK a")
    call = db.background("SELECT status FROM prune_now('{state_groups}')", on=own).wait_until_blocked()
    time.sleep(DEADLOCK_TIMEOUT * 1.1)
    migration = db.background("LOCK a", on=other)
    assert call.result() == [("waiting",)]
    own.rollback()
    assert sqlstate(migration) is None


def test_an_ordinary_statement_waits_half_of_a_low_deadlock_timeout(empty_db):
    service = Service.start(empty_db, TABLES)
    empty_db.execute("""CREATE TABLE public.seen (lock_timeout text);
        CREATE FUNCTION public.note() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN INSERT INTO public.seen VALUES (current_setting('lock_timeout')); RETURN NULL; END $$;
        CREATE TRIGGER note AFTER DELETE ON synapse_prune.shapes EXECUTE FUNCTION public.note()""")
    set_deadlock_timeout(empty_db, 0.02)
    own = empty_db.connect()
    own.execute("SET deadlock_timeout = '1min'")  # says nothing of the other sessions
    service.call("prune_shape_remove", "none", on=own)
    assert empty_db.column("TABLE seen") == ["10ms"]


def test_a_short_wait_is_not_logged_as_a_long_one(empty_db):
    Service.start(empty_db, TABLES)
    empty_db.execute(f"ALTER DATABASE {empty_db.name} SET log_lock_waits = on")
    other, own = empty_db.connect(autocommit=False), empty_db.connect(OWNER)
    other.execute("CREATE INDEX ON b (v)")
    add = empty_db.background(ADD, on=own).wait_until_blocked()
    time.sleep(0.1)
    other.commit()
    assert add.result() == [(True,)] and own.execute("SHOW log_lock_waits").fetchone() == ("on",)
    assert f"process {own.info.backend_pid} still waiting" not in empty_db.cluster.log


def test_patience_outlasts_deadlock_timeout_and_ends_with_the_callers_lock_timeout(empty_db):
    service = Service.start(empty_db, TABLES)
    set_deadlock_timeout(empty_db, 0.1)
    other, own = empty_db.connect(autocommit=False), empty_db.connect(OWNER)
    other.execute("CREATE INDEX ON b (v)")
    own.execute("SET lock_timeout = '300ms'")
    began = time.monotonic()
    assert sqlstate(empty_db.background(ADD, on=own)) == "55P03" and time.monotonic() - began >= 0.29
    assert own.execute("SHOW deadlock_timeout").fetchone() == ("100ms",)
    own.execute("RESET lock_timeout")
    add = empty_db.background(ADD, on=own).wait_until_blocked()
    time.sleep(0.4)
    other.commit()
    assert add.result() == [(True,)] and service.members() == ["b"]


def test_an_autovacuum_gives_way_to_widening(new_cluster):
    db = new_cluster(autovacuum_naptime="1s").create_database()
    slow = """CREATE TABLE b (id int PRIMARY KEY)
                  WITH (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1);
              INSERT INTO b SELECT generate_series(1, 50000)"""
    service = Service.start(db, slow)
    service.connection.close()  # which reports the inserts
    wait_until(lambda: db.rows("SELECT FROM pg_stat_progress_vacuum WHERE relid = 'b'::regclass"), "an autovacuum")
    assert service.add("b", "b") and "canceling autovacuum task" in db.cluster.log
