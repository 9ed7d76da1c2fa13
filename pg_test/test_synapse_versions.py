"""The oldest supported Synapse, one that is too old for state_groups, and a migration to the newest.

`SYNAPSE_VERSION=1.126.0 scripts/run pytest pg_test/test_races.py` runs every race against another release.
"""

from contextlib import closing

from pg_test.support import served_state, templates
from pg_test.support.community import Community
from pg_test.support.homeserver import OLDEST, Homeserver
from pg_test.support.state import STATE_TABLES, TASK, Graph, assert_clean, checksums, pass_grace
from pg_test.support.storage import Storage
from pg_test.support.waiting import wait_until

TOO_OLD = "1.123.0"


def test_without_the_handshake_only_the_streams_are_pruned(cluster, new_db):
    db = new_db(templates.schema(cluster, TOO_OLD))
    graph = Graph(db)
    graph.chain(2)
    graph.event(graph.group(graph.base))
    db.execute("""INSERT INTO cache_invalidation_stream_by_instance
                  SELECT nextval('cache_invalidation_stream_seq'), 'master', 'f', '{}', 1
                  FROM generate_series(1, 100)""")
    before = checksums(db, *STATE_TABLES[:3])
    outcomes = {row.task: row for row in db.rows("SELECT * FROM prune_now(offline => true, budget => '1min')")}
    refused = outcomes.pop(TASK)
    assert outcomes.pop("compress").detail == refused.detail
    assert refused.status == "refused" and "Upgrade Synapse to 1.126" in refused.detail
    assert outcomes["cache_invalidation"].rows_removed == 99 and checksums(db, *STATE_TABLES[:3]) == before
    unfinished = {row.task: row.status for row in outcomes.values() if row.status not in ("done", "off")}
    assert unfinished == {"old_extremities": "refused", "leftovers": "refused"}


def test_no_group_goes_while_synapse_is_rolled_back(cluster, new_db):
    db = new_db(templates.schema(cluster, OLDEST))
    with Homeserver(db, TOO_OLD) as old:
        community = Community(old.api, users=2, rooms=1, threads=1, leak=1)
        community.run(steps=10)
        room, owner = next(iter(community.owners.items()))
        garbage, admin = db.oracle().garbage, old.api.admin
        db.prune(TASK)
        pass_grace(db, later_event=False)
        assert old.api.send(owner, room)
    assert "rolled back" in db.prune(TASK).detail
    assert db.oracle().garbage == garbage > 0
    with Homeserver(db, OLDEST) as upgraded:
        upgraded.api.admin = admin
        assert upgraded.api.send(owner, room)
    wait_until(lambda: db.prune(TASK).status == "done" and db.oracle().clean, "the garbage to go")


def test_the_oldest_schema_is_pruned(cluster, new_db):
    db = new_db(templates.workload(cluster, OLDEST, groups=5000, cache_rows=1000))
    before = db.oracle()
    db.execute("CALL prune_all(offline => true)")
    assert db.rows("SELECT * FROM prune_status WHERE status IN ('refused', 'failed')") == []
    assert_clean(db, before)


def test_the_oldest_handshake(cluster, new_db):
    db = new_db(templates.schema(cluster, OLDEST))
    graph = Graph(db)
    bumped, persisting, swept = (graph.group(graph.base) for _ in range(3))
    graph.event(graph.group(graph.base))
    with Storage(db, OLDEST) as synapse:
        assert db.prune(TASK).status == "waiting"
        pass_grace(db)
        assert synapse.do("bump", bumped)
        synapse.do("begin_persist", persisting)
        with db.paused("sweep_checked"):
            sweep = db.background("SELECT prune_now(ARRAY['state_groups'], budget => '1min')").wait_until_blocked()
            synapse.start("new_delta", graph.room, swept)
            assert synapse.blocks()
        sweep.result()
        assert str(swept) in synapse.answer().get("error", "")
    assert graph.existing(bumped, persisting, swept) == [bumped, persisting] and db.oracle().broken == 0


def test_synapse_starts_and_migrates_beside_the_worker(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace="2s")
    db = cluster.create_database(templates.schema(cluster, OLDEST))
    schema_version = "SELECT version FROM schema_version"
    with Homeserver(db, OLDEST) as old:
        community = Community(old.api, users=4, rooms=2, threads=2, leak=0.5)
        community.run(steps=40)
        questions = served_state.sample(old.api, current=False)
        state, old_version, admin = served_state.digest(old.api, questions), db.value(schema_version), old.api.admin
        assert not old.api.errors and db.rows("SELECT * FROM prune_check() WHERE severity = 'error'") == []
    with closing(Homeserver(db)) as new:
        new.migrate()
        new.start()
        new.api.admin = admin
        room, owner = next(iter(community.owners.items()))
        wait_until(lambda: new.api.send(owner, room) and db.oracle().clean, "the garbage to go", timeout=60)
        assert served_state.digest(new.api, questions) == state and not new.api.errors
    assert db.value(schema_version) > old_version and "deadlock" not in cluster.log
    assert db.value("SELECT total_rows_removed FROM prune_status WHERE task = %s", [TASK]) > 0
    assert db.rows("SELECT * FROM prune_history WHERE status = 'failed'") == []
