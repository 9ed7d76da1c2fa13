"""The task leftovers. What clients see of it is in test_federating.py."""

import pytest

from pg_test.support import runaway, templates
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import NEWEST, OLDEST
from pg_test.support.runaway import NOW_MS
from pg_test.support.state import checksums

TASK = "leftovers"
TABLES = ["threads", "timeline_gaps", "room_retention", "event_labels", "device_inbox", "open_id_tokens"]
GONE = "!gone:example.org"


def add_rows(db, room, event, user, device, valid_until):
    params = {"room": room, "event": event, "user": user, "device": device}
    for statement in (
        "INSERT INTO threads VALUES (%(room)s, %(event)s, %(event)s, 1, 1)",
        "INSERT INTO room_retention VALUES (%(room)s, %(event)s, 1, 2)",
        "INSERT INTO timeline_gaps VALUES (%(room)s, 'master', 1)",
        """INSERT INTO event_labels VALUES (%(event)s, 'label', %(room)s, coalesce(
               (SELECT topological_ordering FROM events WHERE event_id = %(event)s), 1))""",
        "INSERT INTO device_inbox VALUES (%(user)s, %(device)s, nextval('device_inbox_sequence'), '{}')",
        f"INSERT INTO open_id_tokens VALUES (%(event)s, {NOW_MS} + {valid_until}, %(user)s)",
    ):
        db.execute(statement, params)


def add_leftovers(db):
    add_rows(db, GONE, "$gone", db.value("SELECT min(user_id) FROM devices"), "GONE", -25 * 3600_000)


def add_rows_in_use(db):
    room, event = db.row("SELECT room_id, event_id FROM events ORDER BY stream_ordering DESC LIMIT 1")
    add_rows(db, room, event, *db.row("SELECT user_id, device_id FROM devices LIMIT 1"), -23 * 3600_000)
    return room, event


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_only_what_has_lost_its_room_event_or_device_goes(cluster, new_db, version):
    db, untouched = (new_db(templates.federated(cluster, version)) for _ in range(2))
    add_leftovers(db)
    add_rows_in_use(db)
    add_rows_in_use(untouched)
    assert db.prune(TASK, dry_run=True).rows_removed == len(TABLES)
    assert dict(db.rows("SELECT relation, prunable_rows FROM prune_report() WHERE task = %s", [TASK])) == dict.fromkeys(
        TABLES, 1
    )
    outcome = db.prune_until_settled(TASK)
    assert (outcome.status, outcome.rows_removed) == ("done", len(TABLES))
    assert checksums(db, *TABLES[:4]) == checksums(untouched, *TABLES[:4])
    assert db.rows("SELECT FROM device_inbox WHERE device_id = 'GONE' UNION ALL SELECT FROM open_id_tokens") == [()]


def test_a_deleted_devices_inbox_comes_back_as_planned_but_for_its_newest_row(fixture_db):
    db = fixture_db
    runaway.inbox(db, "@gone:example.org", "GONE")
    size = "SELECT pg_total_relation_size('device_inbox')"
    before, planned = db.value(size), db.value("SELECT bytes FROM prune_plan() WHERE step = %s", [TASK])
    db.execute("CALL prune_all()")
    assert planned == pytest.approx(before - db.value(size), rel=0.2)
    assert db.column("SELECT stream_id FROM device_inbox WHERE device_id = 'GONE'") == db.column(
        "SELECT last_value FROM device_inbox_sequence"
    )


@pytest.mark.guard("stream_holds")
def test_a_hold_keeps_the_inbox(fixture_db):
    db = fixture_db
    runaway.inbox(db, "@gone:example.org", "GONE", rows=10)
    position = db.value("SELECT last_value - 4 FROM device_inbox_sequence")
    db.execute("SELECT prune_hold('reader', 'to_device', %s)", [position])
    outcome = db.prune_until_settled(TASK)
    with no_harm():
        assert db.value("SELECT count(*) FROM device_inbox WHERE stream_id > %s", [position]) == 4
    assert outcome.rows_removed == 6


def test_a_device_that_synapse_is_clearing_is_left_to_it(fixture_db):
    db = fixture_db
    runaway.inbox(db, "@gone:example.org", "GONE", rows=10)
    db.execute("INSERT INTO scheduled_tasks VALUES ('t', 'delete_device_messages', 'active', 0, 'GONE')")
    assert db.prune_until_settled(TASK).rows_removed == 0


def hide_from_index(db, table, key, change):
    """Changes a row while the table's index on `key` is not kept up."""
    index = """(SELECT indexrelid FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                WHERE indrelid = %s::regclass AND attname = %s)"""
    db.execute(f"UPDATE pg_index SET indisready = false WHERE indexrelid IN {index}", [table, key])
    db.execute(change)
    db.execute(f"UPDATE pg_index SET indisready = true WHERE indexrelid IN {index}", [table, key])


@pytest.mark.guard("leftover_parents")
@pytest.mark.parametrize(
    ("parent", "key", "row", "table"),
    [
        ("rooms", "room_id", f"(room_id) VALUES ('{GONE}')", "threads"),
        ("devices", "user_id", "(user_id, device_id) SELECT min(user_id), 'GONE' FROM devices", "device_inbox"),
        (
            "events",
            "event_id",
            "(event_id, room_id, topological_ordering, type, processed, outlier) "
            f"VALUES ('$gone', '{GONE}', 1, 'm', true, false)",
            "event_labels",
        ),
    ],
    ids=["room", "device", "event"],
)
def test_a_damaged_index_loses_nothing_and_costs_only_its_tables(fixture_db, parent, key, row, table):
    db = fixture_db
    add_leftovers(db)
    add_rows_in_use(db)
    hide_from_index(db, parent, key, f"INSERT INTO {parent} {row}")
    before = checksums(db, table)
    outcome = db.prune_until_settled(TASK)
    with no_harm():
        assert checksums(db, table) == before
    assert "in open_id_tokens" in outcome.detail
    assert parent == "events" or (
        outcome.status == "failed" and f"REINDEX TABLE CONCURRENTLY public.{parent}" in outcome.detail
    )


@pytest.mark.guard("leftover_parents")
def test_a_room_that_is_joined_again_meanwhile_keeps_its_rows(fixture_db):
    db = fixture_db
    add_leftovers(db)
    with db.paused("leftovers_deleted"):
        run = db.background("SELECT status FROM prune_now('leftovers')")
        db.wait_until_paused()
        db.execute("INSERT INTO rooms (room_id) VALUES (%s)", [GONE])
    status = run.result()
    with no_harm():
        assert db.column("SELECT room_id FROM threads WHERE room_id = %s", [GONE]) == [GONE]
    assert status == [("waiting",)]


def test_with_nothing_to_remove_nothing_is_written(fixture_db):
    db = fixture_db
    add_rows_in_use(db)
    db.prune_until_settled(TASK)
    assert db.rows("SELECT FROM synapse_prune.stream_bookmarks") == []
