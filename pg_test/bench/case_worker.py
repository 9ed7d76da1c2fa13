"""What the worker costs a running Synapse, at its default pace and with a backlog.

A run lasts until the backlog is gone, which takes minutes and gives thousands of sends, so there is only one.
"""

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
SPELL_SECONDS = 3
RECLAIM_SPELL_SECONDS = 20  # each pause stops a vacuum
RECLAIM_SPELLS = 3
SENDS_PER_SECOND = 25
TASKS = "positions, cache_invalidation, state_groups"
UNFINISHED = "SELECT count(*) FROM prune_status WHERE status NOT IN ('done', 'off')"
BUSY = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND backend_type = 'synapse_prune worker'"


class Sends:
    """The milliseconds that sends take at a steady rate, while the worker has work and while it is paused."""

    def __init__(self, db: Database, send: Callable[[], object]) -> None:
        self.db, self.send = db, send
        self.times: dict[bool, list[float]] = {True: [], False: []}
        self.seconds_beside_worker = 0.0

    def is_busy(self) -> bool:
        return bool(self.db.cluster.admin.value(BUSY, [self.db.name]))

    def take_turns(self, seconds: float) -> None:
        for pruning in (True, False):
            self.db.cluster.reload(prune_enabled=pruning)
            if not pruning:
                wait_until(lambda: not self.is_busy(), "the worker to leave")
            end = time.monotonic() + seconds
            while (start := time.monotonic()) < end:
                self.send()
                took = time.monotonic() - start
                if self.is_busy() == pruning:
                    self.times[pruning].append(1000 * took)
                time.sleep(max(0.0, start + 1 / SENDS_PER_SECOND - time.monotonic()))
        self.seconds_beside_worker += seconds

    def report(self, bench: Bench, work: str) -> None:
        beside, alone = self.times[True], self.times[False]
        p99 = [statistics.quantiles(times, n=100)[98] for times in (beside, alone)]
        bench.report(f"{work}: p99 of a send, with and without", *p99, unit="ms", at_most=1.1)
        bench.report(f"{work}: median", statistics.median(beside), statistics.median(alone), unit="ms")
        bench.report(f"{work}: sends", len(beside), len(alone))


def run(bench: Bench) -> None:
    bench.runs = 1
    bench.cluster.restart(shared_preload_libraries="synapse_prune", prune_enabled=False, prune_tasks=TASKS)
    bench.cluster.reload(prune_state_grace=0)  # no waiting, so that the worker is busy throughout
    template = bench.cluster.template("dated", date_events, bench.workload(groups=GROUPS, cache_rows=4_000_000))
    with bench.fresh(template) as db:
        unpaced = measure(db, partial(work_off_backlog, db))
    with bench.fresh(template) as db, Homeserver(db) as homeserver:
        api = homeserver.api
        send = partial(api.send, api.admin, api.create_room(api.admin))
        for _ in range(100):
            send()
        pruning, reclaiming = Sends(db, send), Sends(db, send)
        pruning.take_turns(SPELL_SECONDS)
        while db.value(UNFINISHED):
            if pruning.seconds_beside_worker > 200 * unpaced.seconds:
                raise RuntimeError(f"the worker does not finish: {db.rows('SELECT * FROM prune_status')}")
            pruning.take_turns(SPELL_SECONDS)
        bench.cluster.reload(prune_tasks="reclaim")
        for _ in range(RECLAIM_SPELLS):
            reclaiming.take_turns(RECLAIM_SPELL_SECONDS)
    pruning.report(bench, "pruning")
    reclaiming.report(bench, "reclaim")
    name = "time for the backlog, against duty_cycle = 100 without Synapse"
    bench.report(name, pruning.seconds_beside_worker, unpaced.seconds, unit="s")
    bench.report(
        "longest transaction against batch_time", unpaced.longest_transaction, BATCH_SECONDS, unit="s", at_most=3
    )


def work_off_backlog(db: Database) -> None:
    db.cluster.reload(prune_enabled=True, prune_duty_cycle=100)
    wait_until(lambda: not db.value(UNFINISHED), "the worker to finish", timeout=3600)
    db.cluster.reload(prune_enabled=False, prune_duty_cycle=None)
