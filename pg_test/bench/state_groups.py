"""What the cases about state groups share."""

from pathlib import Path

from pg_test.bench import Bench
from pg_test.bench.measure import Measurement, measure, measure_program
from pg_test.support.database import Database
from pg_test.support.state import TASK, pass_grace
from pg_test.support.waiting import wait_until

GROUPS = 200_000
MB = 2**20
ANY_DEAD_LEAF = """
    SELECT EXISTS (SELECT FROM state_groups g
                   WHERE NOT EXISTS (SELECT FROM event_to_state_groups WHERE state_group = g.id)
                     AND NOT EXISTS (SELECT FROM state_group_edges WHERE prev_state_group = g.id))"""
BUFFERS = "SELECT blks_hit + blks_read FROM pg_stat_database WHERE datname = %s"
KEYS = {"state_groups_state": "state_group", "state_group_edges": "state_group", "state_groups": "id"}


def date_events(db: Database) -> None:
    """Synapse does not start on the workload's events, which have no time."""
    db.execute("UPDATE events SET received_ts = 0, origin_server_ts = 0")


def check_clean(db: Database, cost: Measurement) -> Measurement:
    if db.value(ANY_DEAD_LEAF):
        raise RuntimeError("garbage is left, so the time means nothing")
    return cost


def delete_dead(db: Database) -> None:
    for table, column in KEYS.items():
        db.execute(f"DELETE FROM {table} WHERE {column} IN (SELECT id FROM dead)")


def finder_and_deletes(finder: Path, db: Database) -> Measurement:
    def delete(found: str) -> None:
        db.execute("CREATE TEMP TABLE dead (id bigint PRIMARY KEY)")
        with db.session.cursor().copy("COPY dead FROM STDIN") as copy:
            copy.write(found)
        delete_dead(db)

    url = f"postgres://postgres@{db.cluster.env['PGHOST'].replace('/', '%2F')}/{db.name}"
    script = '"$0" -p "$1" -o found >&2 && cat found'
    return check_clean(db, measure_program(db, "sh", "-c", script, finder, url, then=delete))


def offline(db: Database) -> Measurement:
    db.set(quarantine=0)
    return check_clean(db, measure(db, lambda: db.execute(f"CALL prune_all('{{{TASK}}}', offline => true)")))


def live(db: Database, check: bool = True) -> Measurement:
    """Default settings: one call that marks, and one after the grace period that removes."""
    marking = measure(db, lambda: db.execute(f"CALL prune_all('{{{TASK}}}')"))
    pass_grace(db)
    cost = marking + measure(db, lambda: db.execute(f"CALL prune_all('{{{TASK}}}')"))
    return check_clean(db, cost) if check else cost


def report_costs(bench: Bench, name: str, ours: Measurement, peer: Measurement) -> None:
    bench.report(f"{name}: private memory", ours.backend_bytes / MB, peer.backend_bytes / MB, unit="MB", limit=64)
    bench.report(f"{name}: WAL", ours.wal_bytes / MB, peer.wal_bytes / MB, unit="MB")
    bench.report(f"{name}: longest transaction", ours.longest_transaction, peer.longest_transaction, unit="s")


def buffers_so_far(db: Database) -> int:
    """Waits until nobody is connected, by when every backend has reported its count."""
    admin, connected = db.cluster.admin, "SELECT count(*) FROM pg_stat_activity WHERE datname = %s"
    db.close()
    wait_until(lambda: not admin.value(connected, [db.name]), "the database to be quiet", timeout=3600)
    return int(admin.value(BUFFERS, [db.name]))


def buffers_of_a_round(db: Database) -> int:
    """Has the worker of a preloaded server do one round, and counts the buffers that it touched."""
    before = buffers_so_far(db)
    db.cluster.reload(prune_enabled=True)
    wait_until(lambda: db.cluster.admin.value(BUFFERS, [db.name]) > before, "the round to begin", timeout=3600)
    return buffers_so_far(db) - before
