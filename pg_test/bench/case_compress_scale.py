"""Task compress on two very large rooms: its memory, and its time against one COPY of their rows to nowhere.

Each takes minutes, so it runs once whatever --runs says. SNAPSHOTS in the environment makes the second smaller.
"""

import os
import shutil

from pg_test.bench import Bench
from pg_test.bench.case_compress import compress
from pg_test.bench.measure import Measurement, measure
from pg_test.support import templates
from pg_test.support.changing_room import Shape
from pg_test.support.database import Database

BYTES_PER_ROW = 2 * 300  # in the template and in its copy
ROOM_FOR_WAL = 16 * 2**30


def copy_to_nowhere(db: Database) -> Measurement:
    return measure(db, lambda: db.execute("COPY state_groups_state TO '/dev/null'"))


def offline(db: Database) -> Measurement:
    return measure(db, lambda: db.execute("CALL prune_all('{compress}', offline => true)"))


def run(bench: Bench) -> None:
    bench.runs, schema = 1, templates.schema(bench.cluster)
    # With a snapshot in every hundred groups, it would take 300 GB.
    name, many_groups = "100,000 members, 1,000,000 groups", Shape(100_000, 1_000_000, 50_000)
    (cost,) = bench.compare(bench.cluster.template(name, many_groups.fill, schema), compress)
    bench.report(f"{name}: private memory", cost.backend_bytes / 2**20, unit="MB", limit=128)
    bench.report(f"{name}: time", cost.seconds, unit="s")

    fitting = (shutil.disk_usage(bench.cluster.data).free - ROOM_FOR_WAL) // (16_000 * BYTES_PER_ROW)
    snapshots = min(int(os.environ.get("SNAPSHOTS", 5000)), max(100, fitting // 100 * 100))
    name = f"{snapshots:,} snapshots of 16,000 rows"
    template = bench.cluster.template(name, Shape(16_000, snapshots, 1).fill, schema)
    live, alone, copy = bench.compare(template, compress, offline, copy_to_nowhere)
    bench.report(f"{name}: private memory", live.backend_bytes / 2**20, unit="MB", limit=128)
    bench.report(f"{name}: time, against COPY", live.seconds, copy.seconds, unit="s", at_most=4)
    bench.report("the same offline", alone.seconds, copy.seconds, unit="s", at_most=4)
