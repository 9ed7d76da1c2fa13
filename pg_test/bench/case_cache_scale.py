"""The whole job on 40 million cache rows against 4 million. It runs once, whatever --runs says."""

from pg_test.bench import Bench
from pg_test.bench.case_cache import ROWS
from pg_test.bench.state_groups import MB
from pg_test.bench.whole_job import live, offline


def run(bench: Bench) -> None:
    bench.runs = 1
    small, large = (
        bench.compare(bench.workload(groups=0, cache_rows=rows), offline, live) for rows in (ROWS, 10 * ROWS)
    )
    for way, one, ten in zip(["offline", "live"], small, large, strict=True):
        bench.report(f"{way}: 40 million rows against 4 million", ten.seconds, one.seconds, unit="s", at_most=12)
        bench.report(f"{way}: private memory", ten.backend_bytes / MB, unit="MB", limit=64)
