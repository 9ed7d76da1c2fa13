"""Races the sweep against the real synapse_auto_compressor, with no quarantine to repair anything."""

import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER, Database
from pg_test.support.state import TASK, pass_grace

SWEEP = "CALL prune_all('{state_groups}')"


def compress(program: str, db: Database, chunks: int = 2, after: float = 0) -> None:
    time.sleep(after)
    done = subprocess.run([program, "-p", db.dsn_for(OWNER), "-c", "200", "-n", str(chunks)], capture_output=True)
    if done.returncode:
        raise RuntimeError(f"the compressor failed: {done.stderr.decode()[-1000:]}")


def marked_and_due(cluster: Cluster, program: str, has_run: bool) -> Database:
    db = cluster.create_database(templates.workload(cluster, groups=1500, rooms=2, cache_rows=100))
    if has_run:
        compress(program, db, chunks=1)
    db.prune_until_settled(TASK)
    pass_grace(db)
    db.close()
    return db


def durations(cluster: Cluster, program: str, start: Database) -> tuple[float, float]:
    """Of the sweep and of the compressor, each by itself."""
    db = cluster.create_database(start.name, extension=False)
    began = time.monotonic()
    db.execute(SWEEP)
    swept = time.monotonic()
    compress(program, db)
    ended = time.monotonic()
    db.drop()
    return swept - began, ended - swept


def run(cluster: Cluster, program: str, races: int, seed: int) -> str:
    cluster.reload(prune_quarantine=0, prune_batch_time="10ms")
    starts = [marked_and_due(cluster, program, has_run) for has_run in (False, True)]
    sweep_takes, tool_takes = durations(cluster, program, starts[0])
    draw, counts = random.Random(seed), Counter[str]()
    for race in range(races):
        db = cluster.create_database(starts[race % 2].name, extension=False)
        before, lead = db.oracle(), draw.uniform(-sweep_takes, tool_takes)
        with ThreadPoolExecutor() as pool:
            tool = pool.submit(compress, program, db, after=max(0, -lead))
            time.sleep(max(0, lead))
            db.execute(SWEEP)
            tool.result()
        last = db.row("SELECT reason, rows_removed FROM prune_status WHERE task = %s", [TASK])
        if last.reason in ("outside_compressor", "schema_in_use"):
            counts["midway" if last.rows_removed else "at once"] += 1
        db.execute(SWEEP)
        compress(program, db, chunks=1)  # its next run
        after = db.oracle()
        if (after.digest, after.broken) != (before.digest, 0):
            raise AssertionError(f"race {race}, with the compressor {lead:.3f} s ahead, changed state: {after}")
        db.drop()
    if not counts:
        raise AssertionError("the sweep never met the compressor")
    return (
        f"{races} races, half of them against a first run, changed no state, and each next run worked. "
        f"The sweep gave way at once in {counts['at once']}, and midway in {counts['midway']}."
    )
