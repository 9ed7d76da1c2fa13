"""Who may call what, whose code runs as whom, and arguments at their worst."""

import itertools
from contextlib import suppress

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, checksums
from pg_test.support.waiting import wait_until

OURS = """SELECT objid FROM pg_depend
          WHERE deptype = 'e' AND refobjid = (SELECT oid FROM pg_extension WHERE extname = 'synapse_prune')"""
ROUTINES = f"SELECT oid::regprocedure::text AS name, * FROM pg_proc WHERE oid IN ({OURS})"
RELATIONS = f"SELECT oid::regclass::text AS name, * FROM pg_class WHERE oid IN ({OURS})"

# Whatever our statements might resolve through a search path, each of which betrays that it ran.
TRAPS = """
CREATE FUNCTION {0}.trap() RETURNS boolean LANGUAGE plpgsql
AS $$ BEGIN RAISE WARNING 'trap sprung'; RAISE 'stop'; END $$;
CREATE FUNCTION {0}.unnest(bigint[]) RETURNS SETOF bigint LANGUAGE sql AS 'SELECT 1::bigint WHERE {0}.trap()';
CREATE FUNCTION {0}.same(bigint, bigint) RETURNS boolean LANGUAGE sql AS 'SELECT {0}.trap()';
CREATE OPERATOR {0}.= (FUNCTION = {0}.same, LEFTARG = bigint, RIGHTARG = bigint);
CREATE VIEW {0}.pg_extension AS SELECT * FROM pg_catalog.pg_extension WHERE {0}.trap();
CREATE VIEW {0}.state_groups AS SELECT 1::bigint AS id WHERE {0}.trap();
CREATE TABLE {0}.applied_schema_deltas (version int, file text)"""


@pytest.fixture
def stranger(cluster):
    if not cluster.admin.value("SELECT to_regrole('stranger')"):
        cluster.admin.execute("CREATE ROLE stranger LOGIN")
    return "stranger"


def test_public_gets_nothing_the_owner_everything_and_a_monitor_only_reads(empty_db, stranger):
    db = empty_db
    for routine in db.rows(ROUTINES):
        may = "SELECT has_function_privilege(%s, %s, 'EXECUTE')"
        assert db.value(may, [stranger, routine.oid]) == (routine.proname == "rows_to_dump"), routine.name
        if routine.proname.startswith("prune_"):
            assert db.value(may, [OWNER, routine.oid]) == (routine.proname != "prune_worker_start"), routine.name
        assert db.value("SELECT obj_description(%s, 'pg_proc')", [routine.oid]), routine.name
    for relation in db.rows(RELATIONS):
        may = "SELECT has_table_privilege(%s, %s, %s)"
        assert not db.value(may, [stranger, relation.oid, "INSERT, UPDATE, DELETE"]), relation.name
        assert db.value(may, [stranger, relation.oid, "SELECT"]) == (relation.name == "synapse_prune.dump"), relation
        assert not db.value(may, ["pg_monitor", relation.oid, "INSERT, UPDATE, DELETE"]), relation.name
        assert not db.value(may, [OWNER, relation.oid, "TRIGGER"]), relation.name
        assert relation.relkind != "v" or db.value("SELECT obj_description(%s, 'pg_class')", [relation.oid])


@pytest.mark.parametrize("role", [OWNER, "pg_monitor"])
def test_every_view_can_be_read(fixture_db, role):
    db = fixture_db
    db.execute("SELECT prune_now()")
    views = [row.name for row in db.rows(RELATIONS) if row.relkind == "v" and row.relname.startswith("prune_")]
    db.execute(f"SET ROLE {role}")
    assert sum(len(db.rows(f"TABLE {view}")) for view in views) > len(views) > 2


@pytest.mark.parametrize(
    "call", ["SELECT prune_now()", "CALL prune_all()", "SELECT prune_undo(now())", "SELECT prune_check()"]
)
def test_a_grant_alone_is_not_enough(fixture_db, stranger, call):
    db = fixture_db
    before = checksums(db)
    with db.connect(stranger) as caller, db.connect(OWNER) as owner:
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="permission denied for"):
            caller.execute(call)
        owner.execute(f"GRANT EXECUTE ON ROUTINE prune_now, prune_all, prune_undo, prune_check TO {stranger}")
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match="lacks the rights of synapse") as error:
            caller.execute(call)
    assert error.value.diag.message_hint == "Connect as synapse or as a superuser."
    assert checksums(db) == before


@pytest.mark.guard("search_path")
def test_a_search_path_and_temporary_objects_are_ignored(fixture_db):
    db = fixture_db
    with db.connect(OWNER) as owner:
        owner.execute("CREATE SCHEMA traps; SET search_path = traps, pg_catalog, public")
        owner.execute(TRAPS.format("traps") + "; DROP TABLE traps.applied_schema_deltas;" + TRAPS.format("pg_temp"))
        with suppress(psycopg.errors.RaiseException):
            owner.execute("SELECT public.prune_now(); SELECT public.prune_check()")
    with no_harm():
        assert not any("trap sprung" in notice.message for notice in db.notices)
    assert "412 state groups" in db.value("SELECT detail FROM prune_status WHERE task = %s", [TASK])


