"""Task compress against synapse_auto_compressor, on the workload without its garbage."""

import json
import random
import statistics
import subprocess
import time
from contextlib import ExitStack

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure, measure_program, median
from pg_test.support.database import OWNER, Database
from pg_test.support.homeserver import virtualenv

GROUPS = 200_000
READS = 1500

# Has the installed Synapse say which statements it runs to read a group's whole state, and one key of it.
CAPTURE = """
import json, types
from synapse.storage.databases.state.bg_updates import StateGroupBackgroundUpdateStore as Store
from synapse.storage.engines import PostgresEngine
from synapse.types.state import StateFilter

class Recorder(list):
    def execute(self, sql, args=()):
        self.last = sql.replace("?", "%s"), list(args)[1:]

store = types.SimpleNamespace(database_engine=PostgresEngine.__new__(PostgresEngine))
queries = {}
filters = {"whole state": StateFilter.all(), "one key": StateFilter.from_types([("m.room.topic", "")])}
for name, wanted in filters.items():
    recorder = Recorder()
    Store._get_state_groups_from_groups_txn(store, recorder, [0], wanted)
    queries[name] = recorder.last
print(json.dumps(queries))
"""


def without_garbage(bench: Bench, groups: int) -> str:
    def collect(db: Database) -> None:
        db.execute("CREATE EXTENSION synapse_prune")
        db.execute("SET synapse_prune.quarantine = 0")
        db.execute("CALL prune_all(ARRAY['state_groups'], offline => true)")
        db.execute("DROP EXTENSION synapse_prune")
        db.execute("VACUUM ANALYZE")

    return bench.cluster.template(f"{groups} groups without garbage", collect, bench.workload(groups=groups))


def compress(db: Database) -> Measurement:
    cost = measure(db, lambda: db.execute("CALL prune_all(ARRAY['compress'])"))
    status = db.row("SELECT status, detail FROM prune_history WHERE task = 'compress'")
    if status.status != "done" or "alone" in status.detail:
        raise RuntimeError(f"compress did not finish: {status}")
    return cost


def read_times(*databases: Database, reads: int = READS) -> dict[str, list[float]]:
    """For each of Synapse's queries, each database's mean milliseconds. They take turns on the same groups."""
    python = virtualenv() / "bin/python"
    queries = json.loads(subprocess.run([python, "-c", CAPTURE], check=True, stdout=subprocess.PIPE).stdout)
    used = databases[0].column("SELECT DISTINCT state_group FROM event_to_state_groups ORDER BY 1")
    groups = random.Random(1).sample(used, reads)
    for db in databases:
        db.execute("VACUUM ANALYZE")
        db.execute("SET enable_seqscan = off")  # as Synapse does
    means = {}
    for name, (query, args) in queries.items():
        times: list[list[float]] = [[] for _ in databases]
        for group in groups * 2:
            for db, own in zip(databases, times, strict=True):
                start = time.perf_counter()
                db.execute(query, [group, *args])
                own.append(time.perf_counter() - start)
        means[name] = [1000 * statistics.mean(own[reads:]) for own in times]  # the first pass warms the cache
    return means


def rows_per_chain(db: Database) -> float:
    """The mean number of rows that a read of a whole state goes through. Unlike its time, this has no noise."""
    own = "(SELECT count(*) FROM state_groups_state WHERE state_group = {})"
    return float(
        db.value(f"""
            WITH RECURSIVE chain(id, rows) AS (
                SELECT id, {own.format("id")} FROM state_groups
                WHERE NOT EXISTS (SELECT FROM state_group_edges WHERE state_group = id)
              UNION ALL
                SELECT e.state_group, rows + {own.format("e.state_group")}
                FROM chain JOIN state_group_edges e ON prev_state_group = id)
            SELECT avg(rows) FROM chain""")
    )


def run(bench: Bench) -> None:
    template, program = without_garbage(bench, GROUPS), bench.peer("COMPRESSOR")
    our_runs, peer_runs = [], []
    with ExitStack() as stack:
        # As in `bench.compare`, but the last run's databases are kept to be looked at.
        for number in range(1, bench.runs + 1):
            stack.close()
            db = stack.enter_context(bench.fresh(template))
            our_runs.append(compress(db))
            if program:
                peer_db = stack.enter_context(bench.fresh(template))
                options = "-p", peer_db.dsn_for(OWNER), "-c", 500, "-n", 100_000
                peer_runs.append(measure_program(peer_db, program, *options))
            bench.say_run(number, our_runs[-1:] + peer_runs[-1:])
        ours, peer = median(our_runs), median(peer_runs) if program else None

        shallow_db = stack.enter_context(bench.fresh(template))
        before = shallow_db.oracle()
        shallow_db.set(max_hops=64)
        compress(shallow_db)
        after, shallow, theirs = db.oracle(), shallow_db.oracle(), peer_db.oracle() if program else None
        results, databases = [after, shallow], [db, peer_db] if program else [db]

        bench.report("time", ours.seconds, peer.seconds if peer else None, unit="s", at_most=1 / 20)
        bench.report("state rows before", before.state_rows)
        bench.report("state rows", after.state_rows, theirs and theirs.state_rows, limit=260_000)
        bench.report("greatest depth", after.max_hops, theirs and theirs.max_hops, limit=99)
        bench.report("mean depth", after.mean_hops, theirs and theirs.mean_hops, limit=57)
        bench.report("state rows with max_hops = 64", shallow.state_rows, theirs and theirs.state_rows, at_most=1)
        bench.report("WAL", ours.wal_bytes / 2**20, peer.wal_bytes / 2**20 if peer else None, unit="MB")
        bench.report(
            "private memory", ours.backend_bytes / 2**20, peer.child_bytes / 2**20 if peer else None, unit="MB"
        )
        bench.report(
            "longest transaction", ours.longest_transaction, peer.longest_transaction if peer else None, unit="s"
        )
        for name, (own, *others) in read_times(*databases).items():
            bench.report(f"Synapse reads {name}", own, others[0] if others else None, unit="ms", at_most=1)
        bench.report("rows in a chain, mean", *map(rows_per_chain, databases))
        if theirs:
            peer_db.close()
            takeover = compress(peer_db)
            results.append(peer_db.oracle())
            bench.report("time to take over from the peer", takeover.seconds, unit="s")
            bench.report("state rows after that", results[-1].state_rows, theirs.state_rows, at_most=1)
            bench.report("greatest depth after that", results[-1].max_hops, theirs.max_hops, limit=99)
        if any((result.digest, result.broken) != (before.digest, 0) for result in results):
            raise RuntimeError(f"compress changed some state: {before} became {results}")
