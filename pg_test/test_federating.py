"""The tasks that Synapse's federation can feel, beside three real servers. Each test has rooms of its own."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import quote

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.api import ADMIN, CLIENT
from pg_test.support.federation import Federation
from pg_test.support.harm import no_harm
from pg_test.support.scheduler import hurried
from pg_test.support.shared_room import NOTE, SharedRoom
from pg_test.support.waiting import wait_until

pytestmark = pytest.mark.xdist_group("federating")
TASK = "remote_history"
KEPT = 21  # enough events to put those before them out of the depths that are kept


@pytest.fixture(scope="module")
def servers(cluster):
    dbs = [cluster.create_database(templates.schema(cluster), extension=is_ours) for is_ours in (False, False, True)]
    with Federation(*dbs) as federation:
        yield federation
    for db in dbs:
        db.drop()


@pytest.fixture
def db(servers, guard_off):
    db = servers.ours.db
    db.set(test_without=guard_off or "", exempt_rooms="")
    db.execute("DELETE FROM synapse_prune.room_purges")
    return db


def purge(room, task=TASK):
    """Gives the task's last run."""
    db = room.ours.db
    run = db.background("CALL prune_all(%s::text, room => %s)", [task, room.id])
    has_lock = "SELECT count(*) FROM pg_locks WHERE pid = %s AND relation = 'scheduled_tasks'::regclass"
    wait_until(lambda: run.done or db.value(has_lock, [run.pid]), "the call to wait for the scheduler")
    with hurried(room.ours.api), suppress(psycopg.errors.DataException):
        run.result(120)
    return db.row("SELECT * FROM prune_history WHERE task = %s LIMIT 1", [task])


@contextmanager
def scheduler_held_up(db):
    """Synapse reads our request, but does not start on it within the block."""
    db.execute("""CREATE FUNCTION hold_up() RETURNS trigger LANGUAGE plpgsql
                  AS 'BEGIN PERFORM pg_advisory_xact_lock_shared(1); RETURN new; END';
                  CREATE TRIGGER hold_up BEFORE UPDATE ON scheduled_tasks FOR EACH ROW
                  WHEN (new.id LIKE 'synapse_prune%' AND new.status = 'active') EXECUTE FUNCTION hold_up()""")
    holder = db.connect()
    holder.execute("SELECT pg_advisory_lock(1)")
    is_held = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND objid = 1 AND NOT granted"
    try:
        yield lambda: holder.execute(is_held).fetchone()[0], holder.close
    finally:
        holder.close()
        db.execute("DROP FUNCTION hold_up CASCADE")


def between_request_and_purge(room, task, act):
    """Gives what `act` returns. The purge goes on once that has ended, or has had two seconds."""
    db = room.ours.db
    with scheduler_held_up(db) as (is_held, let_go), ThreadPoolExecutor() as pool:
        run = pool.submit(purge, room, task)
        wait_until(is_held, "Synapse to read the request")
        acting = pool.submit(act)
        with suppress(TimeoutError):
            acting.exception(2)
        let_go()
        run.result()
        return acting.result()


def test_old_messages_go_and_come_back_and_local_events_stay(servers, db):
    room, ours = SharedRoom(servers), servers.ours
    leaver = ours.new_user()
    ours.join(leaver, room.id, ours)
    old, local = room.say(5) + room.say(5, servers.peer), room.say(3, ours)
    room.old.api.call(room.old.api.admin, "POST", f"{room.path}/ban", {"user_id": leaver.id})
    recent = room.say(KEPT + 2)
    assert "within synapse_prune.remote_history_age" in purge(room).detail
    room.age()
    forecast = db.prune(TASK, dry_run=True, room=room.id)
    run = purge(room)
    gone = [event for event in old + local + recent if not room.has(event)]
    assert gone == old + recent[:2] and run.rows_removed == forecast.rows_removed == len(gone)
    assert run.status == "done" and "No undo" in run.detail
    assert db.rows("SELECT task, status, events FROM prune_purged_rooms") == [(TASK, "purged", len(gone))]
    assert db.rows("SELECT FROM worker_read_write_locks_mode WHERE lock_key = %s AND write_lock", [room.id]) == []

    assert room.id in ours.need(leaver, "GET", f"{CLIENT}/sync")["rooms"]["leave"]
    room.wait_for(room.say(1, ours)[0], servers.peer)
    assert room.bodies() >= set(old + local + recent)
    assert ours.current_state(room.id) == servers.old.current_state(room.id)
    assert "scrolled back to" in purge(room).detail and all(map(room.has, old))


