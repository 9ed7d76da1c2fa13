"""Our sweep against Synapse's own storage code, stepped through each dangerous order of events.

G is a marked group whose grace is over, and P is its parent. Each test runs again with its guard taken out, and must
then see the harm. The races of the task compress are in its own tests.
"""

import os
import time
from dataclasses import dataclass

import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import NEWEST
from pg_test.support.state import TASK, Graph, handshake, pass_grace, pinned, store_new_state, take_purge_lock
from pg_test.support.storage import GATE, Storage
from pg_test.support.waiting import SLOWDOWN, wait_until

SWEEP = "SELECT * FROM prune_now(ARRAY['state_groups'], budget => '1min')"
VERSION = os.environ.get("SYNAPSE_VERSION", NEWEST)


@pytest.fixture(params=["one_database", "two_databases"])
def db(request, cluster, new_db, split_db):
    return (new_db if request.param == "one_database" else split_db)(templates.schema(cluster, VERSION))


@pytest.fixture
def synapse(db, scene):
    with Storage(db, VERSION) as storage:
        yield storage


@dataclass
class Scene:
    graph: Graph
    p: int
    g: int
    bystander: int  # dead too, and in nobody's way

    def mark(self):
        assert self.graph.db.prune(TASK).status == "waiting"
        pass_grace(self.graph.db)

    def kept(self):
        return self.graph.existing(self.p, self.g) == [self.p, self.g]


@pytest.fixture
def scene(db):
    graph = Graph(db)
    scene = Scene(graph, *graph.chain(2), graph.group(graph.base))
    graph.event(graph.group(graph.base))
    return scene


@pytest.mark.guard("grace", "release")
def test_event_follows_group(db, scene, synapse):
    new = synapse.do("new_delta", scene.graph.room, scene.graph.base)
    scene.graph.event(scene.graph.group(scene.graph.base))
    db.prune(TASK)
    scene.graph.refer(new)
    with no_harm():
        assert db.oracle().broken == 0
    pass_grace(db)
    db.set(quarantine=0)  # or it would bring the group back
    db.prune(TASK)
    with no_harm():
        assert scene.graph.existing(new) == [new] and scene.graph.marked() == []
    assert db.value("SELECT count(*) FROM synapse_prune.ledger") == 0
    assert not any("restored" in notice.message for notice in db.notices)


@pytest.mark.guard("skip_locked")
def test_persist_holds_lock(db, scene, synapse):
    scene.mark()
    with synapse.held_before("INSERT", "state_groups_persisting"):
        synapse.start("begin_persist", scene.g)
        assert synapse.blocks()
        outcome = db.prune(TASK)
    assert synapse.answer() == {"result": None}
    assert scene.kept()
    with no_harm():  # one group that is in use must not hold up the rest
        assert scene.graph.existing(scene.bystander) == []
    assert outcome.status == "waiting" and "holds locks" in outcome.detail


@pytest.mark.guard("persisting_is_root")
def test_persist_in_flight(db, scene, synapse):
    scene.mark()
    synapse.do("begin_persist", scene.g)
    db.prune(TASK)
    scene.graph.refer(scene.g)
    synapse.do("end_persist", scene.g)
    with no_harm():
        assert scene.kept() and db.oracle().broken == 0


@pytest.mark.guard("lock_group")
@pytest.mark.parametrize("step", ["begin_persist", "new_delta"])
def test_sweep_wins(db, scene, synapse, step):
    scene.mark()
    with db.paused("sweep_checked"):
        sweep = db.background(SWEEP).wait_until_blocked()
        synapse.start(step, *([scene.graph.room] if step == "new_delta" else []), scene.g)
        synapse.blocks()
    (outcome,), answer = sweep.result(), synapse.answer()
    with no_harm():  # Synapse builds on a group that is gone
        assert db.value("SELECT count(*) FROM state_groups_persisting WHERE instance_name = 'master'") == 0
        assert db.value("SELECT count(*) FROM state_group_edges WHERE prev_state_group = %s", [scene.g]) == 0
    assert outcome.status == "done" and str(scene.g) in answer.get("error", "")
    assert "could not serialize access" in db.cluster.log


