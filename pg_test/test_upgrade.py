"""From each release to today's version: its data survives, its work goes on, and programs written for it still run."""

import re
import subprocess
from dataclasses import dataclass

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import SUPERUSER, Database
from pg_test.support.installation import Installation
from pg_test.support.oracle import Description
from pg_test.support.paths import ROOT
from pg_test.support.state import TASK, Graph, assert_clean, handshake, pass_grace, pinned
from pg_test.support.waiting import wait_until

VERSION = re.search(r"default_version = '(.*)'", (ROOT / "synapse_prune.control").read_text())[1]
RELEASES = dict(re.findall(r"^([^#\s]+) +(\S+)", (ROOT / "sql/upgrade/releases.txt").read_text(), re.M))
NEWEST_POSTGRESQL = {"0.1.0": 18, "0.2.0": 19}
pytestmark = pytest.mark.xdist_group("upgrade")  # so that each release fills its databases only once
UPDATE = "ALTER EXTENSION synapse_prune UPDATE"

# The extension's members and all that hangs on them: indexes, constraints, defaults, triggers and rules.
CATALOGUE = """
WITH RECURSIVE ours (class, id) AS (
    SELECT tableoid, oid FROM pg_extension WHERE extname = 'synapse_prune'
    UNION SELECT classid, objid FROM pg_depend, ours WHERE (refclassid, refobjid) = (class, id) AND deptype <> 'n'
), facts (class, id, fact) AS (
    SELECT tableoid, oid, concat_ws(' ', extversion, extrelocatable) FROM pg_extension
    UNION ALL SELECT 'pg_class'::regclass, unnest(extconfig), 'dumped ' || unnest(extcondition) FROM pg_extension
    UNION ALL SELECT tableoid, oid, pg_get_functiondef(oid) FROM pg_proc WHERE (tableoid, oid) IN (TABLE ours)
    UNION ALL SELECT tableoid, oid, concat_ws(' ', relkind, relpersistence, relreplident, relrowsecurity, reloptions,
                                              pg_get_indexdef(oid), pg_get_viewdef(oid))
              FROM pg_class WHERE (tableoid, oid) IN (TABLE ours) AND relnamespace <> 'pg_toast'::regnamespace
    UNION ALL SELECT 'pg_class'::regclass, attrelid,
                     concat_ws(' ', attname, format_type(atttypid, atttypmod), attcollation::regcollation, attnotnull,
                               attstorage, attidentity, attgenerated, attacl, pg_get_expr(adbin, adrelid))
              FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
              WHERE attnum > 0 AND NOT attisdropped
    UNION ALL SELECT tableoid, oid, pg_get_constraintdef(oid) FROM pg_constraint
    UNION ALL SELECT tableoid, oid, pg_get_triggerdef(oid) || tgenabled::text FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT tableoid, oid, unnest(coalesce(proacl, acldefault('f', proowner)))::text FROM pg_proc
    UNION ALL SELECT tableoid, oid, unnest(coalesce(relacl, acldefault('r', relowner)))::text FROM pg_class
    UNION ALL SELECT tableoid, oid, unnest(coalesce(nspacl, acldefault('n', nspowner)))::text FROM pg_namespace
    UNION ALL SELECT classoid, objoid, description FROM pg_description
    UNION ALL SELECT class, id, 'exists' FROM ours
)
SELECT concat_ws(' ', o.type, o.identity, fact)
FROM ours JOIN facts USING (class, id), pg_identify_object(class, id, 0) o
WHERE o.schema IS DISTINCT FROM 'pg_toast'"""

KEPT = """SELECT (SELECT array_agg(name) FROM prune_holds), (SELECT sum(size) FROM synapse_prune.ledger) AS marked,
                 (SELECT sum(size) FROM synapse_prune.quarantine), (SELECT count(*) FROM prune_history),
                 (SELECT max(shape_id) FROM prune_shapes)"""

