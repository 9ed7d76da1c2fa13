"""Removing unreferenced state groups, against the offline finder, plain SQL and Synapse's own clean-up."""

import dataclasses
from collections.abc import Callable
from functools import partial

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure
from pg_test.bench.state_groups import (
    GROUPS,
    check_clean,
    date_events,
    delete_dead,
    finder_and_deletes,
    live,
    offline,
    report_costs,
)
from pg_test.support.database import Database
from pg_test.support.sparse import spread_ids
from pg_test.support.storage import Storage

FIND_IN_SQL = """
    CREATE TEMP TABLE dead AS
    WITH RECURSIVE live(id) AS (
        SELECT state_group FROM event_to_state_groups
        UNION SELECT prev_state_group FROM live JOIN state_group_edges ON state_group = id)
    SELECT id FROM state_groups EXCEPT SELECT id FROM live"""
MARK_UNREFERENCED = "mark_unreferenced_state_groups_for_deletion_bg_update"


def plain_sql(db: Database) -> Measurement:
    def action() -> None:
        db.execute(FIND_IN_SQL)
        delete_dead(db)

    return check_clean(db, measure(db, action))


def synapse_cleanup(db: Database, batch_size: int | None = None) -> Measurement:
    """Its background update and its deleter, without their rests and without its ten minutes of grace.

    The result is the number of dead groups that it leaves.
    """
    date_events(db)
    with Storage(db) as synapse:
        db.execute("INSERT INTO background_updates (update_name, progress_json) VALUES (%s, '{}')", [MARK_UNREFERENCED])
        marking = measure(db, lambda: synapse.do("run_background_updates", batch_size, timeout=3600))
        db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = insertion_ts - 3600000")
        db.execute("ANALYZE state_groups_pending_deletion")
        deleting = measure(db, lambda: synapse.do("run_deleter", timeout=3600))
    return dataclasses.replace(marking + deleting, result=db.oracle().garbage)


def run(bench: Bench) -> None:
    template, finder = bench.workload(groups=GROUPS), bench.peer("FINDER")

    contenders: list[Callable[[Database], Measurement]]
    contenders = [offline, live, plain_sql, *([partial(finder_and_deletes, finder)] if finder else [])]
    ours_offline, ours_live, sql, *found = bench.compare(template, *contenders)
    peer = found[0] if found else None
    with bench.fresh(template) as db:
        synapse = synapse_cleanup(db)
    with bench.fresh(template) as db:
        small_batches = synapse_cleanup(db, batch_size=100)

    seconds = peer.seconds if peer else None
    bench.report("offline, no quarantine, against the finder", ours_offline.seconds, seconds, unit="s", at_most=0.7)
    bench.report("offline, no quarantine, against plain SQL", ours_offline.seconds, sql.seconds, unit="s")
    bench.report("live, with quarantine, against the finder", ours_live.seconds, seconds, unit="s", at_most=1.5)
    bench.report(
        "live, against Synapse's clean-up (one run)", ours_live.seconds, synapse.seconds, unit="s", at_most=0.1
    )
    bench.report("dead groups that Synapse's clean-up leaves", synapse.result)
    bench.report("the same if held to batches of 100", small_batches.result)
    bench.report("live, against that", ours_live.seconds, small_batches.seconds, unit="s")
    spread = bench.cluster.template("sparse", lambda db: spread_ids(db, 200), template)
    (sparse,) = bench.compare(spread, live)
    bench.report("live, ids 200 apart, against dense ones", sparse.seconds, ours_live.seconds, unit="s", at_most=1.2)
    report_costs(bench, "live", ours_live, synapse)
