"""A neglected database before and after, by each of the three drivers, judged by the oracle."""

import time
from collections.abc import Callable

from pg_test.bench import Bench
from pg_test.bench.state_groups import GROUPS, MB
from pg_test.support.database import Database
from pg_test.support.state import STATE_TABLES, assert_clean
from pg_test.support.waiting import wait_until

PARTS = {
    "state tables": STATE_TABLES,
    "cache invalidations": ("cache_invalidation_stream_by_instance",),
    "quarantine": ("synapse_prune.quarantine",),
}
UNFINISHED = "WHERE task IN ('state_groups', 'cache_invalidation') AND status <> 'done'"


def by_prune_now(db: Database) -> None:
    while left := db.rows(f"SELECT * FROM prune_now(offline => true) {UNFINISHED}"):
        if any(row.status != "more" for row in left):
            raise RuntimeError(f"prune_now() is stuck: {left}")


def by_the_worker(db: Database) -> None:
    db.set(enabled=True, state_grace=0, tasks="state_groups, cache_invalidation")
    db.cluster.reload()
    wait_until(lambda: not db.rows(f"SELECT task FROM prune_status {UNFINISHED}"), "the worker", 3600)


def report_sizes(bench: Bench, db: Database, stage: str) -> None:
    for part, tables in PARTS.items():
        size = db.value("SELECT sum(pg_total_relation_size(t))::bigint FROM unnest(%s::regclass[]) t", [list(tables)])
        bench.report(f"{stage}: {part}", size / MB, unit="MB")


def run(bench: Bench) -> None:
    bench.runs = 1
    bench.cluster.restart(shared_preload_libraries="synapse_prune", prune_enabled=False)
    template = bench.workload(groups=GROUPS, cache_rows=1_000_000)
    with bench.fresh(template) as db:
        before = db.oracle()
        report_sizes(bench, db, "before")
        for stage, tasks in (("pruned", None), ("compressed too", ["compress", "reclaim"])):
            db.execute("CALL prune_all(%s, offline => true)", [tasks])
            if tasks:  # a rewrite can leave a few groups without descendants
                db.execute("CALL prune_all('{state_groups}', offline => true)")
            assert_clean(db, before)
            report_sizes(bench, db, stage)
        for notice in db.notices:
            bench.say(notice.message)

    drivers: dict[str, Callable[[Database], None]] = {"prune_now() offline": by_prune_now, "the worker": by_the_worker}
    for name, driver in drivers.items():
        with bench.fresh(template) as db:
            start = time.perf_counter()
            driver(db)
            bench.report(f"time until done, without reclaim, by {name}", time.perf_counter() - start, unit="s")
            assert_clean(db, before)
