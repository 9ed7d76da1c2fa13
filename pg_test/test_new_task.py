"""What it takes to add a task, tried on a copy of the source with the one in fixtures/example_task."""

import os
import re
import shutil
import subprocess

import pytest

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.installation import Installation, target_directory
from pg_test.support.paths import ROOT

# The tests of the upgrade may build in the same directory, and the first build there compiles the dependencies.
pytestmark = [pytest.mark.xdist_group("upgrade"), pytest.mark.timeout(1200)]
TASK, TABLE, EXAMPLE = "old_visits", "user_daily_visits", ROOT / "pg_test/fixtures/example_task"
SPACE_CHECK = "space::ensure(0)?;"


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new + old, 1))


@pytest.fixture
def source(monkeypatch):
    """Always in one place, so that the compiler can reuse its last work."""
    monkeypatch.setenv("CARGO_INCREMENTAL", "1")
    copy = target_directory(ROOT, dict(os.environ)) / "example-task"
    shutil.rmtree(copy, ignore_errors=True)
    for name in ("src", "sql", "scripts", "pg_test", ".cargo"):
        shutil.copytree(ROOT / name, copy / name)
    for path in filter(lambda path: path.is_file() and path.name != ".git", ROOT.iterdir()):
        shutil.copy(path, copy)
    shutil.copy(EXAMPLE / "old_visits.rs", copy / "src/tasks")
    shutil.copy(EXAMPLE / "visits.rs", copy / "src/synapse")
    edit(copy / "src/tasks/mod.rs", "pub mod publications;", "pub mod old_visits;\n")
    edit(copy / "src/synapse/mod.rs", "mod table;", "pub mod visits;\n")
    edit(copy / "src/registry.rs", "tasks.push(", "tasks.push(Box::new(old_visits::OldVisits));\n")
    return copy


def test_a_new_task_appears_everywhere(source):
    with Installation(build=None) as installation:
        installation.install("test-hooks", source)
        with Cluster(installation, prune_reclaim_tables="") as cluster:
            db = cluster.create_database(templates.schema(cluster))
            db.execute(f"""INSERT INTO {TABLE} SELECT '@user' || n, 'device', n FROM generate_series(1, 40000) n;
                           INSERT INTO {TABLE} VALUES ('@recent', 'device', 1e12)""")
            size = f"SELECT pg_total_relation_size('{TABLE}')"
            before = db.value(size)

            assert db.value("SELECT bytes FROM prune_plan() WHERE step = 'old visits'") > 0.6 * before
            line = db.row("SELECT * FROM prune_report() WHERE relation = %s", [TABLE])
            assert (line.task, line.prunable_rows) == (TASK, 40000)
            assert db.value("SELECT severity FROM prune_check() WHERE name = %s", [TASK]) == "ok"

            db.execute("CALL prune_all()")
            assert db.column(f"SELECT user_id FROM {TABLE}") == ["@recent"]
            assert db.value(size) < before / 4, "reclaim covers its table"
            assert db.row("SELECT status, rows_removed FROM prune_status WHERE task = %s", [TASK]) == ("done", 40000)
            assert re.search(rf'rows_removed_total.*task="{TASK}".* 40000$', db.value("SELECT prune_metrics()"), re.M)

            db.execute("DROP INDEX user_daily_visits_ts_idx")
            assert f"task {TASK} needs" in db.value("SELECT detail FROM prune_check() WHERE name = 'missing_indexes'")


@pytest.mark.parametrize(
    ("sql", "error"),
    [("as_extension_owner()", "E0716"), ("as_role(batch.request.caller)", "disallowed method `synapse_prune::pg::sql")],
    ids=["as a superuser", "as another role"],
)
def test_a_task_cannot_write_sql_on_synapses_tables(installation, source, sql, error):
    statement = f'&format!("DELETE FROM {{}}", batch.synapse()?.qualified("{TABLE}"))'
    edit(source / "src/tasks/old_visits.rs", SPACE_CHECK, f"crate::pg::Sql::{sql}.execute({statement}, &[]);")
    command = [source / "scripts/cargo", "clippy", "--message-format=short", "--", "-D", "warnings"]
    done = subprocess.run(command, env=installation.build_environment(source), capture_output=True, text=True)
    (complaint,) = re.findall(r"^src/.*", done.stderr, re.M)
    assert complaint.startswith("src/tasks/old_visits.rs")
    assert error in complaint
    assert done.returncode != 0
