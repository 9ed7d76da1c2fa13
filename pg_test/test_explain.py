"""prune_explain(), and the growth behind it."""

import os
import re
import subprocess

import pytest

from pg_test.support import runaway, templates
from pg_test.support.api import CLIENT, SECRET
from pg_test.support.growth import record_days
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

MB = 1 << 20
EXPLAIN = "SELECT * FROM prune_explain()"
SIZE = "SELECT pg_database_size(current_database())"


def largest_room(db):
    return db.value("SELECT room_id FROM events GROUP BY 1 ORDER BY count(*) DESC LIMIT 1")


def finding(db, name):
    return db.row("SELECT severity, detail FROM prune_check() WHERE name = %s", [name])


def owner_row(db, table, kind, subject):
    """The table and its owner are among the first three rows."""
    rows = db.rows(EXPLAIN)
    first = {(row.kind, row.subject): row for row in rows[:3]}
    assert {("table", table), (kind, subject)} <= set(first), rows
    return first[kind, subject]


def paste(homeserver, advice):
    """Runs the command at its end in a shell, against this Synapse's socket."""
    command = advice[advice.index("curl ") :].replace("curl", f"curl -sf --unix-socket {homeserver.api.path}", 1)
    env = {"PATH": os.environ["PATH"], "TOKEN": homeserver.api.admin.token}
    subprocess.run(["bash", "-Hc", command], env=env, check=True, cwd=homeserver.directory)


def test_the_tables_add_up_to_the_database_on_one_screen(cluster, new_db):
    db = new_db(templates.federated(cluster))
    db.execute("VACUUM")
    with db.session.transaction():
        rows = db.rows(EXPLAIN)
        assert db.value("SELECT pg_current_xact_id_if_assigned()") is None
    assert sum(row.bytes for row in rows if row.kind == "table") == pytest.approx(db.value(SIZE), rel=0.01)
    assert [row.bytes for row in rows] == sorted((row.bytes for row in rows), reverse=True) and len(rows) <= 12
    by_subject = {row.subject: row for row in rows}
    assert (
        "Only a purge" in by_subject["event_json"].advice
        and "by the task compress" in by_subject["state_groups_state"].advice
    )
    assert all(row.advice and row.bytes_per_day is None for row in rows) and "too early" in db.notices[-1].message


def test_each_runaway_table_is_named_with_its_owner_and_the_advice_works(fixture_db):
    db = fixture_db

    def count(table, where="true"):
        return db.value(f"SELECT count(*) FROM {table} WHERE {where}")

    def advice_on(table, kind, subject):
        return owner_row(db, table, kind, subject).advice

    with Homeserver(db) as homeserver:
        api, device = homeserver.api, "a $(touch hacked) '\"/../!x"
        bot = api.register("bot")
        login = {"type": "m.login.password", "user": bot.id, "password": SECRET, "device_id": device}
        api.need(None, "POST", f"{CLIENT}/login", login)
        runaway.inbox(db, bot.id, device)
        api.call(bot, "PUT", f"{CLIENT}/sendToDevice/m/1", {"messages": {bot.id: {device: {}}}})
        paste(homeserver, advice_on("device_inbox", "device", f"{bot.id} {device}"))
        wait_until(lambda: count("device_inbox", f"user_id = '{bot.id}'") == 0, "Synapse to empty the inbox")
        assert not (homeserver.directory / "hacked").exists()
        db.execute("VACUUM FULL device_inbox")

        runaway.device_changes(db, bot.id)
        paste(homeserver, advice_on("device_lists_changes_in_room", "user", bot.id))
        assert api.call(None, "POST", f"{CLIENT}/login", login, expect=401)["errcode"] == "M_USER_LOCKED"
        db.execute("TRUNCATE device_lists_changes_in_room")

        for plant, table in [
            (runaway.outbox, "device_federation_outbox"),
            (runaway.pokes, "device_lists_outbound_pokes"),
        ]:
            plant(db, server := f"{plant.__name__}.example.org")
            advice = advice_on(table, "server", server)
            db.execute(re.search("DELETE FROM.*?;", advice)[0])
            paste(homeserver, advice)
            assert count(table) == count("destinations", f"destination = '{server}' AND retry_interval > 0") == 0
            db.execute(f"VACUUM FULL {table}")

        room = api.create_room(api.admin)
        runaway.extremities(db, room)
        paste(homeserver, advice_on("stream_ordering_to_exterm", "room", room))
        assert count("event_forward_extremities", f"room_id = '{room}'") == 1 and api.send(api.admin, room)
        db.execute("TRUNCATE stream_ordering_to_exterm")

        runaway.private_room(db, room := api.create_room(api.admin, preset="private_chat"))
        paste(homeserver, advice_on("users_who_share_private_rooms", "room", room))
        wait_until(lambda: count("users_who_share_private_rooms", f"room_id = '{room}'") == 0, "the room to go")
        assert api.errors == []


