"""Cost follows the rows. It is counted in buffers, which do not depend on the machine."""

import pytest

from pg_test.support import templates
from pg_test.support.changing_room import Shape
from pg_test.support.sparse import spread_ids
from pg_test.support.state import TASK

MANY_ROOMS = """
    CREATE TEMP TABLE g AS SELECT n::bigint AS id, '!r' || n || ':x' AS room FROM generate_series(1, 3000) n;
    INSERT INTO rooms (room_id, room_version) SELECT room, '10' FROM g;
    INSERT INTO state_groups SELECT id, room, '$' || id FROM g;
    INSERT INTO state_groups_state SELECT id, room, 'm.room.create', '', '$' || id FROM g;
    INSERT INTO event_to_state_groups SELECT '$' || id, id FROM g;
    INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
    SELECT '$' || id, room, 'x', true, false, 1, id FROM g;
    INSERT INTO event_forward_extremities SELECT '$' || id, room FROM g;
    SELECT setval('state_group_id_seq', 3000), setval('events_stream_seq', 3000)"""


def buffers(db, task, budget="5min"):
    """Of a whole run, in as many calls as the budget asks for."""
    total = 0
    while True:
        call = f"EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT prune_now('{{{task}}}', budget => '{budget}')"
        (plan,) = db.value(call)
        total += plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"]
        if db.value("SELECT status FROM synapse_prune.last_runs WHERE task = %s", [task]) != "more":
            return total


def test_many_rooms_beside_an_old_snapshot(cluster, new_db):
    template = cluster.template("many rooms", lambda db: db.execute(MANY_ROOMS), templates.schema(cluster))
    alone, beside = new_db(template), new_db(template)
    with beside.connect() as dump:
        dump.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert buffers(beside, "compress", "1s") < 1.5 * buffers(alone, "compress", "1s")


@pytest.mark.parametrize("task", ["cache_invalidation", TASK, "compress"])
def test_ids_that_lie_far_apart(workload_db, task):
    dense, sparse = (workload_db(groups=5000, cache_rows=100_000) for _ in range(2))
    for db, factor in [(dense, 1), (sparse, 200)]:
        spread_ids(db, factor)
        db.set(state_grace=0, batch_time="1min")
    assert buffers(sparse, task) < 1.2 * buffers(dense, task)
    count = "SELECT (SELECT count(*) FROM cache_invalidation_stream_by_instance), count(*) FROM state_groups_state"
    assert sparse.row(count) == dense.row(count)


def test_a_chain_of_former_snapshots_is_not_read_again_for_each(cluster, new_db):
    def cost_per_row(snapshots):
        db = new_db(templates.schema(cluster))
        Shape(2000, snapshots, 1).fill(db)
        db.set(batch_time="1ms")
        states = db.event_states()
        cost = buffers(db, "compress")
        assert db.event_states() == states and db.oracle().state_rows < 4000
        return cost / snapshots

    assert cost_per_row(60) < 1.3 * cost_per_row(15)
