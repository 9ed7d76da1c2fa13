"""On a database that is merely untidy, the plan, the reports and the doctor leave nothing out and make nothing up."""

import subprocess

import pytest

from pg_test.support import bloat, templates
from pg_test.support.bloat import STATE
from pg_test.support.database import OWNER
from pg_test.support.state import TASK
from pg_test.support.waiting import wait_until

BLOAT_EVENT_JSON = """
    ALTER TABLE event_json SET (autovacuum_enabled = off);
    INSERT INTO event_json SELECT n, '!a:x', '{}', repeat(md5(n::text), 12) FROM generate_series(1, 10000) n;
    DELETE FROM event_json WHERE room_id = '!a:x' AND hashtext(event_id) % 4 <> 0"""


def plan(db):
    """The notes, each on one line."""
    return {row.step: row.note.replace("\n", " ") for row in db.rows("SELECT * FROM prune_plan('1min')")}


def report(db):
    return {line.relation: line for line in db.rows("SELECT * FROM prune_report('1min')")}


def problems(db):
    """Without those that come of having neither the worker nor Synapse running."""
    return db.rows("SELECT * FROM prune_check() WHERE severity <> 'ok' AND name NOT IN ('worker', 'synapse_cleanup')")


def said(db):
    return " ".join(notice.message for notice in db.notices)


