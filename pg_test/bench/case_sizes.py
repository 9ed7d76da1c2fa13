"""A federating server's state before and after, judged by the oracle."""

from pg_test.bench import Bench
from pg_test.bench.state_groups import MB
from pg_test.support import templates
from pg_test.support.database import Database
from pg_test.support.room_copies import copy_rooms
from pg_test.support.state import STATE_TABLES, assert_clean

PARTS = {"state tables": STATE_TABLES, "quarantine": ("synapse_prune.quarantine",)}
COPIES = 30


def grow(db: Database) -> None:
    copy_rooms(db, COPIES)


def report_sizes(bench: Bench, db: Database, stage: str) -> None:
    for part, tables in PARTS.items():
        size = db.value("SELECT sum(pg_total_relation_size(t))::bigint FROM unnest(%s::regclass[]) t", [list(tables)])
        bench.report(f"{stage}: {part}", size / MB, unit="MB")


def run(bench: Bench) -> None:
    bench.runs = 1
    federated = bench.cluster.template("many federated rooms", grow, templates.federated(bench.cluster))
    with bench.fresh(federated) as db:
        before = db.oracle()
        report_sizes(bench, db, "before")
        bench.say(bench.cluster.run("psql", "-X", "-d", db.dsn, "-c", "SELECT * FROM prune_plan()"))
        db.execute("CALL prune_all(offline => true)")
        report_sizes(bench, db, "by default")
        db.set(compress_backfill=True)
        db.execute("CALL prune_all(offline => true)")
        report_sizes(bench, db, "with compress_backfill")
        assert_clean(db, before)
        for notice in db.notices:
            bench.say(notice.message)