@pytest.mark.guard("cut_below_extremities")
def test_a_shallow_forward_extremity_keeps_its_state(servers, db):
    room = SharedRoom(servers)
    first, *_ = room.say(4)
    room.wait_for(room.forge(first, NOTE, state_key=""))
    room.age()
    purge(room)
    with no_harm(RuntimeError):
        room.say(1, servers.ours)


@pytest.mark.guard("young_events")
def test_a_forged_depth_and_time_do_not_make_an_event_old(servers, db):
    room = SharedRoom(servers)
    old = room.say(KEPT + 4)
    room.age()
    young = room.wait_for(room.forge(old[1], origin_server_ts=1000))
    room.say(1, servers.ours)  # so that it is no forward extremity
    purge(room)
    with no_harm():
        assert room.has(young)
    assert [room.has(event) for event in old[:3]] == [False, False, True]


@pytest.mark.guard("room_recheck")
def test_an_event_that_arrives_after_the_room_was_read_stays(servers, db):
    room = SharedRoom(servers)
    old = room.say(KEPT + 4)
    room.age()
    with ThreadPoolExecutor() as pool:
        with db.paused("history_read"):
            run = pool.submit(purge, room)
            db.wait_until_paused()
            young = room.wait_for(room.forge(old[0]))
            room.say(1)  # Synapse cannot delete a room's newest event
        run.result()
    with no_harm():
        assert room.has(young)


@pytest.mark.guard("room_locks")
def test_no_event_is_stored_just_before_the_purge_and_deleted_by_it(servers, db):
    room = SharedRoom(servers)
    old = room.say(KEPT + 4)
    room.age()

    def arrive():
        young = room.forge(old[0])
        room.say(1)
        return young, room.has(young)

    young, was_stored = between_request_and_purge(room, TASK, arrive)
    assert not room.has(old[1])
    with no_harm():
        assert room.has(young) == was_stored


@pytest.mark.guard("room_locks")
def test_an_invite_just_before_a_room_is_purged_is_kept_or_refused(servers, db):
    room, guest = SharedRoom(servers, servers.ours), servers.ours.api.admin
    servers.ours.leave(guest, room.id)
    left = "SELECT FROM current_state_events WHERE (room_id, state_key, membership) = (%s, %s, 'leave')"
    room.old.insist(lambda: room.old.rows(left, [room.id, guest.id]), "old to see the leave")
    room.age()

    def invite():
        errors = len(room.old.api.errors)
        room.old.api.call(room.old.api.admin, "POST", f"{room.path}/invite", {"user_id": guest.id})
        return len(room.old.api.errors) == errors

    is_accepted = between_request_and_purge(room, "abandoned_rooms", invite)
    assert db.column("SELECT status FROM prune_purged_rooms") == ["purged"]
    with no_harm():
        assert (
            db.column("SELECT membership FROM local_current_membership WHERE room_id = %s", [room.id])
            == ["invite"] * is_accepted
        )


@pytest.mark.guard("other_servers")
def test_history_that_only_one_other_server_has_stays(servers, db):
    room = SharedRoom(servers, servers.ours)
    old = room.say(KEPT + 2)
    room.age()
    purge(room)
    room.old.leave(room.old.api.admin, room.id)
    with no_harm():
        assert old[0] in room.bodies()


@pytest.mark.guard("witness")
def test_history_from_before_the_other_servers_joined_stays(servers, db):
    room, peer = SharedRoom(servers, servers.ours), servers.peer
    old = room.say(KEPT + 2)
    room.join(peer)
    room.old.leave(room.old.api.admin, room.id)
    room.say(1, peer)
    room.age()
    db.execute(
        """INSERT INTO current_state_events (event_id, room_id, type, state_key, membership)
                  VALUES (%(room)s, %(room)s, 'm.room.member', '@a:third.invalid', 'join')""",
        {"room": room.id},
    )
    purge(room)
    db.execute("DELETE FROM current_state_events WHERE event_id = %s", [room.id])
    with no_harm():
        assert old[0] in room.bodies()


@pytest.mark.guard("witness")
def test_local_messages_from_before_the_other_servers_joined_stay(servers, db):
    room = SharedRoom(servers, servers.ours, creator=servers.ours)
    first = room.say(3, servers.ours)
    room.join(servers.old, servers.peer)
    room.say(KEPT + 2)
    room.age()
    purge(room)
    with no_harm():
        assert room.bodies() >= set(first)


