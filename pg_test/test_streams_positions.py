"""Positions, holds, gaps and waiting."""

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.waiting import wait_until
from pg_test.test_streams_cache import OLD, TABLE, TASK, YOUNG, add, ids
from pg_test.test_streams_tasks import ALL_TASKS

PRUNE = f"SELECT rows_removed FROM prune_now('{{{TASK}}}')"


def positions(db):
    return db.rows("SELECT stream, writer, position FROM prune_positions")


def set_position(db, stream, writer, position):
    db.execute(
        """INSERT INTO stream_positions VALUES (%s, %s, %s)
           ON CONFLICT (stream_name, instance_name) DO UPDATE SET stream_id = excluded.stream_id""",
        [stream, writer, position],
    )


def has_gap(db, writer, position):
    return db.value("SELECT prune_has_gap('caches', %s, %s)", [writer, position])


def test_each_writer_has_a_position_of_its_own(db):
    add(db, 2, 5, YOUNG, "a")
    add(db, 6, 9, YOUNG, "b")
    for row in [("events", "a", 70), ("events", "b", 50), ("backfill", "a", -4)]:
        set_position(db, *row)
    db.prune("positions")
    expected = [("backfill", "a", -4), ("caches", "a", 5), ("caches", "b", 9), ("events", "a", 70), ("events", "b", 50)]
    assert positions(db) == expected

    then = db.value("SELECT now()")
    add(db, 10, 1009, YOUNG, "a")
    db.execute("UPDATE synapse_prune.stream_samples SET observed_at = observed_at - interval '2 days'")
    db.prune("positions")
    assert db.rows("SELECT writer, position FROM prune_positions WHERE observed_at > %s", [then]) == [("a", 1009)]
    rate = db.value("SELECT ids_per_day FROM prune_streams WHERE stream = 'caches'")
    assert rate == pytest.approx(500, abs=1)


@pytest.mark.parametrize(
    ("trouble", "status"),
    [(f"ALTER TABLE {TABLE} ENABLE ROW LEVEL SECURITY; COMMIT", "refused"), (f"LOCK {TABLE}", "waiting")],
    ids=["refused", "locked"],
)
def test_one_streams_trouble_does_not_stop_the_others_being_sampled(db, trouble, status):
    set_position(db, "events", "master", 7)
    with db.connect(autocommit=False) as other:
        other.execute(trouble)
        assert db.prune("positions").status == status
    assert positions(db) == [("events", "master", 7)]


def test_a_hundred_idle_rounds_write_no_samples_and_history_stays_bounded(fixture_db):
    db, samples = fixture_db, "SELECT xmin, ctid FROM synapse_prune.stream_samples"
    everything = f"{samples} UNION ALL SELECT xmin, ctid FROM synapse_prune.stream_writers"
    db.prune("positions")
    before = db.rows(everything)
    for _ in range(210):
        db.prune("positions")
    assert before
    assert db.rows(everything) == before
    assert db.value("SELECT count(*) FROM prune_history") == 200


def test_the_worker_writes_nothing_while_the_streams_are_idle(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_interval="1s", autovacuum=False)
    db = cluster.create_database(templates.fixture(cluster))
    db.set(tasks=",".join(ALL_TASKS), stream_retention=0)
    cluster.reload(prune_enabled=True)

    due = "SELECT next_run FROM prune_status WHERE task = 'positions' AND next_run > clock_timestamp()"

    def pass_rounds(count):
        for _ in range(2 * count):  # the time moves at a round's start, and can again at its end
            seen = db.column(due)
            wait_until(lambda seen=seen: db.column(due) not in ([], seen), "a round")

    wait_until(lambda: db.value("SELECT count(*) FROM prune_status WHERE status = 'done'") == len(ALL_TASKS))
    pass_rounds(2)
    next_xid = "SELECT pg_snapshot_xmax(pg_current_snapshot())::text"
    before = db.value(next_xid)
    pass_rounds(2)
    assert db.value(next_xid) == before


def test_samples_are_thinned(db):
    db.execute(
        """INSERT INTO synapse_prune.stream_samples
           SELECT 'pushers', now() - n * interval '10 min', 5000 - n FROM generate_series(1, 4000) n;
           SELECT setval('pushers_sequence', 5000)"""
    )
    db.prune("positions")
    assert 50 < db.value("SELECT samples FROM prune_streams WHERE stream = 'pushers'") < 150


