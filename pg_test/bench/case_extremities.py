"""Three million rows of stream_ordering_to_exterm, from a room with 1,000 forward extremities, at the defaults."""

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.bench.state_groups import MB
from pg_test.support import runaway, templates
from pg_test.support.database import Database

TABLE = "stream_ordering_to_exterm"
SIZE = f"SELECT pg_total_relation_size('{TABLE}')"
HEADS, SETS = 1000, 3000


def fill(db: Database) -> None:
    db.execute(f"UPDATE events SET received_ts = {runaway.NOW_MS} - 7200000")
    last = db.value("SELECT event_id FROM events ORDER BY stream_ordering DESC LIMIT 1")
    db.execute("SET session_replication_role = replica")
    db.execute("UPDATE events SET stream_ordering = greatest(stream_ordering, %s) WHERE event_id = %s", [SETS, last])
    runaway.extremities(db, db.value("SELECT room_id FROM events WHERE event_id = %s", [last]), HEADS, SETS)
    db.execute("VACUUM ANALYZE")


def run(bench: Bench) -> None:
    def ours(db: Database) -> Measurement:
        before = db.value(SIZE)
        cost = measure(db, lambda: db.execute("CALL prune_all()"))
        cost.result = (before, db.value(SIZE))
        return cost

    def by_hand(db: Database) -> Measurement:
        statements = [f"DELETE FROM {TABLE} WHERE stream_ordering < {SETS}", f"VACUUM FULL {TABLE}"]
        return measure(db, lambda: list(map(db.execute, statements)))

    template = bench.cluster.template("many extremities", fill, templates.fixture(bench.cluster))
    cost, peer = bench.compare(template, ours, by_hand)
    before, after = cost.result
    bench.report("the table after, against before", after / MB, before / MB, unit="MB", at_most=0.05)
    bench.report("private memory", cost.backend_bytes / MB, unit="MB", limit=64)
    bench.report("time of all tasks, against DELETE and VACUUM FULL", cost.seconds, peer.seconds, unit="s")
