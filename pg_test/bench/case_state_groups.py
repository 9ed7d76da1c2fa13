"""Removing unreferenced state groups, against the offline finder, plain SQL and Synapse's own clean-up."""

import dataclasses

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure, measure_program
from pg_test.bench.state_groups import GROUPS, check_clean, date_events, live, offline, report_costs
from pg_test.support.database import Database
from pg_test.support.storage import Storage

FIND_IN_SQL = """
    CREATE TEMP TABLE dead AS
    WITH RECURSIVE live(id) AS (
        SELECT state_group FROM event_to_state_groups
        UNION SELECT prev_state_group FROM live JOIN state_group_edges ON state_group = id)
    SELECT id FROM state_groups EXCEPT SELECT id FROM live"""
KEYS = {"state_groups_state": "state_group", "state_group_edges": "state_group", "state_groups": "id"}


def delete_dead(db: Database) -> None:
    for table, column in KEYS.items():
        db.execute(f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM dead)")


def plain_sql(db: Database) -> Measurement:
    def action() -> None:
        db.execute(FIND_IN_SQL)
        delete_dead(db)

    return check_clean(db, measure(db, action))


def synapse_cleanup(db: Database) -> Measurement:
    """Its background update and its deleter, without their rests and without its ten minutes of grace.

    The result is the number of dead groups that it leaves.
    """
    date_events(db)
    with Storage(db) as synapse:
        marking = measure(db, lambda: synapse.do("mark_unreferenced", 10_000, timeout=3600))
        db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = insertion_ts - 3600000")
        db.execute("ANALYZE state_groups_pending_deletion")
        deleting = measure(db, lambda: synapse.do("run_deleter", timeout=3600))
    return dataclasses.replace(marking + deleting, result=db.oracle().garbage)


def run(bench: Bench) -> None:
    template, finder = bench.workload(groups=GROUPS), bench.peer("FINDER")

    def finder_and_deletes(db: Database) -> Measurement:
        def delete(found: str) -> None:
            db.execute("CREATE TEMP TABLE dead (id bigint PRIMARY KEY)")
            with db.session.cursor().copy("COPY dead FROM STDIN") as copy:
                copy.write(found)
            delete_dead(db)

        url = f"postgres://postgres@{db.cluster.env['PGHOST'].replace('/', '%2F')}/{db.name}"
        script = '"$0" -p "$1" -o found >&2 && cat found'
        return check_clean(db, measure_program(db, "sh", "-c", script, finder, url, then=delete))

    contenders = [offline, live, plain_sql, *([finder_and_deletes] if finder else [])]
    ours_offline, ours_live, sql, *found = bench.compare(template, *contenders)
    peer = found[0] if found else None
    with bench.fresh(template) as db:
        synapse = synapse_cleanup(db)

    seconds = peer.seconds if peer else None
    bench.report("offline, no quarantine, against the finder", ours_offline.seconds, seconds, unit="s", at_most=0.7)
    bench.report("offline, no quarantine, against plain SQL", ours_offline.seconds, sql.seconds, unit="s")
    bench.report("live, with quarantine, against the finder", ours_live.seconds, seconds, unit="s", at_most=1.5)
    bench.report(
        "live, against Synapse's clean-up (one run)", ours_live.seconds, synapse.seconds, unit="s", at_most=0.1
    )
    bench.report("dead groups that Synapse's clean-up leaves", synapse.result)
    report_costs(bench, "offline", ours_offline, peer or sql)
    report_costs(bench, "live", ours_live, synapse)
