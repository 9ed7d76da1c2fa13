"""What the worker costs a running Synapse, at its default pace and with a backlog."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from pg_test.bench import Bench
from pg_test.bench.measure import measure
from pg_test.bench.state_groups import GROUPS, date_events
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

BATCH_SECONDS = 0.1  # the default batch_time
SPELL_SECONDS = 4
SPELLS = 8  # of each kind, in each run
SENDS_PER_SECOND = 25
TASKS = "positions, cache_invalidation, state_groups"
UNFINISHED = "SELECT count(*) FROM prune_status WHERE status NOT IN ('done', 'off')"
BUSY = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND backend_type = 'synapse_prune worker'"


def p99(seconds: list[float]) -> float:
    return statistics.quantiles(seconds, n=100)[98]


def spell(db: Database, send: Callable[[], object], pruning: bool) -> list[float]:
    """The times of sends at a steady rate. With `pruning`, only of those while the worker has work."""

    def is_busy() -> bool:
        return bool(db.cluster.admin.value(BUSY, [db.name]))

    if pruning and not db.value(UNFINISHED):
        return []
    db.cluster.reload(prune_enabled=pruning)
    if not pruning:
        wait_until(lambda: not is_busy(), "the worker to leave")
    times, end = [], time.monotonic() + SPELL_SECONDS
    while (start := time.monotonic()) < end:
        send()
        took = time.monotonic() - start
        if is_busy() == pruning:
            times.append(took)
        time.sleep(max(0.0, start + 1 / SENDS_PER_SECOND - time.monotonic()))
    return times


def run(bench: Bench) -> None:
    bench.cluster.restart(shared_preload_libraries="synapse_prune", prune_enabled=False, prune_tasks=TASKS)
    bench.cluster.reload(prune_state_grace=0)  # no waiting, so that the worker is busy throughout
    template = bench.cluster.template("dated", date_events, bench.workload(groups=GROUPS, cache_rows=4_000_000))
    times: dict[bool, list[float]] = {True: [], False: []}
    longest = []
    for _ in range(bench.runs):
        with bench.fresh(template) as db, Homeserver(db) as homeserver:
            api = homeserver.api
            room = api.create_room(api.admin)
            for _ in range(100):
                api.send(api.admin, room)
            for pruning in (False, True) * SPELLS:
                times[pruning] += spell(db, partial(api.send, api.admin, room), pruning)
        bench.cluster.reload(prune_enabled=False)
        with bench.fresh(template) as db:
            longest.append(measure(db, partial(work_off_backlog, db)).longest_transaction)
    bench.say(f"{len(times[True])} sends beside the worker, {len(times[False])} without")
    bench.report(
        "p99 of a send, with and without", 1000 * p99(times[True]), 1000 * p99(times[False]), unit="ms", at_most=1.1
    )
    medians = [1000 * statistics.median(times[pruning]) for pruning in (True, False)]
    bench.report("median of a send, with and without", *medians, unit="ms")
    bench.report(
        "longest transaction against batch_time", statistics.median(longest), BATCH_SECONDS, unit="s", at_most=3
    )


def work_off_backlog(db: Database) -> None:
    db.cluster.reload(prune_enabled=True, prune_duty_cycle=100)
    wait_until(lambda: not db.value(UNFINISHED), "the worker to finish", timeout=3600)
    db.cluster.reload(prune_enabled=False, prune_duty_cycle=None)
