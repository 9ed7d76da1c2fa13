"""The task remote_history on the federating fixture. Beside servers that federate, see test_federating.py."""

from contextlib import suppress

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.bloat import begin
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import NEWEST, OLDEST, Homeserver
from pg_test.support.scheduler import hurried
from pg_test.support.storage import Storage
from pg_test.support.waiting import wait_until

TASK = "remote_history"
CALL = f"CALL prune_all('{TASK}')"
CONFIG = templates.FEDERATED_CONFIG | {"federation_domain_whitelist": []}
LOCAL_EVENTS = f"SELECT count(*) FROM events WHERE sender LIKE '%:{CONFIG['server_name']}'"
LAST_RUN = f"SELECT * FROM prune_history WHERE task = '{TASK}' LIMIT 1"


@pytest.fixture
def aged(cluster, new_db):
    def make(version=NEWEST):
        db = new_db(templates.federated(cluster, version))
        db.execute("UPDATE events SET received_ts = received_ts - 200 * 86400000::bigint")
        return db

    return make


def purge(db, version=NEWEST):
    with Homeserver(db, version, config=CONFIG) as homeserver, hurried(homeserver.api), suppress(psycopg.DatabaseError):
        db.execute(CALL)
    return db.row(LAST_RUN)


def priced(db):
    return dict(db.rows("SELECT room_id, remote_history_bytes FROM prune_rooms() WHERE remote_history_bytes > 0"))


def test_it_is_priced_while_it_is_off_and_obeys_the_settings(aged):
    db = aged()
    note = " ".join(db.value("SELECT note FROM prune_plan() WHERE step = %s", [TASK]).split())
    assert "Off." in note and "in 3 rooms" in note and "No undo" in note
    room = db.row("SELECT * FROM prune_rooms(1)")
    joined = db.column(
        "SELECT state_key FROM current_state_events WHERE room_id = %s AND membership = 'join'", [room.room_id]
    )
    assert (room.members, room.servers) == (len(joined), 3) and 0 < room.remote_history_bytes < room.total_bytes
    first = db.value("SELECT min(origin_server_ts) FROM events WHERE room_id = %s AND NOT outlier", [room.room_id])
    assert room.oldest_event.timestamp() * 1000 == pytest.approx(first, abs=1)

    db.set(exempt_rooms=room.room_id)
    assert len(priced(db)) == 2 and "exempt_rooms" in db.prune(TASK, dry_run=True, room=room.room_id).detail
    db.execute("INSERT INTO partial_state_rooms (room_id) VALUES (%s)", [min(priced(db))])
    assert len(priced(db)) == 1
    db.execute("UPDATE destinations SET failure_ts = 1 WHERE destination = (SELECT min(destination) FROM destinations)")
    assert priced(db) == {}


def test_nothing_is_requested_by_default_or_in_a_transaction_or_beside_a_backup(aged):
    db = aged()
    db.execute("CALL prune_all()")
    assert db.prune_until_settled(TASK).status == "waiting" and db.row(LAST_RUN).reason == "purge_in_transaction"
    begin(db, "LOCK scheduled_tasks IN ACCESS SHARE MODE")
    db.execute(CALL)
    assert db.row(LAST_RUN).reason == "scheduler_locked" and db.rows("SELECT FROM prune_purged_rooms") == []


def test_a_lock_that_is_met_after_each_fresh_start_ends_the_run(aged):
    db = aged()
    begin(db, "LOCK redactions")
    db.execute(CALL)
    assert db.row(LAST_RUN).reason == "table_locked"


def test_prune_now_leaves_the_locks_of_a_cancelled_call_to_expire(aged):
    db, locks = aged(), "SELECT count(*) FROM worker_read_write_locks WHERE instance_name = 'synapse_prune'"
    run = db.background(CALL)
    look = "SELECT id FROM scheduled_tasks WHERE status = ANY('{active}') ORDER BY timestamp LIMIT 5"
    wait_until(lambda: db.rows(look) or db.value(locks), "the request")
    db.execute("SELECT pg_cancel_backend(%s)", [run.pid])
    with pytest.raises(psycopg.errors.QueryCanceled):
        run.result()
    db.prune(TASK)
    assert db.value(f"{locks} AND last_renewed_ts < extract(epoch FROM now() - interval '100 s') * 1000") == 2


def test_state_ends_smaller_after_synapses_deleter(aged):
    db = aged()
    db.execute("CALL prune_all(offline => true)")
    db.execute("CALL prune_baseline()")
    local, rows, forecast = db.value(LOCAL_EVENTS), db.oracle().state_rows, db.prune(TASK, dry_run=True)
    assert (purge(db).status, db.value(LOCAL_EVENTS)) == ("done", local)
    assert db.row(LAST_RUN).rows_removed == forecast.rows_removed > 100
    db.execute("CALL prune_all('compress')")
    marks = "SELECT FROM state_groups_pending_deletion"
    assert db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = 1").rowcount > 0
    with Storage(db, config=CONFIG) as synapse:
        synapse.do("run_deleter")
    assert db.rows(marks) == []
    as_snapshots = db.oracle().state_rows
    db.execute("CALL prune_all(offline => true)")
    after = db.oracle().state_rows
    assert after < rows and after <= as_snapshots  # which snapshots the deleter makes differs with each fixture
    assert {status for (status,) in db.rows("SELECT status FROM prune_verify()")} == {"purged", "same"}


@pytest.mark.guard("spares_local_events")
def test_an_old_synapse_would_delete_local_messages(aged):
    db = aged(OLDEST)
    local = db.value(LOCAL_EVENTS)
    run = purge(db, OLDEST)
    if run.status != "refused":  # as after a rollback, which the database does not show
        assert run.reason == "room_harmed" and db.column("SELECT status FROM prune_purged_rooms") == ["harmed"]
    with no_harm():
        assert db.value(LOCAL_EVENTS) == local
    assert run.reason == "purge_takes_local_events"