def test_a_room_with_many_extremities_is_named_even_when_it_is_small(fixture_db):
    db = fixture_db
    room = db.value(
        "SELECT room_id FROM event_forward_extremities JOIN events USING (room_id) GROUP BY 1 ORDER BY count(*) LIMIT 1"
    )
    runaway.extremities(db, room, heads=150, sets=1)
    assert "forward extremities" in db.value("SELECT advice FROM prune_explain() WHERE subject = %s", [room])


def test_a_locked_table_is_named_and_the_rest_explained(fixture_db):
    db = fixture_db
    with db.connect(autocommit=False) as migration:
        migration.execute("LOCK event_json, event_forward_extremities")
        assert "events" in db.column("SELECT subject FROM prune_explain()")
    assert "event_json" in db.notices[-1].message


def test_the_plan_the_closing_line_and_the_doctor_point_to_it_when_much_stays(fixture_db):
    db, total = fixture_db, "SELECT note FROM prune_plan() WHERE step = 'total'"
    assert "prune_explain" not in db.value(total) and finding(db, "large_tables").severity == "ok"
    runaway.inbox(db, *db.row("SELECT user_id, device_id FROM devices LIMIT 1"), rows=50_000)
    db.execute("CALL prune_all()")
    assert "prune_explain()" in db.notices[-1].message and "prune_explain()" in db.value(total)
    severity, detail = finding(db, "large_tables")
    assert severity == "warning" and "device_inbox" in detail


def test_sizes_are_recorded_once_a_day_and_kept_for_a_bounded_time(fixture_db):
    db = fixture_db
    db.execute(
        """INSERT INTO synapse_prune.sizes
           SELECT current_date - age, 'table', 't', 1, 0 FROM unnest('{390, 410}'::int[]) age"""
    )
    db.execute("SELECT prune_now()")
    assert db.value("SELECT count(*) FROM prune_growth") == 2
    size = db.value(SIZE)
    db.execute("CALL prune_all()")
    recorded = db.rows("SELECT * FROM prune_growth")
    today = {(row.kind, row.subject): row.bytes for row in recorded[:-1]}
    assert len({row.day for row in recorded}) == 2 and len(recorded) <= 33
    assert today["database", db.name] == pytest.approx(size, rel=0.05) and today["free space", "data"] > 0
    assert today["table", "event_json"] > today["room", largest_room(db)] / 3 > 0
    db.execute("CALL prune_all()")
    assert db.rows("SELECT * FROM prune_growth") == recorded


def test_the_worker_records_them(new_cluster):
    cluster = new_cluster(preload=True, prune_tasks="positions")
    db = cluster.create_database(templates.schema(cluster))
    wait_until(lambda: db.value("SELECT count(*) FROM prune_growth WHERE kind = 'database'"), "the first record")


def test_the_trend_gives_the_day_on_which_the_disk_is_full_in_spite_of_our_shrinking(fixture_db):
    db = fixture_db
    db.execute("CALL prune_all('positions')")
    free = db.value("SELECT bytes FROM prune_growth WHERE kind = 'free space'")
    record_days(db, days=5, database_bytes_per_day=free // 10, event_json=100_000)
    # On each of those days we gave back twice as much as was added.
    db.execute(
        """UPDATE synapse_prune.sizes SET given_back = (5 - ago) * %(shrunk)s,
               bytes = bytes + ago * %(shrunk)s * CASE kind WHEN 'database' THEN 1 WHEN 'free space' THEN -1 ELSE 0 END
           FROM (SELECT DISTINCT day AS of_day, (max(day) OVER () - day)::bigint AS ago FROM synapse_prune.sizes) days
           WHERE day = of_day""",
        {"shrunk": free // 5},
    )
    db.execute("UPDATE synapse_prune.last_runs SET total_bytes_given_back = %s", [free // 5 * 5])
    assert db.value("SELECT bytes_per_day FROM prune_explain() WHERE subject = 'event_json'") == 100_000
    severity, detail = finding(db, "growth")
    assert severity == "warning" and detail in db.notices[-1].message
    day = re.search(r"full on (\S+)\.", detail)[1]
    assert 8 <= db.value("SELECT %s::date - current_date", [day]) <= 12
    assert f"In the last week, {db.value('SELECT pg_size_pretty(%s::bigint)', [free // 5 * 5])}" in detail


def test_other_files_can_fill_the_disk_and_one_jump_is_no_trend(fixture_db):
    db = fixture_db
    db.execute("CALL prune_all('positions')")
    record_days(db, days=4)
    earlier = (
        "UPDATE synapse_prune.sizes SET bytes = {} WHERE kind = 'free space' AND day < (now() AT TIME ZONE 'UTC')::date"
    )
    db.execute(earlier.format("bytes * 2"))
    assert finding(db, "growth").severity == "ok"
    db.execute(earlier.format("bytes * (current_date - day + 1)"))
    assert finding(db, "growth").severity == "warning"
