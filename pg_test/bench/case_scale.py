"""Ten times the state groups: time, memory, and the cost of a round that has nothing to do."""

import os

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.bench.state_groups import GROUPS, MB, buffers_of_a_round, buffers_so_far, live
from pg_test.support.database import Database

COPY = """
    INSERT INTO state_groups SELECT id + {shift}, room_id || {n}, event_id FROM state_groups WHERE id <= {step};
    INSERT INTO state_groups_state SELECT state_group + {shift}, room_id || {n}, type, state_key, event_id
    FROM state_groups_state WHERE state_group <= {step};
    INSERT INTO state_group_edges SELECT state_group + {shift}, prev_state_group + {shift}
    FROM state_group_edges WHERE state_group <= {step};
    INSERT INTO event_to_state_groups SELECT event_id || {n}, state_group + {shift}
    FROM event_to_state_groups WHERE state_group <= {step}"""
ROOMS = """
    INSERT INTO rooms (room_id, room_version) SELECT room_id || n, room_version FROM generate_series(1, 9) n, rooms;
    INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
    SELECT event_id || n, room_id || n, type, true, false, 1, nextval('events_stream_seq')
    FROM generate_series(1, 9) n, events;
    INSERT INTO event_forward_extremities
    SELECT event_id || n, room_id || n FROM generate_series(1, 9) n, event_forward_extremities;
    SELECT setval('state_group_id_seq', 10 * {step})"""
CHANGE_ONE_ROW = """
    UPDATE state_groups_state SET event_id = '$changed' WHERE ctid = (
        SELECT ctid FROM state_groups_state
        WHERE state_group = (SELECT min(state_group) FROM event_to_state_groups WHERE state_group > 100000) LIMIT 1)
    RETURNING room_id"""


def multiply(db: Database) -> None:
    """Nine more copies of every room, so that rows and garbage too are ten times as many.

    One copy after another, since Synapse's rows too lie in about the order of their ids.
    """
    step = db.value("SELECT max(id) FROM state_groups")
    db.execute("SET synchronize_seqscans = off")
    for n in range(1, 10):
        db.execute(COPY.format(n=n, step=step, shift=n * step))
    db.execute(ROOMS.format(step=step))
    db.execute("VACUUM ANALYZE")


def from_disk_to_disk(db: Database) -> Measurement:
    """Only the smaller database fits in memory. To treat both alike, this reads and writes back every page it needs."""
    table = db.cluster.data / db.value("SELECT pg_relation_filepath('state_groups')")
    for path in table.parent.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return live(db) + measure(db, lambda: db.execute("CHECKPOINT"))


def buffers_of_rounds(db: Database) -> tuple[int, int]:
    """Those of the first pass, and of an idle round."""
    start = buffers_so_far(db)
    live(db, check=False)
    first = buffers_so_far(db) - start
    db.execute("VACUUM ANALYZE")
    db.set(reclaim_min_percent=100)  # the space just freed is no idle round's business
    buffers_of_a_round(db)
    idle = buffers_of_a_round(db)
    db.cluster.reload(prune_enabled=False)
    return first, idle


def prove(db: Database) -> Measurement:
    """One row of state is changed in between, and must be found."""
    db.close()
    cost = measure(db, lambda: db.execute("CALL prune_baseline()"))
    (room,) = db.column(CHANGE_ONE_ROW)
    cost += measure(db, lambda: db.column("SELECT room_id FROM prune_verify() WHERE status <> 'same'"))
    assert cost.result == [room], cost.result
    return cost


def run(bench: Bench) -> None:
    bench.cluster.restart(shared_preload_libraries="synapse_prune", prune_enabled=False, prune_duty_cycle=100)
    small = bench.workload(groups=GROUPS)
    large = bench.cluster.template("ten times", multiply, small)
    (one, in_memory), (ten,) = bench.compare(small, from_disk_to_disk, live), bench.compare(large, from_disk_to_disk)
    bench.report("time for ten times the groups, both from disk", ten.seconds, one.seconds, unit="s", at_most=12)
    bench.report("the same against the smaller one in memory", ten.seconds, in_memory.seconds, unit="s")
    with bench.fresh(large) as db:
        size = db.value("SELECT pg_database_size(current_database())") / 2**30
        planning = measure(db, lambda: db.execute("SELECT * FROM prune_plan()"))
        explaining = measure(db, lambda: db.execute("SELECT * FROM prune_explain()"))
        proof = prove(db)
    with bench.fresh(small) as db:
        small_proof = prove(db)
    bench.report(f"prune_explain() at {size:.1f} GB", explaining.seconds, unit="s", limit=30)
    bench.report(
        "prune_baseline() and prune_verify(): ten times the groups",
        proof.seconds,
        small_proof.seconds,
        unit="s",
        at_most=12,
    )
    bench.report("their private memory", proof.backend_bytes / MB, unit="MB", limit=64)
    bench.report(f"prune_plan() at {size:.1f} GB", planning.seconds, unit="s", limit=30)
    bench.report(f"private memory, {10 * GROUPS:,} groups", ten.backend_bytes / MB, unit="MB", limit=64)
    with bench.fresh(small) as db:
        first, idle = buffers_of_rounds(db)
    bench.report("an idle round against the first pass", idle, first, unit="buffers", at_most=0.01)