@pytest.mark.guard("unanswered_events")
def test_what_was_sent_while_cut_off_stays(servers, db):
    room, ours, others = SharedRoom(servers), servers.ours, (servers.old, servers.peer)
    before = room.say(3)
    servers.each(lambda node: node.homeserver.stop(), *others)
    alone = room.say(15, ours)
    ours.homeserver.stop()  # or it may still have them all in its queue
    servers.each(lambda node: node.homeserver.start())
    (last,) = room.say(1, ours)
    for node in others:
        room.wait_for(last, node)
    room.say(KEPT + 2)
    assert not any(room.has(alone[0], node) for node in others)
    room.age()
    purge(room)
    assert not room.has(before[0])
    with no_harm():
        assert room.bodies() >= set(before + alone)


@pytest.mark.guard("history_visibility")
def test_history_that_was_for_members_only_stays(servers, db):
    room = SharedRoom(servers)
    room.set_state("m.room.history_visibility", {"history_visibility": "joined"})
    old = room.say(3)
    room.set_state("m.room.history_visibility", {"history_visibility": "shared"})
    room.say(KEPT)
    room.age()
    run = purge(room)
    with no_harm():
        assert all(map(room.has, old))
    assert "visible only to members" in run.detail


@pytest.mark.guard("server_acl")
def test_a_server_that_is_shut_out_keeps_its_history(servers, db):
    room = SharedRoom(servers)
    old = room.say(KEPT + 2)
    room.set_state("m.room.server_acl", {"allow": ["*"], "deny": ["localhost"]})
    room.age()
    purge(room)
    with no_harm():
        assert old[0] in room.bodies()


@pytest.mark.guard("redactions")
def test_a_redacted_local_message_stays_redacted(servers, db):
    room = SharedRoom(servers)
    room.say(2)
    (spam,) = room.say(1, servers.ours)
    room.wait_for(spam, room.old)
    room.old.need(room.old.api.admin, "PUT", f"{room.path}/redact/{quote(spam)}/1")
    room.say(KEPT + 2)
    room.age()
    assert purge(room).rows_removed >= 2
    with no_harm():
        assert db.rows("SELECT FROM redactions WHERE redacts = %s", [spam])


@pytest.mark.guard("keep_gaps")
def test_a_gap_above_the_cut_can_still_be_filled(servers, db):
    room, ours = SharedRoom(servers), servers.ours
    room.say(4)
    ours.leave(ours.api.admin, room.id)
    away = "SELECT FROM current_state_events WHERE (room_id, state_key, membership) = (%s, %s, 'leave')"
    room.old.insist(lambda: room.old.rows(away, [room.id, ours.api.admin.id]), "old to see the leave")
    missed = [room.old.api.send(room.old.api.admin, room.id) for _ in range(KEPT + 2)]
    room.age()
    room.join(ours)
    assert purge(room).rows_removed == 4
    with no_harm():
        assert room.bodies() >= set(missed)


def long_room(servers, messages=5000):
    """Its old messages are only rows of `events`, which is all that a purge needs."""
    room = SharedRoom(servers)
    room.wait_for(room.forge(room.say(1)[0], depth=messages + 1000))
    servers.ours.db.execute(
        """INSERT INTO events (event_id, room_id, type, sender, processed, outlier, topological_ordering, depth,
                               received_ts, stream_ordering)
           SELECT '$' || gen_random_uuid(), %s, 'm', %s, true, false, 100 + n, 100 + n, 0,
                  -nextval('events_backfill_stream_seq')
           FROM generate_series(1, %s::int) n""",
        [room.id, servers.old.api.admin.id, messages],
    )
    room.age()
    return room


def damage(room):
    return f"""DELETE FROM event_to_state_groups
               WHERE event_id IN (SELECT event_id FROM event_forward_extremities WHERE room_id = '{room.id}')"""


@pytest.mark.guard("purge_in_steps")
def test_a_long_history_goes_in_steps(servers, db):
    room = long_room(servers)
    assert purge(room).rows_removed == 5001
    with no_harm():
        assert db.value("SELECT max(events) FROM prune_purged_rooms") <= 2000
    room.say(1, servers.ours)


@pytest.mark.guard("healthy_before")
def test_a_damaged_room_is_left_alone(servers, db):
    room = long_room(servers, 100)
    db.execute(damage(room))
    run = purge(room)
    with no_harm():
        assert run.rows_removed == 0
    assert run.reason == "damaged_room"


@pytest.mark.guard("healthy_after")
def test_at_the_first_sign_of_harm_it_stops_everywhere(servers, db):
    room, other = long_room(servers), long_room(servers, 100)
    db.execute(f"""CREATE FUNCTION harm() RETURNS trigger LANGUAGE plpgsql
                   AS $$ BEGIN {damage(room)}; RETURN NULL; END $$;
                   CREATE TRIGGER harm AFTER DELETE ON event_search EXECUTE FUNCTION harm()""")
    run = purge(room)
    db.execute("DROP FUNCTION harm CASCADE")
    with no_harm():
        assert run.rows_removed <= 2000
    assert (run.status, run.reason) == ("failed", "room_harmed") and purge(other).rows_removed == 0
    assert db.column("SELECT status FROM prune_purged_rooms") == ["harmed"]
    db.set(exempt_rooms=room.id)
    assert purge(other).rows_removed == 101


