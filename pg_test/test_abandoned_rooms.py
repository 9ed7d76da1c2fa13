"""The task abandoned_rooms. Most tests play the scheduler's part themselves, since the real one looks once a minute."""

from contextlib import suppress

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import NEWEST, OLDEST, Homeserver
from pg_test.support.waiting import wait_until

TASK = "abandoned_rooms"
CALL = f"CALL prune_all('{{{TASK}}}')"
NOW_MS = "(extract(epoch FROM now()) * 1000)::bigint"
OURS = "FROM scheduled_tasks WHERE id LIKE 'synapse_prune-%%'"
OPEN = f"SELECT resource_id {OURS} AND status IN ('scheduled', 'active')"
HAS_LOCK = """SELECT EXISTS (SELECT FROM pg_locks WHERE relation = 'scheduled_tasks'::regclass AND granted
              AND mode = 'AccessExclusiveLock' AND database = (SELECT oid FROM pg_database WHERE datname = %s))"""


def a_while_later(db, days=40):
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - {days} * 86400000::bigint")
    return db


@pytest.fixture
def db(cluster, new_db):
    """Seven rooms: three with members, an invite, a knock, one that was left, and a rejected invite."""
    return a_while_later(new_db(templates.federated(cluster)))


def left_rooms(db):
    """The larger first."""
    return db.column(
        """SELECT room_id FROM local_current_membership m GROUP BY 1 HAVING bool_and(membership = 'leave')
           ORDER BY (SELECT count(*) FROM events WHERE room_id = m.room_id) DESC"""
    )


def listed(db):
    return db.column("SELECT room_id FROM prune_rooms(budget => '0s') WHERE abandoned_since IS NOT NULL")


def last_run(db):
    return db.row("SELECT * FROM prune_history WHERE task = %s LIMIT 1", [TASK])


def set_membership(db, room, membership):
    db.execute("UPDATE local_current_membership SET membership = %s WHERE room_id = %s", [membership, room])


def take_lock(db, room, write=False):
    """As Synapse does it, which tries again while somebody else has the lock."""
    insert = f"""INSERT INTO worker_read_write_locks (lock_name, lock_key, write_lock, instance_name, token,
                                                      last_renewed_ts)
                 VALUES ('new_event_during_purge_lock', '{room}', {str(write).lower()}, 'master', 't', {NOW_MS})"""

    def attempt():
        with suppress(psycopg.IntegrityError):
            return db.execute(insert)

    wait_until(attempt, "the room's lock")


def start(db, call=CALL):
    """Starts a run, and waits until it is ready to hand a room over."""
    run = db.background(call)
    wait_until(lambda: db.value(HAS_LOCK, [db.name]) or db.column(OPEN), "the run to wait for the scheduler")
    return run


def look(db):
    """One look of a scheduler. Gives the rooms that it would purge."""
    db.execute("SELECT id FROM scheduled_tasks WHERE status = ANY('{active}') ORDER BY timestamp LIMIT 5")
    return db.column(f"{OPEN} AND timestamp <= {NOW_MS} AND params IS NULL")


def next_request(db):
    return wait_until(lambda: look(db), "a request")


def finish(db, status="complete", error=None):
    db.execute("UPDATE scheduled_tasks SET status = %s, error = %s WHERE status = 'scheduled'", [status, error])


