"""State in one database and the main store in another. test_races.py runs on this layout too."""

import time

import psycopg
import pytest

from pg_test.support import split, templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.relay import relay_to
from pg_test.support.state import TASK, Graph, assert_clean, index_left_behind, pass_grace, store_new_state
from pg_test.support.waiting import wait_until

LINKS = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND usename = 'prune_reader'"


@pytest.fixture
def db(cluster, split_db):
    return split_db(templates.fixture(cluster))


@pytest.fixture
def relay(cluster):
    with relay_to(cluster.directory) as relay:
        yield relay


def lead_to(db, other):
    db.execute(f"ALTER SERVER synapse_main OPTIONS (SET host '{other.cluster.directory}', SET dbname '{other.name}')")


def refusal(db):
    outcome = db.prune(TASK)
    assert outcome.status == "refused", outcome
    return db.value("SELECT reason FROM prune_status WHERE task = %s", [TASK]), outcome.detail


def test_the_owner_can_use_every_call_on_the_state(cluster, new_db, db):
    whole = new_db(templates.fixture(cluster))
    digests = (
        "SELECT room_id, prune_state_digest(room_id) FROM (SELECT DISTINCT room_id FROM state_groups) r ORDER BY 1"
    )
    before = db.oracle()
    with db.connect(OWNER) as owner:
        assert owner.execute("SELECT * FROM prune_check(true) WHERE severity = 'error'").fetchall() == []
        assert {"compress", "total"} <= {row.step for row in owner.execute("SELECT * FROM prune_plan()")}
        rooms = """SELECT room_id, name, no_local_users, prunable_rows FROM prune_rooms(budget => '1min')
                   WHERE state_rows > 0 ORDER BY 1"""
        assert owner.execute(rooms).fetchall() == whole.rows(rooms)
        assert owner.execute(digests).fetchall() == whole.rows(digests)
    db.close()
    with db.connect(OWNER) as owner:
        owner.execute("CALL prune_all('{state_groups}', offline => true)")
        assert owner.execute("SELECT prune_undo('-infinity')").fetchone()[0] == before.garbage
        owner.execute("CALL prune_all(offline => true)")
        assert owner.execute(digests).fetchall() == whole.rows(digests)
        wait_until(lambda: not cluster.admin.value(LINKS, [db.main.name]), "the link to close with the call")
    assert_clean(db, before)
    assert db.oracle().state_rows < before.state_rows - before.garbage_rows
    assert [notice for notice in db.notices if notice.severity == "WARNING"] == []


def test_each_half_is_quiet_about_the_others_tasks(db):
    db.main.execute("CREATE EXTENSION synapse_prune")
    db.main.notices.clear()
    for half, off, on in [(db, "cache_invalidation", TASK), (db.main, TASK, "cache_invalidation")]:
        half.execute("CALL prune_all()")
        status = {row.task: row for row in half.rows("SELECT * FROM prune_status")}
        assert status[off].status == "off" and "database" in status[off].detail and status[on].status != "off"
        assert half.rows("SELECT * FROM prune_check() WHERE severity <> 'ok' AND name !~ 'worker|cleanup'") == []
        assert half.rows("SELECT * FROM prune_plan() WHERE bytes IS NULL") == []
        assert half.rows("SELECT * FROM prune_rooms()") and half.rows("SELECT * FROM prune_report()")
        assert [notice for notice in half.notices if notice.severity == "WARNING"] == []


def test_the_worker_prunes_there(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0)
    db, main = (cluster.create_database(templates.fixture(cluster), extension=False) for _ in range(2))
    before = split.split(db, main).oracle()
    db.execute("CREATE EXTENSION synapse_prune")
    wait_until(lambda: db.oracle().clean, "the garbage to go", timeout=60)
    assert_clean(db, before)


def test_without_the_setting_the_refusal_says_how(db):
    db.set(main_server=None)
    reason, detail = refusal(db)
    assert reason == "split_databases" and "synapse_prune.main_server" in detail


