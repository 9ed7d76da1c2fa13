"""The whole job on tens of millions of state groups, at the defaults. Allow 1.7 GB for each million."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psycopg

from pg_test.bench.measure import measure
from pg_test.bench.whole_job import live, offline
from pg_test.soak.crashes import STATES
from pg_test.support import many_groups, templates
from pg_test.support.cluster import Cluster

GB = 2**30
ROOMS_SAMPLED = 10
EVENTS_OF_SOME_ROOMS = f"""
    SELECT event_id FROM state_groups
    WHERE id % 2 = 0 AND room_id = ANY (ARRAY(SELECT room_id FROM rooms ORDER BY md5(room_id) LIMIT {ROOMS_SAMPLED}))
    ORDER BY md5(event_id) LIMIT 5000"""
REPORTS = ["prune_plan()", "prune_check()"]


def run(cluster: Cluster, groups: int, way: str) -> str:
    template = cluster.template("largest", partial(many_groups.fill, groups=groups), templates.schema(cluster))
    db = cluster.create_database(template)
    events = db.column(EVENTS_OF_SOME_ROOMS)
    states = dict(db.rows(STATES, [events]))
    assert len(states) == len(events) > 0 and all(states.values())
    reports = {call: measure(db, partial(db.execute, f"SELECT * FROM {call}")).seconds for call in REPORTS}

    db.execute("CHECKPOINT")
    peak = 0
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit({"offline": offline, "live": live}[way], db)
        while not job.done():
            with suppress(psycopg.errors.UndefinedFile):  # one has gone while they were added up
                peak = max(peak, cluster.admin.value("SELECT pg_database_size(%s)", [db.name]))
            time.sleep(1)
    cost = job.result()
    assert dict(db.rows(STATES, [events])) == states, "the state of an event has changed"
    assert db.value("SELECT count(*) FROM state_groups") == groups // 2, "garbage is left, or a live group has gone"

    began = time.monotonic()
    restored = db.value("SELECT prune_undo(max(removed_at) - interval '2 s') FROM synapse_prune.quarantine")
    assert restored > 0
    (before, after), undo_seconds = cost.result, time.monotonic() - began
    db.drop()
    return (
        f"largest, {way}: {groups:,} groups in {cost.seconds:.0f} s, from {before / GB:.1f} GB to {after / GB:.1f}; "
        f"at most {(peak - before) / GB:.1f} GB more in between, {cost.wal_bytes / GB:.1f} GB of WAL, "
        f"{cost.backend_bytes >> 20} MB of private memory; {len(events):,} events kept their state; "
        + "".join(f"{call} took {seconds:.0f} s, " for call, seconds in reports.items())
        + f"and the undo of {restored:,} groups {undo_seconds:.0f} s"
    )
