"""Task compress beside other writers and on faulty tables. Each test is also run without the guard that it is about."""

from contextlib import contextmanager

import psycopg
import pytest

from pg_test.support.database import PAUSE_LOCK
from pg_test.support.harm import no_harm
from pg_test.support.state import COMPRESSOR_TABLES, STATE_TABLES, checksums, index_left_behind, take_purge_lock
from pg_test.test_compress import CROWD, TASK, Room, assert_same_state, state_of

PRUNE = "SELECT * FROM prune_now(ARRAY['compress'], budget => '1min')"
MARK = "INSERT INTO state_groups_pending_deletion (state_group, insertion_ts) VALUES (%s, 0)"


@pytest.fixture
def room(db):
    """Snapshots at positions 0, 100 and 200. The one at 100 would be based on the one at 0."""
    return Room(db, 230)


@contextmanager
def stopped_at(db, point):
    """Compress stands at this point during the block, and has finished after it."""
    with db.paused(point):
        job = db.background(PRUNE).wait_until_blocked()
        yield job
    job.result()


def synapse_transaction(db):
    connection = db.connect(autocommit=False)
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    return connection


def delete_as_synapse(connection, room, group):
    """What its deleter does once it holds the group: each child that it sees becomes a snapshot."""
    children = connection.execute("SELECT state_group FROM state_group_edges WHERE prev_state_group = %s", [group])
    for (child,) in children.fetchall():
        state = state_of(connection, child)
        connection.execute("DELETE FROM state_groups_state WHERE state_group = %s", [child])
        connection.execute("DELETE FROM state_group_edges WHERE state_group = %s", [child])
        rows = [(child, room.room, *key, event) for key, event in state.items()]
        connection.cursor().executemany("INSERT INTO state_groups_state VALUES (%s, %s, %s, %s, %s)", rows)
    for table in ("state_groups_state", "state_group_edges", "state_groups_pending_deletion"):
        connection.execute(f"DELETE FROM {table} WHERE state_group = %s", [group])
    connection.execute("DELETE FROM state_groups WHERE id = %s", [group])


def later_children(db, groups):
    """These would keep dying groups alive, until Synapse's deleter made a snapshot of each."""
    query = "SELECT state_group FROM state_group_edges WHERE state_group > %s AND prev_state_group = ANY (%s)"
    return db.column(query, [max(groups), groups])


def purge(db, group):
    db.execute("DELETE FROM event_to_state_groups WHERE state_group = %s", [group])
    db.execute(MARK, [group])


@pytest.mark.guard("write_base")
def test_base_marked_meanwhile(db, room):
    snapshot, state = room.groups[100], state_of(db, room.groups[100])
    with db.connect(autocommit=False) as caller:
        db.prune(TASK, on=caller)
        ((base,),) = caller.execute("SELECT prev_state_group FROM state_group_edges WHERE state_group = %s", [snapshot])
        purge(db, base)
        deleter = synapse_transaction(db)
        lock = db.background("SELECT FROM state_groups WHERE id = %s FOR UPDATE", [base], on=deleter)
        lock.wait_until_blocked()
    try:
        lock.result()
    except psycopg.errors.SerializationFailure:
        deleter.rollback()
    delete_as_synapse(deleter, room, base)
    deleter.commit()
    with no_harm():
        assert state_of(db, snapshot) == state


@pytest.mark.guard("compress_weak_lock")
def test_compress_beside_writer(db):
    room = Room(db, 101)  # the head is a snapshot, which is rewritten
    head, state = room.groups[-1], state_of(db, room.groups[-1])
    writer, late_writer = synapse_transaction(db), synapse_transaction(db)
    lock = "SELECT FROM state_groups WHERE id = ANY (%s) FOR KEY SHARE"
    with stopped_at(db, "compress_written"):
        with no_harm():
            assert not db.background(lock, [room.groups], on=writer).blocks()
        assert state_of(writer, head) == state_of(late_writer, head) == state
        child = room.group(head)
        writer.commit()
    late_writer.execute(lock, [room.groups])  # its snapshot is older than our commit, yet it need not retry
    assert room.is_compressed() and state_of(late_writer, head) == state
    assert state.items() < state_of(db, child).items()


@pytest.mark.guard("compress_lock")
def test_deleter_holds_the_snapshot(db, room):
    snapshot, deleter = room.groups[200], synapse_transaction(db)
    deleter.execute("SELECT FROM state_groups WHERE id = %s FOR UPDATE", [snapshot])
    outcome = db.prune(TASK)
    with no_harm(psycopg.errors.SerializationFailure):
        delete_as_synapse(deleter, room, snapshot)
    assert outcome.status == "waiting"


