"""sql/estimate.sql, which tells a server without the extension what it would gain."""

import re
import subprocess

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.paths import ROOT
from pg_test.support.room_copies import copy_rooms

WHOLE = "the whole database"
EXTREMITIES = "stream_ordering_to_exterm"


def run(db, user=OWNER):
    command = [db.cluster.bin("psql"), "-XAt", "-d", db.dsn_for(user), "-f", ROOT / "sql/estimate.sql"]
    return subprocess.run(command, env=db.cluster.env, capture_output=True, text=True)


def estimate(db, user=OWNER):
    """The bytes that each table would give back, and why."""
    done = run(db, user)
    assert (done.returncode, done.stderr) == (0, "")
    rows = [line.split("|") for line in done.stdout.splitlines()]
    return {name: (db.value("SELECT pg_size_bytes(%s)", [gain or None]), why) for name, _, gain, why in rows}


@pytest.mark.parametrize("source", ["workload", "fixture", "federated"])
def test_it_is_within_a_third_of_the_plan(cluster, new_db, source):
    if source == "workload":
        db = new_db(templates.workload(cluster, groups=10_000, cache_rows=20_000), extension=False)
    else:
        db = new_db(getattr(templates, source)(cluster), extension=False)
        copy_rooms(db, 16 if source == "fixture" else 8)
    total, _ = estimate(db)[WHOLE]
    db.execute("CREATE EXTENSION synapse_prune")
    assert total == pytest.approx(db.value("SELECT bytes FROM prune_plan('2min') WHERE step = 'total'"), rel=1 / 3)


def test_it_counts_old_extremities_but_not_a_rooms_newest(db):
    db.execute(f"INSERT INTO {EXTREMITIES} SELECT 1, '!room' || n % 2, md5(n::text) FROM generate_series(1, 40000) n")
    db.execute(f"REINDEX TABLE {EXTREMITIES}")
    assert estimate(db)[EXTREMITIES] == (0, "")
    db.execute(f"INSERT INTO {EXTREMITIES} VALUES (2, '!room0', '$newer')")
    half = db.value(f"SELECT pg_total_relation_size('{EXTREMITIES}') / 2")
    assert estimate(db)[EXTREMITIES] == (pytest.approx(half, rel=0.2), "old rows")


def test_a_mere_reader_runs_it_on_a_standby_and_it_names_no_user_or_room(new_cluster):
    primary = new_cluster()
    db = primary.create_database(templates.fixture(primary), extension=False)
    db.execute("CREATE ROLE reader LOGIN; GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    db.execute("DELETE FROM event_json; REVOKE SELECT ON event_push_actions FROM reader")
    db.execute("CREATE UNLOGGED TABLE scratch AS SELECT generate_series(1, 50000); GRANT SELECT ON scratch TO reader")
    primary.wait_for_replay(standby := primary.standby())
    found = estimate(copy := standby.database(db.name), "reader")
    assert found["event_json"][1] == "dead space"
    assert found["event_push_actions"] == (None, "not read")
    assert not re.search(r"[@!$:]", run(copy, "reader").stdout)


@pytest.mark.parametrize("change", ["DROP TABLE {} CASCADE", "TRUNCATE {} CASCADE"])
def test_state_whose_events_are_in_another_database_is_not_taken_for_unused(workload_db, change):
    db = workload_db(groups=10_000, cache_rows=20_000)
    together, _ = estimate(db)[WHOLE]
    db.execute(change.format("events, event_to_state_groups"))
    assert estimate(db)[WHOLE][0] < together


def test_the_wrong_database_is_an_error_with_a_hint(empty_db):
    done = run(empty_db)
    assert done.returncode != 0
    assert "HINT:  Name its database" in done.stderr