@pytest.mark.guard("sequence_number")
def test_bump_then_sweep(db, scene, synapse):
    scene.mark()
    assert synapse.do("bump", scene.g)
    db.prune(TASK)
    scene.graph.refer(scene.g)
    with no_harm():
        assert scene.kept()
    assert scene.graph.existing(scene.bystander) == []


def test_a_bumped_group_that_stays_unused_goes_after_a_new_grace(db, scene, synapse):
    scene.mark()
    synapse.do("bump", scene.g)
    assert "2 state groups are marked" in db.prune(TASK).detail
    pass_grace(db)
    assert db.prune(TASK).status == "done" and db.oracle().clean


@pytest.mark.guard("lock_mark")
def test_bump_during_sweep(db, scene, synapse):
    scene.mark()
    with db.paused("sweep_checked"):
        sweep = db.background(SWEEP).wait_until_blocked()
        synapse.start("bump", scene.g)
        synapse.blocks()
    sweep.result()
    assert scene.graph.existing(scene.g) == []
    with no_harm():  # Synapse is told that the group is still there
        assert synapse.answer() == {"result": False}


@pytest.mark.guard("recheck")
def test_reference_before_lock(db, scene):
    scene.mark()
    with db.paused("sweep_chosen"):
        sweep = db.background(SWEEP).wait_until_blocked()
        scene.graph.refer(scene.g)
    sweep.result()
    with no_harm():
        assert scene.kept()
    assert scene.graph.existing(scene.bystander) == []


@pytest.mark.guard("child_check", "release")
def test_ancestor_revived(db, scene, synapse):
    child = scene.graph.group(scene.g)
    scene.mark()
    synapse.do("begin_persist", child)
    scene.graph.refer(child)
    synapse.do("end_persist", child)
    assert child not in scene.graph.marked() and scene.g in scene.graph.marked()
    db.set(quarantine=0)
    db.prune(TASK)
    with no_harm():
        assert scene.kept() and scene.graph.marked() == pinned(db) == []


@pytest.mark.guard("isolation_check")
@pytest.mark.parametrize("db", ["one_database"], indirect=True)  # a link reads each reference in a new snapshot
def test_old_snapshot_caller(db, scene):
    scene.mark()
    with db.connect() as caller:
        caller.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        scene.graph.refer(scene.g)
        outcome = db.prune(TASK, on=caller)
        assert db.prune(TASK, on=caller, dry_run=True).status == "done"
        caller.execute("COMMIT")
    with no_harm():
        assert scene.kept()
    assert outcome.status == "refused" and "READ COMMITTED" in outcome.detail


def test_an_old_snapshot_is_refused(db):
    with db.connect() as caller:
        caller.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        assert db.prune(TASK, on=caller).status == "refused"


def test_prune_all_sets_the_isolation_level_itself(db, scene):
    scene.mark()
    with db.paused("sweep_chosen"):
        caller = db.connect()
        caller.execute("SET default_transaction_isolation = 'serializable'")
        sweep = db.background("CALL prune_all(ARRAY['state_groups'])", on=caller).wait_until_blocked()
        scene.graph.refer(scene.g)
    sweep.result()
    assert scene.kept() and scene.graph.existing(scene.bystander) == []


@pytest.mark.guard("stamp_at_commit")
def test_late_commit(db, scene):
    grace = 3 * SLOWDOWN
    db.set(state_grace=f"{grace:.0f}s")
    with db.connect() as caller, caller.transaction():
        db.prune(TASK, on=caller)
        store_new_state(db, scene.graph.room, scene.graph.base)
        handshake(db)
        time.sleep(grace + 0.1)
    outcome = db.prune(TASK)
    with no_harm():
        assert scene.kept()
    assert outcome.status == "waiting"