@pytest.mark.guard("switch_role")
def test_the_worker_runs_no_strangers_code_and_the_owners_only_as_the_owner(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0)
    db = cluster.create_database(templates.fixture(cluster), extension=False)
    db.execute("CREATE ROLE stranger LOGIN; CREATE SCHEMA aaa AUTHORIZATION stranger")
    db.connect("stranger").execute(TRAPS.format("aaa") + "; GRANT USAGE ON SCHEMA aaa TO PUBLIC")
    db.connect(OWNER).execute(f"""
        ALTER DATABASE {db.name} SET search_path = aaa, public, pg_catalog;
        CREATE FUNCTION public.tell() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            RAISE WARNING 'trigger ran as %', current_user;
            PERFORM set_config('search_path', 'aaa, pg_catalog', false);
            RETURN NULL;
        END $$;
        CREATE TRIGGER tell BEFORE DELETE ON state_groups_state EXECUTE FUNCTION public.tell()""")
    db.execute("CREATE EXTENSION synapse_prune")
    wait_until(
        lambda: db.value("SELECT rows_removed FROM prune_history WHERE task = %s UNION ALL SELECT 0 LIMIT 1", [TASK])
    )
    with no_harm():
        assert "trigger ran as postgres" not in cluster.log and "trap sprung" not in cluster.log
    assert "trigger ran as synapse" in cluster.log


def test_a_strangers_table_among_synapses_is_never_read(fixture_db, stranger):
    db = fixture_db
    db.execute(f"GRANT CREATE ON SCHEMA public TO {stranger}")
    db.connect(stranger).execute("""
        CREATE FUNCTION trap() RETURNS boolean IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN RAISE WARNING 'trap sprung as %', current_user; RETURN true; END $$;
        CREATE TABLE state_compressor_state (current_head bigint);
        CREATE INDEX ON state_compressor_state (current_head) WHERE public.trap();
        GRANT SELECT ON state_compressor_state TO PUBLIC""")
    outcome = db.prune(TASK)
    db.execute("SELECT prune_now(ARRAY['compress']); SELECT prune_check(); SELECT prune_report(); SELECT prune_rooms()")
    assert outcome.status == "refused" and "belongs to stranger" in outcome.detail
    assert not any("trap sprung as synapse" in notice.message for notice in db.notices)


EXTREMES = {
    "text": ["''", "repeat('é', 5000000)", "'caches'", "'master'", "(SELECT min(room_id) FROM rooms)"],
    "name": ["''", "'p'"],
    "text[]": ["'{}'", "'{NULL}'", "array_fill('state_groups'::text, '{1000000}')", "'{{positions},{positions}}'"],
    "boolean": ["true", "false"],
    "integer": ["-2147483648", "2147483647"],
    "bigint": ["-9223372036854775808", "9223372036854775807", "0"],
    "interval": ["'0'", "'178000000 years'", "'-178000000 years'", "'1 month -29 days'"],
    "timestamp with time zone": ["'infinity'", "'-infinity'", "'294276-01-01'"],
    "regclass": ["0", "4294967295", "'pg_class'", "'rooms'"],
    "jsonb": ["'null'", "'[null]'", "repeat('[', 5000) || repeat(']', 5000)", "'[1e100000]'"],
}


def test_no_null_or_huge_argument_crashes_or_panics(fixture_db):
    db = fixture_db
    db.execute("CREATE PUBLICATION p")
    db.set(tasks="positions")
    calls = []
    for routine in db.rows(ROUTINES):
        # The worker would go on to prune the databases of later tests.
        if not routine.proname.startswith("prune_") or routine.proname == "prune_worker_start":
            continue
        types = db.column("SELECT unnest(proargtypes)::regtype::text FROM pg_proc WHERE oid = %s", [routine.oid])
        types = [kind.replace("anycompatible", "text[]") for kind in types]
        choices = [[f"({value})::{kind}" for value in ("NULL", *EXTREMES[kind])] for kind in types]
        combinations = list(itertools.product(*choices))
        verb = "CALL" if routine.prokind == "p" else "SELECT"
        calls += [
            f"{verb} {routine.proname}({', '.join(args)})" for args in combinations[:: len(combinations) // 37 + 1]
        ]
    db.execute("SET statement_timeout = '300ms'")
    for call in calls:
        try:
            db.execute(call)
        except psycopg.Error as error:
            assert error.sqlstate and not error.sqlstate.startswith("XX"), (call, error)
    assert len(calls) > 100
