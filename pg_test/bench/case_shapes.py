"""The registry of shapes: adds and removes, a large sync, and what a clean-up saves a slot."""

import json
import re
import statistics
import time
from collections.abc import Callable

from pg_test.bench import Bench
from pg_test.support.database import Database
from pg_test.support.slot import Service

TABLES, CLIENTS, SECONDS, MANY = 20, 4, 3, 100_000
CREATE = "; ".join(f"CREATE TABLE t{n} (id int PRIMARY KEY, body text)" for n in range(TABLES))
PICK = f"\\set table random(0, {TABLES - 1})\n\\set shape random(1, 1000000000)\n"
ADD = "SELECT prune_shape_add('p', 'c' || :shape, ('t' || :table)::regclass{});\n"
REMOVE = "SELECT prune_shape_remove('p', 'c' || :shape);\n"
CHURN = PICK + ADD.format("") + REMOVE
FILTERED_CHURN = PICK + ADD.format(", '{id}', 'id = ' || :shape") + REMOVE
# Each client has a table of its own, or one would add what another has added.
ALTER = "ALTER PUBLICATION q ADD TABLE t:client_id;\nALTER PUBLICATION q DROP TABLE t:client_id;\n"
# No registry can be faster than this.
BARE_ROW = PICK + "INSERT INTO bare VALUES (:shape) ON CONFLICT DO NOTHING;\nDELETE FROM bare WHERE id = :shape;\n"
INSERT = """INSERT INTO plain SELECT 1, id, "table"::regclass, columns, filter
            FROM jsonb_to_recordset(%s) AS shape (id text, "table" text, columns text[], filter text)"""


def shapes(count: int, *, filtered: bool = False) -> list[dict[str, object]]:
    plain: list[dict[str, object]] = [{"id": f"s{n}", "table": f"t{n % TABLES}"} for n in range(count)]
    return [shape | {"columns": ["id"], "filter": f"id = {n}"} for n, shape in enumerate(plain)] if filtered else plain


def microseconds_a_call(db: Database, script: str, clients: int = CLIENTS, *, durable: bool = False) -> float:
    """A script is two statements, each in a transaction of its own."""
    path = db.cluster.directory / "script.sql"
    path.write_text(script)
    path.chmod(0o644)
    dsn = f"{db.dsn} options=-csynchronous_commit={'on' if durable else 'off'}"
    mode = "simple" if script.startswith("ALTER") else "prepared"
    output = db.cluster.run("pgbench", "-n", "-M", mode, "-f", path, "-c", clients, "-T", SECONDS, dsn)
    return 1e6 / (2 * float(re.findall(r"tps = ([\d.]+)", output)[0]))


def medians(bench: Bench, *contenders: Callable[[], float]) -> list[float]:
    """They take turns, so that a slow spell hits them alike."""
    runs = [[contender() for contender in contenders] for _ in range(bench.runs)]
    return [statistics.median(figures) for figures in zip(*runs, strict=True)]


def churn(bench: Bench) -> None:
    with bench.fresh("template0") as few, bench.fresh("template0") as many:
        Service.start(few, CREATE).sync(shapes(1000))
        few.execute("CREATE PUBLICATION q; CREATE TABLE bare (id int PRIMARY KEY)")
        Service.start(many, CREATE).sync(shapes(MANY))
        ours, filtered, alter, bare, durable, durable_alter, among_few, among_many = medians(
            bench,
            lambda: microseconds_a_call(few, CHURN),
            lambda: microseconds_a_call(few, FILTERED_CHURN),
            lambda: microseconds_a_call(few, ALTER),
            lambda: microseconds_a_call(few, BARE_ROW),
            lambda: microseconds_a_call(few, CHURN, durable=True),
            lambda: microseconds_a_call(few, ALTER, durable=True),
            lambda: microseconds_a_call(few, CHURN, 1),
            lambda: microseconds_a_call(many, CHURN, 1),
        )
    bench.report(f"time per add or remove, {CLIENTS} clients, commits not flushed", ours, unit="us", limit=100)
    bench.report("the same with a filter and columns", filtered, unit="us")
    bench.report("against one ALTER PUBLICATION each, not flushed", ours, alter, unit="us")
    bench.report("against one ALTER PUBLICATION each, flushed", durable, durable_alter, unit="us")
    bench.report("against inserting or deleting one bare row, not flushed", ours, bare, unit="us")
    bench.report("one client among 100,000 shapes against 1,000", among_many, among_few, unit="us", at_most=1.25)


def sync(bench: Bench, *, filtered: bool) -> None:
    text = json.dumps(shapes(MANY, filtered=filtered))

    def seconds(statement: str) -> float:
        with bench.fresh("template0") as db:
            Service.start(db, CREATE, columns=filtered, filters=filtered)
            db.execute("""CREATE TABLE plain (publication bigint, id text COLLATE "C", relation regclass,
                                              columns text[], filter text, PRIMARY KEY (publication, id));
                          CREATE INDEX ON plain (publication, relation)""")
            start = time.perf_counter()
            db.execute(statement, [text])
            return time.perf_counter() - start

    ours, peer = medians(bench, lambda: seconds("SELECT prune_shapes_sync('p', %s)"), lambda: seconds(INSERT))
    kind = "each with its own filter" if filtered else "of whole tables"
    bench.report(f"sync of 100,000 shapes {kind}, against one INSERT", ours, peer, unit="s", at_most=3)


def decoding(bench: Bench) -> None:
    with bench.fresh("template0") as db:
        service = Service.start(db, CREATE)
        service.sync(shapes(TABLES))
        slot = service.slot()

        def decoded(first: int) -> int:
            for table in range(TABLES):
                db.execute(
                    f"INSERT INTO t{table} SELECT n, md5(n::text) FROM generate_series({first}, {first + 999}) n"
                )
            return sum(map(len, slot.messages()))

        service.sync(shapes(2))
        before = decoded(10_000)
        service.prune()
        after = decoded(20_000)
    bench.report(f"decoded with 2 of {TABLES} tables in use, after against before a clean-up", after, before, unit="B")


def run(bench: Bench) -> None:
    bench.cluster.restart(wal_level="logical")
    churn(bench)
    sync(bench, filtered=False)
    sync(bench, filtered=True)
    decoding(bench)
