"""Both purges by a real Synapse, against the plan. Its rooms are those of the federating fixture, and each old
message of another server is copied 100 times. The waits of Synapse's deleter and of our tasks are cut short.
"""

from pg_test.bench import Bench
from pg_test.bench.state_groups import MB
from pg_test.support import templates
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.scheduler import hurried
from pg_test.support.state import pass_grace
from pg_test.support.waiting import wait_until

COPIES = 100
SIZE = "SELECT pg_database_size(current_database())"
CONFIG = templates.FEDERATED_CONFIG | {"federation_domain_whitelist": []}
MESSAGES = f"""
    CREATE TEMP TABLE copies AS
    SELECT event_id, '$' || rtrim(encode(sha256((event_id || n)::bytea), 'base64'), '=') AS copy_id,
           -nextval('events_backfill_stream_seq') AS position
    FROM generate_series(1, {COPIES}) n, events e
    WHERE state_key IS NULL AND NOT outlier AND sender NOT LIKE '%:{templates.FEDERATED_CONFIG["server_name"]}'
      AND depth < (SELECT max(depth) - 25 FROM events WHERE room_id = e.room_id)"""
TABLES = ["events", "event_json", "event_edges", "event_search", "event_to_state_groups"]
SYNAPSES_MARKS = "state_groups_pending_deletion WHERE insertion_ts < 1e15"


def fill(db: Database) -> None:
    db.execute("UPDATE events SET received_ts = received_ts - 200 * 86400000::bigint; DELETE FROM destination_rooms")
    db.execute("UPDATE destinations SET failure_ts = NULL")
    db.execute(MESSAGES)
    for table in TABLES:
        query = "SELECT attname FROM pg_attribute WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped"
        new = {"event_id": "copy_id", "stream_ordering": "position"}
        values = ", ".join(
            new.get(column, f't."{column}"') for column in db.column(f"{query} ORDER BY attnum", [table])
        )
        db.execute(f"INSERT INTO {table} SELECT {values} FROM copies JOIN {table} t USING (event_id)")
    db.execute(
        "INSERT INTO stream_positions VALUES ('backfill', 'master', -currval('events_backfill_stream_seq')) "
        "ON CONFLICT (stream_name, instance_name) DO UPDATE SET stream_id = excluded.stream_id"
    )
    db.execute("VACUUM FULL ANALYZE")


def leave_the_largest_room(db: Database) -> None:
    largest = "SELECT room_id FROM events GROUP BY 1 ORDER BY count(*) DESC LIMIT 1"
    db.execute(f"UPDATE local_current_membership SET membership = 'leave' WHERE room_id = ({largest})")
    db.execute(f"DELETE FROM current_state_events WHERE room_id = ({largest})")


def purge(bench: Bench, template: str, task: str) -> tuple[int, int]:
    """The database's size before and after."""
    with bench.fresh(template) as db:
        db.set(tasks=f"+{task}", stream_retention=0, quarantine=0)
        db.execute("CALL prune_baseline()")
        planned, before = db.value("SELECT bytes FROM prune_plan() WHERE step = 'total'"), db.value(SIZE)
        with Homeserver(db, config=CONFIG) as homeserver:
            with hurried(homeserver.api):
                db.execute("CALL prune_all()")
            db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = 1 WHERE insertion_ts < 1e15")
            wait_until(lambda: not db.rows(f"SELECT FROM {SYNAPSES_MARKS}"), "Synapse's deleter", timeout=300)
            rows = db.value("SELECT count(*) FROM state_groups_state")
            pass_grace(db)
            db.execute("CALL prune_all()")
        assert "changed" not in db.column("SELECT status FROM prune_verify()")
        after = db.value(SIZE)
        bench.report(
            f"{task}: planned, against what came back", planned / MB, (before - after) / MB, unit="MB", within=1.2
        )
        bench.report(
            f"{task}: state rows, against those after Synapse's deleter",
            db.value("SELECT count(*) FROM state_groups_state"),
            rows,
        )
        return before, after


def run(bench: Bench) -> None:
    bench.runs = 1
    template = bench.cluster.template("long rooms", fill, templates.federated(bench.cluster))
    before, after = purge(bench, template, "remote_history")
    bench.report("remote_history: the database after, against before", after / MB, before / MB, unit="MB", at_most=0.5)
    purge(bench, bench.cluster.template("a large room left", leave_the_largest_room, template), "abandoned_rooms")
