"""Races the sweep against the real synapse_auto_compressor, with no grace period and no quarantine to repair anything.

Every other race goes through PgBouncer in transaction mode.
"""

import os
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

from pg_test.support import pooler, templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER, Database
from pg_test.support.state import TASK, Graph

SWEEP = "CALL prune_all('{state_groups}')"
GROUPS = "SELECT count(*) FROM state_groups"
EDGES = "SELECT state_group, prev_state_group FROM state_group_edges"
MOST_RACES_WITHOUT_GUARDS = 30
# Enough snapshots that the tool finds every chunk worth rewriting.
SNAPSHOT = """INSERT INTO state_groups_state
              SELECT %(group)s, %(room)s, 'm.room.create', '', '$create'
              UNION ALL SELECT %(group)s, %(room)s, 'm.room.member', '@' || n, '$' || n FROM generate_series(1, 60) n"""


def compress(program: str, address: str, chunks: int, after: float = 0) -> None:
    time.sleep(after)
    command = [program, "-p", address, "-c", "100", "-n", str(chunks)]
    # It would spend most of its time loading certificates, for each connection.
    done = subprocess.run(command, capture_output=True, timeout=30, env=os.environ | {"SSL_CERT_FILE": os.devnull})
    if done.returncode:
        raise RuntimeError(f"the compressor failed: {done.stderr.decode()[-1000:]}")


def fill(db: Database) -> None:
    """Half of the garbage has a key of its own. The tool builds on the other half, which then is garbage no more."""
    graph, draw = Graph(db), random.Random(1)
    live = graph.base
    for number in range(700):
        group = graph.group(live)
        is_garbage = number % 10 > 0 and draw.random() < 0.4
        if not (is_garbage and draw.random() < 0.5):
            db.execute("UPDATE state_groups_state SET state_key = '@1' WHERE state_group = %s", [group])
        if number % 10 == 0:
            db.execute("DELETE FROM state_groups_state WHERE state_group = %s", [group])
            db.execute("DELETE FROM state_group_edges WHERE state_group = %s", [group])
            db.execute(SNAPSHOT, {"group": group, "room": graph.room})
        if not is_garbage:
            graph.event(live := group)


def marked(cluster: Cluster, program: str, earlier_chunks: int) -> Database:
    """The marks are from before the tool's first run, so they cover groups that it has yet to go over."""
    db = cluster.create_database(cluster.template("races", fill, templates.schema(cluster)))
    db.execute("SET synapse_prune.state_grace = '1h'")
    if db.prune_until_settled(TASK).status != "waiting":
        raise AssertionError("nothing was marked")
    if earlier_chunks:
        compress(program, db.dsn_for(OWNER), earlier_chunks)
    db.close()
    return db


def race(cluster: Cluster, program: str, start: Database, lead: float, is_pooled: bool, counts: Counter[str]) -> bool:
    """Sweeps again and again while the tool runs, which starts `lead` seconds ahead. Returns whether state changed."""
    db = cluster.create_database(start.name, extension=False)
    before, groups, edges = db.oracle(), db.value(GROUPS), set(db.rows(EDGES))
    with pooler.pooler(cluster, db.name) if is_pooled else nullcontext(db.dsn_for(OWNER)) as address:
        with ThreadPoolExecutor() as pool:
            tool = pool.submit(compress, program, address, chunks=3, after=max(0, -lead))
            time.sleep(max(0, lead))
            while not tool.done():
                db.execute(SWEEP)
            tool.result()
        counts["rewriting"] += bool(set(db.rows(EDGES)) - edges)
        counts["removed"] += groups - db.value(GROUPS)
        counts["removing"] += groups > db.value(GROUPS)
        db.execute(SWEEP)
        after = db.oracle()
        if (after.digest, after.broken) == (before.digest, 0):
            compress(program, address, chunks=1)  # its next run
            after = db.oracle()
    db.drop()
    return (after.digest, after.broken) != (before.digest, 0)


def run(cluster: Cluster, program: str, races: int, seed: int) -> str:
    pooler.program()
    cluster.reload(prune_quarantine=0, prune_state_grace=0, prune_batch_time="10ms")
    starts = [marked(cluster, program, earlier_chunks) for earlier_chunks in (0, 3)]
    draw, counts = random.Random(seed), Counter[str]()

    def changes_state(number: int, counts: Counter[str]) -> bool:
        return race(cluster, program, starts[number // 2 % 2], draw.uniform(-0.1, 0.2), number % 2 == 1, counts)

    for number in range(races):
        if changes_state(number, counts):
            raise AssertionError(f"race {number} changed state")
    if counts["rewriting"] < races:
        raise AssertionError("the compressor did not rewrite groups in every race")
    if not counts["removed"]:
        raise AssertionError("the sweep never removed a group beside the compressor")

    cluster.reload(prune_test_without="outside_compressor,outside_compressor_heads")
    harmful = None
    for number in range(MOST_RACES_WITHOUT_GUARDS):
        # The tool can also fail or loop for ever over a group that has gone, which is not the harm that we look for.
        with suppress(RuntimeError, subprocess.TimeoutExpired):
            if changes_state(number, Counter()):
                harmful = number
                break
    if harmful is None:
        raise AssertionError("no race changed state without the guards, so these races show nothing")
    return (
        f"{races} races, half of them through PgBouncer and half against a first run, changed no state, and each next "
        f"run worked. In {counts['removing']} the sweep removed groups meanwhile, {counts['removed']} in all. "
        f"Without the guards, race {harmful + 1} changed state."
    )
