"""Task compress stores the same state in fewer rows, however it is driven, and says what it leaves alone."""

import pytest

from pg_test.support import templates
from pg_test.support.api import ADMIN
from pg_test.support.bloat import STATE_INDEX
from pg_test.support.community import Community
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.homeserver import Homeserver
from pg_test.support.state import COMPRESSOR_TABLES, STATE_TABLES, Graph, checksums
from pg_test.support.waiting import wait_until

TASK = "compress"
HEAD_DEPTH = 49
CROWD = 150


class Room(Graph):
    """A crowd of members, and then a line of groups that events use, each with one more."""

    def __init__(self, db, length, room="!room:example.org", parent="CASE WHEN n % 100 > 0 THEN n - 1 END"):
        super().__init__(db, room)
        crowd = "SELECT %s, %s, 'm.room.member', '@early' || n, '$early' || n FROM generate_series(1, %s) n"
        db.execute(f"INSERT INTO state_groups_state {crowd}", [self.base, room, CROWD])
        self.groups = [self.base]
        self.grow(length - 1, parent)

    def grow(self, count, parent="n - 1"):
        """`parent` is SQL for the position of the parent of the group at position n, or NULL for a snapshot."""
        first = len(self.groups)
        self.groups += self.db.column("SELECT nextval('state_group_id_seq') FROM generate_series(1, %s)", [count])
        self.db.execute(
            f"""WITH line AS (SELECT id, n::int - 1 AS n FROM unnest(%(ids)s::bigint[]) WITH ORDINALITY l(id, n)),
                     new AS (SELECT *, {parent.replace("%", "%%")} AS parent FROM line WHERE n >= %(first)s),
                     own AS (INSERT INTO state_groups SELECT id, %(room)s, '$' || id FROM new),
                     edge AS (INSERT INTO state_group_edges
                              SELECT new.id, line.id FROM new JOIN line ON line.n = parent),
                     used AS (INSERT INTO event_to_state_groups SELECT '$' || id, id FROM new)
                INSERT INTO state_groups_state
                SELECT new.id, %(room)s, 'm.room.member', '@' || line.n, '$' || line.id
                FROM new JOIN line ON line.n > coalesce(parent, 0) AND line.n <= new.n
                UNION ALL
                SELECT id, room_id, type, state_key, event_id FROM new, state_groups_state
                WHERE parent IS NULL AND state_group = %(base)s""",
            {"ids": self.groups, "first": first, "room": self.room, "base": self.base},
        )
        self.event(self.groups[-1])

    def parent(self, group):
        return self.db.value("SELECT max(prev_state_group) FROM state_group_edges WHERE state_group = %s", [group])

    def is_compressed(self):
        return self.parent(self.groups[100]) is not None


def deepest_head(db):
    return db.value(
        """WITH RECURSIVE chain(id, depth) AS (
               SELECT state_group, 0 FROM event_forward_extremities JOIN event_to_state_groups USING (event_id)
             UNION ALL
               SELECT prev_state_group, depth + 1 FROM chain JOIN state_group_edges ON state_group = id)
           SELECT max(depth) FROM chain"""
    )


def state_of(connection, group):
    query = """WITH RECURSIVE chain(id) AS (
                   SELECT %s::bigint
                   UNION SELECT prev_state_group FROM chain JOIN state_group_edges ON state_group = id)
               SELECT type, state_key, event_id FROM chain JOIN state_groups_state ON state_group = id ORDER BY id"""
    return {(kind, key): event for kind, key, event in connection.execute(query, [group])}


def assert_same_state(db, before, max_hops=99):
    after = db.oracle()
    assert (after.digest, after.groups, after.broken) == (before.digest, before.groups, 0)
    assert after.max_hops <= max_hops
    assert db.value("SELECT count(*) FROM state_group_edges WHERE prev_state_group >= state_group") == 0
    return after


def assert_writes_nothing(db, **args):
    """Synapse's tables and our own, by the transaction's counters."""
    with db.connect(autocommit=False) as caller:
        outcome = db.prune(TASK, on=caller, **args)
        written = caller.execute(
            """SELECT relname FROM pg_stat_xact_user_tables
               WHERE n_tup_ins + n_tup_upd + n_tup_del > 0 AND relname NOT IN ('runs', 'last_runs')"""
        ).fetchall()
    assert (outcome.status, outcome.rows_removed, written) == ("done", 0, [])