def test_a_standby_answers_as_the_primary_does(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database(templates.fixture(cluster))
    copy = cluster.standby().database(db.name)
    rooms = "SELECT room_id, events, prunable_rows, no_local_users FROM prune_rooms(budget => '1min') ORDER BY 1"
    assert copy.rows(rooms) == db.rows(rooms)
    assert plan(copy).keys() == plan(db).keys()
    lines = report(copy)
    assert lines.keys() == report(db).keys()
    assert "unlogged" in lines["worker_read_write_locks"].detail
    assert lines[STATE].prunable_rows > 0
    assert problems(copy) == []
    assert copy.notices == []


@pytest.mark.parametrize("relation", ["user_ips_last_seen", "room_stats_state", "state_groups_state"])
def test_a_damaged_page_costs_only_its_table(new_cluster, relation):
    cluster = new_cluster(autovacuum=False)
    db = cluster.create_database(templates.fixture(cluster))
    db.execute(BLOAT_EVENT_JSON)
    table, path = relation.removesuffix("_last_seen"), db.value("SELECT pg_relation_filepath(%s)", [relation])
    cluster.stop()
    with (cluster.data / path).open("r+b") as file:
        file.write(b"z" * 8192)
    cluster.start()

    notes, lines = plan(db), report(db)
    assert notes["not measured"].startswith(f"Left out {table}: invalid page")
    assert table not in notes["dead space"]
    assert "without what has no figure" in notes["total"]
    assert "invalid page" in lines[table].detail
    assert lines[table].total_bytes > 0
    assert lines[table].dead_bytes is None
    assert lines["event_json"].dead_bytes > 2_000_000
    assert db.value("SELECT count(*) FROM prune_rooms() WHERE events > 0") == 9
    assert f"Left out {table}: invalid page" in said(db)
    assert len(problems(db)) <= 1


def test_a_locked_table_is_named_and_not_waited_for(fixture_db):
    db = fixture_db
    with db.connect(autocommit=False) as holder:
        holder.execute("LOCK event_to_state_groups, user_ips")
        lines, notes = report(db), plan(db)
        assert db.rows("SELECT FROM prune_rooms(budget => '0')")
        found = problems(db)
    assert lines["user_ips"].detail == "Not looked into: another transaction has locked it."
    assert lines["event_json"].live_rows > 0
    assert notes["not measured"] == "Left out event_to_state_groups, user_ips: another transaction has locked it."
    assert [row.severity for row in found] == ["warning"]
    assert "holds or awaits a lock" in found[0].detail


def test_one_cause_is_given_once(fixture_db):
    db = fixture_db
    db.execute("ALTER TABLE state_groups_state ENABLE ROW LEVEL SECURITY")
    assert " ".join(plan(db).values()).count("Row-level security") == 1
    assert report(db)[STATE].detail.count("Row-level security") == 1
    db.execute("ALTER TABLE state_groups_state DISABLE ROW LEVEL SECURITY; DROP INDEX state_group_edges_prev_idx")
    assert sum("no valid index" in row.detail for row in problems(db)) == 1
    with db.connect() as without_library:
        without_library.execute(f"ALTER DATABASE {db.name} SET synapse_prune.quarantine = 14")
    assert " ".join(plan(db).values()).count("would mean seconds") == 1


def test_everything_works_when_the_extensions_creator_is_no_longer_a_superuser(cluster, new_db):
    db = new_db(templates.fixture(cluster), extension=False)
    role = f"creator_of_{db.name}"
    db.execute(f"CREATE ROLE {role} SUPERUSER")
    db.execute(f"SET ROLE {role}; CREATE EXTENSION synapse_prune; RESET ROLE; ALTER ROLE {role} NOSUPERUSER")
    db.execute(BLOAT_EVENT_JSON)
    db.notices.clear()
    assert {TASK, "dead space", "pg_wal"} < plan(db).keys()
    assert problems(db) == []
    assert 'part_up{database="' in (metrics := db.value("SELECT prune_metrics()"))
    assert not [line for line in metrics.splitlines() if "part_up{" in line and line.endswith(" 0")]
    db.execute("CALL prune_all(offline => true)")
    assert db.oracle().clean
    assert [notice for notice in db.notices if notice.severity == "WARNING"] == []


def test_a_table_that_we_may_not_touch_is_listed_with_the_reason(db):
    db.execute(f"{BLOAT_EVENT_JSON}; ALTER TABLE event_json OWNER TO postgres; GRANT ALL ON event_json TO {OWNER}")
    db.execute("""CREATE TABLE notes AS SELECT 1; CREATE MATERIALIZED VIEW summary AS SELECT 1; CREATE SCHEMA old;
                  CREATE TABLE old.copy AS TABLE event_json; CREATE TABLE old.small ()""")
    size, lines, why = bloat.size(db, "event_json"), report(db), "event_json belongs to postgres"
    assert why in lines["event_json"].detail
    assert lines["event_json"].dead_bytes > size / 2
    assert lines["notes"].detail == "It belongs to postgres, and is left alone."
    assert "no plain table" in lines["summary"].detail
    assert "not in Synapse's schema" in lines["old.copy"].detail
    assert "old.small" not in lines
    assert why in plan(db)["dead space"]
    assert [row.name for row in problems(db)] == ["table_owners"]
    db.execute("CALL prune_all()")
    assert why in said(db)
    assert "Nothing is left" not in said(db)
    assert "No table or index would shrink" not in said(db)
    assert bloat.size(db, "event_json") == size


def test_the_plan_promises_no_rows_space_where_they_cannot_be_moved(workload_db):
    db, table = workload_db(groups=0, cache_rows=20_000), "cache_invalidation_stream_by_instance"
    promised = "SELECT bytes FROM prune_plan('1min') WHERE step = 'old stream rows'"
    indexes = db.value("SELECT pg_indexes_size(%s)", [table])
    assert db.value(promised) > 2 * indexes
    db.execute(f"ALTER TABLE {table} SET (vacuum_truncate = off)")
    assert 0 < db.value(promised) <= indexes


def test_only_a_room_that_synapse_knows_is_offered_for_deletion(cluster, new_db):
    db = new_db(templates.federated(cluster))
    db.execute(f"INSERT INTO {STATE} VALUES (-1, '!purged:example.org', 'm.room.create', '', '$e')")
    rooms = dict(db.rows("SELECT room_id, no_local_users FROM prune_rooms(budget => '0')"))
    assert rooms.pop("!purged:example.org") is None
    assert rooms.keys() == set(db.column("SELECT room_id FROM rooms"))
    assert set(rooms.values()) == {True, False}


def test_a_setting_that_holds_vacuum_back_is_named_and_no_transaction_is_blamed(new_cluster, installation):
    if installation.major >= 16:
        pytest.skip("vacuum_defer_cleanup_age is gone")
    cluster = new_cluster(vacuum_defer_cleanup_age=100)
    db = cluster.create_database(templates.schema(cluster))
    db.execute(BLOAT_EVENT_JSON)
    with db.connect() as reader:
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        status, detail = bloat.reclaim(db)
    assert status == "waiting"
    assert "vacuum_defer_cleanup_age" in detail
    assert "snapshot" not in detail
    assert [row.name for row in problems(db)] == ["vacuum_horizon"]


def test_a_backup_in_the_way_is_named_once_and_nobody_is_told_to_end_it(db):
    tables = {"event_json": "n, '!a:x', '{}', {0}", "stream_ordering_to_exterm": "n, '!a:x', {0}"}
    for table, values in tables.items():
        values = values.replace("{0}", "repeat(md5(n::text), 12)")
        db.execute(f"INSERT INTO {table} SELECT {values} FROM generate_series(1, 5000) n")
    with subprocess.Popen([db.cluster.bin("pg_dump"), "-d", db.dsn], stdout=subprocess.PIPE) as dump:
        copying = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pg_dump' AND query ~ '^COPY'"
        assert dump.stdout
        while b"COPY public.event_json" not in dump.stdout.readline():
            pass
        wait_until(lambda: db.value(copying), "pg_dump to stand still")
        db.execute("DELETE FROM event_json; DELETE FROM stream_ordering_to_exterm")
        status, detail = bloat.reclaim(db)
        dump.communicate()
    assert status == "waiting"
    assert detail.count("old snapshot") == detail.count("pg_dump") == 1
    assert "pg_terminate_backend" not in detail
