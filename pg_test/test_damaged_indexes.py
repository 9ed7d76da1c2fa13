"""Really damaged indexes: one that leads a DELETE to a live row, and ones that hide what keeps a group alive."""

import pytest

from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums, index_left_behind, pass_grace


@pytest.fixture
def graph(db):
    db.set(quarantine=0)
    return Graph(db)


@pytest.mark.guard("returning_check")
def test_index_lies(db, graph):
    dead, live = graph.group(graph.base), graph.group(graph.base)
    graph.event(live)
    with index_left_behind(db, "state_groups_state", "state_group"):
        place = db.value("DELETE FROM state_groups_state WHERE state_group = %s RETURNING ctid::text", [dead])
        db.execute("VACUUM (TRUNCATE false, INDEX_CLEANUP on) state_groups_state")
        insert = "INSERT INTO state_groups_state VALUES (%s, %s, 'm.room.name', '', '$name') RETURNING ctid::text"
        if db.value(insert, [live, graph.room]) != place:
            raise RuntimeError("the live row did not take the dead row's place")
    before = checksums(db, *STATE_TABLES)

    outcome = db.prune(TASK, offline=True)
    with no_harm():
        assert db.value("SELECT count(*) FROM state_groups_state WHERE type = 'm.room.name'") == 1
    assert checksums(db, *STATE_TABLES) == before
    assert outcome.status == "failed" and "REINDEX TABLE CONCURRENTLY public.state_groups_state" in outcome.detail

    db.execute("REINDEX TABLE CONCURRENTLY public.state_groups_state")
    assert db.prune(TASK, offline=True).status == "done" and graph.existing(dead, live) == [live]


@pytest.mark.guard("audit")
@pytest.mark.parametrize("offline", [True, False])
@pytest.mark.parametrize("table", ["event_to_state_groups", "state_group_edges"])
def test_index_hides_what_keeps_a_group_alive(db, graph, table, offline):
    needed, dead = graph.group(graph.base), graph.group(graph.base)
    if table == "event_to_state_groups":
        with index_left_behind(db, table, "state_group"):
            graph.refer(needed)
    else:
        with index_left_behind(db, table, "prev_state_group"):
            graph.refer(graph.group(needed))
    graph.event(graph.group(graph.base))
    if not offline:
        db.prune(TASK)
        pass_grace(db)

    for _ in range(2):
        outcome = db.prune(TASK, offline=offline)
        with no_harm():
            assert graph.existing(needed) == [needed]
        assert graph.existing(dead) == [dead]
        assert outcome.status == "failed" and f"REINDEX TABLE CONCURRENTLY public.{table}" in outcome.detail
        assert graph.marked() == []  # or Synapse's deleter, which trusts the index, would take the group

    db.execute(f"REINDEX TABLE CONCURRENTLY public.{table}")
    assert db.prune(TASK, offline=True).status == "done" and graph.existing(needed, dead) == [needed]
