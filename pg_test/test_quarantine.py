"""The way back: quarantine and prune_undo(). And leaving: no mark of ours stays for ever."""

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import Homeserver
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums, pass_grace, pinned, take_purge_lock
from pg_test.support.waiting import wait_until

RESTORED = STATE_TABLES[:3]
UNDO_ALL = "SELECT prune_undo('-infinity')"
QUARANTINED = "SELECT coalesce(sum(size), 0) FROM synapse_prune.quarantine"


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
    assert [notice.message for notice in db.notices[-2:]] == [
        "1 state group could not be restored: Synapse has deleted the room",
        "1 state group could not be restored: the room is under purge, the parent is gone, "
        "or a constraint refuses the rows",
    ]


@pytest.mark.parametrize("since", ["tomorrow", "infinity"])
def test_undo_refuses_a_time_in_the_future(db, since):
    with pytest.raises(psycopg.errors.InvalidParameterValue, match="in the future"):
        db.execute("SELECT prune_undo(%s)", [since])


def test_bytes_that_are_no_text_come_back_as_they_were(db):
    db.execute("CREATE FUNCTION raw(bytea) RETURNS text LANGUAGE internal STRICT AS 'byteasend'")
    graph = Graph(db)
    groups = graph.chain(6)
    graph.event(graph.group(graph.base))
    damage = "UPDATE {0} SET {1} = raw(%s) || {1} || raw('\\xf8') WHERE {2} = %s"
    for group, column in zip(groups, ["type", "state_key", "event_id"], strict=False):
        db.execute(damage.format("state_groups_state", column, "state_group"), [b"\x80", group])
    db.execute(damage.format("state_groups", "event_id", "id"), [b"\x80", groups[3]])
    db.execute(damage.format("state_groups_state", "event_id", "state_group"), [b"\x80" * 9000, groups[4]])  # TOAST
    before = checksums(db, *RESTORED)
    assert db.prune(TASK, offline=True).status == "done"
    assert graph.existing(*groups) == []
    assert db.value(UNDO_ALL) == 6
    assert checksums(db, *RESTORED) == before


def separate_batches(db, count):
    """Removes so many groups, each into a quarantine row of its own."""
    graph, groups = Graph(db), []
    for _ in range(count):
        groups.append(graph.group(graph.base))
        graph.event(graph.group(graph.base))
        db.prune(TASK, offline=True)
    return graph, groups


def damage_row(db, how):
    if how == "toast":
        toast = db.value("SELECT reltoastrelid::regclass FROM pg_class WHERE relname = 'quarantine'")
        db.execute("UPDATE synapse_prune.quarantine SET payload = payload || repeat('x', 9000)::bytea WHERE id = 2")
        set_kind = "UPDATE pg_class SET relkind = %s WHERE oid = %s::regclass"
        db.execute(set_kind, ["r", toast])
        db.execute(f"DELETE FROM {toast} WHERE chunk_seq = 1")
        db.execute(set_kind, ["t", toast])
    else:
        db.execute(f"UPDATE synapse_prune.quarantine SET {how} = substr({how}, 1, 9) WHERE id = 2")


@pytest.mark.parametrize("how", ["payload", "toast", "groups", "parents"])
def test_a_damaged_row_of_the_quarantine_costs_no_other(db, how):
    graph, groups = separate_batches(db, 4)
    damage_row(db, how)
    graph.refer(groups[0])
    assert db.prune(TASK, offline=True).status == "done"
    assert graph.existing(*groups) == groups[:1]
    db.execute(UNDO_ALL)
    is_lost = how in ("payload", "toast")
    assert graph.existing(*groups) == [group for group in groups if not (is_lost and group == groups[1])]
    assert ("quarantine is damaged" in db.notices[-1].message) == is_lost
    assert not any("DELETE" in (notice.hint or "") for notice in db.notices)
    db.set(quarantine=0)
    assert db.prune(TASK).status == "waiting"
    assert db.value(QUARANTINED) == 0


def test_a_group_in_use_whose_copy_is_damaged_is_reported_and_kept(db):
    graph, groups = separate_batches(db, 2)
    damage_row(db, "payload")
    graph.refer(groups[1])
    db.set(quarantine=0)
    assert db.prune(TASK).status == "done"
    assert any(f"group {groups[1]} came into use" in notice.message for notice in db.notices)
    assert db.value(QUARANTINED) == 1