def test_a_connection_string_is_neither_used_nor_repeated(db):
    db.set(main_server=f"host={db.cluster.directory} dbname={db.main.name} password=hunter2")
    reason, detail = refusal(db)
    assert reason == "no_main_server" and "hunter2" not in detail


def test_a_failed_login_does_not_show_the_password(db):
    db.execute(
        "ALTER USER MAPPING FOR postgres SERVER synapse_main OPTIONS (SET user 'nobody', ADD password 'hunter2')"
    )
    outcome = db.prune(TASK)
    assert outcome.status == "waiting" and "nobody" in outcome.detail
    assert "hunter2" not in outcome.detail + db.cluster.log + repr(db.rows("SELECT * FROM prune_check()"))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("DROP TABLE applied_schema_deltas", "wrong_main_database"),
        ("DROP TABLE events CASCADE", "wrong_main_database"),
        ("TRUNCATE event_to_state_groups", "half_restored"),
        ("TRUNCATE event_forward_extremities", "half_restored"),
        ("SELECT setval('events_stream_seq', 1)", "half_restored"),
        ("DROP INDEX event_to_state_groups_sg_index", "missing_index"),
        ("CREATE INDEX ON event_to_state_groups (state_group)", "main_has_twin_indexes"),
        ("ALTER TABLE event_to_state_groups ENABLE ROW LEVEL SECURITY", "row_security"),
        ("CREATE TABLE later (state_group bigint); ALTER TABLE later OWNER TO synapse", "unknown_reference"),
    ],
)
def test_a_main_database_that_cannot_be_trusted_is_refused(db, change, reason):
    db.set(state_grace=0)
    groups = db.value("SELECT count(*) FROM state_groups")
    db.main.execute(change)
    assert refusal(db)[0] == reason
    assert db.value("SELECT count(*) FROM state_groups") == groups


def test_missing_rights_come_with_their_remedy(db):
    db.main.execute(f"CREATE ROLE reader_of_{db.name} LOGIN")
    db.execute(f"ALTER USER MAPPING FOR postgres SERVER synapse_main OPTIONS (SET user 'reader_of_{db.name}')")
    reason, detail = refusal(db)
    assert reason == "main_lacks_rights"
    db.main.execute(detail.split("Run ")[1].removesuffix(" there."))
    assert db.prune(TASK).status == "waiting"


@pytest.mark.guard("confirmed_group")
def test_another_homeservers_main_database(cluster, split_db):
    db, other = (split_db(templates.schema(cluster)) for _ in range(2))
    ours, theirs = Graph(db), Graph(other, "!theirs:example.org")
    used = [store_new_state(db, ours.room, ours.base) for _ in range(5)]
    theirs.chain(4)
    theirs.event(theirs.group(theirs.base))
    lead_to(db, other.main)
    db.set(state_grace=0)
    outcome = db.prune(TASK)
    with no_harm():
        assert ours.existing(*used) == used
    assert outcome.status == "refused" and "does not lead to" in outcome.detail


@pytest.mark.guard("confirmed_group")
def test_a_copy_with_a_life_of_its_own(cluster, new_db, split_db):
    db = split_db(templates.schema(cluster))
    graph = Graph(db)
    copy = new_db(db.main.name, extension=False)
    used = [store_new_state(db, graph.room, graph.base) for _ in range(5)]
    lead_to(db, copy)
    db.prune(TASK)
    pass_grace(db)
    copy.execute("INSERT INTO event_to_state_groups VALUES ('$of-the-copy', %s)", [used[-1] + 1])
    outcome = db.prune(TASK)
    with no_harm():
        assert graph.existing(*used) == used
    assert outcome.status == "waiting" and "changes a room's state" in outcome.detail


def test_an_old_copy_is_refused(new_db, db):
    copy = new_db(db.main.name, extension=False)
    copy.execute("UPDATE events SET received_ts = received_ts - 3600000")
    Graph(db).chain(101)
    lead_to(db, copy)
    assert refusal(db)[0] == "stale_main_database"


