"""The way back: quarantine and prune_undo(). And leaving: no mark of ours stays for ever."""

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums, pass_grace, take_purge_lock
from pg_test.support.waiting import wait_until

RESTORED = STATE_TABLES[:3]
LEASE_ENDING = "lease_ms = extract(epoch FROM now()) * 1000 + 60000"
UNDO_ALL = "SELECT prune_undo('-infinity')"
LEASED = "SELECT count(*) FROM state_groups_pending_deletion WHERE insertion_ts > extract(epoch FROM now()) * 1000"


def test_undo_restores_every_row_and_can_be_repeated(fixture_db):
    db = fixture_db
    db.set(batch_time="1ms")  # so that chains span quarantine rows
    before, garbage = checksums(db, *RESTORED), db.oracle().garbage
    for _ in range(2):
        db.prune_until_settled(TASK, offline=True)
        assert db.value("SELECT count(*) FROM synapse_prune.quarantine") > 1
        assert db.value("SELECT prune_undo(now())") == 0
        with db.connect(OWNER) as owner:
            assert [owner.execute(UNDO_ALL).fetchone()[0] for _ in range(2)] == [garbage, 0]
        assert checksums(db, *RESTORED) == before


def test_undo_takes_only_what_was_removed_since(db):
    graph = Graph(db)
    times, groups = [], []
    for _ in range(2):
        groups.append(graph.group(graph.base))
        graph.event(graph.group(graph.base))
        times.append(db.value("SELECT now()"))
        db.prune(TASK, offline=True)
    assert db.value("SELECT prune_undo(%s)", [times[1]]) == 1 and graph.existing(*groups) == groups[1:]


def test_undo_brings_back_no_purged_room_and_no_orphan(db):
    purged, other = Graph(db, "!purged:example.org"), Graph(db)
    parent = other.group(other.base)
    other.refer(parent)
    snapshot, orphan, fine = purged.group(None), other.group(parent), other.group(other.base)
    other.event(other.group(other.base))
    db.prune(TASK, offline=True)
    db.execute("DELETE FROM rooms WHERE room_id = %s", [purged.room])
    db.execute("DELETE FROM state_groups WHERE id = %s", [parent])
    for table in ("state_groups_state", "state_group_edges"):
        db.execute(f"DELETE FROM {table} WHERE state_group = %s", [parent])
    assert db.value(UNDO_ALL) == 1 and other.existing(snapshot, orphan, fine) == [fine]
    assert "2 state groups stayed in quarantine" in db.notices[-1].message


@pytest.mark.parametrize("source", ["fixture", "workload"])
def test_quarantine_takes_at_most_a_quarter(cluster, new_db, source):
    db = new_db(
        templates.fixture(cluster) if source == "fixture" else templates.workload(cluster, groups=5000, cache_rows=1000)
    )

    def packed_size():
        db.execute(f"VACUUM FULL {', '.join(RESTORED)}")
        return sum(db.value("SELECT pg_total_relation_size(%s)", [table]) for table in RESTORED)

    stored = "SELECT sum(pg_column_size(payload) + pg_column_size(groups) + 100) FROM synapse_prune.quarantine"
    before = packed_size()
    db.prune_until_settled(TASK, offline=True)
    assert 0 < db.value(stored) <= (before - packed_size()) / 4


def test_quarantine_ends_but_not_for_a_group_in_use(db):
    graph = Graph(db)
    late, dead = graph.group(graph.base), graph.group(graph.base)
    graph.event(graph.group(graph.base))
    db.prune(TASK, offline=True)
    db.execute("UPDATE synapse_prune.quarantine SET removed_at = removed_at - interval '6 days 23 hours'")
    db.prune(TASK)
    assert db.value("SELECT sum(size) FROM synapse_prune.quarantine") == 2
    graph.refer(late)
    db.execute("UPDATE synapse_prune.quarantine SET removed_at = removed_at - interval '1 hour'")
    db.set(tasks="")  # it ends even when the task is off
    db.execute("SELECT prune_now()")
    assert db.value("SELECT count(*) FROM synapse_prune.quarantine") == 0 and graph.existing(late, dead) == [late]


def test_a_group_in_use_outlasts_its_quarantine_until_it_can_be_restored(db):
    graph = Graph(db)
    late = graph.group(graph.base)
    graph.event(graph.group(graph.base))
    db.prune(TASK, offline=True)
    graph.refer(late)
    take_purge_lock(db, graph.room)
    db.set(quarantine=0)
    db.prune(TASK)
    assert graph.existing(late) == [] and any("cannot be restored yet" in notice.message for notice in db.notices)
    db.execute("DELETE FROM worker_read_write_locks")
    db.prune(TASK)
    assert graph.existing(late) == [late]


def chain_in_two_batches(db):
    """Removes a child, then its parent, then a stranger, so that each has a quarantine row of its own."""
    graph = Graph(db)
    (parent, child), stranger = graph.chain(2), graph.group(graph.base)
    events = [graph.refer(group) for group in (child, parent, stranger)]
    graph.event(graph.group(graph.base))
    for event in events:
        db.execute("DELETE FROM event_to_state_groups WHERE event_id = %s", [event])
        db.prune(TASK, offline=True)
    assert db.column("SELECT size FROM synapse_prune.quarantine") == [1, 1, 1]
    return graph, parent, child


