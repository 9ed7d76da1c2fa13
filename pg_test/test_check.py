"""prune_check() finds each kind of damage, and prune_state_digest() follows state and nothing else."""

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, Graph, index_left_behind

DAMAGE = {
    "missing_groups": ("error", "DELETE FROM state_groups WHERE id = {head}"),
    "dangling_edges": ("error", "DELETE FROM state_groups WHERE id = {middle}"),
    "duplicate_edges": ("error", "INSERT INTO state_group_edges VALUES ({head}, {base})"),
    "cycles": ("error", "INSERT INTO state_group_edges VALUES ({base}, {head})"),
    "damaged_rooms": ("error", "DELETE FROM state_group_edges WHERE state_group = {middle}"),
    "missing_indexes": ("error", "DROP INDEX state_group_edges_prev_idx"),
    "invalid_indexes": ("warning", "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'events_ts'::regclass"),
    "state_database": ("error", "DROP TABLE event_to_state_groups"),
    "schema": ("error", "UPDATE schema_version SET version = 88"),
    "contents": ("error", "TRUNCATE event_to_state_groups"),
    "synapse_cleanup": ("warning", "INSERT INTO state_groups_pending_deletion VALUES (DEFAULT, {middle}, 1)"),
    "stale_persisting": ("warning", "INSERT INTO state_groups_persisting VALUES ({head}, 'retired', 1)"),
    "orphaned_references": ("warning", "INSERT INTO event_to_state_groups VALUES ('$gone', {middle})"),
    "sequences": ("error", "SELECT setval('events_stream_seq', 1)"),
    "state_grace": ("warning", "SET synapse_prune.state_grace = '9min'"),
}


def findings(db, thorough=False):
    return {row.name: row for row in db.rows("SELECT * FROM prune_check(%s)", [thorough])}


@pytest.mark.parametrize("name", DAMAGE)
def test_each_kind_of_damage_is_found(db, name):
    graph = Graph(db)
    middle, head = graph.chain(2)
    graph.event(head)
    assert findings(db)[name].severity == "ok"
    severity, damage = DAMAGE[name]
    db.execute(damage.format(base=graph.base, middle=middle, head=head))
    for thorough in (False, True):
        found = findings(db, thorough)
        assert found[name].severity == severity, found[name]
        assert all(row.hint and "The check failed" not in row.detail for row in found.values() if row.severity != "ok")


def test_a_database_that_synapse_wrote_has_no_error_and_its_owner_may_ask(fixture_db):
    with fixture_db.connect(OWNER) as owner:
        found = {row.name: row for row in owner.execute("SELECT * FROM prune_check()")}
    assert [row for row in found.values() if row.severity == "error"] == []
    assert found["worker"].severity == "warning" and "shared_preload_libraries" in found["worker"].hint


def named(db, name):
    return db.rows("SELECT * FROM prune_check() WHERE name = %s", [name])


def test_every_sequence_that_is_behind_is_named_and_its_hint_mends_it(fixture_db):
    db = fixture_db
    db.execute(
        """INSERT INTO ex_outlier_stream VALUES (-90000, '$e', 1);
           INSERT INTO application_services_txns VALUES ('bridge', 7, '[]');
           UPDATE device_lists_changes_converted_stream_position SET stream_id = 90000;
           INSERT INTO stream_positions VALUES ('to_device', 'retired', 90000);
           SELECT setval('push_rules_stream_sequence', 5), setval('receipts_sequence', 5),
                  setval('event_auth_chain_id', 1)"""
    )
    found = named(db, "sequences")
    stops_synapse = {row.detail.split()[1].removeprefix("public."): "will not start" in row.detail for row in found}
    assert stops_synapse == {
        "push_rules_stream_sequence": True,
        "receipts_sequence": True,
        "device_inbox_sequence": True,
        "events_backfill_stream_seq": False,
        "device_lists_sequence": False,
        "event_auth_chain_id": False,
        "application_services_txn_id_seq": False,
    }
    for row in found:
        db.execute(row.hint.split("run: ")[1])
    ((_, severity, detail, _),) = named(db, "sequences")
    assert severity == "ok" and "20 sequences" in detail


def test_one_bad_sequence_does_not_hide_another(fixture_db):
    fixture_db.execute(
        """ALTER SEQUENCE pushers_sequence OWNER TO postgres; DROP SEQUENCE presence_stream_sequence;
           SELECT setval('receipts_sequence', 5)"""
    )
    details = " ".join(row.detail for row in named(fixture_db, "sequences") if row.severity == "error")
    assert all(name in details for name in ["pushers_sequence", "presence_stream_sequence", "receipts_sequence"])


def test_an_older_synapse_has_no_error_for_what_it_lacks(cluster, new_db):
    found = findings(new_db(templates.schema(cluster, "1.126.0")))
    assert [row for row in found.values() if row.severity == "error"] == []