@pytest.mark.guard("stream_holds")
def test_a_hold_keeps_rows_until_it_moves_ends_or_expires(db):
    add(db, 2, 30_000, OLD)
    db.execute("SELECT prune_hold('indexer', 'caches', 20000)")
    outcome = db.prune_until_settled(TASK)
    with no_harm():
        assert 20_001 in ids(db)
    assert (outcome.status, ids(db)[0]) == ("waiting", 20_001)
    assert '"indexer"' in outcome.detail
    db.execute("SELECT prune_hold('indexer', 'caches', 20010); SELECT prune_hold('brief', 'caches', 20020, '1.5 s')")
    db.prune(TASK)
    assert ids(db)[0] == 20_011
    assert db.value("SELECT prune_release('indexer')")
    db.prune(TASK)
    assert ids(db)[0] == 20_021
    wait_until(lambda: not db.rows("SELECT FROM prune_holds"))
    assert (db.prune_until_settled(TASK).status, ids(db)) == ("done", [30_000])
    assert not db.value("SELECT prune_release('brief')")


@pytest.mark.guard("hold_lock", "hold_on_pruned")
def test_a_hold_taken_during_a_batch_is_told_that_its_rows_are_gone(db):
    add(db, 2, 100, OLD)
    with db.paused("stream_limit"):
        batch = db.background(PRUNE).wait_until_blocked()
        hold = db.background("SELECT prune_hold('late', 'caches', 50)")
        hold.blocks()
    assert batch.result() == [(98,)]
    message = ""
    try:
        hold.result()
    except psycopg.errors.InvalidParameterValue as error:
        message = str(error)
    with no_harm():  # the reader believes that it holds rows that are gone
        assert 51 in ids(db) or not db.rows("SELECT FROM prune_holds")
    assert "already pruned up to 99" in message


def test_a_batch_gives_way_to_a_hold_that_is_not_yet_committed(db):
    add(db, 2, 100, OLD)
    with db.connect(autocommit=False) as reader:
        reader.execute("SELECT prune_hold('early', 'caches', 50)")
        assert db.prune(TASK)[1:3] == ("waiting", 0)
    db.prune(TASK)
    assert ids(db)[0] == 51


@pytest.mark.guard("stream_isolation")
def test_an_old_snapshot_does_not_hide_a_hold(db):
    add(db, 2, 100, OLD)
    with db.connect() as pruner:
        pruner.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        db.execute("SELECT prune_hold('reader', 'caches', 50)")
        outcome = db.prune(TASK, on=pruner)
        pruner.execute("COMMIT")
    with no_harm():
        assert 51 in ids(db)
    assert outcome.status == "refused"


def test_a_long_hold_or_retention_on_the_caches_is_warned_of(db):
    db.execute("SELECT prune_hold('a', 'events', 1, '8 days'); SELECT prune_hold('b', 'caches', 1, '7 days')")
    assert db.notices == []
    db.execute("SELECT prune_hold('c', 'caches', 1, '8 days')")
    assert "after 7 days" in db.notices[0].message
    db.set(stream_retention="8d")
    assert "Synapse itself removes" in db.prune(TASK).detail
    warnings = db.column("SELECT name FROM prune_check() WHERE severity = 'warning'")
    assert {"stream_retention", "stream_holds"} <= set(warnings)


@pytest.mark.parametrize("user", ["postgres", OWNER])
def test_holds_and_gaps_survive_a_dump_and_restore(cluster, db, new_db, user):
    add(db, 2, 100, OLD)
    db.execute("SELECT prune_hold('reader', 'caches', 50)")
    db.prune(TASK)
    copy = new_db()
    copy.run_script(cluster.run("pg_dump", "-U", user, "--no-comments", "--no-acl", db.name).encode(), user)
    assert copy.rows("SELECT * FROM prune_holds") == db.rows("SELECT * FROM prune_holds")
    assert copy.prune(TASK)[1:3] == ("waiting", 0)
    assert [has_gap(copy, "master", position) for position in (49, 50)] == [True, False]


def test_a_gap_is_told_for_each_writer(db):
    add(db, 2, 10, OLD, "a")
    add(db, 11, 30_000, OLD, "b")
    add(db, 30_010, 30_010, YOUNG, "a")
    add(db, 30_011, 30_020, YOUNG, "b")
    assert not has_gap(db, "a", 0)
    db.prune_until_settled(TASK)
    db.prune("positions")
    assert [has_gap(db, *at) for at in [("a", 9), ("a", 10), ("b", 29_999), ("b", 30_000)]] == [True, False] * 2
    assert db.column("SELECT pruned_up_to FROM prune_positions") == [10, 30_000]

    db.execute(f"DELETE FROM {TABLE} WHERE stream_id <= 30012")  # as Synapse's own job does
    for _ in range(2):
        assert [has_gap(db, "a", position) for position in (10, 30_012)] == [True, False]
        db.prune(TASK)