def test_deleter_holds_the_base(db, room):
    deleter = synapse_transaction(db)
    other = Room(db, 130, "!other:example.org")
    deleter.execute("SELECT FROM state_groups WHERE room_id = %s FOR UPDATE", [room.room])
    outcome = db.prune(TASK)
    assert outcome.status == "waiting" and f"{room.room}: another transaction has locked" in outcome.detail
    assert (room.is_compressed(), other.is_compressed()) == (False, True)
    deleter.rollback()
    before = db.oracle()
    assert db.prune(TASK).status == "done" and room.is_compressed()
    assert_same_state(db, before)


@pytest.mark.guard("compress_live_check")
@pytest.mark.parametrize("change", ["marked", "unreferenced"])
def test_base_dies_after_planning(db, room, change):
    old = room.groups[:100]
    with stopped_at(db, "compress_planned"):
        if change == "marked":
            db.session.cursor().executemany(MARK, [[group] for group in old])
        else:
            db.execute("DELETE FROM event_to_state_groups WHERE state_group = ANY (%s)", [old])
    with no_harm():
        assert later_children(db, old) == []
    assert room.parent(room.groups[200]) is not None  # the rest was still done


@pytest.mark.guard("compress_edge_check")
def test_snapshot_turned_into_a_delta_while_we_read_it(db):
    """As by a short run of the outside compressor: the missing edge is read before, and the few rows after."""
    room = Room(db, 330, parent="CASE WHEN n <> 50 THEN n - 1 END")
    snapshot, before = room.groups[50], db.oracle()
    with stopped_at(db, "compress_reading") as job, db.connect(autocommit=False) as outside:
        outside.execute("DELETE FROM state_groups_state WHERE state_group = %s AND state_key <> '@50'", [snapshot])
        outside.execute("INSERT INTO state_group_edges VALUES (%s, %s)", [snapshot, room.groups[49]])
    with no_harm():
        assert db.oracle().digest == before.digest
    assert job.result()[0].status == "done"
    assert_same_state(db, before)


@pytest.mark.guard("compress_edge_check,compress_empty_check")  # either is enough
def test_chain_deleted_while_we_read_it(db):
    """A group's rows are read while it is a delta, and its parent's after the deleter has taken them."""
    room = Room(db, 180, parent="n - 1")
    db.prune(TASK)
    ancestor = room.groups[170]
    db.execute("DELETE FROM event_to_state_groups WHERE state_group = %s", [ancestor])
    room.grow(70)
    state = state_of(db, room.groups[-1])
    with db.paused("compress_reading"):
        job = db.background(PRUNE).wait_until_blocked()
        next_pause = db.background(f"SELECT pg_advisory_lock({PAUSE_LOCK})").wait_until_blocked()
    next_pause.result()
    job.wait_until_blocked()  # it has read the groups that events use, and is about to read their ancestors
    with synapse_transaction(db) as deleter:
        delete_as_synapse(deleter, room, ancestor)
    next_pause.connection.close()
    (outcome,) = job.result()
    with no_harm():
        assert state_of(db, room.groups[-1]) == state
    assert outcome.status == "done"


def test_group_deleted_after_it_was_listed(db):
    room = Room(db, 730)
    doomed, state = room.groups[650], state_of(db, room.groups[660])
    with stopped_at(db, "compress_reading") as job:  # it has all the ids, and the edges of the first few hundred
        purge(db, doomed)
        with synapse_transaction(db) as deleter:
            delete_as_synapse(deleter, room, doomed)
        before = db.oracle()
    assert job.result()[0].status == "done" and "alone" not in job.result()[0].detail
    assert state_of(db, room.groups[660]) == state and room.parent(room.groups[651]) is not None
    assert_same_state(db, before)


@pytest.mark.guard("compress_empty_check")
def test_a_snapshot_that_is_away_in_quarantine_is_not_taken_for_empty(db):
    """It goes after compress has listed it, leaving a child behind, and comes back later."""
    room = Room(db, 930, parent="CASE WHEN n % 300 > 0 THEN n - 1 END")
    away, before = room.groups[600], db.oracle()
    places = {"state_groups": "id", "state_groups_state": "state_group", "event_to_state_groups": "state_group"}
    with stopped_at(db, "compress_reading"):
        for table, column in places.items():
            db.execute(f"CREATE TEMP TABLE kept_{table} AS SELECT * FROM {table} WHERE {column} = {away}")
            db.execute(f"DELETE FROM {table} WHERE {column} = {away}")
    for table in places:
        db.execute(f"INSERT INTO {table} TABLE kept_{table}")
    with no_harm():
        assert db.oracle().digest == before.digest


@pytest.mark.guard("purge_check")
def test_room_deleted(db, room):
    take_purge_lock(db, room.room)
    deletion = synapse_transaction(db)
    deletion.execute("SELECT FROM state_groups")
    outcome = db.prune(TASK)
    with no_harm(psycopg.errors.SerializationFailure):
        deletion.execute("DELETE FROM state_group_edges")
        deletion.execute("DELETE FROM state_groups_state")
    assert outcome.status == "waiting" and f"{room.room}: Synapse is purging it" in outcome.detail


