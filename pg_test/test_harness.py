"""The other tests trust these tools, so show that they notice what they should."""

import itertools
import random
import re
import subprocess
import sys

import psycopg
import pytest

from pg_test.support import large_room, served_state, templates
from pg_test.support.api import CLIENT
from pg_test.support.community import Community
from pg_test.support.homeserver import Homeserver
from pg_test.support.oracle import state_fingerprint
from pg_test.support.paths import ROOT
from pg_test.support.storage import Storage
from pg_test.support.synapse_config import PERSISTER, SYNC
from pg_test.support.waiting import wait_until

GUARD_TESTS = """
import pytest
from pg_test.support.harm import no_harm

@pytest.mark.guard("g")
@pytest.mark.parametrize("case", ["harm", "named_error", "other_error", "precondition", "nothing", "always"])
def test(case, guard_off):
    lost = case if guard_off or case == "always" else None
    assert lost != "precondition"
    with no_harm(KeyError):
        assert lost not in ("harm", "always")
        if lost in ("named_error", "other_error"):
            raise KeyError if lost == "named_error" else TimeoutError
"""


def test_without_its_guard_a_test_passes_only_when_the_harm_shows(tmp_path):
    (tmp_path / "test_guards.py").write_text(GUARD_TESTS)
    command = [sys.executable, "-m", "pytest", "-p", "pg_test.conftest", "-rf", "--tb=no", tmp_path]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    failed = [set(ids.split("-")) for ids in re.findall(r"FAILED .*::test\[(.*?)\]", output)]
    expected = [{"without_g", case} for case in ("other_error", "precondition", "nothing")] + [{"guarded", "always"}]
    assert sorted(map(sorted, failed)) == sorted(map(sorted, expected)) and "8 passed" in output, output


def test_the_oracle_knows_the_fixture_and_notices_lost_state(fixture_db):
    before = fixture_db.oracle()
    assert (before.digest, before.garbage, before.garbage_rows, before.broken) == ("0176be7625d8874c", 412, 496, 0)
    used = fixture_db.value("SELECT max(state_group) FROM event_to_state_groups")
    fixture_db.execute("DELETE FROM state_groups_state WHERE state_group = %s", [used])
    assert fixture_db.oracle().digest != before.digest
    fixture_db.execute("DELETE FROM state_groups WHERE id = %s", [used])
    assert fixture_db.oracle().broken == 1


def test_the_oracle_resolves_by_highest_id_as_synapse_does(db):
    """Ids in any order and of either sign, and some groups with two parents."""
    dice, insert = random.Random(1), db.session.cursor().executemany
    groups = dice.sample([n for n in range(-40, 40) if n], 60)
    edges = {(g, dice.choice(groups[:n])) for n, g in enumerate(groups) if n % 20 for _ in range(1 + (n % 7 == 0))}
    rows = [(group, str(key), f"${group}") for group in groups for key in dice.sample(range(6), dice.randrange(3))]
    insert("INSERT INTO state_groups VALUES (%s, '!r', '$e')", [[group] for group in groups])
    insert("INSERT INTO state_group_edges VALUES (%s, %s)", edges)
    insert("INSERT INTO state_groups_state VALUES (%s, '!r', 'kind', %s, %s)", rows)
    db.execute("INSERT INTO event_to_state_groups SELECT id, id FROM state_groups")
    with Storage(db) as synapse:
        expected = {str(group): state_fingerprint(synapse.do("read_state", group)) for group in groups}
    assert db.event_states() == expected and db.oracle().broken == 0


def test_a_federating_workload_is_mostly_snapshots_that_shrink_as_ids_grow(workload_db):
    db = workload_db(groups=3000, rooms=3, backfill=1, gaps=0.01)
    snapshots = """SELECT count(*) FROM state_groups_state WHERE state_group NOT IN (SELECT state_group FROM
                   state_group_edges) GROUP BY room_id, state_group ORDER BY room_id, state_group"""
    sizes, description = db.column(snapshots), db.oracle()
    assert sum(sizes) > 0.7 * description.state_rows and description.broken == 0
    assert sum(later < earlier for earlier, later in itertools.pairwise(sizes)) > 10
    db.execute("CALL prune_all('{state_groups, compress}', offline => true)")
    assert db.oracle().clean and db.oracle().digest == description.digest


def test_a_backfilled_room_has_the_state_of_the_same_history_in_order(cluster, new_db):
    backfilled, in_order = (new_db(templates.schema(cluster)) for _ in range(2))
    large_room.load(backfilled, members=500, snapshots=50)
    large_room.load(in_order, members=500, snapshots=50, in_order=True)
    states = backfilled.event_states()
    assert states == in_order.event_states() and len(set(states.values())) == 502
    snapshots = "SELECT count(*) FROM state_groups WHERE id NOT IN (SELECT state_group FROM state_group_edges)"
    assert (backfilled.value(snapshots), in_order.value(snapshots)) == (51, 5)
    for db in (backfilled, in_order):
        assert db.oracle().clean and db.prune_until_settled("compress").status == "done"
        assert db.event_states() == states


def test_the_workload_belongs_to_an_ordinary_role(workload_db):
    db = workload_db(groups=2000, cache_rows=100)
    assert db.oracle().digest == "e45fe040de007aa5"
    assert db.value("SELECT count(*) FROM cache_invalidation_stream_by_instance") == 100
    owners = "SELECT DISTINCT rolname, rolsuper FROM pg_tables JOIN pg_roles ON rolname = tableowner"
    assert db.rows(f"{owners} WHERE schemaname = 'public'") == [("synapse", False)]


def test_a_background_statement_is_seen_to_wait(empty_db):
    assert not empty_db.background("SELECT 1").blocks()
    empty_db.execute("SELECT pg_advisory_lock(1)")
    job = empty_db.background("SELECT 2 FROM pg_advisory_lock(1)").wait_until_blocked()
    empty_db.execute("SELECT pg_advisory_unlock(1)")
    assert job.result() == [(2,)]


def test_a_cluster_reloads_recovers_and_replicates(new_cluster):
    cluster = new_cluster(work_mem="5MB")
    db = cluster.create_database(templates.schema(cluster))
    cluster.reload(work_mem="6MB")
    cluster.restart("immediate")
    cluster.wait_for_log("automatic recovery")
    assert db.value("SHOW work_mem") == "6MB"

    standby = cluster.standby()
    db.execute("CREATE TABLE copied AS SELECT 7 AS n")
    cluster.wait_for_replay(standby)
    assert standby.database(db.name).value("SELECT n FROM copied") == 7
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        standby.database(db.name).execute("DELETE FROM copied")


def test_a_worker_that_is_cut_off_falls_behind_and_catches_up(db):
    with Homeserver(db, workers=True) as homeserver:
        api, reader = homeserver.api, homeserver.api_of(SYNC)
        community = Community(api, users=2)
        community.run(steps=20)
        room, owner = next(iter(community.owners.items()))

        def seen(event):
            page = reader.need(owner, "GET", f"{CLIENT}/rooms/{room}/messages?dir=b")
            return event in [each["event_id"] for each in page["chunk"]]

        first = api.send(owner, room)
        wait_until(lambda: seen(first))
        homeserver.cut_off(SYNC)
        second = api.send(owner, room)
        before = served_state.digest(api)
        assert not seen(second)
        homeserver.reconnect(SYNC)
        wait_until(lambda: seen(second), timeout=90)
        homeserver.restart(PERSISTER)
        assert served_state.digest(api) == before
        assert api.errors + reader.errors == []