def test_a_parent_is_not_dropped_before_its_child_has_been_checked(db):
    graph, parent, child = chain_in_two_batches(db)
    graph.refer(child)
    db.set(quarantine=0)
    db.prune(TASK)
    assert graph.existing(parent, child) == [parent, child]
    assert db.value("SELECT count(*) FROM synapse_prune.quarantine") == 0


@pytest.mark.guard("keep_ancestors")
def test_the_ancestors_of_a_group_in_use_outlast_their_quarantine_too(db):
    graph, parent, child = chain_in_two_batches(db)
    graph.refer(child)
    take_purge_lock(db, graph.room)
    db.set(quarantine=0)
    for _ in range(2):
        assert db.prune(TASK).status == "done"
    kept = db.value("SELECT count(*) FROM synapse_prune.quarantine")
    db.execute("DELETE FROM worker_read_write_locks")
    db.prune(TASK)
    with no_harm():
        assert graph.existing(parent, child) == [parent, child]
    assert kept == 2


def test_no_quarantine_keeps_nothing(fixture_db):
    fixture_db.set(quarantine=0)
    assert fixture_db.prune(TASK, offline=True).rows_removed > 0 and fixture_db.value(UNDO_ALL) == 0


def test_the_worker_restores_a_chain_that_comes_into_use(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0, prune_tasks=TASK)
    db = cluster.create_database(templates.schema(cluster))
    with db.session.transaction():
        graph = Graph(db)
        chain = graph.chain(3)
        graph.event(graph.group(graph.base))
    wait_until(lambda: graph.existing(*chain) == [], "the chain to go")
    graph.refer(chain[1])
    db.close()
    cluster.wait_for_log(f"WARNING: .*state group {chain[1]} came into use", timeout=60)
    wait_until(lambda: graph.existing(*chain) == chain[:2], "the restore to commit")


@pytest.mark.guard("release")
@pytest.mark.parametrize(
    "change",
    [
        "SET synapse_prune.tasks = ''",
        "SELECT setval('events_stream_seq', 1)",
        "UPDATE schema_version SET version = 88",
    ],
)
def test_a_task_that_is_off_or_refused_takes_back_its_own_marks_only(fixture_db, change):
    db = fixture_db
    before = checksums(db, *STATE_TABLES)
    db.prune(TASK)
    assert db.value(LEASED) > 0
    db.execute(change)
    assert db.value("SELECT status FROM prune_now() WHERE task = %s", [TASK]) in ("off", "refused")
    with no_harm():  # Synapse's deleter would act on a mark that stayed, with no quarantine
        assert checksums(db, *STATE_TABLES) == before
    assert db.value("SELECT count(*) FROM synapse_prune.ledger") == 0


def test_a_task_that_is_off_can_still_be_run_by_name(fixture_db):
    db = fixture_db
    db.set(tasks="")
    assert db.prune(TASK).status == "waiting"
    db.execute("SELECT prune_now()")
    pass_grace(db)
    assert db.prune(TASK).status == "done" and db.oracle().clean


def test_a_nightly_call_removes_what_the_last_one_marked(fixture_db):
    fixture_db.prune(TASK)
    pass_grace(fixture_db)
    fixture_db.execute(f"UPDATE synapse_prune.ledger SET {LEASE_ENDING}")
    assert fixture_db.prune(TASK).status == "done" and fixture_db.oracle().clean


def test_marks_that_pg_upgrade_has_carried_over_start_their_grace_again(fixture_db):
    db = fixture_db
    before = db.oracle()
    db.prune(TASK)
    pass_grace(db)
    db.execute("UPDATE synapse_prune.ledger SET cluster = cluster + 1")
    outcome = db.prune(TASK)
    assert outcome.status == "waiting" and "can go after" in outcome.detail and db.oracle() == before


def test_after_a_dump_and_restore_the_grace_starts_again_and_old_marks_go(fixture_db, new_db):
    fixture_db.prune(TASK)
    pass_grace(fixture_db)
    db = new_db(extension=False)
    db.run_script(fixture_db.cluster.run("pg_dump", fixture_db.name).encode(), user="postgres")
    assert db.value(LEASED) > 0
    assert db.prune(TASK)[1:3] == ("waiting", 0)
    pass_grace(db)
    assert db.prune(TASK).status == "done" and db.oracle().clean and db.value(LEASED) == 0


def test_dropping_the_extension_in_the_transaction_that_marks(fixture_db):
    with fixture_db.session.transaction():
        fixture_db.prune(TASK)
        fixture_db.execute("DROP EXTENSION synapse_prune")
    assert fixture_db.value("SELECT to_regnamespace('synapse_prune')") is None


@pytest.mark.guard("lock_before_snapshot")
def test_the_references_are_rewritten_while_the_rescue_waits_to_read_them(db, guard_off):
    """A snapshot from before such a rewrite shows the table empty."""
    graph = Graph(db)
    (late,) = graph.chain(1)
    graph.event(graph.group(graph.base))
    db.prune(TASK, offline=True)
    graph.refer(late)
    db.execute("UPDATE synapse_prune.quarantine SET removed_at = removed_at - interval '8 days'")
    db.set(test_without=f"lock_timeout,{guard_off or ''}")  # so that the rewrite need not end within 50 ms
    with db.connect(OWNER, autocommit=False) as migration:
        migration.execute("ALTER TABLE event_to_state_groups ALTER event_id TYPE varchar(300)")
        call = db.background("SELECT prune_now('{state_groups}')").wait_until_blocked()
    call.result()
    with no_harm():
        assert graph.existing(late) == [late]
