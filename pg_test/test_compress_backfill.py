"""With compress_backfill, history that arrived from new to old is stored once, on bases with negative ids."""

import pytest

from pg_test.support import large_room, served_state, templates
from pg_test.support.api import ADMIN
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import NEWEST, OLDEST, Homeserver
from pg_test.support.state import STATE_TABLES, Graph, checksums, pass_grace, store_event
from pg_test.support.waiting import wait_until
from pg_test.test_compress import TASK, assert_writes_nothing, state_of
from pg_test.test_compress_races import MARK, delete_as_synapse, stopped_at
from pg_test.test_federation import assert_served

MEMBERS, BATCH = 600, 20


class JoinedRoom(Graph):
    """Our user joins after MEMBERS others, and their history arrives later, a batch at a time."""

    def __init__(self, db, batches=0, room="!joined:example.org"):
        super().__init__(db, room)
        self.oldest = MEMBERS
        self.event(self.store(None, 1, MEMBERS))
        self.backfill(batches)

    def store(self, parent, first, last):
        group = self.db.value("SELECT nextval('state_group_id_seq')")
        self.db.execute(
            """WITH own AS (INSERT INTO state_groups VALUES (%(id)s, %(room)s, '$label')),
                    edge AS (INSERT INTO state_group_edges SELECT %(id)s, %(parent)s WHERE %(parent)s::bigint > 0)
               INSERT INTO state_groups_state
               SELECT %(id)s, %(room)s, 'm.room.member', '@' || n, '$' || n
               FROM generate_series(%(first)s::int, %(last)s::int) n
               UNION ALL
               SELECT %(id)s, room_id, type, state_key, event_id FROM state_groups_state
               WHERE state_group = %(base)s AND %(parent)s::bigint IS NULL""",
            {"id": group, "room": self.room, "parent": parent, "first": first, "last": last, "base": self.base},
        )
        return group

    def backfill(self, batches):
        """Each is a snapshot that no event uses, and a delta on it that one does."""
        for _ in range(batches):
            self.oldest -= BATCH
            self.refer(self.store(self.store(None, 1, self.oldest), self.oldest + 1, self.oldest + 1))


def bases(db):
    return db.column("SELECT id FROM state_groups WHERE id < 0 ORDER BY 1")


def settle(db, before, max_hops=99):
    """Compresses, and checks that every event has the state that it had."""
    outcome, after = db.prune_until_settled(TASK), db.oracle()
    assert (outcome.status, after.digest, after.broken) == ("done", before.digest, 0), outcome
    assert after.max_hops <= max_hops and outcome.rows_removed == before.state_rows - after.state_rows
    assert db.value("SELECT count(*) FROM state_group_edges WHERE prev_state_group >= state_group") == 0
    return after


@pytest.fixture
def room(db):
    db.set(compress_backfill=True)
    return JoinedRoom(db, 20)


@pytest.mark.parametrize("version", [NEWEST, OLDEST])
def test_the_federated_fixture_shrinks_and_synapse_serves_the_same_state(cluster, new_db, version):
    db = new_db(templates.federated(cluster, version))
    states, questions, digest = db.event_states(), served_state.questions(db, every=25), db.oracle().digest
    db.set(compress_backfill=True)
    dry = db.prune(TASK, dry_run=True, budget="1min")
    db.close()
    db.execute("CALL prune_all('{state_groups,compress}', offline => true)")
    after = db.oracle()
    assert (after.digest, after.clean) == (digest, True)
    assert after.state_rows <= 3300 and after.max_hops <= 99
    real = db.value("SELECT rows_removed FROM prune_status WHERE task = %s", [TASK])
    assert dry.rows_removed == pytest.approx(real, rel=0.1)
    assert db.rows("SELECT * FROM prune_check(thorough => true) WHERE severity = 'error'") == []
    assert_writes_nothing(db)
    assert_served(db, version, questions, states)


