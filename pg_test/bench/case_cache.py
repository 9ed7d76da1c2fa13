"""A backlog of cache invalidations, against one plain DELETE of the same rows."""

import time

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.support.database import Database
from pg_test.support.sparse import spread_ids

ROWS = 4_000_000
TABLE = "cache_invalidation_stream_by_instance"
PRUNE = "CALL prune_all('{cache_invalidation}')"
OFFLINE = "CALL prune_all('{cache_invalidation, reclaim}', offline => true)"
DELETE = f"""DELETE FROM {TABLE}
             WHERE invalidation_ts < (SELECT (extract(epoch FROM now() - interval '7 days') * 1000)::bigint)"""


def removing(db: Database, *statements: str) -> Measurement:
    """The result is the number of rows removed. Both contenders start with the table and its indexes in memory."""
    db.execute("CREATE EXTENSION pg_prewarm")
    db.execute(f"SELECT pg_prewarm('{TABLE}')")
    db.execute(f"SELECT pg_prewarm(indexrelid) FROM pg_index WHERE indrelid = '{TABLE}'::regclass")
    cost = measure(db, lambda: [db.execute(statement) for statement in statements])
    cost.result = ROWS - db.value(f"SELECT count(*) FROM {TABLE}")
    return cost


def quarters(db: Database, total: int) -> list[float]:
    """Rows a second in each quarter of the backlog. Each call is a new run, which must find its place again."""
    rows, seconds = [0] * 4, [0.0] * 4
    while True:
        quarter, start = min(3, 4 * sum(rows) // total), time.perf_counter()
        outcome = db.prune("cache_invalidation", budget="0.1 s")
        rows[quarter] += outcome.rows_removed
        seconds[quarter] += time.perf_counter() - start
        if outcome.status != "more":
            return [count / spent for count, spent in zip(rows, seconds, strict=True)]


def run(bench: Bench) -> None:
    template = bench.workload(groups=0, cache_rows=ROWS)
    ours, peer = bench.compare(template, lambda db: removing(db, PRUNE), lambda db: removing(db, DELETE))
    if abs(ours.result - peer.result) > ROWS / 1000:
        raise RuntimeError(f"prune_all removed {ours.result} rows, but the DELETE {peer.result}")
    bench.report("time against one DELETE", ours.seconds, peer.seconds, unit="s", at_most=1.2)
    bench.report("longest transaction", ours.longest_transaction, peer.longest_transaction, unit="s")
    bench.report("peak private memory", ours.backend_bytes / 2**20, unit="MB", limit=64)

    offline, recipe = bench.compare(
        template, lambda db: removing(db, OFFLINE), lambda db: removing(db, DELETE, f"VACUUM FULL {TABLE}")
    )
    name = "offline, rows and file, against DELETE and VACUUM FULL"
    bench.report(f"{name}: time", offline.seconds, recipe.seconds, unit="s", at_most=0.5)
    bench.report("its WAL", offline.wal_bytes / 2**20, recipe.wal_bytes / 2**20, unit="MB", at_most=0.1)
    bench.report("its private memory", offline.backend_bytes / 2**20, unit="MB", limit=64)

    spread = bench.cluster.template("sparse", lambda db: spread_ids(db, 200), template)
    (sparse,) = bench.compare(spread, lambda db: removing(db, PRUNE))
    bench.report("ids 200 apart, against dense ones", sparse.seconds, ours.seconds, unit="s", at_most=1.2)

    with bench.fresh(template) as db:
        rates = quarters(db, ours.result)
        bench.report("time per row, last quarter against first", 1e6 / rates[3], 1e6 / rates[0], unit="us", at_most=1.5)
        db.set(stream_retention="169h")  # rows keep coming of age, and this round is to be idle
        db.prune("cache_invalidation")
        (idle,) = db.value("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT prune_now('{cache_invalidation}')")
        buffers = idle["Plan"]["Shared Hit Blocks"] + idle["Plan"]["Shared Read Blocks"]
        bench.report("buffers read by an idle run before vacuum", buffers, limit=300)
