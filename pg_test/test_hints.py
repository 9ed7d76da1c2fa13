"""Each hint that holds a statement is followed here, in a new session on a server that does not preload the library.

The hint must go away, and Synapse's role must be able to do what it could before, and no more. `@follows` gives the
statements of a test, with … for the values. The last test fails if the source has one that no test follows.
"""

import re
from collections import Counter

import psycopg
import pytest

from pg_test.support import bloat, hints, runaway, split, templates
from pg_test.support.bloat import STATE
from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER, SUPERUSER
from pg_test.support.room_copies import copy_rooms
from pg_test.support.slot import Service
from pg_test.support.state import TASK, Graph, index_left_behind
from pg_test.support.waiting import wait_until

FOLLOWED = Counter()
# These only name a kind of statement, or are for another program.
NO_STATEMENTS = [
    "and REINDEX the table;",
    "REINDEX it.",
    "in PgBouncer, SHOW SERVERS",
    "with ALTER DATABASE, ALTER ROLE or ALTER SYSTEM,",
    "correct it with ALTER DATABASE,",
    "correct it with ALTER ROLE,",
    "with ALTER SERVER",
    "CREATE EXTENSION dblink, CREATE SERVER and CREATE USER MAPPING: see",
    "the same CALL again",
    "which only REINDEX may rebuild",
]
RIGHTS = """
SELECT oid::regclass::text, privilege FROM pg_class, unnest('{SELECT, INSERT, UPDATE, DELETE}'::text[]) privilege
WHERE relkind IN ('r', 'S') AND has_table_privilege(%(role)s, oid, privilege)
UNION ALL SELECT 'role', rolname FROM pg_roles WHERE pg_has_role(%(role)s, oid, 'MEMBER')"""
COMPRESSOR_TABLES = """
CREATE TABLE state_compressor_state (room_id text, level_num int, max_size int, current_length int,
                                     current_head bigint);
CREATE TABLE state_compressor_progress (room_id text PRIMARY KEY, last_compressed bigint)"""


def follows(*statements):
    FOLLOWED.update(statements)
    return pytest.mark.parametrize("statements", [statements], ids=[""])


def said_by(db, query):
    """All that a statement says in a new session: its rows, its notices and its error."""
    with db.connect() as session:
        db.notices.clear()
        try:
            cursor = session.execute(query)
            parts = [value for row in (cursor.fetchall() if cursor.description else []) for value in row]
        except psycopg.Error as error:
            parts = [error.diag.message_primary, error.diag.message_detail, error.diag.message_hint]
    parts += [text for notice in db.notices for text in (notice.message, notice.hint)]
    return " ".join(str(part) for part in parts if part)


def check(name):
    return f"SELECT detail, hint FROM prune_check(true) WHERE name = '{name}'"


def follow(db, query, statements, *, gains=(), in_db=None, then=lambda: None):
    """Pastes what `query` says. Synapse's role does, unless a superuser is asked for. It may gain these tables."""
    target, said = in_db or db, said_by(db, query)
    pasted = [hints.find(statement, said) for statement in statements]
    assert all(pasted), said
    before = set(target.rows(RIGHTS, {"role": OWNER}))
    for statement in pasted:
        with target.connect(SUPERUSER if "superuser" in said else OWNER) as session:
            session.execute("SET search_path = ''" if "." in statement and "prune_" not in statement else "")
            session.execute(statement)
    then()
    assert pasted[0] not in " ".join(said_by(db, query).split())
    after = set(target.rows(RIGHTS, {"role": OWNER}))
    assert {
        name for name, _ in before - after if name == "role" or target.value("SELECT to_regclass(%s)", [name])
    } == set()
    assert {name for name, _ in after - before} == set(gains)


def new_role(db, name):
    role = f'"{name} of {db.name}"'  # one that needs its quotes
    db.execute(f"CREATE ROLE {role} LOGIN")
    return role


@follows("ALTER TABLE … OWNER TO …")
def test_a_table_of_the_superusers(db, statements):
    db.execute(f"ALTER TABLE event_json OWNER TO {SUPERUSER}; GRANT ALL ON event_json TO {OWNER}")
    follow(db, check("table_owners"), statements)