@pytest.mark.parametrize(("seed", "max_hops"), [(1, 99), (2, 12), (3, 2)])
def test_every_commit_is_valid(workload_db, seed, max_hops):
    db = workload_db(groups=2500, rooms=4, backfill=1, gaps=0.02, seed=seed)
    db.set(compress_backfill=True, max_hops=max_hops)
    before = db.oracle()
    status = "more"
    while status == "more":
        with db.connect() as backend:
            status = db.prune(TASK, on=backend, budget="0s").status
        now = db.oracle()
        assert (now.digest, now.broken) == (before.digest, 0) and now.max_hops <= max(before.max_hops, max_hops)
    assert status == "done" and now.max_hops <= max_hops and (bases(db) or max_hops < 99)


def test_a_large_room_takes_few_more_rows_than_in_order(cluster, new_db):
    rows = []
    for in_order in (True, False):
        db = new_db(templates.schema(cluster))
        large_room.load(db, 1500, 150, in_order)
        db.set(compress_backfill=True)
        rows.append(settle(db, db.oracle()).state_rows)
        assert bool(bases(db)) != in_order
    assert rows[1] < 1.5 * rows[0]


def test_it_goes_on_as_history_arrives(db):
    db.set(compress_backfill=True)
    room = JoinedRoom(db)
    assert settle(db, db.oracle()) and bases(db) == []
    for batches in [1] * 20 + [8]:
        room.backfill(batches)
        after = settle(db, db.oracle())
    assert after.state_rows < 3 * MEMBERS and after.garbage == 0
    assert_writes_nothing(db)


def test_switching_it_on_and_off_and_on(db):
    JoinedRoom(db, 20)
    plain = settle(db, db.oracle())
    assert bases(db) == []
    db.set(compress_backfill=True)
    small, first_bases = settle(db, plain), bases(db)
    assert small.state_rows < plain.state_rows / 5

    db.set(compress_backfill=False)
    db.close()
    db.execute("CALL prune_all('{state_groups,compress}', offline => true)")
    after = db.oracle()
    assert (bases(db), after.digest, after.clean, after.state_rows) == ([], plain.digest, True, plain.state_rows)

    db.set(compress_backfill=True)
    assert settle(db, after).state_rows == small.state_rows and not set(bases(db)) & set(first_bases)


def test_a_lower_max_hops_moves_the_bases_too(db, room):
    settle(db, db.oracle())
    db.set(max_hops=8)
    settle(db, db.oracle(), max_hops=8)


def test_the_sweep_keeps_bases_in_use_and_can_bring_back_the_others(db, room):
    before = settle(db, db.oracle())
    all_bases = bases(db)
    assert db.prune_until_settled("state_groups", offline=True).rows_removed == 0

    joined = db.value("SELECT max(state_group) FROM event_to_state_groups WHERE state_group <= %s + 1", [room.base])
    state = state_of(db, joined)
    room.event(db.value("SELECT max(id) FROM state_groups"))
    db.execute("DELETE FROM event_to_state_groups WHERE state_group = %s", [joined])
    assert db.prune("state_groups", dry_run=True).detail == "Would remove 2 state groups."
    assert db.prune_until_settled("state_groups").status == "waiting" and room.marked() == [all_bases[-1], joined]
    pass_grace(db)
    assert db.prune_until_settled("state_groups").status == "done"
    assert bases(db) == all_bases[:-1] and db.oracle().clean

    store_event(db, room.room, joined)  # too late, so the quarantine has to help
    db.prune_until_settled("state_groups")
    assert (bases(db), state_of(db, joined), db.oracle().digest) == (all_bases, state, before.digest)


def test_after_synapses_deleter_the_room_is_done_again(db, room):
    small = settle(db, db.oracle())
    doomed = bases(db)
    db.session.cursor().executemany(MARK, [[base] for base in doomed])
    room.backfill(1)
    assert "marked for deletion" in db.prune_until_settled(TASK).detail and bases(db) == doomed
    for base in reversed(doomed):
        delete_as_synapse(db.session, room, base)
    assert settle(db, db.oracle()).state_rows <= small.state_rows + BATCH and not set(bases(db)) & set(doomed)


