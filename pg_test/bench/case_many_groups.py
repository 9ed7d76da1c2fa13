"""The whole job on a million small state groups and on ten million. It runs once, whatever --runs says."""

from contextlib import suppress
from functools import partial

import psycopg

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.bench.state_groups import MB
from pg_test.bench.whole_job import OFFLINE, live, offline
from pg_test.support import many_groups, templates
from pg_test.support.database import Database

GROUPS = 1_000_000


def in_short_batches(db: Database) -> Measurement:
    db.set(batch_time="10ms")
    return offline(db)


def cancelled_after(seconds: float, db: Database) -> Measurement:
    def begin() -> None:
        db.execute(f"SET statement_timeout = {round(seconds * 1000)}")
        with suppress(psycopg.errors.QueryCanceled):
            db.execute(OFFLINE)
            raise RuntimeError("the call ended before it could be cancelled")

    cost = measure(db, begin)
    db.close()
    return cost + offline(db)


def run(bench: Bench) -> None:
    bench.runs, schema = 1, templates.schema(bench.cluster)
    small, large = (
        bench.cluster.template(f"{groups} groups", partial(many_groups.fill, groups=groups), schema)
        for groups in (GROUPS, 10 * GROUPS)
    )
    one, one_live = bench.compare(small, offline, live)
    ten, ten_live, short = bench.compare(large, offline, live, in_short_batches)
    (resumed,) = bench.compare(large, partial(cancelled_after, ten.seconds / 2))
    bench.report("offline: 10 million groups against 1 million", ten.seconds, one.seconds, unit="s", at_most=12)
    bench.report("live: the same", ten_live.seconds, one_live.seconds, unit="s", at_most=12)
    bench.report("offline, batch_time = 10ms against the default", short.seconds, ten.seconds, unit="s", at_most=1.5)
    bench.report("offline, cancelled halfway and called again", resumed.seconds, ten.seconds, unit="s", at_most=1.3)
    for way, cost in [("offline", ten), ("live", ten_live)]:
        bench.report(f"{way}: private memory", cost.backend_bytes / MB, unit="MB", limit=64)
        bench.report(f"{way}: WAL against the database's size", cost.wal_bytes / MB, cost.result[0] / MB, unit="MB")
        bench.report(f"{way}: size after, against before", cost.result[1] / MB, cost.result[0] / MB, unit="MB")
