"""No setting of the database changes what our statements mean. Those of the planner are in test_planner.py."""

import re

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums, pass_grace

# Every switch that a session can have is turned over, but for these.
SWITCHES_LEFT = re.compile(
    r"""synapse_prune\..*
      | (default_)?transaction_read_only | track_activities      # a task says that it cannot work
      | transaction_deferrable | default_with_oids               # not for a database
      | vacuum_truncate                                          # reclaim obeys it
      | (log|debug|trace|jit)_.* | jit | wal_debug | enable_.*   # only output, or only plans""",
    re.VERBOSE,
)
VALUES = {
    "DateStyle": "SQL, DMY",
    "IntervalStyle": "sql_standard",
    "TimeZone": "Asia/Kolkata",
    "timezone_abbreviations": "Australia",
    "extra_float_digits": "-15",
    "bytea_output": "escape",
    "backslash_quote": "off",
    "xmloption": "document",
    "search_path": "public",
    "default_text_search_config": "simple",
    "default_transaction_isolation": "serializable",
    "session_replication_role": "replica",
    "constraint_exclusion": "on",
    "cursor_tuple_fraction": "0",
    "gin_fuzzy_search_limit": "1",
    "default_statistics_target": "1",
    "work_mem": "64kB",
    "maintenance_work_mem": "1MB",
    "lock_timeout": "20s",
    "stats_fetch_consistency": "snapshot",
    "force_parallel_mode": "on",
    "debug_parallel_query": "on",
    "parallel_setup_cost": "0",
    "min_parallel_table_scan_size": "0",
}
READ_COMMITTED = "BEGIN ISOLATION LEVEL READ COMMITTED; "  # some calls ask for that


def make_odd(db):
    """For new sessions."""
    known = db.rows("SELECT name, vartype, boot_val FROM pg_settings WHERE context IN ('user', 'superuser')")
    odd = {name: VALUES[name] for name, _, _ in known if name in VALUES}
    odd |= {
        name: "off" if default == "on" else "on"
        for name, kind, default in known
        if kind == "bool" and not SWITCHES_LEFT.fullmatch(name)
    }
    if db.cluster.major >= 19:
        odd.pop("standard_conforming_strings", None)  # can no longer be off
    for name, value in odd.items():
        db.execute(f"ALTER DATABASE {db.name} SET {name} = '{value}'")
    db.close()
    return odd


def make_usual(db):
    db.close()
    db.cluster.admin.execute(f"ALTER DATABASE {db.name} RESET ALL")


def whole_job(db, prepare):
    """What each call says or leaves, without times and sizes."""

    def calls(*statements):
        db.close()
        prepare(db)
        script = [part for statement in statements for part in ("-c", statement)]
        output = db.cluster.run("psql", "-XAtq", "-v", "ON_ERROR_STOP=1", "-d", db.dsn_for(OWNER), *script)
        make_usual(db)
        return output.splitlines()

    said = calls(
        "SELECT name, severity FROM prune_check(true) WHERE name <> 'replication_slots' ORDER BY 1, 2",
        "SELECT relation, task, prunable_rows FROM prune_report('1min') ORDER BY 1",
        "SELECT room_id, name, no_local_users, events, prunable_rows FROM prune_rooms(99, '1min') ORDER BY 1",
        "SELECT step, bytes IS NULL FROM prune_plan('1min') ORDER BY 1",
        "SELECT prune_state_digest(room_id) FROM rooms ORDER BY room_id",
        READ_COMMITTED + "SELECT prune_hold('reader', 'events', 1, '1 day') > now(); COMMIT",
        "CALL prune_all()",
    )
    pass_grace(db, later_event=False)
    said += calls(
        "CALL prune_all(offline => true)",
        "SELECT task, status, reason, total_rows_removed FROM prune_status WHERE task <> 'compress'",
        "SELECT count(*) FROM regexp_split_to_table(prune_metrics(), chr(10)) line WHERE line ~ 'part_up.* 1$'",
        READ_COMMITTED + "SELECT prune_undo('-infinity'); COMMIT",
    )
    return said, db.oracle().digest