@follows(
    "DO $$ DECLARE t regclass; BEGIN SET LOCAL search_path = pg_catalog; FOR t IN SELECT oid FROM pg_class WHERE "
    "relnamespace = … AND relowner = … AND relkind IN ('r', 'S') AND has_table_privilege(…::oid, oid, 'UPDATE') "
    "ORDER BY relkind DESC LOOP EXECUTE format('ALTER TABLE %s OWNER TO %s', t, …::regrole); END LOOP; END $$"
)
def test_tables_that_a_superuser_has_restored(fixture_db, statements):
    db = fixture_db
    tables = "FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'S')"
    for table in db.column(f"SELECT relname {tables} AND relname !~ '^state_groups_p' ORDER BY relkind DESC"):
        db.execute(f"ALTER TABLE {table} OWNER TO {SUPERUSER}; GRANT ALL ON {table} TO {OWNER}")
    db.execute("CREATE TABLE private (secret text)")
    follow(db, check("schema"), statements)
    assert db.column(f"SELECT relname {tables} AND relowner <> '{OWNER}'::regrole") == ["private"]
    assert db.prune(TASK, offline=True).status == "done"


@follows("ALTER TABLE … OWNER TO …; GRANT SELECT, INSERT, UPDATE, DELETE ON … TO …")
def test_a_table_of_another_role_stays_open_to_it(fixture_db, statements):
    db, role = fixture_db, new_role(fixture_db, "tool")
    db.execute(f"ALTER TABLE state_group_edges OWNER TO {role}")
    statements = [statements[0].replace("ON … TO …", f"ON … TO {role}")]
    follow(db, check("schema"), statements, gains=["state_group_edges"])
    db.execute(f"SET ROLE {role}; DELETE FROM state_group_edges WHERE state_group = 0")


def test_no_statement_is_offered_where_it_could_do_harm(fixture_db):
    db, role = fixture_db, new_role(fixture_db, "other")
    db.execute(f"""ALTER TABLE state_group_edges OWNER TO {role};
                   CREATE FUNCTION theirs(bigint) RETURNS bigint IMMUTABLE LANGUAGE sql AS 'SELECT $1';
                   CREATE INDEX ON state_group_edges (theirs(state_group))""")
    assert "Take them off" in (said := said_by(db, check("schema")))
    assert not hints.STATEMENT.search(said)
    db.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")  # now either role could be Synapse's
    assert "homeserver.yaml" in (said := said_by(db, check("schema")))
    assert not hints.STATEMENT.search(said)
    db.execute("TRUNCATE events CASCADE")  # as in the middle of a restore
    db.execute(f"ALTER TABLE state_group_edges OWNER TO {OWNER}")
    assert "DELETE" not in said_by(db, check("orphaned_references"))


@pytest.mark.parametrize(
    ("name", "damage", "statement"),
    cases := [
        ("schema", "ALTER TABLE state_groups ENABLE ROW LEVEL SECURITY", "ALTER TABLE … DISABLE ROW LEVEL SECURITY"),
        ("schema", "CREATE PUBLICATION p FOR TABLE state_group_edges", "ALTER TABLE … REPLICA IDENTITY FULL"),
        ("missing_indexes", "DROP INDEX state_group_edges_prev_idx", "CREATE INDEX CONCURRENTLY ON … (…)"),
        (
            "invalid_indexes",
            "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'events_ts'::regclass",
            "REINDEX INDEX CONCURRENTLY …",
        ),
        ("sequences", "SELECT setval('receipts_sequence', 5)", "SELECT setval(…, greatest(last_value, …)) FROM …"),
        (
            "orphaned_references",
            "INSERT INTO event_to_state_groups SELECT '$gone', max(state_group) FROM event_to_state_groups",
            "DELETE FROM … r WHERE NOT EXISTS (SELECT FROM … e WHERE e.event_id = r.event_id)",
        ),
    ],
    ids=[case[2].split(" …")[0] for case in cases],
)
def test_a_finding_of_the_doctor(fixture_db, name, damage, statement):
    before = fixture_db.oracle()
    fixture_db.execute(damage)
    follow(fixture_db, check(name), [statement])
    assert fixture_db.oracle().digest == before.digest


FOLLOWED.update(case[2] for case in cases)