@pytest.mark.guard("compress_live_check")
def test_bases_are_marked_after_planning(db, room):
    settle(db, db.oracle())
    doomed = bases(db)
    room.refer(room.store(None, 1, MEMBERS + 1000))
    db.execute("UPDATE synapse_prune.compress_rooms SET recent = '{}'")  # so that only a base is near to it
    children = "SELECT count(*) FROM state_group_edges WHERE prev_state_group = ANY (%s)"
    before = db.value(children, [doomed])
    with stopped_at(db, "compress_planned"):
        db.session.cursor().executemany(MARK, [[base] for base in doomed])
    with no_harm():
        assert db.value(children, [doomed]) == before


@pytest.mark.guard("compress_verify")
def test_a_base_that_reads_back_wrong_is_rolled_back(db, room):
    db.run_script(b"""
        CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
        CREATE TRIGGER spoil BEFORE INSERT ON state_groups_state FOR EACH ROW
        WHEN (new.state_group < 0 AND new.state_key = '@7') EXECUTE FUNCTION spoil()""")
    before, outcome = db.oracle(), db.prune_until_settled(TASK)
    with no_harm():
        assert db.oracle().digest == before.digest
    assert outcome.status == "failed" and bases(db) == []


def test_bases_outlast_a_dump_and_the_extension(db, room, new_db):
    small = settle(db, db.oracle())
    db.execute("DROP EXTENSION synapse_prune")
    copy = new_db(extension=False)
    copy.run_script(db.cluster.run("pg_dump", "--no-owner", db.name).encode(), OWNER)
    assert copy.oracle() == small and checksums(copy, *STATE_TABLES) == checksums(db, *STATE_TABLES)

    copy.execute("CREATE EXTENSION synapse_prune")
    copy.set(compress_backfill=True)
    assert settle(copy, small).state_rows <= small.state_rows
    room.db = copy
    room.backfill(3)
    assert settle(copy, copy.oracle()).state_rows < small.state_rows + 5 * BATCH


def test_a_running_synapse_purges_history_and_deletes_a_room(cluster, new_db):
    db = new_db(templates.federated(cluster))
    db.set(compress_backfill=True)
    states = db.event_states()
    with Homeserver(db, config=templates.FEDERATED_CONFIG) as homeserver:
        api = homeserver.api
        served_state.event_states(api, served_state.questions(db, every=200))  # so that its caches are warm
        assert db.prune_until_settled(TASK).status == "done"
        purged, deleted, *_ = db.column(
            "SELECT room_id FROM state_groups WHERE id < 0 GROUP BY 1 ORDER BY count(*) DESC"
        )
        middle = """SELECT (array_agg(event_id ORDER BY topological_ordering))[count(*) / 2]
                    FROM events JOIN event_to_state_groups USING (event_id) WHERE room_id = %s"""
        body = {"purge_up_to_event_id": db.value(middle, [purged]), "delete_local_events": True}
        api.need(api.admin, "POST", f"{ADMIN}/purge_history/{purged}", body)
        marked = "SELECT count(*) FROM state_groups_pending_deletion WHERE state_group < 0"
        wait_until(lambda: db.value(marked), "the purge to mark our bases")
        db.execute("UPDATE state_groups_pending_deletion SET insertion_ts = 0")
        api.need(api.admin, "DELETE", f"{ADMIN}/rooms/{deleted}", {"purge": True, "force_purge": True})
        assert db.value("SELECT count(*) FROM state_groups_state WHERE room_id = %s", [deleted]) == 0
        wait_until(lambda: not db.value(marked), "Synapse's deleter", timeout=150)

        expanded = db.oracle()
        assert settle(db, expanded).state_rows < expanded.state_rows
        assert db.value("SELECT count(*) FROM state_groups WHERE id < 0 AND room_id = %s", [purged]) > 0
    assert all(states.get(event, state) == state for event, state in db.event_states().items())
    questions = {event: room for event, room in served_state.questions(db, every=15).items() if event in states}
    assert_served(db, NEWEST, questions, states)
