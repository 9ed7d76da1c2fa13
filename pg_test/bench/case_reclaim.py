"""Giving space back, beside VACUUM FULL, while a client reads and writes the same tables."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.support.database import Database
from pg_test.support.workload import cache_rows_script

MB = 1 << 20
CACHE = "cache_invalidation_stream_by_instance"
TABLES = ["state_groups_state", "state_groups", "state_group_edges", CACHE]
REMOVE_GARBAGE = f"""
    CREATE TEMP TABLE garbage AS
    WITH RECURSIVE live(id) AS (
        SELECT state_group FROM event_to_state_groups
        UNION SELECT prev_state_group FROM live JOIN state_group_edges ON state_group = id)
    SELECT id FROM state_groups EXCEPT SELECT id FROM live;
    DELETE FROM state_groups_state USING garbage WHERE state_group = id;
    DELETE FROM state_group_edges USING garbage WHERE state_group = id;
    DELETE FROM state_groups USING garbage WHERE state_groups.id = garbage.id;
    DELETE FROM {CACHE} WHERE invalidation_ts < extract(epoch FROM now() - interval '7 days') * 1000"""
# Sparse pages are the hard case for moving rows, and what compress leaves behind.
THIN_OUT = "DELETE FROM state_groups_state WHERE abs(hashtext(event_id || state_group)) % 6 <> 0"
CLIENT = [
    "SELECT count(*) FROM state_groups_state WHERE state_group = 1000",
    "SELECT FROM state_groups WHERE id = (SELECT max(id) FROM state_groups) FOR KEY SHARE",
    "INSERT INTO state_groups_state VALUES (0, '!room:example.org', 'm.room.topic', '', '$event')",
    f"INSERT INTO {CACHE} VALUES (nextval('cache_invalidation_stream_seq'), 'master', 'get_user', '{{}}', 0)",
]


def beside_a_client(statement: str, results: list[tuple[int, float]]) -> Callable[[Database], Measurement]:
    """Adds to `results` the tables' size afterwards, and the time of the client's slowest statement."""

    def contender(db: Database) -> Measurement:
        db.set(reclaim_tables=", ".join(TABLES))
        finished, connection = threading.Event(), db.connect()
        connection.execute("SET synchronous_commit = off")  # time its waits for us, not for the disk

        def client() -> float:
            slowest = 0.0
            while not finished.wait(0.01):
                for query in CLIENT:
                    start = time.perf_counter()
                    connection.execute(query)
                    slowest = max(slowest, time.perf_counter() - start)
            return slowest

        with ThreadPoolExecutor(1) as pool:
            slowest = pool.submit(client)
            try:
                cost = measure(db, lambda: db.execute(statement))
            finally:
                finished.set()
        for notice in db.notices[-2:]:
            print(notice.message, file=sys.stderr)
        size = db.value("SELECT sum(pg_total_relation_size(t))::bigint FROM unnest(%s::regclass[]) t", [TABLES])
        results.append((size, slowest.result()))
        return cost

    return contender


def run(bench: Bench) -> None:
    add_cache_rows = partial(Database.execute, query=cache_rows_script(1_000_000, days=365))
    template = bench.cluster.template("cache rows", add_cache_rows, bench.workload(groups=200_000))
    for name, statement in [("garbage removed", REMOVE_GARBAGE), ("5 in 6 state rows removed", THIN_OUT)]:
        template = bench.cluster.template(name, partial(Database.execute, query=statement), template)
        our_results: list[tuple[int, float]] = []
        peer_results: list[tuple[int, float]] = []
        ours, peer = bench.compare(
            template,
            beside_a_client("CALL prune_all('{reclaim}')", our_results),
            beside_a_client(f"VACUUM FULL {', '.join(TABLES)}", peer_results),
        )
        # The worst run counts.
        our_size, our_wait = map(max, zip(*our_results, strict=True))
        peer_size, peer_wait = map(max, zip(*peer_results, strict=True))
        bench.report(f"{name}: tables and indexes after", our_size / MB, peer_size / MB, unit="MB", at_most=1.2)
        bench.report(f"{name}: slowest client statement", our_wait * 1000, peer_wait * 1000, unit="ms", limit=250)
        time_target, wal_target = (4, 2.5) if statement == THIN_OUT else (None, None)
        bench.report(f"{name}: time", ours.seconds, peer.seconds, unit="s", at_most=time_target)
        bench.report(f"{name}: WAL", ours.wal_bytes / MB, peer.wal_bytes / MB, unit="MB", at_most=wal_target)