# What a program can depend on. Arguments and columns may be added at the end, if no call needs them.
INTERFACE = """
WITH ours AS (SELECT objid FROM pg_depend WHERE deptype = 'e'),
routines AS (SELECT * FROM pg_proc WHERE oid IN (TABLE ours) AND proname ~ '^prune_'),
views AS (SELECT * FROM pg_class WHERE oid IN (TABLE ours) AND relname ~ '^prune_')
SELECT concat_ws(' ', proname, prokind, 'needs', pronargs - pronargdefaults, 'returns', prorettype::regtype, proretset)
FROM routines
UNION ALL SELECT concat_ws(' ', proname, mode, rank() OVER (PARTITION BY oid, mode ORDER BY n), name,
                           replace(type::regtype::text, 'anycompatible', 'text[]'))
    FROM routines, unnest(proargnames, coalesce(proallargtypes, proargtypes::oid[]), proargmodes)
                   WITH ORDINALITY a(name, type, mode, n)
UNION ALL SELECT concat_ws(' ', relname, attnum, attname, atttypid::regtype)
    FROM views JOIN pg_attribute ON attrelid = views.oid
UNION ALL SELECT proname || ' ' || unnest(coalesce(proacl, acldefault('f', proowner))) FROM routines
UNION ALL SELECT relname || ' ' || unnest(relacl) FROM views
UNION ALL SELECT concat_ws(' ', name, context, CASE WHEN unit ~ 'B' THEN unit END) FROM pg_settings
    WHERE name ~ '^synapse_prune[.]'
UNION ALL SELECT 'task ' || task FROM prune_status"""

# Each routine that the library implements, with arguments that are not NULL, and each view.
CALLS = """
SELECT format(CASE prokind WHEN 'p' THEN 'CALL %s(%s)' ELSE 'SELECT * FROM %s(%s)' END, oid::regproc, (
           SELECT string_agg(format('%L::%s', coalesce(value, 'feed'), type::regtype), ', ' ORDER BY n)
           FROM unnest(proargtypes::oid[]) WITH ORDINALITY a(type, n)
           LEFT JOIN (VALUES ('text[]'::regtype, '{state_groups}'), ('bool', 'f'), ('interval', '1s'), ('int4', '1'),
                             ('int8', '1'), ('jsonb', '[]'), ('timestamptz', 'now'), ('regclass', 'rooms')
                     ) example(type, value) USING (type)))
FROM pg_proc WHERE probin ~ 'synapse_prune' AND prorettype <> 'trigger'::regtype
UNION ALL SELECT 'TABLE ' || relname FROM pg_class WHERE relkind = 'v' AND relname ~ '^prune_'"""


def git(*args):
    return subprocess.check_output(["git", "-C", ROOT, *args])


def interface(db, source):
    metrics = db.value("SELECT prune_metrics()")
    facts = db.column(INTERFACE) + re.findall(r"^# TYPE .*", metrics, re.M)
    for name, labels in re.findall(r"^(\w+)\{(.*)\}", metrics, re.M):
        facts += [f"{name} has the label {label}" for label in re.findall(r'(\w+)="', labels)]
    targets = re.findall(r"^([a-z][a-z-]*):", (source / "Makefile").read_text(), re.M)
    return {*facts, *(f"make {target}" for target in targets)}


@dataclass
class Old:
    """Databases that a release has worked in, on a server that now has today's files."""

    version: str
    db: Database  # with marks, a quarantine, a hold and a shape
    kept: tuple
    interface: set
    backlog: Database  # in the middle of a sweep, and of compress
    before: Description
    dump: str  # of db


@pytest.fixture(scope="module", params=[version for version in RELEASES if version != VERSION])
def old(request, tmp_path_factory, installation):
    if installation.major > NEWEST_POSTGRESQL[request.param]:
        pytest.skip(f"{request.param} was never released for PostgreSQL {installation.major}")
    source = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-xC", source], input=git("archive", RELEASES[request.param]), check=True)
    with Installation() as installation:
        installation.install_release(RELEASES[request.param], source)
        with Cluster(installation, jit=False) as cluster:
            db = cluster.create_database(templates.fixture(cluster))
            db.execute("SELECT prune_hold('reader', 'events', 5)")
            db.execute("CREATE PUBLICATION feed; SELECT prune_publication_manage('feed')")
            db.execute("SELECT prune_shape_add('feed', 'all rooms', 'rooms')")
            db.prune_until_settled(TASK, offline=True)
            graph = Graph(db)
            graph.chain(3)
            graph.event(graph.group(graph.base))
            assert db.prune(TASK).status == "waiting" and all(kept := db.row(KEPT))

            backlog = cluster.create_database(templates.workload(cluster, groups=5000, cache_rows=1000))
            backlog.set(batch_time="1ms")
            backlog.prune_until_settled(TASK)
            pass_grace(backlog)
            before = backlog.oracle()
            for task in (TASK, "compress"):
                wait_until(lambda task=task: backlog.prune(task, budget="0s").rows_removed, "the first rows to go")
            assert backlog.column("SELECT status FROM synapse_prune.last_runs") == ["more", "more"]

            old = Old(
                request.param, db, tuple(kept), interface(db, source), backlog, before, cluster.run("pg_dump", db.name)
            )
            cluster.stop()
            installation.install("test-hooks")
            cluster.start()
            cluster.admin.execute("CREATE EXTENSION synapse_prune")  # the fresh install to compare with
            cluster.admin.execute("INSERT INTO synapse_prune.stream_holds VALUES ('reader', 'events', 5, now())")
            yield old