@pytest.mark.guard("main_is_primary")
def test_a_standby_that_lags(new_cluster):
    cluster = new_cluster()
    db, main = (cluster.create_database(templates.schema(cluster)) for _ in range(2))
    # A standby cannot read this table while it is unlogged, which would stop us too.
    main.execute("""CREATE TABLE locks (LIKE worker_read_write_locks); DROP TABLE worker_read_write_locks CASCADE;
                    ALTER TABLE locks OWNER TO synapse; ALTER TABLE locks RENAME TO worker_read_write_locks""")
    graph = Graph(split.split(db, main))
    (group,) = graph.chain(1)
    db.prune(TASK)
    pass_grace(db)
    standby = cluster.standby()
    cluster.wait_for_replay(standby)
    standby.admin.execute("SELECT pg_wal_replay_pause()")
    wait_until(lambda: standby.admin.value("SELECT pg_get_wal_replay_pause_state()") == "paused")
    graph.refer(group)
    lead_to(db, standby.database(main.name))
    outcome = db.prune(TASK)
    with no_harm():
        assert graph.existing(group) == [group]
    assert outcome.status == "refused" and "standby" in outcome.detail


@pytest.mark.guard("audit")
def test_the_audit_reads_the_main_databases_table(cluster, split_db):
    db = split_db(templates.schema(cluster))
    graph = Graph(db)
    (group,) = graph.chain(1)
    with index_left_behind(db.main, "event_to_state_groups", "state_group"):
        graph.refer(group)
    db.prune(TASK)
    pass_grace(db)
    outcome = db.prune(TASK)
    with no_harm():
        assert graph.existing(group) == [group]
    assert outcome.status == "failed" and "REINDEX" in outcome.detail


@pytest.mark.guard("quarantine_main")
def test_the_quarantine_does_not_expire_on_the_word_of_a_wrong_database(cluster, split_db):
    db = split_db(templates.schema(cluster))
    graph = Graph(db)
    (group,) = graph.chain(1)
    db.prune(TASK)
    pass_grace(db)
    db.prune(TASK)
    assert graph.existing(group) == []
    graph.refer(group)
    db.set(quarantine=0)
    lead_to(db, split_db(templates.schema(cluster)).main)
    assert refusal(db)[0] == "half_restored"
    lead_to(db, db.main)
    db.prune(TASK)
    with no_harm():
        assert graph.existing(group) == [group]


def test_offline_needs_both_databases_to_itself(db):
    with db.main.connect(OWNER):
        outcome = db.prune(TASK, offline=True)
    assert outcome.status == "refused" and "of the main database (user synapse)" in outcome.detail


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_link_that_fails_under_our_locks(cluster, split_db, relay, fault):
    db = split_db(templates.schema(cluster), through=relay.path.parent)
    graph = Graph(db)
    group, dead = graph.group(graph.base), graph.group(graph.base)
    db.prune(TASK)
    pass_grace(db)
    with db.paused("sweep_chosen"):
        sweep = db.background("SELECT * FROM prune_now('{state_groups}', budget => '1min')").wait_until_blocked()
        graph.refer(group)
        relay.cut() if fault == "cut" else setattr(relay, "is_stalled", True)
    (outcome,) = sweep.result()
    assert graph.existing(group, dead) == [group, dead]
    assert outcome.status == "waiting" and "could not be read" in outcome.detail
    assert fault == "cut" or "within 1 s" in outcome.detail
    relay.mend()
    relay.is_stalled = False
    assert db.prune(TASK).status == "done" and graph.existing(group, dead) == [group]


def test_a_silent_link_ends_in_waiting_and_a_slow_one_can_be_cancelled(cluster, split_db, relay):
    db = split_db(templates.fixture(cluster), through=relay.path.parent)
    relay.is_stalled = True
    assert "no answer within 5 s" in db.prune(TASK).detail
    relay.is_stalled, relay.delay = False, 0.2
    call = db.background("CALL prune_all('{state_groups}')")
    wait_until(lambda: cluster.admin.value(LINKS, [db.main.name]), "the link to open")
    time.sleep(0.5)
    relay.is_stalled = True
    db.execute("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE query LIKE 'CALL prune_all%'")
    with pytest.raises(psycopg.errors.QueryCanceled):
        call.result()
