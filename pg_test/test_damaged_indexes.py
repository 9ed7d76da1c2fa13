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


def hide_from_one_twin(db, graph, table, twin):
    """A group that is needed, as only one of two equal indexes can tell."""
    column = "state_group" if table == "event_to_state_groups" else "prev_state_group"
    db.execute(f"CREATE INDEX twin ON {table} ({column})")
    needed = graph.group(graph.base)
    with index_left_behind(db, table, column, twin):
        graph.refer(needed if table == "event_to_state_groups" else graph.group(needed))
    graph.event(graph.group(graph.base))
    return needed


@pytest.mark.parametrize("twin", [0, 1])
@pytest.mark.parametrize("table", ["event_to_state_groups", "state_group_edges"])
def test_either_of_two_equal_indexes_hides_what_keeps_a_group_alive(db, graph, table, twin):
    needed = hide_from_one_twin(db, graph, table, twin)
    db.prune(TASK)
    pass_grace(db)
    for offline in (False, True):
        outcome = db.prune(TASK, offline=offline)
        assert graph.existing(needed) == [needed]
        assert outcome.status == "done" or f"REINDEX TABLE CONCURRENTLY public.{table}" in outcome.detail


@pytest.mark.guard("twin_indexes")
def test_the_rescue_finds_a_reference_that_the_older_twin_hides(db, graph):
    db.set(quarantine="7d")
    db.execute("CREATE INDEX twin ON event_to_state_groups (state_group)")
    late = graph.group(graph.base)
    graph.event(graph.group(graph.base))
    db.prune(TASK, offline=True)
    with index_left_behind(db, "event_to_state_groups", "state_group"):
        graph.refer(late)
    db.execute("UPDATE synapse_prune.quarantine SET removed_at = removed_at - interval '8 days'")
    db.prune(TASK)
    db.execute("REINDEX TABLE event_to_state_groups")
    db.prune(TASK)
    with no_harm():
        assert graph.existing(late) == [late]


@pytest.mark.parametrize("twin", [0, 1])
def test_no_row_is_left_or_lost_where_one_twin_misses_it(db, graph, twin):
    db.set(quarantine="7d")
    db.execute("CREATE INDEX twin ON state_groups_state (state_group, type, state_key)")
    with index_left_behind(db, "state_groups_state", "state_group", twin):
        graph.group(graph.base)
    graph.event(graph.group(graph.base))
    before = checksums(db, *STATE_TABLES)
    outcome = db.prune(TASK, offline=True)
    assert checksums(db, *STATE_TABLES) == before
    assert outcome.status == "failed" and "REINDEX TABLE CONCURRENTLY public.state_groups_state" in outcome.detail


@pytest.mark.parametrize("twin", [0, 1])
def test_the_doctor_names_twins_that_disagree(db, graph, twin):
    hide_from_one_twin(db, graph, "event_to_state_groups", twin)
    findings = db.column("SELECT detail FROM prune_check(thorough => true) WHERE severity <> 'ok'")
    assert any("event_to_state_groups is damaged" in detail for detail in findings), findings