def test_every_index_whose_loss_stops_a_task_is_named(fixture_db):
    db = fixture_db
    tasks = db.column("SELECT task FROM prune_status")
    lost = {
        "state_groups_room_id_idx": ("error", "compress"),
        "push_rules_stream_user_stream_id": ("error", "push_rules"),
        "deleted_pushers_stream_id": ("error", "deleted_pushers"),
        "presence_stream_user_id": ("warning", "superseded_presence"),
        "e2e_cross_signing_keys_stream_idx": ("error", "positions"),
    }
    db.execute(f"DROP INDEX {', '.join(lost)}")
    found = named(db, "missing_indexes")
    assert sorted((row.severity, row.detail.split()[-2]) for row in found) == sorted(lost.values())
    refused = "SELECT task FROM prune_now(%s, dry_run => true, budget => '1min') WHERE status = 'refused'"
    assert set(db.column(refused, [tasks])) == {task for _, task in lost.values()}
    for row in found:
        db.execute(row.hint.split("failing that, ")[1].removesuffix("."))
    assert [row.severity for row in named(db, "missing_indexes")] == ["ok"]


@pytest.mark.parametrize("has_twin", [True, False])
def test_an_index_that_disagrees_is_named(db, has_twin):
    graph = Graph(db)
    graph.event(graph.base)
    assert findings(db, thorough=True)["damaged_indexes"].severity == "ok"
    with index_left_behind(db, "state_groups_state", "state_group"):
        graph.chain(2)
    if has_twin:
        db.execute("CREATE INDEX twin ON state_groups_state (state_group)")
    quick, thorough = (findings(db, thorough)["damaged_indexes"] for thorough in (False, True))
    assert quick.severity == "error" if has_twin else "thorough => true" in quick.detail
    assert thorough.severity == "error" and "state_groups_state_type_idx" in thorough.detail


def test_the_search_for_cycles_reads_each_edge_a_few_times(db):
    db.execute(
        """INSERT INTO state_groups SELECT n, '!inverted', '$e' FROM generate_series(1, 12000) n;
           INSERT INTO state_group_edges SELECT n, n + 1 FROM generate_series(1, 11999) n"""
    )
    read = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class WHERE relname ~ '^state_group_edges'"""
    with db.session.transaction():
        assert findings(db)["cycles"].severity == "ok"
        assert 12_000 < db.value(read) < 120_000
    db.execute("INSERT INTO state_group_edges VALUES (12000, 6000), (20000, 20000)")
    assert ": 2, such as 20000" in findings(db)["cycles"].detail


def test_a_collation_other_than_c(cluster, fixture_db):
    assert findings(fixture_db)["collation"].severity == "ok"
    cluster.admin.execute("UPDATE pg_database SET datcollate = 'C.UTF-8' WHERE datname = %s", [fixture_db.name])
    assert findings(fixture_db)["collation"].severity == "warning"


def test_without_synapse(empty_db):
    assert "no Synapse tables" in findings(empty_db)["schema"].detail


def test_the_digest_survives_pruning_and_notices_a_lost_row(fixture_db):
    db = fixture_db
    query = "SELECT room_id, prune_state_digest(room_id) FROM rooms"
    before = dict(db.rows(query))
    assert len(set(before.values())) == len(before) == 9
    assert db.prune(TASK, offline=True).rows_removed > 0
    assert dict(db.rows(query)) == before
    room = db.value(
        "DELETE FROM state_groups_state WHERE ctid = (SELECT min(ctid) FROM state_groups_state) RETURNING room_id"
    )
    assert [name for name, digest in db.rows(query) if digest != before[name]] == [room]


@pytest.mark.guard("lock_before_snapshot")
def test_the_digest_is_right_when_it_waits_for_a_table_to_be_rewritten(db, guard_off):
    """A snapshot from before such a rewrite, or a REPACK (CONCURRENTLY), shows the table empty."""
    graph = Graph(db)
    graph.event(graph.group(graph.base))
    query = f"SELECT prune_state_digest('{graph.room}')"
    before = db.rows(query)
    db.set(test_without=f"lock_timeout,{guard_off or ''}")  # so that the rewrite need not end within 50 ms
    with db.connect(OWNER, autocommit=False) as migration:
        migration.execute("ALTER TABLE event_to_state_groups ALTER event_id TYPE varchar(300)")
        call = db.background(query).wait_until_blocked()
    after = call.result()
    with no_harm():
        assert after == before


def test_the_digest_ignores_layout_and_can_leave_out_new_events(db):
    graph = Graph(db)
    _, head = graph.chain(2)
    graph.event(head)
    then = db.value("SELECT clock_timestamp() + interval '2 ms' FROM pg_sleep(0.01)")
    before = db.value("SELECT prune_state_digest(%s) FROM pg_sleep(0.01)", [graph.room])

    db.execute(f"DELETE FROM state_group_edges WHERE state_group = {head}")
    db.execute(
        f"""INSERT INTO state_groups_state SELECT {head}, room_id, type, state_key, event_id
            FROM state_groups_state WHERE state_group < {head}"""
    )
    graph.event(graph.group(head))
    assert db.value("SELECT prune_state_digest(%s)", [graph.room]) != before
    assert db.value("SELECT prune_state_digest(%s, %s)", [graph.room, then]) == before

    db.execute(f"INSERT INTO state_group_edges VALUES ({head}, {head})")
    with pytest.raises(psycopg.Error, match="cycle"):
        db.execute("SELECT prune_state_digest(%s)", [graph.room])