@follows("DROP INDEX CONCURRENTLY …")
def test_what_a_reindex_has_left_also_of_long_values(db, statements):
    db.execute("SET lock_timeout = '100ms'")
    with db.connect() as reader, pytest.raises(psycopg.errors.LockNotAvailable):
        reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
        db.execute("REINDEX TABLE CONCURRENTLY event_json")
    left = bloat.invalid_indexes(db)
    assert any(name.startswith("pg_toast.") for name in left)
    for _ in left:
        follow(db, check("invalid_indexes"), statements)
    assert bloat.invalid_indexes(db) == []


@follows("REINDEX TABLE CONCURRENTLY …")
def test_a_damaged_index(db, statements):
    graph = Graph(db)
    with index_left_behind(db, STATE, "state_group"):
        graph.chain(2)
    follow(db, check("damaged_indexes"), statements)


@follows("SELECT prune_undo('-infinity')")
def test_a_group_that_came_into_use_after_its_removal(db, statements):
    graph = Graph(db)
    (group,) = graph.chain(1)
    graph.event(graph.group(graph.base))
    db.prune(TASK, offline=True)
    graph.refer(group)
    follow(db, check("missing_groups"), statements)


@follows("GRANT SELECT ON … TO …")
def test_the_outside_compressors_table_is_unreadable(fixture_db, statements):
    fixture_db.execute(COMPRESSOR_TABLES)
    follow(fixture_db, check("contents"), statements, gains=["state_compressor_state", "state_compressor_progress"])


@follows("DROP TABLE …")
def test_moving_over_from_the_outside_compressor(fixture_db, statements):
    fixture_db.connect(OWNER).execute(COMPRESSOR_TABLES)
    follow(fixture_db, check("outside_compressor"), statements)
    assert fixture_db.column("SELECT tablename FROM pg_tables WHERE tablename ~ '^state_compressor'") == []


@follows("GRANT SELECT ON … TO …")
def test_the_link_may_not_read_a_table(cluster, split_db, statements):
    db = split_db(templates.fixture(cluster))
    db.main.execute(f"REVOKE ALL ON rooms, events FROM {split.READER}")
    follow(db, check("state_database"), statements, in_db=db.main)


@follows("ALTER TABLE … REPLICA IDENTITY FULL")
def test_a_table_without_a_key_is_to_be_published(empty_db, statements):
    Service.start(empty_db, "CREATE TABLE t (n int)")
    follow(empty_db, "SELECT prune_shape_add('p', 'all', 't')", statements)


@follows("SELECT prune_now('…')")
def test_a_publication_that_was_altered_by_hand(empty_db, statements):
    service = Service.start(empty_db, "CREATE TABLE t (n int PRIMARY KEY)")
    service.add("all", "t")
    service.execute("ALTER PUBLICATION p DROP TABLE t")
    follow(empty_db, check("publications"), statements)


@follows("SELECT prune_publication_manage(…)")
def test_a_publication_that_is_not_managed(empty_db, statements):
    empty_db.connect(OWNER).execute("""CREATE TABLE t (n int PRIMARY KEY); CREATE PUBLICATION "o'\\k" """)
    empty_db.execute(f"ALTER DATABASE {empty_db.name} SET standard_conforming_strings = {empty_db.cluster.major >= 19}")
    follow(empty_db, "SELECT prune_shape_add($$o'\\k$$, 'all', 't')", statements)


@follows("ALTER EXTENSION synapse_prune UPDATE")
def test_an_update_is_due(db, statements):
    version = db.value("SELECT extversion FROM pg_extension WHERE extname = 'synapse_prune'")
    script = db.cluster.installation.sharedir / f"extension/synapse_prune--0.0.0--{version}.sql"
    script.write_text("")
    script.chmod(0o644)
    db.execute("UPDATE pg_extension SET extversion = '0.0.0' WHERE extname = 'synapse_prune'")
    try:
        follow(db, "SELECT prune_check()", statements)
    finally:
        script.unlink()


@follows("ALTER DATABASE … SET synapse_prune.… = on")
def test_the_plan_offers_backfill(cluster, new_db, statements):
    db = new_db(templates.federated(cluster), name="a-long name-that-does-not-fit-on-one-line-of-the-plan")
    copy_rooms(db, 2)
    follow(db, "SELECT note FROM prune_plan('1min')", statements)