def test_a_real_synapse_purges_the_rooms_that_were_left_and_reclaim_follows(db):
    left, rooms = left_rooms(db), db.column("SELECT room_id FROM rooms")
    forecast = db.prune(TASK, dry_run=True)
    db.set(tasks=f"reclaim, {TASK}", reclaim_min_size="8kB", reclaim_tables="event_json")
    before = db.value("SELECT pg_total_relation_size('state_groups_state') + pg_total_relation_size('event_json')")
    with Homeserver(db, config=templates.FEDERATED_CONFIG | {"federation_domain_whitelist": []}) as homeserver:
        db.execute("CALL prune_all()")
        assert {room["room_id"] for room in homeserver.api.rooms()} <= set(rooms) - set(left)
    assert set(db.column("SELECT room_id FROM rooms")) == set(rooms) - set(left)
    assert db.value("SELECT count(*) FROM state_groups WHERE room_id = ANY(%s)", [left]) == 0
    assert {"invite", "knock", "join"} <= set(db.column("SELECT membership FROM local_current_membership"))
    assert db.column(f"SELECT status {OURS}") == ["complete", "complete"] and db.oracle().broken == 0

    run = last_run(db)
    assert (run.status, run.rows_removed) == ("done", forecast.rows_removed)
    assert all(room in run.detail for room in left) and "cannot be undone" in run.detail
    assert sorted(db.rows("SELECT room_id, status FROM prune_purged_rooms")) == sorted((r, "purged") for r in left)
    assert (
        db.value("SELECT pg_total_relation_size('state_groups_state') + pg_total_relation_size('event_json')") < before
    )


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_the_dry_run_the_report_and_the_doctor_agree(cluster, new_db, version):
    db = a_while_later(new_db(templates.federated(cluster, version)))
    db.execute("VACUUM")  # or the tables' sizes could change between the reports
    left = left_rooms(db)
    assert listed(db) == left and len(left) == 2
    with db.connect(OWNER) as owner:
        forecast = db.prune(TASK, dry_run=True, on=owner)
    assert forecast.rows_removed == db.value("SELECT count(*) FROM events WHERE room_id = ANY(%s)", [left])
    assert all(room in forecast.detail for room in left) and "cannot be undone" in forecast.detail
    db.set(tasks=TASK)
    totals = forecast.detail.split("purge ")[1].split(", which")[0]
    assert "2 rooms" in totals and totals in db.value("SELECT detail FROM prune_check() WHERE name = %s", [TASK])


@pytest.mark.guard("local_members")
@pytest.mark.parametrize("membership", ["join", "invite", "knock", "of_a_later_release"])
def test_one_local_user_keeps_a_room(db, membership):
    room, _ = left_rooms(db)
    db.execute(
        """INSERT INTO local_current_membership SELECT room_id, '@one:more', event_id, %s, event_stream_ordering
           FROM local_current_membership WHERE room_id = %s LIMIT 1""",
        [membership, room],
    )
    with no_harm():
        assert room not in listed(db)


@pytest.mark.parametrize(
    "change",
    [
        f"""UPDATE events SET received_ts = {NOW_MS} - 29 * 86400000::bigint
            WHERE event_id = (SELECT min(event_id) FROM local_current_membership WHERE room_id = %(room)s)""",
        f"""INSERT INTO events (event_id, stream_ordering, topological_ordering, type, room_id, processed, outlier,
                                received_ts) VALUES ('$new', 99999, 1, 'm', %(room)s, true, false, {NOW_MS})""",
        "UPDATE events SET received_ts = NULL, origin_server_ts = NULL WHERE room_id = %(room)s",
        "DELETE FROM local_current_membership WHERE room_id = %(room)s",
        "INSERT INTO partial_state_rooms (room_id) VALUES (%(room)s)",
    ],
    ids=["left_lately", "new_event", "no_times", "never_had_a_member", "fast_join"],
)
def test_what_else_keeps_a_room(db, change):
    room, other = left_rooms(db)
    db.execute(change, {"room": room})
    assert listed(db) == [other]


def test_the_settings(db):
    room, other = left_rooms(db)
    db.set(exempt_rooms=f' "{room}" , ')
    assert listed(db) == [other]
    db.set(abandoned_room_age="41d")
    assert listed(db) == []
    db.set(abandoned_room_age="30s")
    outcome = db.prune(TASK, dry_run=True)
    assert outcome.status == "refused" and "'30 days'" in outcome.detail


def test_a_room_that_was_named_and_is_left_alone_gets_its_reason(db):
    def why(room):
        db.execute(f"CALL prune_all('{TASK}', room => %s)", [room])
        return db.notices[-2].message

    room, other = left_rooms(db)
    db.set(exempt_rooms=other, abandoned_room_age="41 days")
    assert f"Room {room} is not purged: by synapse_prune.abandoned_room_age, it is due at" in why(room)
    assert "exempt_rooms" in why(other)
    set_membership(db, room, "knock")
    assert "joined, invited or knocking" in why(room)
    db.execute("DELETE FROM local_current_membership WHERE room_id = %s", [room])
    assert "no local user has a membership" in db.prune(TASK, dry_run=True, room=room).detail


@pytest.mark.guard("exempt_rooms_exist")
@pytest.mark.parametrize("typed", ["#alias:example.org", "{0} {1}", "{0}x"])
def test_a_mistyped_exemption_loses_no_room(db, typed):
    db.set(exempt_rooms=typed.format(*left_rooms(db)))
    outcome = db.prune(TASK, dry_run=True)
    with no_harm():
        assert outcome.rows_removed == 0
    assert outcome.status == "refused" and "exempt_rooms" in outcome.detail


