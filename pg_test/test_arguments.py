"""Lists of tasks and rooms as people type them."""

import psycopg
import pytest

from pg_test.support.state import TASK, Graph

ALIAS = "#hall:example.org"


def test_tasks_as_an_array_or_a_text(db):
    for typed in [
        "'compress, positions'",
        "' Positions,\"compress\", '",
        "'{positions, compress}'",
        "'[positions, compress]'",
        "ARRAY['positions', 'compress']",
        "ARRAY['positions', 'compress']::varchar[]",
    ]:
        assert db.column(f"SELECT task FROM prune_now({typed})") == ["positions", "compress"], typed
    db.execute("CALL prune_all('state groups')")
    db.execute("CALL prune_all(budget => '1 minute', tasks => %s)", [["reclaim"]])
    assert sorted(db.column("SELECT task FROM prune_history WHERE driver = 'prune_all'")) == ["reclaim", TASK]
    with pytest.raises(psycopg.errors.InvalidParameterValue, match='no task "t"'):
        db.execute("CALL prune_all(true)")


@pytest.fixture
def rooms(db):
    """Two, each with one unreferenced group."""
    graphs = [Graph(db, "!a:example.org"), Graph(db, "!b:example.org")]
    dead = [graph.chain(1)[0] for graph in graphs]
    for graph in graphs:
        graph.event(graph.group(graph.base))
    return graphs[0], dead


def claim(db, room):
    db.execute("INSERT INTO room_stats_state (room_id, canonical_alias) VALUES (%s, %s)", [room, ALIAS])


@pytest.mark.parametrize("typed", [ALIAS, f' "{ALIAS.upper()}" ', " !a:example.org\n"])
def test_a_room_by_its_alias_which_counts_for_more_than_another_rooms_claim(db, rooms, typed):
    graph, dead = rooms
    db.execute("INSERT INTO room_aliases VALUES (%s, %s)", [ALIAS, graph.room])
    claim(db, "!b:example.org")
    assert db.value("SELECT prune_state_digest(%s) = prune_state_digest(%s)", [typed, graph.room])
    db.execute("CALL prune_all('state_groups', offline => true, room => %s)", [typed])
    assert graph.existing(*dead) == dead[1:]


def test_an_alias_of_another_homeserver_must_lead_to_one_room(db, rooms):
    graph, dead = rooms
    claim(db, "!b:example.org")
    db.prune(TASK, offline=True, room=ALIAS)
    assert graph.existing(*dead) == dead[:1]
    assert db.notices[0].message == f"{ALIAS} is the room !b:example.org"
    claim(db, graph.room)
    with pytest.raises(psycopg.errors.InvalidParameterValue, match=r"!a:example\.org, !b:example\.org"):
        db.prune(TASK, offline=True, room=ALIAS)


def test_each_task_speaks_of_a_room_that_was_named(db):
    graph = Graph(db)
    db.execute("CALL prune_all(room => %s)", [graph.room])
    *tasks, last = [notice.message for notice in db.notices]
    assert [line.split(":")[0] for line in tasks] == [TASK, "compress"]
    assert "Nothing is left" not in last


def test_a_dry_run_says_why_it_leaves_a_named_room_alone(db):
    graph = Graph(db)
    healthy = [Graph(db, f"!{name}:example.org") for name in "ab"]  # or a restore would seem to be under way
    lost, head = graph.chain(2)
    graph.event(head)
    healthy[0].event(healthy[0].group(healthy[0].base))
    db.execute("DELETE FROM state_groups WHERE id = %s", [lost])
    assert db.prune("compress", dry_run=True, room=graph.room).detail.startswith(f"Left room {graph.room} alone")
