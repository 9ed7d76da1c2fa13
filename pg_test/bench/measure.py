"""What an action costs, as seen from outside by a thread that samples every few milliseconds."""

import dataclasses
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from pg_test.support.database import Database

SAMPLE_SECONDS = 0.01
BACKENDS = """SELECT pid, coalesce(extract(epoch FROM clock_timestamp() - xact_start), 0)::float8
              FROM pg_stat_activity WHERE datname = %s"""


@dataclasses.dataclass
class Measurement:
    seconds: float = 0
    backend_bytes: int = 0  # the largest backend's peak private memory, so without shared buffers
    child_bytes: int = 0  # the peak resident memory of a program started by `measure_program`
    wal_bytes: int = 0
    longest_transaction: float = 0  # seconds; low by up to one sampling interval
    result: Any = None  # what the action returned

    def __add__(self, later: "Measurement") -> "Measurement":
        """The cost of two actions, one after the other."""
        return Measurement(
            self.seconds + later.seconds,
            max(self.backend_bytes, later.backend_bytes),
            max(self.child_bytes, later.child_bytes),
            self.wal_bytes + later.wal_bytes,
            max(self.longest_transaction, later.longest_transaction),
            later.result,
        )


def median(runs: Sequence[Measurement]) -> Measurement:
    """Each figure's own median, with the last run's result."""
    figures = [field.name for field in dataclasses.fields(Measurement) if field.name != "result"]
    medians = {name: statistics.median(getattr(run, name) for run in runs) for name in figures}
    return Measurement(**medians, result=runs[-1].result)


def memory(pid: int, field: str) -> int:
    """Bytes from /proc/PID/status, or 0 once the process has gone."""
    with suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith(f"{field}:"):
                return int(line.split()[1]) * 1024
    return 0


def measure(db: Database, action: Callable[[], object]) -> Measurement:
    """Covers every backend in the database, the worker's too. The sampler connects to another, so `offline` works."""
    cost, finished = Measurement(), threading.Event()
    with db.cluster.admin.connect() as watcher, ThreadPoolExecutor(1) as pool:

        def sample() -> None:
            last = False
            while not last:
                last = finished.wait(SAMPLE_SECONDS)
                for pid, age in watcher.execute(BACKENDS, [db.name]):
                    cost.backend_bytes = max(cost.backend_bytes, memory(pid, "RssAnon"))
                    cost.longest_transaction = max(cost.longest_transaction, age)

        position = db.cluster.admin.value("SELECT pg_current_wal_insert_lsn()::text")
        sampler = pool.submit(sample)
        start = time.perf_counter()
        try:
            cost.result = action()
            cost.seconds = time.perf_counter() - start
        finally:
            finished.set()
        sampler.result()
    cost.wal_bytes = int(db.cluster.admin.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [position]))
    return cost


def measure_program(db: Database, *command: object, then: Callable[[str], object] | None = None) -> Measurement:
    """Run a program in a scratch directory. The result is its output, or what `then`, also timed, makes of that."""
    peak = 0

    def action() -> object:
        nonlocal peak
        with tempfile.TemporaryDirectory() as scratch:
            output, errors = Path(scratch, ".stdout"), Path(scratch, ".stderr")
            with output.open("w") as stdout, errors.open("w") as stderr:
                env = db.cluster.env | {"PGDATABASE": db.name}
                child = subprocess.Popen([*map(str, command)], cwd=scratch, env=env, stdout=stdout, stderr=stderr)
            with child:
                # Not wait4's ru_maxrss, which starts from this process's own size.
                while child.poll() is None:
                    peak = max(peak, memory(child.pid, "VmHWM"))
                    time.sleep(SAMPLE_SECONDS / 2)
            if child.returncode:
                raise RuntimeError(f"{command[0]} failed:\n{errors.read_text()[-2000:]}")
            return then(output.read_text()) if then else output.read_text()

    return dataclasses.replace(measure(db, action), child_bytes=peak)