@pytest.mark.parametrize(("seed", "max_hops", "share"), [(1, 99, 0.5), (2, 64, 0.55), (3, 20, 0.8)])
def test_a_workload_shrinks_as_the_dry_run_says(workload_db, seed, max_hops, share):
    db = workload_db(groups=6000, rooms=5, seed=seed)
    db.prune_until_settled("state_groups", offline=True)
    db.set(max_hops=max_hops)
    before, stored = db.oracle(), checksums(db, *STATE_TABLES)
    dry = db.prune(TASK, dry_run=True, budget="1min")
    assert dry.status == "done" and checksums(db, *STATE_TABLES) == stored

    with db.connect(OWNER) as owner:
        owner.execute("CALL prune_all(ARRAY['compress'])")
    after = assert_same_state(db, before, max_hops)
    status = db.row("SELECT * FROM prune_history WHERE task = %s", [TASK])
    assert (status.status, status.rows_removed) == ("done", before.state_rows - after.state_rows)
    assert after.state_rows < share * before.state_rows
    assert dry.rows_removed == pytest.approx(status.rows_removed, rel=0.02)
    assert deepest_head(db) <= HEAD_DEPTH
    assert_writes_nothing(db)
    assert db.prune(TASK, dry_run=True).rows_removed == 0


def test_every_commit_is_valid_and_another_backend_goes_on_from_it(workload_db):
    db = workload_db(groups=6000, rooms=5, seed=1)  # with its garbage
    before = last = db.oracle()
    for calls in range(1, 50):  # noqa: B007
        with db.connect() as backend:
            outcome = db.prune(TASK, on=backend, budget="0s")
        now = assert_same_state(db, before, max_hops=before.max_hops)
        assert outcome.rows_removed == last.state_rows - now.state_rows and now.garbage >= last.garbage
        last = now
        if outcome.status != "more":
            break
    assert (outcome.status, last.max_hops) == ("done", 99) and calls > 3
    db.prune_until_settled("state_groups", offline=True)
    assert assert_same_state(db, before._replace(groups=last.groups - last.garbage)).clean


def test_it_is_on_by_default_but_not_beside_the_outside_compressor(db):
    room = Room(db, 250)
    db.run_script(COMPRESSOR_TABLES.encode())
    db.execute("SELECT prune_now()")
    status = db.row("SELECT * FROM prune_status WHERE task = %s", [TASK])
    assert status.status == "off" and "prune_check()" in status.detail and not room.is_compressed()
    finding = db.row("SELECT * FROM prune_check() WHERE name = 'outside_compressor'")
    assert "stays off" in finding.detail and "DROP TABLE" in finding.hint

    assert db.prune(TASK, dry_run=True).rows_removed > 0
    db.execute("DROP TABLE state_compressor_state, state_compressor_progress")
    db.execute("SELECT prune_now()")
    assert room.is_compressed()


def test_bytes_that_are_no_text_are_rewritten_as_they_are(db):
    room = Room(db, 250)
    db.execute("CREATE FUNCTION raw(bytea) RETURNS text LANGUAGE internal STRICT AS 'byteasend'")
    db.execute(r"""UPDATE state_groups_state
                   SET state_key = state_key || raw('\xf8'), event_id = raw('\x80') || event_id
                   WHERE type <> 'm.room.create'""")
    values = "SELECT DISTINCT md5(type || state_key || event_id) FROM state_groups_state ORDER BY 1"
    before = db.column(values), db.value("SELECT prune_state_digest(%s)", [room.room])
    assert db.prune_until_settled(TASK).status == "done"
    assert room.is_compressed()
    assert (db.column(values), db.value("SELECT prune_state_digest(%s)", [room.room])) == before


def test_it_follows_a_rollback(db):
    room = Room(db, 250)
    with db.connect(autocommit=False) as caller:
        assert db.prune(TASK, on=caller).rows_removed > 0
        caller.rollback()
        assert not room.is_compressed()
        assert db.prune(TASK, on=caller).rows_removed > 0
    assert room.is_compressed()


def test_the_room_with_most_to_gain_goes_first(db):
    small, large = Room(db, 250, "!a:example.org"), Room(db, 2500, "!b:example.org")
    first = db.prune(TASK, budget="0s")
    assert (first.status, large.is_compressed(), small.is_compressed()) == ("more", True, False)
    rest = db.prune_until_settled(TASK)
    assert small.is_compressed() and first.remaining == pytest.approx(rest.rows_removed, rel=0.5)


