"""A steady stream of messages to a real Synapse, timed while the worker has work and while it is paused."""

import statistics
import time
from collections.abc import Callable
from functools import partial

from pg_test.bench import Bench
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

SENDS_PER_SECOND = 25
WARM_UP = 100
BUSY = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND backend_type = 'synapse_prune worker'"


class Sends:
    def __init__(self, db: Database, homeserver: Homeserver) -> None:
        api = homeserver.api
        self.db, self.send = db, partial(api.send, api.admin, api.create_room(api.admin))
        self.milliseconds: dict[bool, list[float]] = {True: [], False: []}
        self.seconds_beside_worker = 0.0
        for _ in range(WARM_UP):
            self.send()

    def is_busy(self) -> bool:
        return bool(self.db.cluster.admin.value(BUSY, [self.db.name]))

    def spell(self, with_worker: bool, goes_on: Callable[[float], bool]) -> None:
        """Sends for as long as `goes_on` accepts the seconds so far."""
        self.db.cluster.reload(prune_enabled=with_worker)
        if not with_worker:
            wait_until(lambda: not self.is_busy(), "the worker to leave")
        began = time.monotonic()
        while goes_on(time.monotonic() - began):
            start = time.monotonic()
            self.send()
            took = time.monotonic() - start
            if self.is_busy() == with_worker:
                self.milliseconds[with_worker].append(1000 * took)
            time.sleep(max(0.0, start + 1 / SENDS_PER_SECOND - time.monotonic()))
        self.seconds_beside_worker += with_worker * (time.monotonic() - began)

    def report(self, bench: Bench, work: str) -> None:
        beside, alone = self.milliseconds[True], self.milliseconds[False]
        p99 = [statistics.quantiles(times, n=100)[98] for times in (beside, alone)]
        bench.report(f"{work}: p99 of a send, with and without", *p99, unit="ms", at_most=1.1)
        bench.report(f"{work}: median", statistics.median(beside), statistics.median(alone), unit="ms")
        bench.say(f"{len(beside):,} sends beside the worker, and {len(alone):,} without")
