"""The task old_extremities. Remote joins beside it are in test_federating.py and the federating soak."""

import psycopg
import pytest

from pg_test.support import runaway, templates
from pg_test.support.bloat import begin
from pg_test.support.harm import no_harm
from pg_test.support.runaway import NOW_MS

TASK, TABLE = "old_extremities", "stream_ordering_to_exterm"
# What Synapse's reader gets in each room, at each position from this one on.
ANSWERS = f"""
    SELECT room_id, place, (SELECT array_agg(event_id ORDER BY event_id) FROM {TABLE} t
                            WHERE t.room_id = r.room_id AND stream_ordering = (
                                SELECT max(stream_ordering) FROM {TABLE}
                                WHERE room_id = r.room_id AND stream_ordering <= place))
    FROM rooms r, generate_series(%s::bigint, (SELECT max(stream_ordering) FROM events), 7) place ORDER BY 1, 2"""


def an_hour_ago_was(db, position):
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - (3600 + (%s - stream_ordering) * 2 + 1) * 1000", [position])
    db.execute("UPDATE events SET received_ts = received_ts + 60000 WHERE stream_ordering > %s", [position])


def largest_room(db):
    return db.value("SELECT room_id FROM events GROUP BY 1 ORDER BY count(*) DESC LIMIT 1")


@pytest.mark.guard("newest_extremities", "recent_extremities")
def test_the_answers_of_the_last_hour_stay_and_nothing_else(fixture_db):
    db = fixture_db
    position = db.value("SELECT max(stream_ordering) - 300 FROM events")
    an_hour_ago_was(db, position)
    before, forecast = db.rows(ANSWERS, [position]), db.prune(TASK, dry_run=True)
    outcome = db.prune_until_settled(TASK)
    with no_harm():
        assert db.rows(ANSWERS, [position]) == before
    assert (outcome.status, outcome.rows_removed) == ("done", forecast.rows_removed) and outcome.rows_removed > 1000
    old_sets = f"SELECT count(DISTINCT stream_ordering) FROM {TABLE} WHERE stream_ordering <= %s GROUP BY room_id"
    assert set(db.column(old_sets, [position])) == {1}


def test_a_server_younger_than_an_hour_loses_nothing(fixture_db):
    fixture_db.execute(f"UPDATE events SET received_ts = {NOW_MS}")
    assert fixture_db.prune(TASK)[1:3] == ("done", 0)


def test_the_defaults_give_a_runaway_table_back_as_planned(cluster, new_db):
    db = new_db(templates.federated(cluster))
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - 7200000")
    runaway.extremities(db, largest_room(db))
    size = f"SELECT pg_total_relation_size('{TABLE}')"
    before, planned = db.value(size), db.value("SELECT bytes FROM prune_plan() WHERE step = %s", [TASK])
    db.execute("CALL prune_all()")
    assert db.value(size) < before / 20 and planned == pytest.approx(before - db.value(size), rel=0.2)


def test_short_calls_go_on_where_the_last_one_stopped(fixture_db):
    db = fixture_db
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - 7200000")
    runaway.extremities(db, largest_room(db))
    first = db.prune(TASK, budget="0s")
    assert first.status == "more" and first.remaining == pytest.approx(100_000 - first.rows_removed, rel=0.2)
    assert db.prune_until_settled(TASK, budget="0s").status == "done"
    assert db.value(f"SELECT count(*) FROM {TABLE}") < 100


@pytest.mark.guard("make_way")
def test_synapses_own_delete_does_not_fail(fixture_db):
    db = fixture_db
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - 7200000")
    synapse = begin(db, f"DELETE FROM {TABLE} WHERE stream_ordering < 0")
    db.prune(TASK)
    with no_harm(psycopg.errors.SerializationFailure):
        synapse.execute(f"DELETE FROM {TABLE} WHERE stream_ordering < 500")


@pytest.mark.guard("known_schema")
@pytest.mark.parametrize("task", [TASK, "leftovers"])
def test_a_later_synapse_may_have_new_readers(fixture_db, task):
    db = fixture_db
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - 7200000; UPDATE schema_version SET version = version + 1")
    db.execute("INSERT INTO open_id_tokens VALUES ('t', 0, '@a:example.org')")
    outcome = db.prune(task)
    with no_harm():
        assert outcome.rows_removed == 0
    assert outcome.status == "refused" and "Upgrade synapse_prune" in outcome.detail
