"""prune_check() finds each kind of damage, and prune_state_digest() follows state and nothing else."""

import psycopg
import pytest

from pg_test.support.database import OWNER
from pg_test.support.state import TASK, Graph

DAMAGE = {
    "missing_groups": ("error", "DELETE FROM state_groups WHERE id = {head}"),
    "dangling_edges": ("error", "DELETE FROM state_groups WHERE id = {middle}"),
    "duplicate_edges": ("error", "INSERT INTO state_group_edges VALUES ({head}, {base})"),
    "cycles": ("error", "INSERT INTO state_group_edges VALUES ({base}, {head})"),
    "damaged_rooms": ("error", "DELETE FROM state_group_edges WHERE state_group = {middle}"),
    "missing_indexes": ("error", "DROP INDEX state_group_edges_prev_idx"),
    "invalid_indexes": ("warning", "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'events_ts'::regclass"),
    "state_database": ("error", "DROP TABLE state_groups"),
    "schema": ("error", "UPDATE schema_version SET version = 88"),
    "contents": ("error", "TRUNCATE event_to_state_groups"),
    "synapse_cleanup": ("warning", "INSERT INTO state_groups_pending_deletion VALUES (DEFAULT, {middle}, 1)"),
    "stale_persisting": ("warning", "INSERT INTO state_groups_persisting VALUES ({head}, 'retired', 1)"),
    "orphaned_references": ("warning", "INSERT INTO event_to_state_groups VALUES ('$gone', {middle})"),
    "sequences": ("error", "SELECT setval('events_stream_seq', 1)"),
    "state_grace": ("warning", "SET synapse_prune.state_grace = '9min'"),
}


def findings(db, thorough=False):
    return {row.name: row for row in db.rows("SELECT * FROM prune_check(%s)", [thorough])}


@pytest.mark.parametrize("name", DAMAGE)
def test_each_kind_of_damage_is_found(db, name):
    graph = Graph(db)
    middle, head = graph.chain(2)
    graph.event(head)
    assert findings(db)[name].severity == "ok"
    severity, damage = DAMAGE[name]
    db.execute(damage.format(base=graph.base, middle=middle, head=head))
    for thorough in (False, True):
        found = findings(db, thorough)
        assert found[name].severity == severity, found[name]
        assert all(row.hint and "The check failed" not in row.detail for row in found.values() if row.severity != "ok")


def test_a_database_that_synapse_wrote_has_no_error_and_its_owner_may_ask(fixture_db):
    with fixture_db.connect(OWNER) as owner:
        found = {row.name: row for row in owner.execute("SELECT * FROM prune_check()")}
    assert [row for row in found.values() if row.severity == "error"] == []
    assert found["worker"].severity == "warning" and "shared_preload_libraries" in found["worker"].hint


def test_a_collation_other_than_c(cluster, fixture_db):
    assert findings(fixture_db)["collation"].severity == "ok"
    cluster.admin.execute("UPDATE pg_database SET datcollate = 'C.UTF-8' WHERE datname = %s", [fixture_db.name])
    assert findings(fixture_db)["collation"].severity == "warning"


def test_without_synapse(empty_db):
    assert "no Synapse tables" in findings(empty_db)["schema"].detail


def test_the_digest_survives_pruning_and_notices_a_lost_row(fixture_db):
    db = fixture_db
    query = "SELECT room_id, prune_state_digest(room_id) FROM rooms"
    before = dict(db.rows(query))
    assert len(set(before.values())) == len(before) == 9
    assert db.prune(TASK, offline=True).rows_removed > 0
    assert dict(db.rows(query)) == before
    room = db.value(
        "DELETE FROM state_groups_state WHERE ctid = (SELECT min(ctid) FROM state_groups_state) RETURNING room_id"
    )
    assert [name for name, digest in db.rows(query) if digest != before[name]] == [room]


def test_the_digest_ignores_layout_and_can_leave_out_new_events(db):
    graph = Graph(db)
    _, head = graph.chain(2)
    graph.event(head)
    then = db.value("SELECT clock_timestamp() + interval '2 ms' FROM pg_sleep(0.01)")
    before = db.value("SELECT prune_state_digest(%s) FROM pg_sleep(0.01)", [graph.room])

    db.execute(f"DELETE FROM state_group_edges WHERE state_group = {head}")
    db.execute(
        f"""INSERT INTO state_groups_state SELECT {head}, room_id, type, state_key, event_id
            FROM state_groups_state WHERE state_group < {head}"""
    )
    graph.event(graph.group(head))
    assert db.value("SELECT prune_state_digest(%s)", [graph.room]) != before
    assert db.value("SELECT prune_state_digest(%s, %s)", [graph.room, then]) == before

    db.execute(f"INSERT INTO state_group_edges VALUES ({head}, {head})")
    with pytest.raises(psycopg.Error, match="cycle"):
        db.execute("SELECT prune_state_digest(%s)", [graph.room])
