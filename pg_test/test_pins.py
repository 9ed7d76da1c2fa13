"""Synapse's own deleter keeps no quarantine and turns children into snapshots, so it must never get what we mark."""

import re
from contextlib import closing

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import NEWEST, OLDEST, Homeserver
from pg_test.support.paths import ROOT
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums, pass_grace, pinned, row_count
from pg_test.support.storage import Storage

PURGE_MARKS = "INSERT INTO state_groups_pending_deletion (state_group, insertion_ts) SELECT unnest(%s), 1"
UNINSTALL = re.search(r"## Uninstall\n.*?```sql\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)[1]


def family(db):
    """An unused group with five unused children."""
    graph = Graph(db)
    parent = graph.group(graph.base)
    groups = [parent, *(graph.group(parent) for _ in range(5))]
    graph.event(graph.group(graph.base))
    return graph, groups


def marked_family(db):
    graph, groups = family(db)
    assert db.prune(TASK).status == "waiting"
    assert graph.marked() == groups
    return graph, groups


def let_a_year_pass(db):
    year = 365 * 86_400_000
    db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = insertion_ts - %s", [year])
    if db.value("SELECT version FROM schema_version") >= 94:
        db.execute("UPDATE state_groups_persisting SET inserted_ts = inserted_ts - %s", [year])


@pytest.mark.guard("pin")
@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_a_marked_group_outlives_a_bump_a_restart_and_the_extension(cluster, new_db, version):
    db = new_db(templates.schema(cluster, version))
    graph, groups = marked_family(db)
    unmarked = graph.group(graph.base)
    with Storage(db, version) as synapse:
        assert synapse.do("bump", groups[0])
    db.execute("DROP EXTENSION synapse_prune")
    rows = row_count(db)
    let_a_year_pass(db)
    db.execute(PURGE_MARKS, [[unmarked]])
    with Storage(db, version) as synapse:
        synapse.do("run_deleter")
    assert graph.existing(unmarked) == []
    with no_harm():
        assert graph.existing(*groups) == groups
    assert row_count(db) == rows - 3


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("tasks", ["default", ""])  # a task that was run while off keeps its marks when it is off
def test_the_documented_uninstall_leaves_nothing_of_ours(cluster, new_db, version, tasks):
    db = new_db(templates.schema(cluster, version))
    graph, groups = family(db)
    db.execute(PURGE_MARKS, [[graph.base]])
    db.execute("INSERT INTO state_groups_persisting VALUES (%s, 'master')", [graph.base])
    before = checksums(db, *STATE_TABLES, "state_groups_persisting")
    db.set(tasks=tasks)
    db.prune(TASK)
    assert pinned(db) == groups
    db.run_script(UNINSTALL.replace("DATABASE synapse", f"DATABASE {db.name}").encode(), user="postgres")
    assert db.value("SELECT to_regnamespace('synapse_prune')") is None
    assert checksums(db, *before) == before


def test_the_deleters_poll_reads_none_of_our_marks(db):
    _, groups = family(db)
    db.execute(PURGE_MARKS, [groups[3:]])
    db.prune(TASK)
    assert db.value("SELECT min(insertion_ts) FROM state_groups_pending_deletion") > 10**15


def test_pins_are_no_roots_and_no_finding(db):
    graph, groups = marked_family(db)
    db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = 1")
    db.execute("UPDATE state_groups_persisting SET inserted_ts = 1")
    findings = "SELECT severity FROM prune_check() WHERE name IN ('synapse_cleanup', 'stale_persisting')"
    assert db.column(findings) == ["ok", "ok"]
    pass_grace(db)
    assert db.prune(TASK).status == "done"
    assert (graph.existing(*groups), pinned(db)) == ([], [])


@pytest.mark.guard("release")
def test_the_pin_of_a_group_that_came_into_use_goes(db):
    graph, groups = marked_family(db)
    graph.refer(groups[1])
    db.execute("DELETE FROM state_groups_pending_deletion WHERE state_group = %s", [groups[1]])  # as Synapse does
    pass_grace(db)
    assert db.prune(TASK).status == "done"
    with no_harm():  # Synapse could never delete it after a purge
        assert pinned(db) == []


@pytest.mark.guard("release")
@pytest.mark.parametrize("tasks", ["", TASK])
def test_pins_without_a_ledger_are_released(db, tasks):
    graph, groups = marked_family(db)
    db.execute("DROP EXTENSION synapse_prune; CREATE EXTENSION synapse_prune")
    graph.refer(groups[1])
    db.set(tasks=tasks)
    db.execute("SELECT prune_now()")
    with no_harm():
        assert pinned(db) == graph.marked() == (groups[2:] if tasks else [])


@pytest.mark.guard("pin_again")
def test_pins_outlast_the_upgrade_that_dates_them(cluster, new_db):
    db = new_db(templates.schema(cluster, OLDEST))
    _, groups = marked_family(db)
    with closing(Homeserver(db)) as newest:
        newest.migrate()
    db.prune(TASK)
    let_a_year_pass(db)
    with Storage(db), no_harm():  # as it starts, it deletes old rows
        assert pinned(db) == groups


def test_garbage_that_a_purge_has_marked_gets_the_quarantine_that_we_promise(db):
    graph, groups = family(db)
    db.execute(PURGE_MARKS, [groups])
    assert "6 state groups are marked" in db.prune(TASK).detail
    with Storage(db) as synapse:
        synapse.do("run_deleter")
    pass_grace(db)
    assert "Removed 6 state groups" in db.prune(TASK).detail
    assert db.value("SELECT prune_undo('-infinity')") == 6
    assert graph.existing(*groups) == groups


def test_groups_that_the_deleter_holds_are_not_counted_as_ours(db):
    graph, groups = family(db)
    db.execute(PURGE_MARKS, [groups])
    with Storage(db) as synapse:
        with synapse.held_before("DELETE", "state_groups_state"):
            synapse.start("run_deleter")
            assert synapse.blocks()
            outcome = db.prune(TASK)
        assert synapse.answer() == {"result": None}
    assert outcome.status == "waiting"
    assert "marked" not in outcome.detail
    assert (graph.existing(*groups), pinned(db)) == ([], [])


@pytest.mark.guard("write_mark")
def test_a_deleter_that_comes_as_we_pin_sees_the_pins(db):
    graph, groups = family(db)
    db.execute(PURGE_MARKS, [groups])
    with Storage(db) as synapse:
        with db.connect(OWNER) as caller, caller.transaction():
            assert "6 state groups are marked" in db.prune(TASK, on=caller).detail
            synapse.start("run_deleter")
            assert synapse.blocks()
        assert synapse.answer() == {"result": None}
    with no_harm():
        assert graph.existing(*groups) == groups
