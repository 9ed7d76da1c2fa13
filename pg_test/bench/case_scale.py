"""Ten times the state groups: time, memory, and the cost of a round that has nothing to do."""

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement
from pg_test.bench.state_groups import GROUPS, MB, buffers_of_a_round, buffers_so_far, check_clean, live
from pg_test.support.database import Database

LARGEST_REPORTED = 130_000_000
COPIES = """
    INSERT INTO state_groups SELECT id + n * {step}, room_id || n, event_id FROM generate_series(1, 9) n, state_groups;
    INSERT INTO state_group_edges
    SELECT state_group + n * {step}, prev_state_group + n * {step} FROM generate_series(1, 9) n, state_group_edges;
    INSERT INTO event_to_state_groups
    SELECT event_id || n, state_group + n * {step} FROM generate_series(1, 9) n, event_to_state_groups;
    INSERT INTO rooms (room_id, room_version) SELECT room_id || n, room_version FROM generate_series(1, 9) n, rooms;
    INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
    SELECT event_id || n, room_id || n, type, true, false, 1, nextval('events_stream_seq')
    FROM generate_series(1, 9) n, events;
    INSERT INTO event_forward_extremities
    SELECT event_id || n, room_id || n FROM generate_series(1, 9) n, event_forward_extremities;
    SELECT setval('state_group_id_seq', 10 * {step})"""


def multiply(db: Database) -> None:
    """Nine more copies of every room, so that rows and garbage too are ten times as many."""
    step = db.value("SELECT max(id) FROM state_groups")
    db.execute("SET enable_material = off")
    for n in range(1, 10):
        db.execute(f"""INSERT INTO state_groups_state
                       SELECT state_group + {n * step}, room_id || {n}, type, state_key, event_id
                       FROM state_groups_state WHERE state_group <= {step}""")
    db.execute(COPIES.format(step=step))
    db.execute("VACUUM ANALYZE")


def run(bench: Bench) -> None:
    bench.cluster.restart(
        shared_preload_libraries="synapse_prune", prune_enabled=False, prune_duty_cycle=100, prune_quarantine="7d"
    )
    small = bench.workload(groups=GROUPS)
    large = bench.cluster.template("ten times", multiply, small)

    def prune_then_idle(db: Database) -> Measurement:
        start = buffers_so_far(db)
        cost = live(db, check=False)
        first = buffers_so_far(db) - start
        check_clean(db, cost)
        db.execute("VACUUM ANALYZE")
        db.execute("TRUNCATE synapse_prune.cycles")  # so that the first round is a full pass
        db.set(tasks="positions, cache_invalidation, state_groups")
        full = buffers_of_a_round(db)
        db.set(tasks=None)
        db.set(reclaim_min_percent=100)  # the space just freed is no idle round's business
        buffers_of_a_round(db)
        cost.result = (buffers_of_a_round(db), first, full)
        bench.cluster.reload(prune_enabled=False)
        return cost

    (one,), (ten,) = bench.compare(small, prune_then_idle), bench.compare(large, prune_then_idle)
    bench.report("time for ten times the groups, live", ten.seconds, one.seconds, unit="s", at_most=12)
    for groups, cost in ((GROUPS, one), (10 * GROUPS, ten)):
        bench.report(f"private memory, {groups:,} groups", cost.backend_bytes / MB, unit="MB", limit=64)
        idle, *passes = cost.result
        for name, buffers in zip(("the first pass", "a pass without garbage"), passes, strict=True):
            bench.report(f"idle round against {name}, {groups:,} groups", idle, buffers, unit="buffers", at_most=0.01)
    busy_hours = ten.seconds * LARGEST_REPORTED / (10 * GROUPS) / 3600
    bench.report(f"projection: busy time for {LARGEST_REPORTED:,} groups", busy_hours, unit="h")