@follows("ALTER DATABASE … SET synapse_prune.min_free_space = '…MB'")
def test_the_reserve_is_larger_than_the_disk(db, statements):
    db.set(min_free_space="1000TB")
    follow(db, check("free_space"), statements)
    assert db.connect().execute(check("free_space")).fetchone().hint is None


@follows("SELECT pg_terminate_backend(…)")
def test_a_transaction_holds_vacuum_back(db, statements):
    bloat.add_state(db, 20_000)
    reader = db.connect()
    reader.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT")
    db.execute(f"DELETE FROM {STATE}")
    follow(db, "CALL prune_all('reclaim')", statements)
    assert bloat.size(db) == 0


@follows("VACUUM FULL …")
def test_a_row_that_cannot_be_moved(cluster, new_db, statements):
    db = new_db(bloat.bloated(cluster))
    db.execute(f"ALTER TABLE {STATE} ADD CHECK (state_group < 0) NOT VALID")
    follow(db, "CALL prune_all('reclaim')", statements)


@follows("SET enable_indexscan = off", "SET enable_bitmapscan = off", "REINDEX TABLE CONCURRENTLY …")
def test_the_same_key_twice(cluster, new_db, statements):
    db = new_db(bloat.bloated(cluster))
    db.execute(f"UPDATE pg_index SET indisunique = true WHERE indexrelid = '{bloat.STATE_INDEX}'::regclass")
    with index_left_behind(db, STATE, "state_group"):
        db.execute(f"INSERT INTO {STATE} SELECT * FROM {STATE} WHERE state_group = 6000")
    said = said_by(db, "CALL prune_all('reclaim')")
    *settings, reindex = (hints.find(statement, said) for statement in statements)
    with db.connect(OWNER) as session:
        session.execute("; ".join(settings))
        session.execute(f"DELETE FROM {STATE} WHERE ctid = (SELECT max(ctid) FROM {STATE} WHERE state_group = 6000)")
        session.execute(reindex)
    assert bloat.reclaim(db)[0] == "done"


@follows("SET statement_timeout = 0", "BEGIN ISOLATION LEVEL READ COMMITTED", "SELECT prune_now()")
def test_what_the_same_session_must_do(fixture_db, statements):
    no_timeout, read_committed, in_transaction = statements
    with fixture_db.connect(OWNER) as session:
        session.execute("SELECT FROM prune_status; SET default_transaction_isolation = serializable")
        assert read_committed in fixture_db.prune(TASK, on=session).detail
        session.execute(read_committed)
        assert fixture_db.prune(TASK, on=session).status == "waiting"
        with pytest.raises(psycopg.Error, match=re.escape(in_transaction)), session.transaction():
            session.execute("CALL prune_all()")
        session.execute(f"{in_transaction}; COMMIT; SET statement_timeout = '50ms'")
        with pytest.raises(psycopg.errors.QueryCanceled, match=no_timeout):
            session.execute("CALL prune_all()")
        session.execute(no_timeout)
        session.execute("CALL prune_all()")


def test_every_call_that_a_hint_names_runs(fixture_db):
    """The other tests show what these calls do; any hint may name one."""
    source = "".join(path.read_text() for path in hints.ROOT.glob("src/**/*.rs"))
    source = re.sub(r"\{\{\{\w+\}", "{{" + TASK, source)
    calls = {call.replace("{{", "{").replace("}}", "}") for call in re.findall(r"CALL prune_all\(.*?\)", source)}
    assert len(calls) >= 3
    fixture_db.set(state_grace=0)
    fixture_db.close()
    for call in calls:
        with fixture_db.connect(OWNER) as session:
            session.execute(call)


@pytest.fixture(scope="module")
def server(installation):
    """For hints on the whole server, each of which puts it back as it was."""
    with Cluster(installation, max_prepared_transactions=1, hot_standby_feedback=True, wal_keep_size=0) as cluster:
        yield cluster


@follows("ROLLBACK PREPARED …")
def test_a_prepared_transaction_is_forgotten(server, statements):
    db = server.create_database(templates.schema(server))
    db.execute("BEGIN; CREATE TABLE t (); PREPARE TRANSACTION 'it''s'")
    follow(db, check("vacuum_horizon"), statements)


