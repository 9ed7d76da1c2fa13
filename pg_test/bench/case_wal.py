"""The whole job on ten times the workload: its WAL, and live against offline. It runs once, whatever --runs says."""

from pg_test.bench import Bench
from pg_test.bench.case_scale import multiply
from pg_test.bench.state_groups import GROUPS, MB
from pg_test.bench.whole_job import live, offline


def run(bench: Bench) -> None:
    bench.runs = 1
    bench.cluster.reload(max_wal_size="4GB")
    template = bench.cluster.template("ten times", multiply, bench.workload(groups=GROUPS))
    stopped, running = bench.compare(template, offline, live)
    for way, cost, most in [("live", running, 0.7), ("offline", stopped, 0.25)]:
        wal, size = cost.wal_bytes / MB, cost.result[0] / MB
        bench.report(f"{way}: WAL against the database's size", wal, size, unit="MB", at_most=most)
        bench.report(f"{way}: private memory", cost.backend_bytes / MB, unit="MB", limit=64)
    bench.report("time, live against offline", running.seconds, stopped.seconds, unit="s", at_most=1.3)
