"""prune_report() and prune_rooms(), against exact counts."""

import psycopg
import pytest

from pg_test.support import bloat
from pg_test.support.bloat import STATE
from pg_test.support.database import OWNER

CACHE = "cache_invalidation_stream_by_instance"


def report(db):
    return {line.relation: line for line in db.rows("SELECT * FROM prune_report('1min')")}


def test_dead_space_is_what_a_rewrite_gives_back(cluster, new_db):
    db = new_db(bloat.bloated(cluster))
    db.execute("INSERT INTO event_json SELECT n, '!room', '{}', repeat('x', 900) FROM generate_series(1, 3000) n")
    db.execute("DELETE FROM event_json WHERE event_id::int > 1000")
    lines = report(db)
    assert list(lines)[:2] == [STATE, "event_json"]
    assert "prune_all()" in lines[STATE].detail and "prune_all()" in lines["event_json"].detail
    for table in [STATE, "event_json"]:
        line, sizes = lines[table], f"SELECT pg_table_size('{table}'), pg_indexes_size('{table}')"
        # A visibility map may have been added since.
        assert (line.table_bytes, line.index_bytes) == pytest.approx(tuple(db.row(sizes)), abs=8192)
        assert line.live_rows == pytest.approx(db.value(f"SELECT count(*) FROM {table}"), rel=0.05)
        db.execute(f"VACUUM FULL {table}")
        assert line.dead_bytes == pytest.approx(line.total_bytes - sum(db.row(sizes)), rel=0.1)
    assert report(db)[STATE].dead_bytes < lines[STATE].dead_bytes / 50


def test_what_each_task_could_free(workload_db):
    db = workload_db(groups=2000, cache_rows=20_000)
    lines = report(db)
    for task in ["state_groups", "cache_invalidation"]:
        promised = sum(line.prunable_rows for line in lines.values() if line.task == task)
        assert promised == pytest.approx(db.prune(task, dry_run=True).rows_removed, abs=2) and promised > 0
    assert lines[CACHE].prunable_bytes > 0.9 * (lines[CACHE].total_bytes - lines[CACHE].dead_bytes)
    assert lines["events"].task is lines["events"].prunable_bytes is None


def test_rooms_have_their_names_sizes_and_garbage(fixture_db):
    db = fixture_db
    left = db.value("SELECT min(room_id) FROM local_current_membership WHERE membership = 'join'")
    db.execute("UPDATE local_current_membership SET membership = 'leave' WHERE room_id = %s", [left])
    db.execute("UPDATE room_stats_state SET name = 'Left behind' WHERE room_id = %s", [left])
    rooms = db.connect(OWNER).execute("SELECT * FROM prune_rooms(budget => '1min')").fetchall()
    assert [room.total_bytes for room in rooms] == sorted((room.total_bytes for room in rooms), reverse=True)
    exact = dict(db.rows(f"SELECT room_id, count(*) FROM {STATE} GROUP BY 1"))
    assert {room.room_id: room.state_rows for room in rooms if room.state_rows} == exact
    assert sum(room.events for room in rooms) == db.value("SELECT count(*) FROM events")
    assert [(room.name, room.no_local_users) for room in rooms if room.room_id == left] == [("Left behind", True)]
    assert any(room.no_local_users is False for room in rooms)
    assert db.rows("SELECT room_id FROM prune_rooms(1)") == [(rooms[0].room_id,)]
    assert sum(room.prunable_rows for room in rooms) == db.prune("state_groups", dry_run=True).rows_removed > 0


def test_the_rows_that_a_purged_room_has_left_are_counted_and_it_can_be_named(fixture_db):
    db, gone = fixture_db, "!gone:example.org"
    left = db.execute(
        f"""INSERT INTO {STATE} SELECT g, %s, 'm.room.member', '@u' || n, '$e'
            FROM generate_series(1, 1641) g, generate_series(1, 500) n WHERE g NOT IN (SELECT id FROM state_groups)""",
        [gone],
    ).rowcount
    assert db.row("SELECT room_id, state_rows, prunable_rows FROM prune_rooms(1, '1min')") == (gone, left, left)
    assert db.prune("state_groups", room=gone, dry_run=True).status == "done"
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="run without room"):
        db.prune("state_groups", room="!never:example.org")


def test_what_compress_would_save(workload_db):
    db = workload_db(groups=2000, rooms=3)
    line = report(db)[STATE]
    share = db.prune("compress", dry_run=True).rows_removed / line.live_rows
    assert line.compressible_bytes == pytest.approx(share * (line.total_bytes - line.dead_bytes), rel=0.05)
    by_room = db.value("SELECT sum(compressible_bytes)::bigint FROM prune_rooms(budget => '1min')")
    assert by_room == pytest.approx(line.compressible_bytes, rel=0.05) and by_room > 0


def test_a_large_table_is_sampled(db):
    db.execute("ALTER TABLE event_json SET (fillfactor = 10, autovacuum_enabled = off)")  # a page for each row
    db.execute("""INSERT INTO event_json SELECT n, CASE WHEN n % 4 = 0 THEN '!small' ELSE '!large' END, '{}',
                                                repeat('x', 500) FROM generate_series(1, 25000) n""")
    with db.connect(autocommit=False) as connection:
        rooms = dict(connection.execute("SELECT room_id, total_bytes FROM prune_rooms(budget => '0s')").fetchall())
        (read,) = connection.execute("SELECT pg_stat_get_xact_tuples_returned('event_json'::regclass)").fetchone()
    assert rooms["!large"] / rooms["!small"] == pytest.approx(3, rel=0.1)
    assert 0 < read < 12_500


@pytest.mark.parametrize("function", ["prune_report", "prune_rooms"])
def test_they_write_nothing_and_are_for_the_owner(fixture_db, function):
    with fixture_db.connect(autocommit=False) as connection:
        connection.execute("SET TRANSACTION READ ONLY")
        assert connection.execute(f"SELECT * FROM {function}()").fetchall()
        assert connection.execute("SELECT pg_current_xact_id_if_assigned()").fetchone() == (None,)
        connection.rollback()
        connection.execute(f"GRANT EXECUTE ON FUNCTION {function} TO pg_monitor; SET ROLE pg_monitor")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="lacks the rights"):
            connection.execute(f"SELECT * FROM {function}()")


def test_bad_arguments_get_a_hint(empty_db):
    calls = ["report(NULL)", "report('-1s')", "report('9 years')", "rooms(0)", "rooms(NULL)", "rooms(2000000000)"]
    for call in [*calls, "report()"]:
        with pytest.raises(psycopg.Error) as error:
            empty_db.execute(f"SELECT * FROM prune_{call}")
        assert error.value.diag.message_hint, call
        assert ("no Synapse tables" in str(error.value)) == (call == "report()")