def copy_of(db):
    db.close()
    return db.cluster.create_database(db.name, extension=False)


def faults_after_update(db, old):
    db.execute(UPDATE)
    faults = set(db.column(CATALOGUE)) ^ set(db.cluster.admin.column(CATALOGUE))
    return faults if tuple(db.row(KEPT)) == old.kept else faults | {"rows were lost"}


def test_the_versions_agree_and_released_sql_is_frozen():
    assert f'\nversion = "{VERSION}"\n' in (ROOT / "Cargo.toml").read_text()
    for version, commit in RELEASES.items():
        changes = ["--", "sql/*.sql"] if version == VERSION else ["--diff-filter=DM", "--", "sql/synapse_prune--*.sql"]
        assert git("diff", "--ignore-matching-lines=MODULE_PATHNAME", commit, *changes) == b"", "see sql/upgrade"


def test_the_update_gives_a_fresh_install_and_keeps_marks_and_quarantine(old):
    db = copy_of(old.db)
    assert faults_after_update(db, old) == set()
    before = db.oracle()
    pass_grace(db)
    assert db.prune_until_settled(TASK).status == "done" and db.oracle().clean
    assert db.value("SELECT prune_undo('-infinity')") == 412 + 3 and db.oracle().digest == before.digest


OUR_MARKS = """SELECT state_group FROM state_groups_pending_deletion JOIN state_groups ON id = state_group
               WHERE room_id = '!room:example.org' ORDER BY 1"""


def test_the_update_itself_pins_the_marked_groups(old):
    db = copy_of(old.db)
    marked = db.column(OUR_MARKS)
    bump = "UPDATE state_groups_pending_deletion SET sequence_number = DEFAULT, insertion_ts = 1 WHERE state_group = %s"
    db.execute(bump, marked[:1])
    db.execute(UPDATE)
    assert len(marked) == 3
    assert pinned(db) == marked
    db.set(tasks="")
    db.execute("SELECT prune_now()")
    assert pinned(db) == []
    assert db.column(OUR_MARKS) == marked[:1]  # it looks like one of Synapse's own


def test_an_update_that_cannot_pin_says_so_and_the_next_run_does(old):
    db = copy_of(old.db)
    with db.connect(autocommit=False) as migration:
        migration.execute("LOCK state_groups_persisting")
        db.execute(UPDATE)
    assert "could not pin" in db.notices[-1].message
    db.prune(TASK)
    assert pinned(db) == db.column(OUR_MARKS) != []


def test_a_deleted_room_leaves_a_quarantine_from_before_the_update(old):
    db = copy_of(old.db)
    db.execute(UPDATE)
    db.execute("SET session_replication_role = replica; DELETE FROM rooms WHERE room_id <> '!room:example.org'")
    db.prune(TASK)
    assert db.value("SELECT count(*) FROM synapse_prune.quarantine") == 0


def test_a_dump_of_the_release_brings_back_its_holds_and_shapes(old):
    db = old.db.cluster.create_database(extension=False)
    db.run_script(old.dump.encode(), SUPERUSER)
    assert db.rows("SELECT name, shape_id FROM prune_holds, prune_shapes") == [("reader", "all rooms")]
    assert "all rooms" in db.cluster.run("pg_dump", db.name)