@pytest.mark.guard("syntax_defaults")
def test_a_database_with_every_odd_setting_gets_the_same_results(cluster, new_db, guard_off):
    usual, odd = (new_db(templates.fixture(cluster)) for _ in range(2))

    def prepare(db):
        if guard_off:
            db.set(test_without=guard_off)
        assert len(make_odd(db)) > 35

    expected = whole_job(usual, lambda db: None)
    assert f"{TASK}|done" in "\n".join(expected[0]) and int(expected[0][-1]) >= 412
    with no_harm(RuntimeError):
        assert whole_job(odd, prepare) == expected


def test_the_settings_of_the_main_database_do_not_matter_either(cluster, split_db):
    db = split_db(templates.fixture(cluster))
    before = db.oracle()
    make_odd(db.main)
    make_odd(db)
    db.cluster.run("psql", "-Xq", "-d", db.dsn, "-c", "CALL prune_all('{state_groups}', offline => true)")
    make_usual(db.main)
    db.close()
    db.cluster.admin.execute(f"ALTER DATABASE {db.name} RESET exit_on_error")
    after = db.oracle()
    assert before.garbage > 0
    assert after.garbage < before.garbage
    assert after.digest == before.digest


@pytest.mark.guard("syntax_defaults")
def test_no_function_of_the_owners_runs_while_triggers_are_off(cluster, new_db):
    if cluster.major >= 19:
        pytest.skip("standard_conforming_strings can no longer be off")
    db = new_db(bloat.bloated(cluster))
    db.connect(OWNER).execute(f"""
        CREATE FUNCTION tell() RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
            IF current_setting('session_replication_role') = 'replica' THEN RAISE NOTICE 'triggers are off'; END IF;
            RETURN true;
        END $$;
        ALTER TABLE {bloat.STATE} ADD CHECK (public.tell()) NOT VALID;
        CREATE TRIGGER same BEFORE UPDATE ON {bloat.STATE}
        FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()""")
    db.execute("SET standard_conforming_strings = off; SET escape_string_warning = off")
    _, detail = bloat.reclaim(db)
    with no_harm():
        assert not any(notice.message == "triggers are off" for notice in db.notices)
    assert "must not run while triggers are off" in detail


@pytest.mark.guard("storage_defaults")
def test_a_damaged_page_is_not_taken_for_an_empty_one(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database(templates.schema(cluster))
    graph = Graph(db)
    graph.refer(graph.chain(1)[0])
    db.execute("ALTER TABLE event_to_state_groups SET (fillfactor = 10)")
    for _ in range(30):  # so that the latest events are on another page
        graph.refer(graph.base)
    graph.event(graph.group(graph.base))
    before, path = checksums(db, *STATE_TABLES), db.value("SELECT pg_relation_filepath('event_to_state_groups')")
    cluster.stop()
    with (cluster.data / path).open("r+b") as file:
        file.write(b"z" * 8192)
    cluster.start()
    db.execute("SET zero_damaged_pages = on")
    outcome = db.prune(TASK, offline=True)
    with no_harm():
        assert checksums(db, *STATE_TABLES) == before
    assert outcome.status == "failed"
    assert "invalid page" in outcome.detail


def test_an_event_trigger_that_relies_on_the_search_path_is_named_as_the_cause(empty_db):
    db = empty_db
    db.execute("""
        CREATE TABLE items (id int PRIMARY KEY); CREATE PUBLICATION sync; SELECT prune_publication_manage('sync');
        CREATE TABLE ddl_log (tag text);
        CREATE FUNCTION log_ddl() RETURNS event_trigger LANGUAGE plpgsql
        AS $$ BEGIN INSERT INTO ddl_log VALUES (tg_tag); END $$;
        CREATE EVENT TRIGGER log_ddl ON ddl_command_end EXECUTE FUNCTION log_ddl()""")
    with pytest.raises(psycopg.errors.UndefinedTable, match="a search_path of its own"):
        db.execute("SELECT prune_shape_add('sync', 'all', 'items')")
    db.execute("ALTER FUNCTION log_ddl SET search_path = public; SELECT prune_shape_add('sync', 'all', 'items')")
    assert "ALTER PUBLICATION" in db.column("TABLE ddl_log")


def test_so_is_a_trigger_on_a_table(fixture_db):
    fixture_db.execute("""
        CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM FROM rooms; RETURN NULL; END $$;
        CREATE TRIGGER note AFTER DELETE ON state_groups EXECUTE FUNCTION note()""")
    assert "a search_path of its own" in fixture_db.prune(TASK, offline=True).detail
