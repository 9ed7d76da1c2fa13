"""Where pruning would be unsafe or a call makes no sense, the answer names cause and remedy, and nothing changes."""

import psycopg
import pytest

from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums

SCHEMAS = {
    "events elsewhere": ("DROP TABLE event_to_state_groups", "different databases"),
    "state elsewhere": (
        "ALTER TABLE state_groups RENAME TO x; CREATE VIEW state_groups AS TABLE x",
        "different databases",
    ),
    "old version": ("UPDATE schema_version SET version = 88", "Upgrade Synapse to 1.126"),
    "no handshake": ("DELETE FROM applied_schema_deltas WHERE file LIKE '89/01_state%'", "Upgrade Synapse to 1.126"),
    "missing index": ("DROP INDEX state_group_edges_prev_idx", "ON public.state_group_edges (prev_state_group)"),
    "partial index": (
        "DROP INDEX state_group_edges_prev_idx;"
        "CREATE INDEX ON state_group_edges (prev_state_group) WHERE state_group > 9",
        "no valid index on (prev_state_group)",
    ),
    "invalid index": (
        "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'event_to_state_groups_sg_index'::regclass",
        "no valid index on (state_group)",
    ),
    "row security": ("ALTER TABLE event_to_state_groups ENABLE ROW LEVEL SECURITY", "DISABLE ROW LEVEL SECURITY"),
    "inheritance": ("CREATE TABLE more () INHERITS (event_to_state_groups)", "NO INHERIT"),
    "publication": ("CREATE PUBLICATION p FOR TABLE state_group_edges", "REPLICA IDENTITY FULL"),
    "further column": ("ALTER TABLE state_groups ADD epoch int", "could not put its values back"),
    "new reference": (
        "UPDATE schema_version SET version = 999; ALTER TABLE rooms ADD join_state_group bigint",
        "rooms.join_state_group is unknown, and may refer to state groups",
    ),
    "new foreign key": (
        "UPDATE schema_version SET version = 999; CREATE TABLE pins (pinned bigint REFERENCES state_groups)",
        "pins.pinned is unknown, and may refer to state groups",
    ),
}
CONTENTS = {
    "no references yet": ("TRUNCATE event_to_state_groups", "restore or port"),
    "no edges yet": ("TRUNCATE state_group_edges", "restore or port"),
    "no rooms yet": ("TRUNCATE event_forward_extremities", "restore or port"),
    "sequences not set yet": ("SELECT setval('state_group_id_seq', 5)", "state_group_id_seq"),
    "stale state tables": ("UPDATE event_to_state_groups SET state_group = state_group + 1e6", "different databases"),
}


def assert_refused(db, damage, words):
    db.execute(damage)
    before = checksums(db, *STATE_TABLES)
    for arguments in ({}, {"offline": True}, {"dry_run": True}):
        outcome = db.prune(TASK, **arguments)
        assert outcome.status == "refused" and words in outcome.detail, outcome
    assert checksums(db, *STATE_TABLES) == before


@pytest.mark.parametrize("case", SCHEMAS)
def test_an_unfit_schema(fixture_db, case):
    assert_refused(fixture_db, *SCHEMAS[case])


@pytest.mark.parametrize("case", CONTENTS)
def test_half_restored(fixture_db, case):
    assert_refused(fixture_db, *CONTENTS[case])


@pytest.mark.guard("contents_check")
def test_a_port_that_is_still_copying_references_loses_nothing(fixture_db):
    """Every room looks whole, and only the sequence, which is set last, shows that more is to come."""
    db, before = fixture_db, fixture_db.oracle()
    db.execute("""
        CREATE TEMP TABLE to_come AS SELECT * FROM event_to_state_groups
        WHERE event_id NOT IN (SELECT event_id FROM event_forward_extremities);
        DELETE FROM event_to_state_groups WHERE event_id IN (SELECT event_id FROM to_come);
        SELECT setval('state_group_id_seq', 1)""")
    outcome = db.prune(TASK, offline=True)
    db.execute("INSERT INTO event_to_state_groups TABLE to_come")
    with no_harm():
        assert db.oracle().digest == before.digest
    assert outcome.status == "refused"


