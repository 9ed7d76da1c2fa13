"""The workload with its main store in a second database, against the same in one."""

from collections.abc import Callable
from pathlib import Path

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.bench.state_groups import GROUPS, MB, live
from pg_test.support import split
from pg_test.support.database import Database
from pg_test.support.relay import relay_to
from pg_test.support.state import pass_grace


def prune_and_compress(db: Database) -> Measurement:
    cost = live(db, check=False) + measure(db, lambda: db.execute("CALL prune_all('{compress}')"))
    cost.result = db.value("SELECT count(*) FROM state_groups")
    return cost


def run(bench: Bench) -> None:
    template = bench.workload(groups=GROUPS)

    def in_two(through: Path | None) -> Callable[[Database], Measurement]:
        def contender(db: Database) -> Measurement:
            with bench.fresh(template) as main:
                pass_grace(split.split(db, main, through))  # its event shows that the two belong together
                return prune_and_compress(db)

        return contender

    with relay_to(bench.cluster.directory) as relay:
        relay.delay = 0.005
        one, two, far = bench.compare(template, prune_and_compress, in_two(None), in_two(relay.path.parent))
    # Each pass_grace adds a group there.
    if not one.result + 2 == two.result == far.result:
        raise RuntimeError(f"they left different numbers of groups: {one.result}, {two.result}, {far.result}")
    bench.report("time, against one database", two.seconds, one.seconds, unit="s", at_most=2)
    bench.report("with 5 ms added to each round trip", far.seconds, one.seconds, unit="s", at_most=4)
    bench.report("private memory", two.backend_bytes / MB, one.backend_bytes / MB, unit="MB", limit=64)