def test_nothing_is_requested_by_default_or_in_a_transaction_or_without_synapse(db):
    db.execute("CALL prune_all()")
    assert db.value("SELECT status FROM prune_status WHERE task = %s", [TASK]) == "off"
    assert db.prune(TASK).status == "waiting" and last_run(db).reason == "purge_in_transaction"
    db.execute(CALL)
    assert last_run(db).reason == "scheduler_absent"
    assert db.rows(f"SELECT {OURS}") == []


@pytest.mark.guard("meet_scheduler")
@pytest.mark.parametrize("signal", ["pg_cancel_backend", "pg_terminate_backend"])
def test_a_run_that_is_stopped_leaves_no_request(db, signal):
    run = start(db)
    for _ in range(5):  # another reader is let through, and is not taken for the scheduler
        db.execute("SELECT count(*) FROM scheduled_tasks")
    db.execute(f"SELECT {signal}(%s)", [run.pid])
    with pytest.raises(psycopg.Error):
        run.result()
    with no_harm():
        assert look(db) == []


@pytest.mark.guard("room_recheck")
def test_an_invite_that_comes_while_we_wait_keeps_the_room(db):
    room, other = listed(db)
    run = start(db)
    set_membership(db, room, "invite")
    next_request(db)
    with no_harm():  # a request that was withdrawn counts too: Synapse may have read it
        assert db.column(f"SELECT resource_id {OURS}") == [other]
    finish(db)
    run.result()
    assert db.column("SELECT room_id FROM prune_purged_rooms") == [other]


@pytest.mark.guard("room_locks")
def test_an_event_that_is_being_stored_keeps_the_room(db):
    room, other = left_rooms(db)
    take_lock(db, room)
    run = start(db)
    with no_harm():
        assert next_request(db) == [other]
    finish(db)
    run.result()
    assert last_run(db).reason == "room_in_use"


@pytest.mark.guard("withdraw_purge")
@pytest.mark.parametrize("then", ["invite", "not_taken_up", "synapse_stops"])
def test_a_request_that_synapse_is_not_working_on_is_withdrawn(db, then):
    room, _ = left_rooms(db)
    run = start(db, f"CALL prune_all('{{{TASK}}}', room => '{room}')")
    assert next_request(db) == [room]
    if then == "invite":
        set_membership(db, room, "invite")
    elif then == "synapse_stops":
        finish(db, "active")
    run.result()
    with no_harm():
        assert look(db) == []
    assert last_run(db).reason == (None if then == "invite" else "purge_not_started")

    db.execute("UPDATE scheduled_tasks SET status = 'complete'")  # it had read the row, and went ahead
    db.execute("SELECT prune_now()")
    assert db.column("SELECT status FROM prune_purged_rooms") == ["purged"]


def test_a_purge_under_way_is_waited_for_and_a_failure_costs_only_its_room(db):
    room, other = left_rooms(db)
    run = start(db)
    assert next_request(db) == [room]
    take_lock(db, room, write=True)
    finish(db, "active")
    assert [look(db) for _ in range(20)] == [[room]] * 20
    db.execute(f"UPDATE scheduled_tasks SET status = 'failed', error = 'No disk' WHERE id IN (SELECT id {OURS})")
    assert next_request(db) == [other]
    finish(db)
    with pytest.raises(psycopg.Error):
        run.result()
    assert last_run(db).reason == "purge_failed" and f"{room}: No disk" in last_run(db).detail
    assert dict(db.rows("SELECT room_id, status FROM prune_purged_rooms")) == {room: "failed", other: "purged"}
    again = db.prune(TASK, dry_run=True)  # the other room is still there, since nobody really purged it
    assert (again.status, again.rows_removed) == ("failed", last_run(db).rows_removed)


def test_the_worker_hands_rooms_over_and_withdraws_a_request_when_the_task_is_switched_off(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_tasks="positions")
    db = a_while_later(cluster.create_database(templates.federated(cluster)))
    room, other = left_rooms(db)
    cluster.reload(prune_tasks=TASK)
    assert next_request(db) == [room]
    finish(db)
    assert next_request(db) == [other]
    cluster.reload(prune_tasks="positions")
    wait_until(lambda: look(db) == [], "the request to be withdrawn")
    assert dict(db.rows("SELECT room_id, status FROM prune_purged_rooms")) == {room: "purged", other: "withdrawn"}