@pytest.mark.guard("lock_parent")
def test_deleter_takes_parent(db, scene, synapse):
    purged = scene.graph.refer(scene.p)
    scene.mark()
    db.execute("DELETE FROM event_to_state_groups WHERE event_id = %s", [purged])
    db.execute("INSERT INTO state_groups_pending_deletion (state_group, insertion_ts) VALUES (%s, 1)", [scene.p])
    log_start = len(db.cluster.log)
    with synapse.held_before("DELETE", "state_groups_state"):
        synapse.start("run_deleter")
        assert synapse.blocks()
        db.prune(TASK)
    answer = synapse.answer()
    with no_harm():  # the deleter fails, or writes a snapshot for a group that is gone
        assert "error" not in answer and "could not serialize" not in db.cluster.log[log_start:]
        assert db.column("SELECT state_group FROM state_groups_state EXCEPT SELECT id FROM state_groups") == []
    assert scene.graph.existing(scene.p, scene.g) == [scene.g]
    assert db.prune(TASK).status == "done" and db.oracle().clean


@pytest.mark.guard("purge_check")
def test_room_deleted_while_we_sweep_batch_after_batch(db, scene, synapse):
    for _ in range(2500):
        scene.graph.group(scene.graph.base)
    scene.mark()
    Graph(db, "!other:example.org")
    while "still to check" not in db.prune(TASK, budget="0s").detail:
        pass
    take_purge_lock(db, scene.graph.room)
    with synapse.held_before("DELETE", "state_group_edges") as gate:
        synapse.start("delete_room_state", scene.graph.room)
        while synapse.blocks():  # a batch of ours falls into each of its attempts
            for _ in range(3):  # on a busy machine, one can time out
                if db.prune(TASK, budget="0s").rows_removed:
                    break
            gate.execute(f"SELECT pg_advisory_unlock({GATE}); SELECT pg_advisory_lock({GATE})")
    with no_harm():
        assert synapse.answer() == {"result": None}

    db.execute("DELETE FROM event_to_state_groups WHERE state_group NOT IN (SELECT id FROM state_groups)")
    db.execute("DELETE FROM event_forward_extremities WHERE room_id = '!room:example.org'")
    db.main.execute("DELETE FROM worker_read_write_locks")
    assert scene.graph.marked() != []
    assert db.prune_until_settled(TASK).status == "done" and scene.graph.marked() == pinned(db) == []


@pytest.mark.guard("lock_timeout")
def test_room_deleted_after_we_have_locked(db, scene, synapse):
    scene.mark()
    log_start = len(db.cluster.log)
    with db.paused("sweep_checked"):
        sweep = db.background(SWEEP).wait_until_blocked()
        synapse.start("delete_room_state", scene.graph.room)
        assert synapse.blocks()  # it holds the rows and wants our groups; we will want its rows
    answer = synapse.answer()
    wait_until(lambda: sweep.done)
    with no_harm():
        assert "deadlock" not in db.cluster.log[log_start:]
    assert answer == {"result": None} and sweep.result()[0].status == "waiting"


@pytest.mark.guard("later_event")
def test_stale_events_copy_live(db, scene):
    elsewhere = scene.graph.chain(3)  # their events go to another database
    db.prune(TASK)
    pass_grace(db, later_event=False)
    handshake(db)
    outcome = db.prune(TASK)
    with no_harm():  # events that we cannot see may have come to use the older groups too
        assert scene.kept() and scene.graph.existing(*elsewhere) == elsewhere
    assert outcome.status == "waiting" and "stored no event" in outcome.detail


@pytest.mark.guard("newest_used_group")
@pytest.mark.parametrize("offline", [True, False])
def test_stale_events_copy_without_grace(db, scene, offline):
    elsewhere = scene.graph.chain(3)
    db.set(state_grace=0)
    dry, outcome = db.prune(TASK, offline=offline, dry_run=True), db.prune(TASK, offline=offline)
    with no_harm():
        assert scene.graph.existing(*elsewhere) == elsewhere
    assert scene.graph.existing(scene.g) == []
    assert (outcome.status, outcome.rows_removed) == ("done", dry.rows_removed)
    assert "Kept 3 state groups" in outcome.detail


@pytest.mark.guard("quarantine")
def test_too_late_reference(db, scene):
    scene.mark()
    db.prune(TASK)
    assert not scene.kept()
    scene.graph.refer(scene.g)
    outcome = db.prune(TASK)
    with no_harm():
        assert scene.kept() and db.oracle().broken == 0
    assert scene.graph.existing(scene.bystander) == []
    assert "Restored 2 state groups" in outcome.detail
    assert any(notice.severity == "WARNING" and "restored" in notice.message for notice in db.notices)