def test_room_deleted_after_planning(db, room):
    with stopped_at(db, "compress_planned") as job:
        for table in ("event_forward_extremities", "event_to_state_groups", *STATE_TABLES):
            db.execute(f"DELETE FROM {table}")
    assert job.result()[0].status == "done"
    assert db.value("SELECT count(*) FROM state_groups_state") == 0


def test_our_sweep_beside_compress(db, room):
    leaked = room.group(room.groups[100])
    before = db.oracle()
    db.set(state_grace=0)
    room.grow(1)
    with stopped_at(db, "compress_written"):
        db.prune_until_settled("state_groups")
    db.prune_until_settled("state_groups")
    after = db.oracle()
    assert room.is_compressed() and room.existing(leaked) == [] and after.clean and before.garbage == 1
    assert len(state_of(db, room.groups[-1])) == CROWD + len(room.groups)


@pytest.mark.guard("compress_verify")
@pytest.mark.parametrize("fault", ["RETURN NULL", "NEW.event_id = '$2'; RETURN NEW"])
def test_a_state_that_reads_back_wrong_is_rolled_back(db, room, fault):
    db.execute(
        f"""CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS $body$ BEGIN {fault}; END $body$;
            CREATE TRIGGER spoil BEFORE INSERT ON state_groups_state FOR EACH ROW
            WHEN (NEW.state_key = '@50') EXECUTE FUNCTION spoil()"""
    )
    stored, before = checksums(db, *STATE_TABLES), db.oracle()
    outcome = db.prune(TASK)
    with no_harm():
        assert db.oracle().digest == before.digest
    assert outcome.status == "failed" and "did not read back as it was" in outcome.detail
    assert checksums(db, *STATE_TABLES) == stored


@pytest.mark.guard("returning_check")
def test_index_lies(db, room):
    """An index entry of the snapshot leads to a row of another room."""
    other = Room(db, 2, "!other:example.org")
    doomed = "INSERT INTO state_groups_state VALUES (%s, %s, 'doomed', '', '$doomed')"
    db.execute(doomed, [room.groups[100], room.room])
    with index_left_behind(db, "state_groups_state", "state_group"):
        db.execute("DELETE FROM state_groups_state WHERE type = 'doomed'")
        db.execute("VACUUM (TRUNCATE false) state_groups_state")
        db.execute(
            "INSERT INTO state_groups_state SELECT %s, %s, 'victim', n, '$victim' FROM generate_series(1, 200) n",
            [other.base, other.room],
        )
    victims = {("victim", str(n)): "$victim" for n in range(1, 201)}
    outcome = db.prune(TASK)
    db.execute("REINDEX TABLE state_groups_state")
    with no_harm():
        assert victims.items() <= state_of(db, other.base).items()
    assert outcome.status == "failed" and "REINDEX" in outcome.detail


@pytest.mark.guard("returning_check")
def test_rows_change_after_planning(db, room):
    snapshot = room.groups[100]
    with stopped_at(db, "compress_planned") as job:
        db.execute("INSERT INTO state_groups_state VALUES (%s, %s, 'late', '', '$late')", [snapshot, room.room])
    with no_harm():
        assert ("late", "") in state_of(db, snapshot)
    assert job.result()[0].status == "waiting"
    assert db.prune(TASK).status == "done" and state_of(db, snapshot)["late", ""] == "$late"


@pytest.mark.guard("isolation_check")
def test_old_snapshot_caller(db, room):
    old = room.groups[:100]
    with synapse_transaction(db) as caller:
        assert db.prune(TASK, on=caller, dry_run=True).rows_removed > 0
        for group in old:
            purge(db, group)
        outcome = db.prune(TASK, on=caller)
    with no_harm():
        assert later_children(db, old) == []
    assert outcome.status == "refused"


@pytest.mark.guard("two_compressors")
def test_outside_compressor_may_be_running(db, room):
    db.run_script(COMPRESSOR_TABLES.encode())
    outcome = db.prune(TASK)
    with no_harm():
        assert not room.is_compressed()
    assert outcome.status == "refused" and "drop its tables" in outcome.detail


@pytest.mark.guard("outside_compressor_starts")
def test_outside_compressor_starts_midway(db, room):
    with stopped_at(db, "compress_written") as job:
        outside = db.background("CREATE TABLE IF NOT EXISTS state_compressor_progress ()")
        reads_what_we_rewrite = not outside.blocks()
    job.result(), outside.result()
    with no_harm():
        assert not reads_what_we_rewrite


def test_a_backend_that_dies_midway_leaves_no_trace(db, room):
    stored = checksums(db, *STATE_TABLES)
    with db.paused("compress_written"):
        job = db.background("CALL prune_all(ARRAY['compress'])").wait_until_blocked()
        db.execute("SELECT pg_terminate_backend(%s, 10000)", [job.pid])
    assert checksums(db, *STATE_TABLES) == stored
    assert db.prune(TASK).status == "done" and room.is_compressed()