def test_a_logical_subscriber(fixture_db):
    db = fixture_db
    db.execute("CREATE SUBSCRIPTION s CONNECTION '' PUBLICATION p WITH (connect = false, slot_name = NONE)")
    try:
        subscribe = "INSERT INTO pg_subscription_rel SELECT oid, 'events'::regclass, 'r' FROM pg_subscription"
        assert_refused(db, subscribe, "Prune on the publisher")
    finally:
        db.execute("DROP SUBSCRIPTION s")


def test_a_newer_schema_that_changes_nothing_of_ours_is_pruned(fixture_db):
    fixture_db.execute("UPDATE schema_version SET version = 999; CREATE TABLE novel (id bigint, group_name text)")
    assert fixture_db.prune(TASK, offline=True).status == "done" and fixture_db.oracle().clean


def test_no_synapse(empty_db):
    for row in empty_db.rows("SELECT * FROM prune_now() WHERE status <> 'off' AND task <> 'publications'"):
        assert row.status == "refused" and "no Synapse tables" in row.detail and "homeserver.yaml" in row.detail, row
    assert empty_db.prune(TASK).status == "refused"


def test_two_synapse_schemas_need_the_setting(fixture_db):
    db = fixture_db
    db.execute("CREATE SCHEMA copy; CREATE TABLE copy.applied_schema_deltas ()")
    assert "Set synapse_prune.schema" in db.prune(TASK).detail
    db.set(schema="public")
    assert db.prune(TASK).status == "waiting"


@pytest.mark.guard("other_clients")
def test_offline_beside_another_client(fixture_db):
    db, graph = fixture_db, Graph(fixture_db)
    awaits_its_event = graph.group(graph.base)
    graph.event(graph.group(graph.base))
    with db.session.transaction():
        db.execute("SELECT count(*) FROM pg_stat_activity")  # cached from here on
        with db.connect("synapse"):
            outcome = db.prune(TASK, offline=True)
    graph.refer(awaits_its_event)
    with no_harm():
        assert db.oracle().broken == 0
    assert outcome.status == "refused" and "1 other client" in outcome.detail and "Stop Synapse" in outcome.detail
    assert db.prune(TASK, offline=True).status == "done"  # although that client has only just gone


@pytest.mark.parametrize(
    ("call", "cause", "remedy"),
    [
        ("SELECT prune_now(ARRAY['state_groups', 'nope'])", 'no task "nope"', "state_groups"),
        ("CALL prune_all(ARRAY['nope'])", 'no task "nope"', "state_groups"),
        ("SELECT prune_now(ARRAY[NULL])", "must not be NULL", "state_groups"),
        ("SELECT prune_now('{}')", "from 1 to 100 names", "state_groups"),
        ("SELECT prune_now(budget => '-1s')", "budget must not be negative", "10 seconds"),
        ("SELECT prune_now(dry_run => NULL)", "dry_run must not be NULL", "true or false"),
        ("SELECT prune_now(room => '#hall:example.org')", "there is no room", "or its alias"),
        ("SELECT prune_now(ARRAY['positions'], room => '!r')", "one room", "state_groups, compress"),
        ("BEGIN; CALL prune_all()", "inside a transaction block", "on its own"),
        ("SELECT prune_undo(NULL)", "since must not be NULL", "-infinity"),
    ],
)
def test_a_bad_call(fixture_db, call, cause, remedy):
    before = checksums(fixture_db)
    with fixture_db.connect() as caller, pytest.raises(psycopg.Error) as error:
        caller.execute(call)
    assert cause in error.value.diag.message_primary and remedy in error.value.diag.message_hint
    assert checksums(fixture_db) == before


def test_a_read_only_transaction(fixture_db):
    with fixture_db.session.transaction():
        fixture_db.execute("SET TRANSACTION READ ONLY")
        assert "dry_run => true" in fixture_db.prune(TASK).detail
        assert fixture_db.prune(TASK, dry_run=True).rows_removed > 0
