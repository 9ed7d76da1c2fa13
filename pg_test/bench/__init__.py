"""Benchmarks. A case is a module `case_NAME.py` in this directory, with a function `run(bench: Bench)`:

def run(bench: Bench) -> None:
    ours, peer = bench.compare(
        bench.workload(groups=0, cache_rows=1_000_000),
        lambda db: measure(db, lambda: db.execute("CALL prune_all('{cache_invalidation}')")),
        lambda db: measure(db, lambda: db.execute("DELETE FROM cache_invalidation_stream_by_instance")),
    )
    bench.report("time against one DELETE", ours.seconds, peer.seconds, unit="s", at_most=1.5)
"""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pg_test.bench.measure import Measurement, median
from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database

SETTINGS: dict[str, Any] = {
    "shared_buffers": "1GB",
    "autovacuum": False,
    "fsync": True,
    "wal_level": "replica",
    "max_wal_size": "8GB",  # no checkpoint falls within a run
    "checkpoint_timeout": "1h",
}


@dataclass
class Row:
    case: str
    measure: str
    unit: str
    ours: float
    peer: float | None
    ratio: float | None  # ours / peer
    target: str | None
    met: bool | None  # None without a target, or without the peer that it needs


class Bench:
    """What a case works with: a release build on a private server."""

    def __init__(self, cluster: Cluster, case: str, runs: int) -> None:
        self.cluster, self.case, self.runs = cluster, case, runs
        self.rows: list[Row] = []

    def say(self, message: str) -> None:
        print(f"{self.case}: {message}", file=sys.stderr, flush=True)

    def say_run(self, number: int, costs: list[Measurement]) -> None:
        self.say(f"run {number} of {self.runs}: " + ", ".join(f"{cost.seconds:.2f} s" for cost in costs))

    def peer(self, variable: str) -> Path | None:
        """The program that FINDER or COMPRESSOR names."""
        if not (name := os.environ.get(variable)):
            self.say(f"the peer is missing: give its path as {variable}=... to compare with it")
            return None
        if not (path := shutil.which(name)):
            sys.exit(f"{variable}={name} is not a program that can be run")
        return Path(path).resolve()

    def workload(self, **args: Any) -> str:
        """A template with the rows of `Workload(**args)`. `cluster.template` derives others from it."""
        return templates.workload(self.cluster, **args)

    @contextmanager
    def fresh(self, template: str) -> Iterator[Database]:
        """A copy of a template with the extension, just after a checkpoint."""
        db = self.cluster.create_database(template)
        try:
            db.execute("CHECKPOINT")
            db.close()
            yield db
        finally:
            db.drop()

    def compare(self, template: str, *contenders: Callable[[Database], Measurement]) -> list[Measurement]:
        """Each contender's medians. They take turns, on fresh copies, so that a slow spell hits them alike."""
        results: list[list[Measurement]] = [[] for _ in contenders]
        for run in range(1, self.runs + 1):
            for contender, runs in zip(contenders, results, strict=True):
                with self.fresh(template) as db:
                    runs.append(contender(db))
            self.say_run(run, [runs[-1] for runs in results])
        return [median(runs) for runs in results]

    def report(
        self,
        measure: str,
        ours: float,
        peer: float | None = None,
        *,
        unit: str = "",
        at_most: float | None = None,
        within: float | None = None,
        limit: float | None = None,
    ) -> None:
        """Add a row. `at_most` is a target for ours / peer, `within` for that and its inverse, and `limit` for ours."""
        ratio = ours / peer if peer else None
        target, met = None, None
        if at_most is not None:
            target, met = f"ratio <= {at_most:g}", None if peer is None else ours <= at_most * peer
        elif within is not None:
            target, met = f"within {within:g}x", ratio is not None and 1 / within <= ratio <= within
        elif limit is not None:
            target, met = f"<= {limit:,.10g} {unit}".rstrip(), ours <= limit
        self.rows.append(Row(self.case, measure, unit, ours, peer, ratio, target, met))
