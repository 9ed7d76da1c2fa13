"""Synapse's own deleter keeps no quarantine and turns children into snapshots, so it must never get our marks."""

import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, Graph, row_count
from pg_test.support.storage import Storage
from pg_test.support.waiting import wait_until

MINUTE, DAY = 60_000, 86_400_000
BUMP = """UPDATE state_groups_pending_deletion
          SET sequence_number = DEFAULT, insertion_ts = extract(epoch FROM now()) * 1000 WHERE state_group = %s"""


def marked_family(db):
    """An unused group with five unused children."""
    graph = Graph(db)
    parent = graph.group(graph.base)
    children = [graph.group(parent) for _ in range(5)]
    graph.event(graph.group(graph.base))
    assert db.prune(TASK).status == "waiting" and graph.marked() == [parent, *children]
    return graph, parent, children


def let_pass(db, ms):
    db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = insertion_ts - %s", [ms])
    db.execute("UPDATE synapse_prune.ledger SET lease_ms = lease_ms - %s", [ms])


@pytest.mark.guard("lease_after_bump")
def test_a_bumped_mark_gets_its_lease_back(db):
    graph, parent, _ = marked_family(db)
    with Storage(db) as synapse:
        synapse.do("bump", parent)
        rows = row_count(db)
        db.prune(TASK)
        let_pass(db, 11 * MINUTE)
        synapse.do("run_deleter")
    with no_harm():
        assert graph.existing(parent) == [parent] and row_count(db) == rows


@pytest.mark.guard("renew_lease")
def test_monthly_calls_keep_marks_that_cannot_go_yet(db):
    graph, parent, children = marked_family(db)
    for _ in range(2):
        let_pass(db, 31 * DAY)
        assert db.prune(TASK).status == "waiting"
    with Storage(db) as synapse:
        synapse.do("run_deleter")
    with no_harm():
        assert graph.existing(parent, *children) == [parent, *children]


def test_the_deadline_is_said_where_the_user_reads(db):
    marked_family(db)
    day = db.value("SELECT to_char(to_timestamp(min(lease_ms) / 1000), 'YYYY-MM-DD') FROM synapse_prune.ledger")
    assert day in db.prune(TASK).detail
    finding = "SELECT severity FROM prune_check() WHERE name = 'marks'"
    assert db.value(finding) == "ok"
    let_pass(db, 40 * DAY)
    assert db.value(finding) == "warning"


def test_groups_that_synapse_has_taken_are_no_longer_reported(db):
    graph, parent, children = marked_family(db)
    let_pass(db, 50 * DAY)
    with Storage(db) as synapse:
        synapse.do("run_deleter")
    assert graph.existing(parent, *children) == []
    outcome = db.prune(TASK)
    assert (outcome.status, outcome.remaining) == ("done", 0) and "Synapse had removed 6" in outcome.detail


def test_the_worker_looks_for_bumps_between_its_rounds(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_tasks=TASK)
    db = cluster.create_database(templates.schema(cluster))
    _, parent, _ = marked_family(db)
    db.execute(BUMP, [parent])
    cluster.reload(prune_enabled=True)
    leased = "SELECT min(insertion_ts) > extract(epoch FROM now() + '1 day') * 1000 FROM state_groups_pending_deletion"
    wait_until(lambda: db.value(leased), "the lease to come back")
