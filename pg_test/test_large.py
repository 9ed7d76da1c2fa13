"""What keeps the cost in step with the work. `make bench` has the times."""

import re

import pytest

from pg_test.support import many_groups, templates
from pg_test.support.bloat import STATE, last_run, size
from pg_test.support.changing_room import Shape
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, pass_grace

ROWS_READ = f"""SELECT sum(pg_stat_get_xact_tuples_returned(indexrelid)) FROM pg_index
                WHERE indrelid = '{STATE}'::regclass"""

GREATEST_DEPTH = """WITH RECURSIVE chains(id, depth) AS (
                        SELECT id, 0 FROM state_groups WHERE id NOT IN (SELECT state_group FROM state_group_edges)
                        UNION ALL
                        SELECT state_group, depth + 1 FROM chains, state_group_edges WHERE prev_state_group = id)
                    SELECT max(depth) FROM chains"""


def wal_of(db, statement):
    db.execute("CHECKPOINT")
    explained = db.value(f"EXPLAIN (ANALYZE, WAL, FORMAT JSON) {statement}")
    return explained[0]["Plan"]["WAL Bytes"]


def test_our_wal_is_compressed_and_the_callers_setting_stays(workload_db):
    ours, plain = (workload_db(groups=0, cache_rows=30_000) for _ in range(2))
    plain.set(test_without="thrifty_settings")
    prune = "SELECT * FROM prune_now('{cache_invalidation}', budget => '1min')"
    assert wal_of(ours, prune) < 0.8 * wal_of(plain, prune)
    with ours.session.transaction():
        ours.prune("cache_invalidation")
        assert ours.value("SHOW wal_compression") == "off"


@pytest.mark.guard("little_to_gain")
def test_compress_does_not_read_rooms_whose_snapshots_are_too_small_to_matter(db):
    many_groups.fill(db, groups=16_000, rooms=4)
    db.prune_until_settled(TASK, offline=True)
    with db.session.transaction():
        before = db.value(ROWS_READ)
        assert db.prune("compress", budget="1min").status == "done"
        with no_harm():
            assert db.value(ROWS_READ) - before < 4000


@pytest.mark.parametrize("surveyed_before", [False, True])
def test_a_room_with_little_to_gain_still_has_its_long_chain_shortened(db, surveyed_before):
    many_groups.fill(db, groups=4000, rooms=2)
    db.prune_until_settled(TASK, offline=True)
    if surveyed_before:
        db.prune_until_settled("compress")
    head, room = db.rows("SELECT id, room_id FROM state_groups ORDER BY id DESC LIMIT 1")[0]
    for group in range(4001, 4031):
        db.execute("INSERT INTO state_groups VALUES (%s, %s, %s)", [group, room, f"${group}"])
        db.execute("INSERT INTO state_group_edges VALUES (%s, %s)", [group, head])
        db.execute("INSERT INTO state_groups_state VALUES (%s, %s, 'm.room.topic', '', %s)", [group, room, f"${group}"])
        db.execute("INSERT INTO event_to_state_groups VALUES (%s, %s)", [f"${group}", head := group])
    db.execute("SELECT setval('state_group_id_seq', %s)", [head])
    assert db.value(GREATEST_DEPTH) == 129
    db.prune_until_settled("compress")
    assert db.value(GREATEST_DEPTH) <= 99


@pytest.mark.guard("long_run_batches")
def test_batches_grow_in_one_long_transaction(db):
    """Each batch writes the task's status, and leaves a version of that row."""
    many_groups.fill(db, groups=2400, rooms=2)
    db.execute("""CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
                  AS 'BEGIN PERFORM pg_sleep(0.002); RETURN old; END';
                  CREATE TRIGGER slow BEFORE DELETE ON state_groups FOR EACH ROW EXECUTE FUNCTION slow()""")
    many = "SELECT pg_stat_get_xact_tuples_updated('synapse_prune.last_runs'::regclass)"
    db.set(batch_time="1ms")
    with db.session.transaction():
        assert db.prune(TASK, offline=True, budget="1min").status == "done"
        with no_harm():
            assert db.value(many) < 150


def test_a_table_is_shrunk_once_its_marked_rows_have_gone_unless_reclaim_is_asked_for(cluster, new_db):
    template = templates.workload(cluster, groups=3000, cache_rows=1000, leak=0.6)
    db, impatient = (new_db(cluster.template("many snapshots", Shape(1000, 60, 1).fill, template)) for _ in range(2))
    before = size(db)
    for each in (db, impatient):
        each.execute("CALL prune_all()")
        status, detail = last_run(each)
        assert (status, size(each) >= before) == ("waiting", True) and f"of {STATE} will be given back" in detail
    impatient.execute("CALL prune_all('{reclaim}')")
    pass_grace(db)
    db.execute("CALL prune_all()")
    assert size(db) < size(impatient) < before / 2


def test_the_plan_says_how_far_pg_wal_grows_and_what_is_only_a_reserve(new_cluster):
    cluster = new_cluster(max_wal_size="96MB", min_wal_size="32MB", prune_min_free_space="100MB")
    db = cluster.create_database(templates.workload(cluster, groups=0, cache_rows=400_000))
    cluster.stop()
    cluster.run("pg_resetwal", cluster.data)
    cluster.start()
    db.close()
    notes = {step: " ".join(note.split()) for step, note in db.rows("SELECT step, note FROM prune_plan()")}
    assert "100 MB is only a reserve" in notes["free space needed"]
    wal = "SELECT sum(size) / 2^20 FROM pg_ls_waldir()"
    before, foretold = db.value(wal), int(re.search(r"adds about (\d+) MB", notes["pg_wal"])[1])
    db.execute("CALL prune_all()")
    assert foretold / 3 < db.value(wal) - before < foretold * 1.5