@pytest.mark.guard("least_purge_age")
def test_a_mistyped_age_purges_nothing(servers, db):
    room = long_room(servers, 100)
    db.execute(
        "UPDATE events SET received_ts = extract(epoch FROM now() - interval '7h') * 1000 WHERE room_id = %s", [room.id]
    )
    db.set(remote_history_age="6h")
    try:
        with suppress(psycopg.errors.ObjectNotInPrerequisiteState):
            purge(room)
    finally:
        db.set(remote_history_age=None)
    with no_harm():
        assert db.rows("SELECT FROM prune_purged_rooms") == []


def test_remote_joins_work_after_old_extremities(servers, db):
    ours = servers.ours
    room = ours.api.create_room(ours.api.admin)
    db.execute("SET synapse_prune.stream_retention = 0")
    try:
        for node in (servers.old, servers.peer, servers.old):
            ours.api.send(ours.api.admin, room)
            assert db.prune_until_settled("old_extremities").rows_removed > 0
            assert node.join(node.new_user(), room, ours)
    finally:
        db.execute("RESET synapse_prune.stream_retention")


def without_volatile(value):
    if isinstance(value, dict):
        return {
            key: without_volatile(inner)
            for key, inner in value.items()
            if key not in ("age", "pos", "next_batch", "presence")
        }
    return list(map(without_volatile, value)) if isinstance(value, list) else value


def test_old_tokens_get_the_same_answers_without_the_leftovers_also_after_a_rejoin(servers, db):
    room, ours = SharedRoom(servers, servers.peer), servers.ours
    user = ours.new_user()  # the administrator is in rooms that other tests have damaged

    def join():
        ours.insist(lambda: ours.join(user, room.id, servers.old), "a join")
        ours.insist(ours.has_caught_up, "the room's full state")

    join()
    room.set_state("m.room.retention", {"max_lifetime": 10**12})
    (root,) = room.say(1)
    reply = {
        "body": "a",
        "msgtype": "m.text",
        "org.matrix.labels": ["l"],
        "m.relates_to": {"rel_type": "m.thread", "event_id": root},
    }
    room.wait_for(room.old.need(room.old.api.admin, "PUT", f"{room.path}/send/m.room.message/r", reply)["event_id"])
    only_room = quote(f'{{"room": {{"rooms": ["{room.id}"]}}}}')
    token = ours.need(user, "GET", f"{CLIENT}/sync?filter={only_room}")["next_batch"]
    sliding = "/_matrix/client/unstable/org.matrix.simplified_msc3575/sync"
    subscription = {"room_subscriptions": {room.id: {"timeline_limit": 5, "required_state": [["*", "*"]]}}}
    subscription["extensions"] = {"e2ee": {"enabled": True}}
    connections = {name: ours.need(user, "POST", sliding, subscription | {"conn_id": name})["pos"] for name in "abcd"}

    def answers(connection):
        """Each request differs in a way that only Synapse's cache of responses sees."""
        now = ours.need(user, "GET", f"{CLIENT}/sync?filter={only_room}&since={token}&timeout={ord(connection) % 8}")
        path = f"{sliding}?pos={quote(connections[connection])}"
        return without_volatile([now, ours.need(user, "POST", path, subscription | {"conn_id": connection})])

    tables = ["threads", "timeline_gaps", "room_retention", "event_labels"]
    ours.leave(user, room.id)
    ours.need(ours.api.admin, "DELETE", f"{ADMIN}/rooms/{quote(room.id)}")
    db.execute("".join(f"CREATE TEMP TABLE old_{t} AS SELECT * FROM {t} WHERE room_id = '{room.id}';" for t in tables))
    before = answers("a")
    db.prune_until_settled("leftovers")
    assert [
        (db.value(f"SELECT count(*) > 0 FROM old_{t}"), db.rows(f"SELECT FROM {t} WHERE room_id = %s", [room.id]))
        for t in tables
    ] == [(True, [])] * 4
    assert answers("b") == before

    join()
    room.say(2)
    without = answers("c")
    db.execute("".join(f"INSERT INTO {t} SELECT * FROM old_{t} ON CONFLICT DO NOTHING;" for t in tables))
    assert answers("d") == without and room.id in without[0]["rooms"]["join"] and room.id in without[1]["rooms"]