def test_waiting_for_a_writer(db):
    set_position(db, "events", "a", 5)
    set_position(db, "events", "b", 50)
    set_position(db, "backfill", "a", -5)
    at_once = "SELECT prune_wait_for(%s, 'a', %s, '0')"
    targets = [("events", 5), ("events", 6), ("backfill", -5), ("backfill", -6)]
    assert [db.value(at_once, target) for target in targets] == [True, False] * 2

    waiter = db.background("SELECT prune_wait_for('events', 'a', 6, '1 min')")
    with db.connect(autocommit=False) as writer:
        is_sleeping = "SELECT wait_event_type IN ('Extension', 'Timeout') FROM pg_stat_activity WHERE pid = %s"
        wait_until(lambda: db.value(is_sleeping, [waiter.pid]), "the waiter's first look")
        writer.execute("SET lock_timeout = '5s'; LOCK stream_positions")  # the waiter keeps no lock
        writer.execute("UPDATE stream_positions SET stream_id = 6 WHERE stream_id = 5")
        waiter.wait_until_blocked()
    assert waiter.result() == [(True,)]


def test_waiting_sleeps_and_can_be_cancelled(db):
    set_position(db, "events", "a", 5)
    scans = "SELECT seq_scan + idx_scan FROM pg_stat_xact_user_tables WHERE relname = 'stream_positions'"
    with db.session.transaction():
        before = db.value(scans)
        assert not db.value("SELECT prune_wait_for('events', 'a', 6, '0.5 s')")
        assert 1 < db.value(scans) - before < 15
    db.execute("SET statement_timeout = '100ms'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        db.execute("SELECT prune_wait_for('events', 'a', 6, '1 hour')")


BAD_CALLS = {
    "prune_wait_for('cache', 'master', 1)": "The streams are: caches, events",
    "prune_wait_for(NULL, 'master', 1)": "stream must not be NULL.*The streams are",
    "prune_wait_for('caches', 'nobody', 1)": "Its writers are: master",
    "prune_wait_for('caches', NULL, 1)": "writer must not be NULL.*Its writers are: master",
    "prune_wait_for('events', 'master', 1)": "Nobody has written",
    "prune_wait_for('caches', 'master', NULL)": "stream_id must not be NULL",
    "prune_wait_for('caches', 'master', 1, NULL)": "timeout must not be NULL",
    "prune_wait_for('caches', 'master', 1, '-1 s')": "must not be negative",
    "prune_wait_for('caches', 'master', 1, '100000 years')": "at most 60min",
    "prune_has_gap(repeat('é', 1000000), 'master', 1)": 'no stream "é{100}"',
    "prune_has_gap('caches', 'x''; --', 1)": 'no writer "x\'; --"',
    "prune_hold('h', 'caches', 98)": "already pruned up to 99.*can begin at 99",
    "prune_hold('h', 'caches', -9223372036854775808)": "wrong sign",
    "prune_hold('h', 'backfill', 5)": "wrong sign.*go down",
    "prune_hold(NULL, 'caches', 99)": "name must not be NULL",
    "prune_hold(repeat('h', 201), 'caches', 99)": "from 1 to 200 bytes",
    "prune_hold('h', 'caches', 99, NULL)": "expires_in must not be NULL",
    "prune_hold('h', 'caches', 99, '0')": "more than zero",
    "prune_hold('h', 'caches', 99, '100000 years')": "at most 3650d",
    "prune_hold(n::text, 'events', 99) FROM generate_series(1, 1001) n": "at most 1000 holds",
    "prune_release(NULL)": "name must not be NULL",
}


def test_bad_arguments_get_an_error_that_says_what_is_valid(db):
    add(db, 2, 100, OLD)
    db.prune(TASK)
    for call, message in BAD_CALLS.items():
        with pytest.raises(psycopg.Error, match=f"(?s){message}"):
            db.execute(f"SELECT {call}")
    assert db.rows("SELECT FROM prune_holds") == []


def test_the_owner_may_call_a_monitor_may_look_and_others_get_nothing(fixture_db):
    db, views = fixture_db, ["positions", "streams", "consumers", "stream_tables", "holds"]
    db.prune("positions")
    db.execute(f"SET ROLE {OWNER}; SELECT prune_hold('h', 'events', 5); SET ROLE pg_monitor")
    assert all(db.rows(f"SELECT * FROM prune_{view}") for view in views)
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        db.execute("SELECT prune_release('h')")
    db.execute("SET ROLE pg_signal_backend")
    for view in views:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            db.execute(f"SELECT FROM prune_{view}")
    db.execute("RESET ROLE")
