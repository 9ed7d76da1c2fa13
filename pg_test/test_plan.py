"""One plan and one call: what prune_plan() promises, and what prune_all() says."""

import re
import subprocess

import pytest

from pg_test.support import bloat, templates
from pg_test.support.database import OWNER
from pg_test.support.paths import ROOT
from pg_test.support.room_copies import copy_rooms
from pg_test.support.state import TASK, Graph, pass_grace

SIZE = "SELECT pg_database_size(current_database())"


def plan(db):
    return {row.step: row for row in db.rows("SELECT * FROM prune_plan('2min')")}


def said(db, call):
    db.notices.clear()
    db.execute(call)
    return [notice.message for notice in db.notices]


@pytest.mark.parametrize("source", ["workload", "federated"])
def test_the_total_is_what_two_calls_give_back(cluster, new_db, source):
    if source == "workload":
        db = new_db(templates.workload(cluster, groups=10_000, cache_rows=20_000))
    else:
        db = new_db(templates.federated(cluster))
        copy_rooms(db, 8)
    before, steps = db.value(SIZE), plan(db)
    db.execute("CALL prune_all()")
    pass_grace(db)
    db.execute("CALL prune_all()")
    assert steps["total"].bytes == pytest.approx(before - db.value(SIZE), rel=0.2), steps
    assert plan(db)["total"].bytes < steps["total"].bytes / 10
    assert ("compress_backfill" in steps) == (source == "federated")


def test_it_fits_a_screen_names_what_is_off_and_writes_nothing(workload_db):
    db = workload_db(groups=10_000, cache_rows=20_000)
    db.set(tasks="-compress")
    with db.connect(OWNER) as owner, owner.transaction():
        steps = {row.step: row for row in owner.execute("SELECT * FROM prune_plan()")}
        assert owner.execute("SELECT pg_current_xact_id_if_assigned()").fetchone()[0] is None
    assert "+compress" in steps["compress"].note and steps["compress"].bytes > 0
    names = list(steps)
    gains = [steps[name] for name in names[: names.index("total")]]
    assert [row.bytes for row in gains] == sorted((row.bytes for row in gains), reverse=True)
    assert steps["total"].bytes == sum(row.bytes for row in gains if not row.note.startswith("Off."))
    assert steps["pg_wal"].bytes == pytest.approx(db.value("SELECT sum(size)::bigint FROM pg_ls_waldir()"), rel=0.1)
    screen = db.cluster.run("psql", "-X", "-d", db.dsn, "-c", "SELECT * FROM prune_plan()").splitlines()
    assert max(map(len, screen)) <= 100 and len(screen) <= 24

    db.set(tasks="-reclaim")
    assert plan(db)["total"].bytes == 0 and "+reclaim" in plan(db)["total"].note


def test_a_refusal_is_in_the_plan(fixture_db):
    fixture_db.execute("ALTER TABLE state_groups ENABLE ROW LEVEL SECURITY")
    assert plan(fixture_db)[TASK].bytes is None and "Row-level security" in plan(fixture_db)[TASK].note


def test_the_last_line_says_when_wal_has_taken_some_of_the_gain(new_cluster):
    cluster = new_cluster()
    db = cluster.create_database(templates.workload(cluster, groups=0, cache_rows=200_000))
    db.close()
    cluster.stop()
    cluster.run("pg_resetwal", cluster.data)  # no old files to reuse
    cluster.start()
    wal = "SELECT sum(size)::bigint FROM pg_ls_waldir()"
    before, line = db.value(wal), said(db, "CALL prune_all()")[-1]
    assert f"pg_wal grew by {(db.value(wal) - before) >> 20} MB" in line


def test_a_call_speaks_only_of_tasks_with_work_and_ends_with_one_line(workload_db):
    db = workload_db(groups=10_000, cache_rows=20_000)
    first = said(db, "CALL prune_all()")
    assert {line.split(":")[0] for line in first[:-1] if re.match(r"\w+: (done|waiting)", line)} == {
        "cache_invalidation",
        TASK,
        "compress",
        "reclaim",
    }
    sizes = r"The database went from \d+ MB to \d+ MB\.( pg_wal grew by [^.]+\.)?"
    assert re.fullmatch(sizes + r" Task state_groups waits\. Call again later[^.]+\.", first[-1])
    pass_grace(db)
    assert said(db, "CALL prune_all('{-reclaim}')")[-1].endswith("To shrink its files, CALL prune_all('{reclaim}').")

    before = db.value(SIZE)
    db.execute("CALL prune_all('{reclaim}')")
    given_back = db.column("SELECT bytes_given_back FROM prune_history WHERE task = 'reclaim'")
    assert given_back[0] == pytest.approx(before - db.value(SIZE), rel=0.1)
    metrics = dict(re.findall(r"^synapse_prune_(\w+)\{database=\S+\} (\d+)$", db.value("SELECT prune_metrics()"), re.M))
    assert int(metrics["given_back_bytes_total"]) == sum(given_back)
    assert int(metrics["database_bytes"]) == pytest.approx(db.value(SIZE), rel=0.01)
    (line,) = said(db, "CALL prune_all()")
    assert re.fullmatch(r"The database has \d+ MB\. Nothing is left to do\.", line)