def test_one_room_can_be_tried(db):
    named, other = Room(db, 450, "!a:example.org"), Room(db, 450, "!b:example.org")
    dry = db.prune(TASK, room=named.room, dry_run=True)
    real = db.prune(TASK, room=named.room)
    assert (real.status, real.rows_removed) == ("done", dry.rows_removed) and real.rows_removed > 0
    assert (named.is_compressed(), other.is_compressed()) == (True, False)
    assert_writes_nothing(db, room=named.room)
    assert db.prune(TASK).rows_removed == real.rows_removed


def test_prune_rooms_shows_the_saving(db):
    small, large = Room(db, 250, "!a:example.org"), Room(db, 650, "!b:example.org")
    db.execute("ANALYZE")
    query = "SELECT room_id, compressible_bytes FROM prune_rooms(budget => '1min')"
    shown, rows = dict(db.rows(query)), db.prune(TASK, room=small.room, dry_run=True).rows_removed
    saved = db.prune_until_settled(TASK, room=large.room).rows_removed
    assert shown[large.room] / shown[small.room] == pytest.approx(saved / rows, rel=0.05)
    assert dict(db.rows(query))[large.room] == 0


def test_a_dry_run_that_is_cut_short_estimates(db):
    for n in range(6):
        Room(db, 900, f"!{n}:example.org")
    whole, short = db.prune(TASK, dry_run=True, budget="1min"), db.prune(TASK, dry_run=True, budget="0s")
    assert "estimate" in short.detail and short.rows_removed == pytest.approx(whole.rows_removed, rel=0.3)


def test_a_growing_room_stays_shallow_and_old_groups_stay_as_they_are(db):
    room = Room(db, 250)
    db.prune(TASK)
    versions = "SELECT xmin::text, * FROM state_groups_state WHERE state_group <= %s ORDER BY ctid", [room.groups[-1]]
    settled = db.rows(*versions)
    for _ in range(30):
        room.grow(10)
        assert deepest_head(db) < 99  # so Synapse would never have stored a snapshot
        assert db.prune(TASK).status == "done"
    assert db.rows(*versions) == settled
    assert db.oracle().state_rows < CROWD + 2 * len(room.groups)
    assert_writes_nothing(db)


def test_a_quiet_room_with_nothing_to_gain_gets_no_more_rows(db):
    room = Room(db, 90)
    db.execute("DELETE FROM state_groups_state WHERE state_key LIKE '@early%'")  # so a snapshot costs little
    assert db.prune(TASK).detail == "No state group needs rewriting."
    room.grow(5)  # it is not dormant after all
    assert db.prune(TASK, room=room.room).rows_removed < 0 and deepest_head(db) <= HEAD_DEPTH


def test_a_new_max_hops_takes_effect_on_rooms_that_were_done(db):
    Room(db, 450)
    before = db.oracle()
    db.prune(TASK)
    db.set(max_hops=10)
    assert db.prune(TASK, dry_run=True).rows_removed == db.prune(TASK).rows_removed < 0
    assert_same_state(db, before, max_hops=10)


def test_a_deleted_room_is_forgotten(db):
    gone, kept = Room(db, 120, "!a:example.org"), Room(db, 120, "!b:example.org")
    db.prune(TASK)
    db.execute("DELETE FROM state_groups WHERE room_id = %s", [gone.room])
    db.execute("DELETE FROM event_forward_extremities WHERE room_id = %s", [gone.room])
    kept.grow(1)
    assert db.prune(TASK).status == "done"
    assert db.column("SELECT room_id FROM synapse_prune.compress_rooms") == [kept.room]


def test_it_takes_over_a_layout_in_levels(db):
    Room(db, 5000, parent="CASE WHEN n % 100 > 0 THEN n - 1 WHEN n % 2000 > 0 THEN n - 100 ELSE n - 2000 END")
    before = db.oracle()
    assert before.max_hops > 110
    assert db.prune_until_settled(TASK, budget="0s").status == "done"
    assert assert_same_state(db, before).state_rows < before.state_rows


def test_taking_over_adds_no_rows_for_the_sake_of_a_head(db):
    room = Room(db, 90)  # a merged delta would cost far less than a snapshot
    before = db.oracle()
    assert db.prune(TASK).status == "done" and db.oracle() == before and room.parent(room.groups[-1])


