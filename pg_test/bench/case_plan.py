"""The total of prune_plan(), against what two calls of prune_all() at the defaults give back and take."""

from functools import partial

from pg_test.bench import Bench
from pg_test.bench.measure import measure
from pg_test.bench.state_groups import GROUPS, MB
from pg_test.support import templates
from pg_test.support.room_copies import copy_rooms
from pg_test.support.state import pass_grace

COPIES = 30
TOTAL = "SELECT bytes, takes FROM prune_plan() WHERE step = 'total'"
SIZE = "SELECT pg_database_size(current_database())"


def run(bench: Bench) -> None:
    bench.runs, cluster, grow = 1, bench.cluster, partial(copy_rooms, times=COPIES)
    sources = {
        "workload": bench.workload(groups=GROUPS),
        "lone server": cluster.template("many rooms", grow, templates.fixture(cluster)),
        "federating server": cluster.template("many federated rooms", grow, templates.federated(cluster)),
    }
    for name, template in sources.items():
        with bench.fresh(template) as db:
            planned, size = db.row(TOTAL), db.value(SIZE)
            call = partial(db.execute, "CALL prune_all()")
            first = measure(db, call)
            pass_grace(db)
            seconds = first.seconds + measure(db, call).seconds
            bench.report(f"{name}: bytes", planned.bytes / MB, (size - db.value(SIZE)) / MB, unit="MB", within=1.2)
            bench.report(f"{name}: time", planned.takes.total_seconds(), seconds, unit="s", within=3)
