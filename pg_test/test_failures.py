"""No failure and no refusal is silent."""

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.state import TASK, Graph
from pg_test.support.waiting import wait_until

BOOM = """CREATE FUNCTION boom() RETURNS trigger LANGUAGE plpgsql
          AS $$ BEGIN RAISE 'boom' USING ERRCODE = '58030'; END $$;
          CREATE TRIGGER boom BEFORE DELETE ON {} FOR EACH ROW EXECUTE FUNCTION boom()"""


def test_prune_all_finishes_the_other_tasks_and_then_raises(workload_db):
    db = workload_db(groups=5000, cache_rows=1000)
    db.execute(BOOM.format("cache_invalidation_stream_by_instance"))
    with pytest.raises(psycopg.errors.IoError, match="task cache_invalidation failed") as raised:
        db.execute("CALL prune_all('{cache_invalidation, state_groups}', offline => true)")
    assert "boom" in raised.value.diag.message_detail and db.oracle().clean


def test_the_failure_of_a_task_that_was_only_named_stays_in_sight(fixture_db):
    db = fixture_db
    db.set(tasks="cache_invalidation")
    db.execute(BOOM.format("state_groups"))
    assert db.prune(TASK, offline=True).status == "failed" and db.notices[-1].severity == "WARNING"
    db.execute("CALL prune_all()")
    status = db.row("SELECT * FROM prune_status WHERE task = %s", [TASK])
    assert (status.status, status.reason) == ("failed", "server_error") and "58030" in status.detail
    assert db.value("SELECT reason FROM prune_history WHERE task = %s", [TASK]) == "server_error"
    finding = db.row("SELECT * FROM prune_check() WHERE name = 'tasks'")
    assert finding.severity == "error" and "boom" in finding.detail
    assert f'task="{TASK}",reason="server_error"' in db.value("SELECT prune_metrics()")

    db.execute("DROP TRIGGER boom ON state_groups")
    assert db.prune(TASK, offline=True).status == "done"
    assert db.value("SELECT severity FROM prune_check() WHERE name = 'tasks'") == "ok"


def test_a_refusal_is_one_warning_however_many_tasks_it_stops(fixture_db):
    fixture_db.execute("ALTER TABLE state_groups ENABLE ROW LEVEL SECURITY; SET client_min_messages = warning")
    for call in ("CALL prune_all()", "SELECT prune_now()"):
        fixture_db.notices.clear()
        fixture_db.execute(call)
        (notice,) = fixture_db.notices
        assert notice.severity == "WARNING"
        assert notice.message.startswith("state_groups, compress: refused. Row-level security")


@pytest.mark.parametrize(
    ("before", "arguments", "cause"),
    [
        ("SELECT", "offline => true", "needs this database to itself"),
        ("SET default_transaction_read_only = on", "", "read-only"),
        ("DROP TABLE applied_schema_deltas", "", "no Synapse tables"),
        ("ALTER TABLE state_groups ENABLE ROW LEVEL SECURITY", "'{state_groups, compress}'", "Row-level security"),
    ],
)
def test_a_call_in_which_nothing_could_run_is_one_error(fixture_db, before, arguments, cause):
    fixture_db.execute(before)
    with fixture_db.connect(), pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState) as raised:
        fixture_db.execute(f"CALL prune_all({arguments})")
    assert str(raised.value).count(cause) == 1
    assert raised.value.diag.message_hint
    assert fixture_db.notices == []


def test_a_reason_that_is_raised_keeps_its_code(fixture_db):
    """The catalogue takes this index for usable, and only the scan itself refuses it."""
    fixture_db.execute("""UPDATE pg_index SET indcheckxmin = true
                          WHERE indexrelid = 'state_group_edges_prev_idx'::regclass;
                          SELECT prune_now('{state_groups}')""")
    status = fixture_db.row("SELECT status, reason, detail FROM prune_status WHERE task = %s", [TASK])
    assert status[:2] == ("refused", "missing_index"), status


def test_the_worker_says_why_it_cannot_work_in_a_read_only_database(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False)
    db = cluster.create_database(templates.fixture(cluster))
    db.execute(f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
    cluster.reload(prune_enabled=True)
    why = "SELECT detail ~ 'default_transaction_read_only' FROM prune_status WHERE task = 'state_groups'"
    wait_until(lambda: db.value(why), "the reason to show")
    assert "default_transaction_read_only" in db.value("SELECT detail FROM prune_check() WHERE name = 'worker'")
    cluster.wait_for_log("default_transaction_read_only")


@pytest.mark.parametrize("has_client", [True, False])
def test_offline_counts_clients_from_a_background_worker(new_cluster, has_client):
    """A subscription's apply worker stands for pg_cron's."""
    cluster = new_cluster(wal_level="logical")
    publisher, db = cluster.create_database(extension=False), cluster.create_database(templates.schema(cluster))
    graph = Graph(db)
    garbage = graph.chain(1)
    graph.event(graph.group(graph.base))
    publisher.execute("CREATE TABLE go (n int); CREATE PUBLICATION go FOR TABLE go")
    publisher.execute("SELECT pg_create_logical_replication_slot('go', 'pgoutput')")
    db.execute("""
        CREATE TABLE go (n int);
        CREATE FUNCTION run() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE LOG 'said: %', (SELECT status || ' ' || detail
                                   FROM public.prune_now('{state_groups}', offline => true));
            RETURN NULL;
        END $$;
        CREATE TRIGGER run BEFORE INSERT ON go FOR EACH ROW EXECUTE FUNCTION run();
        ALTER TABLE go ENABLE ALWAYS TRIGGER run;
        SET application_name = 'the homeserver'""")
    options = "create_slot = false, copy_data = false"
    db.execute(f"CREATE SUBSCRIPTION go CONNECTION '{publisher.dsn}' PUBLICATION go WITH ({options})")
    if not has_client:
        db.close()
    publisher.execute("INSERT INTO go VALUES (1)")
    said = cluster.wait_for_log("LOG:  said: (.*)")[1]
    if has_client:
        assert said.startswith("refused") and "1 other client" in said and "the homeserver" in said
    assert graph.existing(*garbage) == (garbage if has_client else [])
