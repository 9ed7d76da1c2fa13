"""ALTER EXTENSION UPDATE from each release, and from a made-up one that shows what these checks catch."""

import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.installation import Installation
from pg_test.support.paths import ROOT
from pg_test.support.state import TASK, Graph, pass_grace
from pg_test.support.waiting import wait_until

VERSION = re.search(r"default_version = '(.*)'", (ROOT / "synapse_prune.control").read_text())[1]
RELEASES = dict(re.findall(r"^([^#\s]+) +(\S+)", (ROOT / "sql/upgrade/releases.txt").read_text(), re.M))
SOURCES = ("Cargo.toml", "Cargo.lock", "synapse_prune.control", ".cargo", "scripts", "sql", "src")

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
    UNION ALL SELECT tableoid, oid, pg_get_triggerdef(oid) FROM pg_trigger WHERE NOT tgisinternal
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

# The made-up release lacks prune_metrics(), and differs from today's in these ways.
OLDER = """
DROP INDEX synapse_prune.ledger_unstamped;
ALTER TABLE synapse_prune.compress_rooms DROP problem, ALTER gain SET DEFAULT 1;
CREATE TABLE synapse_prune.obsolete ();
CREATE OR REPLACE VIEW prune_holds AS SELECT name, stream, stream_id, expires_at FROM synapse_prune.stream_holds;
"""
UPGRADE = f"""
{(ROOT / "sql/install/80_metrics.sql").read_text()}
CREATE INDEX ledger_unstamped ON synapse_prune.ledger (id) WHERE marked_at IS NULL;
ALTER TABLE synapse_prune.compress_rooms ADD problem text;
ALTER TABLE synapse_prune.compress_rooms ALTER gain SET DEFAULT 0;
DROP TABLE synapse_prune.obsolete;
CREATE OR REPLACE VIEW prune_holds AS SELECT * FROM synapse_prune.stream_holds WHERE expires_at > clock_timestamp();
"""


def git(repository, *args):
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", repository, *author, *args])


def unpack(repository, commit, directory):
    directory.mkdir()
    subprocess.run(["tar", "-xC", directory], input=git(repository, "archive", commit), check=True)
    return directory


def changed_since(repository, commit):
    """The SQL files that differ from that commit's."""
    files = ["--", "sql/*.sql"]
    changed = git(repository, "diff", "--name-only", commit, *files)
    return (changed + git(repository, "ls-files", "--others", "--exclude-standard", *files)).decode().split()


@contextmanager
def populated_by(source):
    """A database that this tree's build has pruned, and what must survive, on a server that now has today's files."""
    with Installation() as installation:  # today's build comes first, so that the other can borrow from it
        installation.install("test-hooks", source)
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
            cluster.stop()
            installation.install("test-hooks")
            cluster.start()
            cluster.admin.execute("CREATE EXTENSION synapse_prune")  # the fresh install to compare with
            yield db, kept


def faults_after_update(db, kept):
    db.execute("ALTER EXTENSION synapse_prune UPDATE")
    faults = set(db.column(CATALOGUE)) ^ set(db.cluster.admin.column(CATALOGUE))
    return faults if tuple(db.row(KEPT)) == tuple(kept) else faults | {"rows were lost"}


def assert_work_goes_on(db):
    before = db.oracle()
    pass_grace(db)
    assert db.prune_until_settled(TASK).status == "done" and db.oracle().clean
    assert db.value("SELECT prune_undo('-infinity')") == 412 + 3 and db.oracle().digest == before.digest


def test_the_versions_agree_and_a_released_one_is_frozen():
    assert f'\nversion = "{VERSION}"\n' in (ROOT / "Cargo.toml").read_text()
    if VERSION in RELEASES:
        assert changed_since(ROOT, RELEASES[VERSION]) == [], "raise the version: see sql/upgrade/README.md"


if OLDER_RELEASES := [version for version in RELEASES if version != VERSION]:

    @pytest.mark.parametrize("older", OLDER_RELEASES)
    def test_updating_a_release(older, tmp_path):
        with populated_by(unpack(ROOT, RELEASES[older], tmp_path / older)) as (db, kept):
            assert faults_after_update(db, kept) == set()
            assert_work_goes_on(db)


@pytest.fixture
def made_up_release(tmp_path):
    """A repository whose only commit is version 0.0.0."""
    repository = tmp_path / "repository"
    (repository / "pg_test").mkdir(parents=True)
    for name in (*SOURCES, "pg_test/requirements.txt"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, repository / name)
    for path in (repository / name for name in SOURCES[:3]):
        own_version = r"""(name = "synapse_prune"\nversion = "|default_version = ')[^"']+"""
        path.write_text(re.sub(own_version, r"\g<1>0.0.0", path.read_text()))
    (repository / "sql/install/80_metrics.sql").unlink()
    (repository / "sql/install/99_older.sql").write_text(OLDER)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Release"]):
        git(repository, *command)
    return repository


def test_a_change_to_released_sql_is_noticed(made_up_release):
    assert changed_since(made_up_release, "HEAD") == []
    for name in ("sql/install/99_older.sql", "sql/install/new.sql", "sql/upgrade/releases.txt"):
        (made_up_release / name).write_text("changed")
    assert changed_since(made_up_release, "HEAD") == ["sql/install/99_older.sql", "sql/install/new.sql"]


def test_a_right_script_passes_and_each_faulty_one_is_caught(made_up_release, tmp_path):
    statements = UPGRADE.split(";\n")[:-1]
    faulty = [UPGRADE.replace(f"{statement};", "") for statement in statements[1:]]
    faulty += [UPGRADE + f"TRUNCATE synapse_prune.{table};" for table in ("stream_holds", "quarantine", "shapes")]
    with populated_by(unpack(made_up_release, "HEAD", tmp_path / "older")) as (db, kept):
        cluster = db.cluster
        script = cluster.installation.sharedir / f"extension/synapse_prune--0.0.0--{VERSION}.sql"
        script.touch()
        script.chmod(0o644)
        for text in faulty:
            script.write_text(text)
            with db.session.transaction(force_rollback=True):
                assert faults_after_update(db, kept), text

        script.write_text(UPGRADE + "SELECT synapse_prune.wake_worker();")
        cluster.restart(shared_preload_libraries="synapse_prune", prune_tasks=TASK, prune_databases=db.name)
        cluster.wait_for_log("the worker waits. The library is version .* has version 0.0.0")
        assert "ALTER EXTENSION" in db.value("SELECT detail FROM prune_status WHERE task = %s", [TASK])
        cluster.reload(prune_enabled=False)  # so that it adds nothing to the history
        assert faults_after_update(db, kept) == set()
        assert_work_goes_on(db)
        since = db.value("SELECT now()")
        cluster.reload(prune_enabled=True)
        ran = "SELECT max(last_run) > %s FROM prune_status"
        wait_until(lambda: db.value(ran, [since]), "the worker to go on")
