"""Task compress against synapse_auto_compressor, on the workload without its garbage."""

import json
import random
import statistics
import subprocess
import time
from contextlib import ExitStack

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure, measure_program
from pg_test.bench.state_groups import MB, finder_and_deletes
from pg_test.support.database import OWNER, Database
from pg_test.support.homeserver import virtualenv
from pg_test.support.state import STATE_TABLES

GROUPS = 200_000
READS = 1500
SIZE = "SELECT pg_database_size(current_database())"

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


def whole_job(db: Database) -> Measurement:
    cost = measure(db, lambda: db.execute("CALL prune_all(offline => true)"))
    cost.result = db.value(SIZE)
    return cost


def run(bench: Bench) -> None:
    """The compressor takes minutes, so it runs once."""
    workload, template = bench.workload(groups=GROUPS), without_garbage(bench, GROUPS)
    finder, program = bench.peer("FINDER"), bench.peer("COMPRESSOR")
    (ours,), (offline,) = bench.compare(template, compress), bench.compare(workload, whole_job)
    with ExitStack() as stack:
        db = stack.enter_context(bench.fresh(template))
        compress(db)
        peer, recipe = None, None
        if program:
            peer_db = stack.enter_context(bench.fresh(workload if finder else template))
            finding = finder_and_deletes(finder, peer_db) if finder else None
            peer = measure_program(peer_db, program, "-p", peer_db.dsn_for(OWNER), "-c", 500, "-n", 100_000)
            peer_db.close()
            if finding:
                copy = bench.cluster.create_database(peer_db.name, extension=False)
                recipe = finding + peer + measure(copy, lambda: copy.execute(f"VACUUM FULL {', '.join(STATE_TABLES)}"))
                recipe.result = copy.value(SIZE)
                copy.drop()
        name = "offline, from start to smallest file"
        bench.report(f"{name}: time", offline.seconds, recipe.seconds if recipe else None, unit="s", at_most=0.03)
        bench.report("its WAL", offline.wal_bytes / MB, recipe.wal_bytes / MB if recipe else None, unit="MB", limit=300)
        bench.report("its database after", offline.result / MB, recipe.result / MB if recipe else None, unit="MB")
        bench.report("its private memory", offline.backend_bytes / MB, unit="MB", limit=128)

        shallow_db = stack.enter_context(bench.fresh(template))
        before = shallow_db.oracle()
        shallow_db.set(max_hops=64)
        compress(shallow_db)
        after, shallow, theirs = db.oracle(), shallow_db.oracle(), peer_db.oracle() if program else None
        results, databases = [after, shallow], [db, peer_db] if program else [db]

        bench.report("compress: time", ours.seconds, peer.seconds if peer else None, unit="s", at_most=1 / 20)
        bench.report("state rows", after.state_rows, theirs and theirs.state_rows, limit=260_000)
        bench.report("greatest depth", after.max_hops, theirs and theirs.max_hops, limit=99)
        bench.report("mean depth", after.mean_hops, theirs and theirs.mean_hops, limit=57)
        bench.report("state rows with max_hops = 64", shallow.state_rows, theirs and theirs.state_rows, at_most=1)
        bench.report("WAL", ours.wal_bytes / MB, peer.wal_bytes / MB if peer else None, unit="MB")
        bench.report("private memory", ours.backend_bytes / MB, peer.child_bytes / MB if peer else None, unit="MB")
        for name, (own, *others) in read_times(*databases).items():
            bench.report(f"Synapse reads {name}", own, others[0] if others else None, unit="ms", at_most=1)
        if theirs:
            peer_db.close()
            peer_db.execute("DROP TABLE state_compressor_state, state_compressor_progress")
            peer_db.execute("DROP TABLE state_compressor_total_progress")
            compress(peer_db)
            results.append(peer_db.oracle())
            at_most = 1 if theirs.max_hops <= 99 else None  # shortening its chains takes rows
            bench.report("state rows after taking over", results[-1].state_rows, theirs.state_rows, at_most=at_most)
            bench.report("greatest depth after that", results[-1].max_hops, theirs.max_hops, limit=99)
        if any((result.digest, result.broken) != (before.digest, 0) for result in results):
            raise RuntimeError(f"compress changed some state: {before} became {results}")