def test_what_an_interrupted_reindex_of_the_release_has_left_is_dropped(old):
    db = copy_of(old.db)
    db.execute("""INSERT INTO synapse_prune.rebuilds SELECT 'rooms_pkey'::regclass, indrelid, array_agg(indexrelid)
                  FROM pg_index WHERE indrelid = 'rooms'::regclass GROUP BY indrelid;
                  CREATE INDEX rooms_pkey_ccnew ON rooms (room_id); CREATE INDEX mine_ccnew ON rooms (room_id)""")
    db.execute(UPDATE)
    db.execute("CALL prune_all('{reclaim}')")
    assert db.column("SELECT relname::text FROM pg_class WHERE relname ~ '_ccnew$'") == ["mine_ccnew"]


def test_the_place_in_a_sweep_is_kept(old):
    db, cycle = copy_of(old.backlog), "SELECT state::jsonb FROM synapse_prune.cycles WHERE scope = 'live'"
    began = db.value(cycle)["open"]["began"]
    db.execute(UPDATE)
    db.prune(TASK, budget="0s")
    assert db.value(cycle)["open"]["began"] == began


def test_a_backlog_that_is_half_done_goes_on(old):
    db = copy_of(old.backlog)
    db.execute(UPDATE)
    handshake(db)
    assert 0 < db.oracle().garbage < old.before.garbage
    assert db.prune_until_settled(TASK).status == "done"
    assert_clean(db, old.before)
    assert db.prune_until_settled("compress").rows_removed > 0 and db.oracle().digest == old.before.digest


def test_all_that_the_release_offered_is_still_there(old):
    db = copy_of(old.db)
    db.execute(UPDATE)
    assert old.interface - interface(db, ROOT) == set()
    db.execute("ALTER VIEW prune_holds RENAME name TO title; ALTER FUNCTION prune_undo RENAME TO prune_redo")
    assert {"prune_holds 1 name text", "prune_undo 1 since timestamp with time zone"} < (
        old.interface - interface(db, ROOT)
    )


def test_a_function_that_gains_a_column_keeps_its_grants(old):
    db = copy_of(old.db)
    db.execute(f"GRANT EXECUTE ON FUNCTION prune_rooms TO pg_monitor; {UPDATE}")
    assert db.value("SELECT has_function_privilege('pg_monitor', 'prune_rooms'::regproc, 'EXECUTE')")


def test_a_grant_on_a_procedure_that_is_replaced_stays(old):
    db = copy_of(old.db)
    db.execute("GRANT EXECUTE ON PROCEDURE prune_all TO pg_signal_backend")
    db.execute(UPDATE)
    assert db.value("SELECT has_function_privilege('pg_signal_backend', 'prune_all'::regproc, 'EXECUTE')")


def test_before_the_update_every_call_works_or_asks_for_it(old):
    db = copy_of(old.db)
    assert len(calls := db.column(CALLS)) > 25
    for call in calls:
        try:
            db.execute(call)
        except psycopg.Error as error:
            assert UPDATE in str(error) or call.startswith("CALL prune_all"), call  # see CHANGELOG.md
    assert UPDATE in db.value("SELECT detail FROM prune_status WHERE task = %s", [TASK])
    assert tuple(db.row(KEPT)) == old.kept


def test_a_faulty_script_would_be_caught(old):
    db = copy_of(old.db)
    script = max(db.cluster.installation.sharedir.glob(f"extension/synapse_prune--*--{VERSION}.sql"))
    right = script.read_text()
    definitions = re.findall(r"^(?:CREATE|ALTER|DROP|COMMENT|GRANT|REVOKE) [^;]*;", right, re.M)
    faulty = [right.replace(statement, "") for statement in definitions]
    faulty += [right + f"TRUNCATE synapse_prune.{table};" for table in ("stream_holds", "quarantine", "shapes")]
    try:
        for text in faulty:
            script.write_text(text)
            try:
                with db.session.transaction(force_rollback=True):
                    assert faults_after_update(db, old), text
            except psycopg.ProgrammingError:
                pass  # a later statement needed the missing one
    finally:
        script.write_text(right)


def test_the_worker_waits_for_the_update_and_then_goes_on(old):
    db, cluster = copy_of(old.db), old.db.cluster
    cluster.restart(shared_preload_libraries="synapse_prune", prune_tasks=TASK, prune_databases=db.name)
    cluster.wait_for_log(f"the worker waits. The library is version .* has version {old.version}")
    since = db.value("SELECT now()")
    db.execute(UPDATE)
    wait_until(lambda: db.value("SELECT max(last_run) > %s FROM prune_status", [since]), "the worker to go on")