def test_nothing_is_left_to_do_only_when_that_is_so(db):
    graph = Graph(db)
    graph.event(graph.base)
    assert said(db, "CALL prune_all()")[-1].endswith("Nothing is left to do.")
    assert said(db, "CALL prune_all('{positions}')")[-1].endswith("The tasks that ran have finished.")
    assert "No task is on" in said(db, "CALL prune_all('{positions, -positions}')")[-1]
    newest = graph.group(graph.base)  # its event may be on its way
    db.set(state_grace=0)
    assert "see above under state_groups" in said(db, "CALL prune_all()")[-1]
    graph.event(newest)
    bloat.add_state(db, 30_000)
    db.execute(f"""DELETE FROM {bloat.STATE} WHERE state_key <> '';
                   ALTER TABLE {bloat.STATE} SET (vacuum_truncate = off)""")
    assert said(db, "CALL prune_all()")[-1].endswith("For what stays, see above under reclaim.")


def test_space_that_cannot_be_given_back_is_a_warning_and_a_metric(fixture_db):
    db = fixture_db
    db.execute("DELETE FROM event_json")
    db.set(reclaim_min_size="8kB", min_free_space="1000TB")
    db.execute("CALL prune_all('{reclaim}')")
    assert any(notice.severity == "WARNING" and "min_free_space" in notice.message for notice in db.notices), db.notices
    assert int(re.search(r"reclaimable_bytes\{.*\} (\d+)", db.value("SELECT prune_metrics()"))[1]) > 500_000


def test_a_budget_ends_the_call_and_the_next_goes_on(workload_db):
    db = workload_db(groups=10_000, cache_rows=20_000)
    assert "The budget ran out" in said(db, "CALL prune_all(offline => true, budget => '0')")[-1]
    assert db.oracle().garbage > 0
    assert "budget" not in said(db, "CALL prune_all('{state_groups}', offline => true, budget => '1h')")[-1]
    assert db.oracle().clean


def test_the_readmes_cron_line_is_silent_when_all_is_well(fixture_db):
    (line,) = re.findall(r"^0 3 \* \* \* postgres (.*)$", (ROOT / "README.md").read_text(), re.M)
    command = line.replace("psql", str(fixture_db.cluster.bin("psql"))).replace("-d synapse", f"-d {fixture_db.name}")

    def run():
        done = subprocess.run(command, shell=True, env=fixture_db.cluster.env, capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    assert run() == (0, "") and fixture_db.value("SELECT count(*) FROM state_groups_pending_deletion") > 0
    fixture_db.execute("ALTER TABLE state_groups ENABLE ROW LEVEL SECURITY")
    assert "WARNING" in run()[1]


@pytest.mark.parametrize(
    ("tasks", "severity"),
    [("default", "ok"), ("+abandoned_rooms, -compress", "ok"), ("abandoned_rooms", "warning"), ("", "warning")],
)
def test_the_doctor_notices_a_list_that_has_lost_the_main_tasks(db, tasks, severity):
    db.set(tasks=tasks)
    assert db.value("SELECT severity FROM prune_check() WHERE name = 'main_tasks'") == severity


def test_a_list_of_tasks_changes_the_default(db):
    on = "SELECT task FROM prune_status WHERE status <> 'off'"
    usual = set(db.column(on))
    db.set(tasks="'+ Abandoned Rooms', -COMPRESS,")
    assert set(db.column(on)) == usual - {"compress"} | {"abandoned_rooms"}
    ran = db.column("SELECT task FROM prune_now('{+compress, -reclaim}') WHERE status <> 'off'")
    assert set(ran) == usual - {"reclaim"} | {"abandoned_rooms"}
