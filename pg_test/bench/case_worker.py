"""What the worker costs a running Synapse, at its default pace and with a backlog.

A run lasts until the backlog is gone, which takes minutes and gives thousands of sends, so there is only one.
"""

from functools import partial

from pg_test.bench import Bench
from pg_test.bench.measure import measure
from pg_test.bench.sends import Sends
from pg_test.bench.state_groups import GROUPS, date_events
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

BATCH_SECONDS = 0.1  # the default batch_time
SPELL_SECONDS = 3
TASKS = "positions, cache_invalidation, state_groups"
UNFINISHED = "SELECT count(*) FROM prune_status WHERE status NOT IN ('done', 'off')"


def run(bench: Bench) -> None:
    bench.runs = 1
    bench.cluster.restart(shared_preload_libraries="synapse_prune", prune_enabled=False, prune_tasks=TASKS)
    bench.cluster.reload(prune_state_grace=0)  # no waiting, so that the worker is busy throughout
    template = bench.cluster.template("dated", date_events, bench.workload(groups=GROUPS, cache_rows=4_000_000))
    with bench.fresh(template) as db:
        unpaced = measure(db, partial(work_off_backlog, db))
    with bench.fresh(template) as db, Homeserver(db) as homeserver:
        sends = Sends(db, homeserver)
        while db.value(UNFINISHED):
            if sends.seconds_beside_worker > 200 * unpaced.seconds:
                raise RuntimeError(f"the worker does not finish: {db.rows('SELECT * FROM prune_status')}")
            for with_worker in (True, False):
                sends.spell(with_worker, lambda seconds: seconds < SPELL_SECONDS)
    sends.report(bench, "pruning")
    name = "time for the backlog, against duty_cycle = 100 without Synapse"
    bench.report(name, sends.seconds_beside_worker, unpaced.seconds, unit="s", at_most=15)
    bench.report(
        "longest transaction against batch_time", unpaced.longest_transaction, BATCH_SECONDS, unit="s", at_most=3
    )


def work_off_backlog(db: Database) -> None:
    db.cluster.reload(prune_enabled=True, prune_duty_cycle=100)
    wait_until(lambda: not db.value(UNFINISHED), "the worker to finish", timeout=3600)
    db.cluster.reload(prune_enabled=False, prune_duty_cycle=None)