def rooms_in_quarantine(db):
    return db.column("SELECT DISTINCT unnest(rooms) FROM synapse_prune.quarantine ORDER BY 1")


@pytest.mark.guard("drop_unrestorable")
def test_a_room_that_synapse_deletes_leaves_the_quarantine(fixture_db):
    db = fixture_db
    db.prune_until_settled(TASK, offline=True)
    room, *others = rooms_in_quarantine(db)
    with Homeserver(db) as homeserver:
        homeserver.api.need(homeserver.api.admin, "DELETE", f"/_synapse/admin/v1/rooms/{room}", {"purge": True})
    db.execute("CALL prune_all('{state_groups}')")
    with no_harm():
        assert rooms_in_quarantine(db) == others
    assert 0 < db.value(QUARANTINED) == db.value(UNDO_ALL) < 412
    assert db.value(QUARANTINED) == 0


def test_what_is_left_of_a_deleted_room_never_enters_the_quarantine(db):
    other, deleted = Graph(db, "!other:example.org"), Graph(db)
    left, kept = deleted.chain(3), other.chain(1)
    other.event(other.group(other.base))
    db.execute("DELETE FROM event_forward_extremities WHERE room_id = %s", [deleted.room])
    db.execute("DELETE FROM events WHERE room_id = %s", [deleted.room])
    db.execute("DELETE FROM rooms WHERE room_id = %s", [deleted.room])
    db.prune(TASK, offline=True)
    assert other.existing(*left, *kept) == []
    assert db.value(QUARANTINED) == 1


@pytest.mark.parametrize("is_in_use", [False, True])
def test_groups_whose_parent_synapse_has_deleted_leave_the_quarantine_unless_in_use(db, is_in_use):
    graph = Graph(db)
    (purged, parent, child), stranger = graph.chain(3), graph.group(graph.base)
    events = [graph.refer(group) for group in (parent, stranger, purged)]
    graph.event(graph.group(graph.base))
    for event in events[:2]:
        db.prune(TASK, offline=True)
        db.execute("DELETE FROM event_to_state_groups WHERE event_id = %s", [event])
    db.prune(TASK, offline=True)
    assert db.column("SELECT size FROM synapse_prune.quarantine") == [1, 1, 1]
    if is_in_use:
        graph.refer(child)
        take_purge_lock(db, graph.room)
        db.prune(TASK)
    db.execute("DELETE FROM event_to_state_groups WHERE state_group = %s", [purged])
    for table, column in zip(RESTORED, ["id", "state_group", "state_group"], strict=True):
        db.execute(f"DELETE FROM {table} WHERE {column} = %s", [purged])
    db.prune(TASK)
    assert db.value(QUARANTINED) == (3 if is_in_use else 1)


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
    before = checksums(db, *STATE_TABLES, "state_groups_persisting")
    db.prune(TASK)
    assert pinned(db)
    db.execute(change)
    assert db.value("SELECT status FROM prune_now() WHERE task = %s", [TASK]) in ("off", "refused")
    with no_harm():  # a pin that stayed would keep Synapse from finishing a purge
        assert checksums(db, *before) == before
    assert db.value("SELECT count(*) FROM synapse_prune.ledger") == 0


def test_a_task_that_is_off_can_still_be_run_by_name(fixture_db):
    db = fixture_db
    db.set(tasks="")
    assert db.prune(TASK).status == "waiting"
    db.execute("SELECT prune_now()")
    pass_grace(db)
    assert db.prune(TASK).status == "done" and db.oracle().clean


def test_marks_that_pg_upgrade_has_carried_over_start_their_grace_again(fixture_db):
    db = fixture_db
    before = db.oracle()
    db.prune(TASK)
    pass_grace(db)
    db.execute("UPDATE synapse_prune.ledger SET cluster = cluster + 1")
    outcome = db.prune(TASK)
    assert outcome.status == "waiting" and "can be removed after" in outcome.detail and db.oracle() == before


def test_after_a_dump_and_restore_the_grace_starts_again_and_old_marks_go(fixture_db, new_db):
    fixture_db.prune(TASK)
    pass_grace(fixture_db)
    db = new_db(extension=False)
    db.run_script(fixture_db.cluster.run("pg_dump", fixture_db.name).encode(), user="postgres")
    assert pinned(db)
    assert db.prune(TASK)[1:3] == ("waiting", 0)
    pass_grace(db)
    assert db.prune(TASK).status == "done" and db.oracle().clean and pinned(db) == []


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
