"""Writers that skip Synapse's handshake: the resync after a fast join, and a Synapse that was rolled back."""

import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm
from pg_test.support.state import HANDSHAKES, TASK, Graph, handshake, pass_grace
from pg_test.support.storage import Storage
from pg_test.support.waiting import wait_until

REASON = "SELECT reason FROM prune_status WHERE task = 'state_groups'"


def join_fast(db, graph):
    """Returns an event whose state is partial."""
    event = graph.refer(graph.base)
    db.main.execute("INSERT INTO partial_state_rooms (room_id) VALUES (%s)", [graph.room])
    db.main.execute("INSERT INTO partial_state_events VALUES (%s, %s)", [graph.room, event])
    return event


@pytest.mark.guard("partial_state_rooms")
@pytest.mark.parametrize("layout", ["one_database", "two_databases"])
def test_a_resync_that_outlasts_the_grace_period(cluster, new_db, split_db, layout):
    db = (new_db if layout == "one_database" else split_db)(templates.schema(cluster))
    db.set(quarantine=0)
    other, graph = Graph(db, "!other:example.org"), Graph(db)
    event, unused, bystander = join_fast(db, graph), graph.group(graph.base), other.group(other.base)
    with Storage(db) as synapse:
        full_state = synapse.do("new_delta", graph.room, graph.base)
        db.prune(TASK)
        pass_grace(db)
        outcome = db.prune(TASK)
        synapse.do("resync_event", event, full_state)
    with no_harm():
        assert db.oracle().broken == 0
    assert db.value(REASON) == "partial_state_room"
    assert graph.room in outcome.detail
    assert graph.existing(unused, bystander) == [unused]

    db.main.execute("DELETE FROM partial_state_rooms")
    db.prune(TASK)
    pass_grace(db)
    assert db.prune(TASK).status == "done"
    assert graph.existing(unused, full_state) == [full_state]


@pytest.mark.guard("partial_state_rooms")
def test_a_fast_join_after_the_marking_keeps_the_groups_unless_synapse_is_stopped(db):
    graph = Graph(db)
    (group,) = graph.chain(1)
    graph.event(graph.group(graph.base))
    db.prune(TASK)
    join_fast(db, graph)
    pass_grace(db)
    db.prune(TASK)
    with no_harm():
        assert graph.existing(group) == [group]
    assert graph.marked() == []
    assert db.prune(TASK, dry_run=True).rows_removed == 0
    assert db.prune(TASK, offline=True).status == "done"
    assert graph.existing(group) == []


@pytest.mark.guard("later_handshake", "uncounted_pins")
def test_a_synapse_without_the_handshake_takes_a_group_from_its_cache(db):
    db.set(quarantine=0)
    graph = Graph(db)
    (cached,) = graph.chain(1)
    handshake(db)  # before it was rolled back
    db.prune(TASK)
    db.close()  # reports our own writes to the statistics
    wait_until(lambda: db.value("SELECT pg_stat_get_tuples_inserted('state_groups_pending_deletion'::regclass)"))
    pass_grace(db, later_event=False)
    graph.event(graph.group(graph.base))
    db.prune(TASK)
    graph.refer(cached)
    with no_harm():
        assert db.oracle().broken == 0
    assert db.value(REASON) == "no_handshake"


def test_a_reset_of_the_statistics_is_no_handshake_and_hides_none(db):
    graph = Graph(db)
    (group,) = graph.chain(1)
    for _ in range(2):
        handshake(db)
    db.prune(TASK)
    pass_grace(db)
    db.execute("SELECT pg_stat_reset()")
    wait_until(lambda: db.value(HANDSHAKES) == 0)
    assert db.prune(TASK).status == "waiting"
    handshake(db)
    assert db.prune(TASK).status == "done"
    assert graph.existing(group) == []


def test_a_server_that_keeps_no_statistics_does_not_wait_for_them(db):
    graph = Graph(db)
    (group,) = graph.chain(1)
    db.execute("SET track_counts = off")
    db.prune(TASK)
    pass_grace(db, later_event=False)
    graph.refer(graph.base)
    assert db.prune(TASK).status == "done"
    assert graph.existing(group) == []