@pytest.mark.parametrize("why", ["marked", "unused"])
def test_a_snapshot_that_was_passed_over_is_taken_up_later(db, why):
    room = Room(db, 250)
    passed_over = room.groups[100:200]
    if why == "marked":
        db.execute(
            "INSERT INTO state_groups_pending_deletion (state_group, insertion_ts) VALUES (%s, 0)", passed_over[:1]
        )
    else:
        db.execute("DELETE FROM event_to_state_groups WHERE state_group = ANY (%s)", [passed_over])
    assert db.prune(TASK).status == "done" and not room.is_compressed()
    assert_writes_nothing(db)
    db.execute("DELETE FROM state_groups_pending_deletion")
    room.refer(passed_over[1])
    assert db.prune(TASK).status == "done" and room.is_compressed()
    assert_writes_nothing(db)


@pytest.mark.parametrize(
    "call", ["CALL prune_all(offline => true)", "SELECT prune_now(offline => true, budget => '1min')"]
)
def test_one_call_also_removes_what_a_rewrite_leaves_unused(db, call):
    room = Room(db, 30)
    db.execute("DELETE FROM event_to_state_groups WHERE state_group = ANY (%s)", [room.groups[1:-1]])
    db.set(max_hops=5)  # so the last group has to leave its chain
    before = db.oracle()
    db.execute(call)
    after = db.oracle()
    assert (after.digest, after.clean) == (before.digest, True) and after.groups < before.groups


def test_a_sample_gives_the_saving_of_a_large_database(workload_db):
    db = workload_db(groups=20_000, rooms=20)
    db.set(batch_time="1min")  # so that the one batch takes the whole sample
    short, whole = db.prune(TASK, dry_run=True, budget="0s"), db.prune_until_settled(TASK)
    assert (short.status, whole.status) == ("more", "done")
    assert short.rows_removed == pytest.approx(whole.rows_removed, rel=0.2)


