"""Every task on the database of a server that federates. For live federation, run `make soak ARGS=federation`."""

import re

import pytest

from pg_test.support import served_state, templates
from pg_test.support.homeserver import NEWEST, OLDEST, Homeserver
from pg_test.support.state import pass_grace

DIGEST = "4717ae0e78bc820f"
STREAMS = ("cache_invalidation", "ex_outlier", "un_partial_stated_events")


def run_every_task(db, offline):
    """Also those that are off by default, with no row too young. Gives the rows that each has removed."""
    tasks = db.column("SELECT task FROM prune_status WHERE task <> 'abandoned_rooms'")  # it removes state on purpose
    db.set(stream_retention=0, reclaim_min_size="64kB")
    db.execute("CALL prune_all(%s, offline => %s)", [tasks, offline])
    if not offline:
        pass_grace(db)
    db.execute("CALL prune_all(%s, offline => %s)", [tasks, offline])
    statuses = db.rows("SELECT * FROM prune_status WHERE task = ANY (%s)", [tasks])
    assert [row for row in statuses if row.last_run is None or row.status in ("refused", "failed")] == []
    return {row.task: row.total_rows_removed for row in statuses}


def assert_served(db, version, questions, states):
    """A Synapse that has just started serves these states, in each room of a version that it knows."""
    with Homeserver(db, version, config=templates.FEDERATED_CONFIG) as homeserver:
        too_new = db.column("SELECT room_id FROM rooms WHERE room_version = '12'") if version == OLDEST else []
        questions = {event: room for event, room in questions.items() if room not in too_new}
        assert len(questions) > 40
        assert served_state.event_states(homeserver.api, questions) == {event: states[event] for event in questions}


def test_the_fixture_is_as_described(cluster, new_db):
    db = new_db(templates.federated(cluster))
    found = db.oracle()
    assert (found.digest, found.groups, found.garbage, found.state_rows, found.broken) == (DIGEST, 1740, 10, 11869, 0)
    assert db.rows("SELECT * FROM prune_check(thorough => true) WHERE severity = 'error'") == []


def test_a_first_call_prints_no_warning_and_at_most_one_date(cluster, new_db):
    db = new_db(templates.federated(cluster))
    db.execute("CALL prune_all()")
    assert {notice.severity for notice in db.notices} == {"NOTICE"}
    assert len(re.findall(r"\d{4}-\d\d-\d\d", str(db.notices))) <= 1


@pytest.mark.parametrize(
    ("version", "offline"), [(NEWEST, False), (NEWEST, True), (OLDEST, False)], ids=["live", "offline", "oldest"]
)
def test_every_task_keeps_every_state(cluster, new_db, version, offline):
    db = new_db(templates.federated(cluster, version))
    states, questions = db.event_states(), served_state.questions(db, every=50)
    removed, after = run_every_task(db, offline), db.oracle()
    assert (after.digest, after.broken) == (DIGEST, 0)
    assert after.state_rows < 11869 / 2 and after.max_hops <= 99
    assert [task for task in ("state_groups", "compress", *STREAMS) if not removed[task]] == []
    assert_served(db, version, questions, states)
