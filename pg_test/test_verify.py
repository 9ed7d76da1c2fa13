"""prune_baseline() and prune_verify(), and the call that waits."""

import psycopg
import pytest

from pg_test.support import many_groups, templates
from pg_test.support.api import ADMIN
from pg_test.support.changing_room import Shape
from pg_test.support.community import Community
from pg_test.support.homeserver import Homeserver
from pg_test.support.state import assert_clean, pass_grace
from pg_test.support.waiting import wait_until

VERIFY = "SELECT room_id, status FROM prune_verify()"
WAIT = "CALL prune_all(wait => true)"


def differing(db):
    return {room: status for room, status in db.rows(VERIFY) if status != "same"}


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE state_groups_state SET event_id = '$other' WHERE state_group = %s",
        "UPDATE state_groups_state SET state_key = state_key || 'x' WHERE state_group = %s",
        "DELETE FROM state_groups_state WHERE state_group = %s",
        "DELETE FROM state_group_edges WHERE state_group = %s",
        "INSERT INTO state_group_edges VALUES (%s, 2)",
        "UPDATE state_group_edges SET prev_state_group = state_group WHERE state_group = %s",
    ],
    ids=["event", "key", "row", "edge", "second_parent", "cycle"],
)
def test_one_changed_row_is_found(cluster, new_db, damage):
    db = new_db(cluster.template("small groups", lambda db: many_groups.fill(db, 6000, 3), templates.schema(cluster)))
    db.execute("CALL prune_baseline()")
    assert "3,000 state groups in 3 rooms" in db.notices[-1].message
    db.execute(damage, [3010])
    first, *others = db.rows("SELECT * FROM prune_verify()")
    assert (first.room_id, first.status) == (db.value("SELECT room_id FROM state_groups WHERE id = 3010"), "changed")
    assert "group 3010" in first.detail and [row.status for row in others] == ["same", "same"]


@pytest.mark.parametrize("shape", [Shape(10, 10_500, 100), Shape(51_000, 4, 2)], ids=["many_groups", "large_state"])
def test_a_room_that_is_read_in_parts(db, shape):
    shape.fill(db)
    db.execute("CALL prune_baseline()")
    db.prune_until_settled("compress")
    assert differing(db) == {}
    db.execute("""UPDATE state_groups_state SET event_id = '$other'
                  WHERE ctid = (SELECT ctid FROM state_groups_state
                                ORDER BY state_group DESC, state_key DESC LIMIT 1)""")
    assert list(differing(db).values()) == ["changed"]


def test_no_room_is_changed_by_every_task_a_purge_and_new_traffic(fixture_db):
    db = fixture_db
    with Homeserver(db) as homeserver:
        api, community = homeserver.api, Community(homeserver.api, users=4, rooms=1)
        cut, deleted = db.column("SELECT room_id FROM events GROUP BY 1 ORDER BY count(*) DESC LIMIT 2")
        with community.chatting():
            db.execute("CALL prune_baseline()")
            db.execute("CALL prune_all()")
            pass_grace(db, later_event=False)
            api.send(api.admin, api.create_room(api.admin))
            db.execute("SELECT pg_stat_reset()")
            wait_until(lambda: db.prune("state_groups").rows_removed, "garbage to go")
            db.execute("CALL prune_all()")
            assert differing(db) == {}
        timeline = api.timeline(cut)
        api.purge_history(cut, timeline[len(timeline) // 2])
        api.need(api.admin, "DELETE", f"{ADMIN}/rooms/{deleted}")
        db.execute("CALL prune_all()")
        assert differing(db) == {cut: "purged", deleted: "purged"}
    assert db.value("SELECT total_rows_removed FROM prune_status WHERE task = 'compress'") > 0


def test_two_databases(cluster, split_db):
    db = split_db(templates.fixture(cluster))
    db.execute("CALL prune_baseline()")
    db.execute("CALL prune_all('compress')")
    assert {status for _, status in db.rows(VERIFY)} == {"same"}


def test_a_baseline_that_is_missing_or_unfinished_proves_nothing(fixture_db):
    db = fixture_db
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="no baseline"):
        db.rows(VERIFY)
    with pytest.raises(psycopg.errors.InvalidTransactionTermination), db.session.transaction():
        db.execute("CALL prune_baseline()")
    with db.connect(autocommit=False) as migration:
        migration.execute("LOCK state_groups_state")
        with pytest.raises(psycopg.errors.LockNotAvailable):
            db.execute("CALL prune_baseline()")
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match="not finished"):
        db.rows(VERIFY)


def start_waiting(db):
    run = db.background(WAIT)
    wait_until(lambda: run.done or any("Waiting" in notice.message for notice in db.notices), "the call to wait")
    return run


def test_one_call_sits_out_the_grace_and_finishes(fixture_db):
    db = fixture_db
    before = db.oracle()
    db.set(state_grace="5s")
    db.notices.clear()
    run = start_waiting(db)
    assert "waits 5s" in db.notices[0].message and "must store an event" in db.notices[0].message
    pass_grace(db)
    run.result()
    assert db.oracle().clean and "state_groups waits" not in db.notices[-1].message
    assert_clean(db, before)


def test_it_holds_nothing_meanwhile_and_can_be_cancelled(fixture_db):
    db = fixture_db
    run = start_waiting(db)
    held = """SELECT backend_xmin, backend_xid,
                     (SELECT count(*) FROM pg_locks l WHERE l.pid = a.pid AND locktype <> 'virtualxid')
              FROM pg_stat_activity a WHERE pid = %s AND wait_event = 'Extension'"""
    assert wait_until(lambda: db.rows(held, [run.pid])) == [(None, None, 0)]
    assert db.prune("state_groups").status == "waiting" and "marked" in db.prune("state_groups").detail
    db.execute("SELECT pg_cancel_backend(%s)", [run.pid])
    with pytest.raises(psycopg.errors.QueryCanceled):
        run.result()
    pass_grace(db)
    db.execute(WAIT)
    assert db.oracle().clean


def test_it_does_not_wait_beyond_its_budget_or_for_an_event_that_never_comes(fixture_db):
    db = fixture_db
    db.execute("CALL prune_all(wait => true, budget => '30min')")
    assert any("Not waiting" in notice.message for notice in db.notices)
    pass_grace(db, later_event=False)
    db.execute(WAIT)
    assert db.value("SELECT reason FROM prune_status WHERE task = 'state_groups'") == "no_new_event"