@pytest.mark.parametrize(
    ("name", "statement"),
    slots := [
        ("replication_slots", "SELECT pg_drop_replication_slot('…')"),
        ("vacuum_horizon", "SELECT pg_drop_replication_slot(…)"),
        ("free_space", "SELECT pg_drop_replication_slot(…)"),
    ],
)
def test_a_slot_is_forgotten(server, name, statement):
    db = server.create_database(templates.schema(server))
    db.execute("SELECT pg_create_physical_replication_slot('forgotten', true)")
    if name == "vacuum_horizon":
        standby = server.standby(primary_slot_name="forgotten", wal_receiver_status_interval="1s")
        wait_until(lambda: db.value("SELECT xmin IS NOT NULL FROM pg_replication_slots"), "the standby's feedback")
        standby.stop()
        wait_until(lambda: db.value("SELECT NOT active FROM pg_replication_slots"), "the slot to be free")
    if name == "free_space":
        for _ in range(4):
            db.execute("SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()")
        db.execute("CHECKPOINT")
        db.set(min_free_space="1000TB")
    follow(db, check(name), [statement])


FOLLOWED.update(statement for _, statement in slots)


@follows("ALTER SYSTEM SET vacuum_defer_cleanup_age = 0", "SELECT pg_reload_conf()")
def test_a_setting_holds_vacuum_back(server, statements):
    if server.major >= 16:
        pytest.skip("vacuum_defer_cleanup_age is gone")
    db = server.create_database(templates.schema(server))
    server.reload(vacuum_defer_cleanup_age=100)
    is_reset = "SELECT current_setting('vacuum_defer_cleanup_age') = '0'"
    follow(db, check("vacuum_horizon"), statements, then=lambda: wait_until(lambda: db.value(is_reset)))


@follows(*["ALTER SYSTEM SET max_worker_processes = …"] * 2, "SELECT prune_worker_start()")
def test_the_worker_is_not_at_work(new_cluster, statements):
    more_slots, _, start = statements
    cluster = new_cluster(max_worker_processes=0, prune_tasks="positions")
    db = cluster.create_database(templates.schema(cluster))
    follow(db, "SELECT prune_worker_start()", [more_slots], then=cluster.restart)
    cluster.restart()  # asking again has started it
    follow(db, check("worker"), [start])

    db.execute("ALTER SYSTEM RESET ALL")
    cluster.restart(shared_preload_libraries="synapse_prune")
    assert "no slot was free" in said_by(db, check("worker"))
    follow(db, check("worker"), [more_slots], then=cluster.restart)


@follows("DELETE FROM … WHERE destination = …")
def test_a_queue_for_a_server_that_is_gone(db, statements):
    runaway.outbox(db, "it's-gone.example.org")
    follow(db, "SELECT advice FROM prune_explain()", statements)
    assert db.value("SELECT count(*) FROM device_federation_outbox") == 0


@follows("CALL prune_baseline()")
def test_there_is_no_baseline(db, statements):
    follow(db, "SELECT * FROM prune_verify()", statements)


def unfollowed(sentences):
    """Those with a statement that no test follows. One that has values needs a test for each place that it is in."""
    tests, left = FOLLOWED.copy(), []
    for sentence in sentences:
        rest = re.sub(r"CALL prune_all\(.*?\)", "", sentence)
        for statement in sorted([*tests, *NO_STATEMENTS], key=len, reverse=True):
            if statement in rest and (hints.VALUE not in statement or tests[statement] > 0):
                rest = rest.replace(statement, "")
                tests.subtract([statement] if statement in tests else [])
        left += [sentence] if hints.STATEMENT.search(rest) else []
    return left


def test_no_hint_has_a_statement_that_is_not_followed_here():
    sentences = hints.sentences()
    assert unfollowed(sentences) == []
    assert [text for text in [*FOLLOWED, *NO_STATEMENTS] if not any(text in sentence for sentence in sentences)] == []
    for new in ["Run GRANT … TO ….", "Run ALTER TABLE … OWNER TO …."]:
        assert unfollowed([*sentences, new]) == [new]