DAMAGE = {
    "two parents": "INSERT INTO state_group_edges VALUES (%(group)s, %(group)s - 5)",
    "a cycle": "UPDATE state_group_edges SET prev_state_group = %(group)s + 5 WHERE state_group = %(group)s",
    "its own parent": "UPDATE state_group_edges SET prev_state_group = state_group WHERE state_group = %(group)s",
    "a lost parent": "DELETE FROM state_groups WHERE id = %(group)s",
    "rival rows": """INSERT INTO state_groups_state SELECT state_group, room_id, type, state_key, '$rival'
                     FROM state_groups_state WHERE state_group = %(group)s""",
    "no creation": "DELETE FROM state_groups_state WHERE type = 'm.room.create' AND state_group BETWEEN 1 AND 250",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_room_is_left_alone_and_reported(db, damage):
    damaged, sound = Room(db, 250, "!a:example.org"), Room(db, 250, "!b:example.org")
    db.execute(DAMAGE[damage], {"group": damaged.groups[150]})
    dry, outcome = db.prune(TASK, dry_run=True), db.prune(TASK)
    assert outcome.status == "done" and f"room {damaged.room} alone" in outcome.detail
    assert (damaged.is_compressed(), sound.is_compressed(), dry.rows_removed) == (False, True, outcome.rows_removed)
    assert damaged.room in db.value("SELECT detail FROM prune_check() WHERE name = 'compress_rooms'")
    assert_writes_nothing(db)


def test_an_unused_group_that_is_its_own_parent_costs_only_its_room(fixture_db):
    db = fixture_db
    db.execute("UPDATE state_group_edges SET prev_state_group = state_group WHERE state_group = 1535")
    before, room = db.oracle(), db.value("SELECT room_id FROM state_groups WHERE id = 1535")
    db.prune_until_settled("state_groups", offline=True)
    outcome = db.prune_until_settled(TASK)
    assert outcome.status == "done" and f"room {room} alone" in outcome.detail and outcome.rows_removed > 0
    assert db.oracle().digest == before.digest


@pytest.mark.guard("compress_order")
def test_a_child_older_than_its_parent_costs_its_room(db):
    room = Room(db, 200)
    child = db.value("SELECT nextval('state_group_id_seq')")
    room.grow(50, "CASE WHEN n > 200 THEN n - 1 END")
    db.execute("INSERT INTO state_groups VALUES (%s, '!elsewhere:example.org', '$odd')", [child])
    db.execute("INSERT INTO state_group_edges VALUES (%s, %s)", [child, room.groups[200]])
    hidden_by_its_parent = "INSERT INTO state_groups_state VALUES (%s, %s, 'm.room.member', '@early1', '$odd')"
    db.execute(hidden_by_its_parent, [child, "!elsewhere:example.org"])
    state, outcome = state_of(db, child), db.prune(TASK)
    with no_harm():
        assert state_of(db, child) == state
    assert outcome.status == "done" and f"state group {child}" in outcome.detail and not room.is_compressed()


def test_odd_text_and_repeated_rows_survive(db):
    room = Room(db, 250)
    odd = "'\"\\{,}\t\n NULL $schema \N{SNOWMAN}" + "x" * 200
    db.execute("UPDATE state_groups_state SET state_key = %s WHERE state_key = '@100'", [odd])
    db.execute("UPDATE state_groups_state SET state_key = repeat('compressed', 5000) WHERE state_key = '@101'")
    toasted = "SELECT string_agg(md5(n::text), '') FROM generate_series(1, 500) n"
    db.execute(f"UPDATE state_groups_state SET event_id = ({toasted}) WHERE state_key = '@102'")
    db.execute("DROP INDEX state_group_edges_unique_idx; CREATE INDEX ON state_group_edges (state_group)")
    db.execute("INSERT INTO state_group_edges SELECT * FROM state_group_edges")
    db.execute("UPDATE state_groups_state SET type = '', state_key = '' WHERE state_key = '@99'")
    db.execute("INSERT INTO state_groups_state SELECT * FROM state_groups_state WHERE state_key = '@7'")
    before = db.oracle()
    assert db.prune(TASK).status == "done" and room.is_compressed()
    assert_same_state(db, before)


def test_it_refuses_without_an_index_on_rooms(db):
    Room(db, 120)
    db.execute("DROP INDEX state_groups_room_id_idx")
    outcome = db.prune(TASK)
    assert outcome.status == "refused" and "CREATE INDEX CONCURRENTLY" in outcome.detail


def test_the_worker_compresses_and_then_rests(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_tasks=TASK, autovacuum=False)
    db = cluster.create_database(templates.schema(cluster), extension=False)
    room = Room(db, 250)
    db.execute("CREATE EXTENSION synapse_prune")
    wait_until(room.is_compressed, "the worker")
    wait_until(lambda: db.value("SELECT status FROM prune_status WHERE task = %s", [TASK]) == "done", "the end")
    assert_writes_nothing(db)


def test_a_cold_synapse_serves_the_same_state_and_builds_on_it(fixture_db):
    db = fixture_db
    db.execute("DELETE FROM state_groups_pending_deletion")  # or Synapse starts to delete groups midway
    before = db.oracle()
    events = db.rows("""SELECT DISTINCT ON (state_group) room_id, event_id, state_group
                        FROM events JOIN event_to_state_groups USING (event_id) ORDER BY 3, 2""")[::4]
    states = {event.state_group: state_of(db, event.state_group) for event in events}
    assert db.prune_until_settled(TASK).rows_removed > 0
    assert_same_state(db, before)
    db.set(max_hops=5)  # so that most chains are rebuilt
    assert db.prune_until_settled(TASK).status == "done"
    assert_same_state(db, before, max_hops=5)

    with Homeserver(db) as homeserver:
        api = homeserver.api
        for room, event, group in events:
            served = api.need(api.admin, "GET", f"{ADMIN}/rooms/{room}/context/{event}?limit=0")["state"]
            assert {(each["type"], each["state_key"]): each["event_id"] for each in served} == states[group]
        assert len(events) > 250

        community = Community(api, users=4, rooms=1)
        with community.chatting():
            for max_hops in (3, 99, 7):
                db.set(max_hops=max_hops)
                assert db.prune_until_settled(TASK, budget="0s").status == "done"
        assert api.errors == [] and db.oracle().broken == 0
        assert db.value("SELECT count(*) FROM state_groups") > before.groups


def test_many_dead_index_entries_are_passed_over_only_once(db):
    """They are what a former snapshot leaves until the next vacuum, and each later window reads its chain again."""
    db.execute("ALTER TABLE state_groups_state SET (autovacuum_enabled = false)")
    room = Room(db, 130)
    litter = "INSERT INTO state_groups_state SELECT %s, %s, 'old', n, '$old' FROM generate_series(1, 5000) n"
    db.execute(litter, [room.base, room.room])
    db.execute("DELETE FROM state_groups_state WHERE type = 'old'")
    assert db.prune(TASK).status == "done"
    met = f"SELECT pg_stat_get_xact_tuples_returned('{STATE_INDEX}'::regclass)"
    with db.connect(autocommit=False) as reader:
        reader.execute("SET enable_seqscan = off; SET enable_bitmapscan = off")
        rows = reader.execute("SELECT * FROM state_groups_state WHERE state_group = %s", [room.base]).fetchall()
        assert reader.execute(met).fetchone()[0] == len(rows) == CROWD + 1
