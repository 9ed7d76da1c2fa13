"""The sweep beside synapse_auto_compressor, whose steps are played here. `make soak` races the real one."""

import pytest

from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import COMPRESSOR_TABLES, TASK, Graph, pass_grace, pinned

SWEEP = "SELECT * FROM prune_now(ARRAY['state_groups'], budget => '1min')"
REASON = "SELECT reason FROM prune_status WHERE task = 'state_groups'"


class Run:
    """One run of the tool. As behind a pooler, no connection shows it."""

    def __init__(self, db, graph):
        self.db, self.graph, self.own = db, graph, db.connect(OWNER)
        self.start = db.background(COMPRESSOR_TABLES, on=self.own)

    def read(self, live, garbage):
        """It plans to store `live` as a delta on the newest earlier group, garbage or not."""
        self.start.result()
        self.own.close()
        self.plan = (self.graph.existing(garbage) or [self.graph.base])[0], live
        return self

    def write(self):
        self.db.execute("UPDATE state_group_edges SET prev_state_group = %s WHERE state_group = %s", self.plan)

    def save(self, last, head):
        self.start.result()
        self.db.execute(
            """WITH heads AS (INSERT INTO state_compressor_state VALUES (%(room)s, 1, 100, 1, %(head)s)
                              ON CONFLICT (room_id, level_num) DO UPDATE SET current_head = excluded.current_head)
               INSERT INTO state_compressor_progress VALUES (%(room)s, %(last)s)
               ON CONFLICT (room_id) DO UPDATE SET last_compressed = excluded.last_compressed""",
            {"room": self.graph.room, "last": last, "head": head},
        )


@pytest.fixture
def scene(db):
    """A group that is marked and due, and a live one after it. No quarantine repairs anything."""
    db.set(quarantine=0)
    graph = Graph(db)
    garbage, live = graph.group(graph.base), graph.group(graph.base)
    db.execute("DELETE FROM state_groups_state WHERE state_group = %s", [garbage])
    graph.event(live)
    assert db.prune(TASK).status == "waiting"
    pass_grace(db)
    return graph, live, garbage


@pytest.mark.guard("outside_compressor")
@pytest.mark.parametrize("room_is", ["new", "begun", "begun again"])
def test_groups_that_it_has_yet_to_go_over_stay(db, scene, room_is):
    graph, live, garbage = scene
    before, run = db.oracle(), Run(db, graph)
    if room_is != "new":
        run.save(last=graph.base if room_is == "begun" else live, head=graph.base)
    if room_is == "begun again":
        db.execute("DELETE FROM state_compressor_state")
    run.read(live, garbage)
    outcome = db.prune(TASK)
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest
    assert (outcome.status, db.value(REASON)) == ("waiting", "outside_compressor")
    assert pinned(db) == []


@pytest.mark.guard("outside_compressor_heads")
def test_its_heads_stay(db, scene):
    graph, live, garbage = scene
    before, run = db.oracle(), Run(db, graph)
    run.save(last=garbage, head=garbage)
    run.read(live, garbage)
    outcome = db.prune(TASK)
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest
    assert outcome.status == "done"


@pytest.mark.parametrize("point", ["sweep_chosen", "sweep_read_writers"])
def test_a_run_that_ends_during_the_sweep(db, scene, point):
    graph, live, garbage = scene
    before, run = db.oracle(), Run(db, graph).read(live, garbage)
    with db.paused(point):
        sweep = db.background(SWEEP).wait_until_blocked()
        run.write()
        run.save(last=live, head=live)
    sweep.result()
    assert db.oracle().digest == before.digest


@pytest.mark.guard("outside_compressor_starts")
def test_a_first_run_that_starts_during_the_sweep_reads_after_it(db, scene):
    graph, live, garbage = scene
    before = db.oracle()
    with db.paused("sweep_checked"):
        sweep, run = db.background(SWEEP).wait_until_blocked(), Run(db, graph)
        if not (was_held := run.start.blocks()):
            run.read(live, garbage)
    sweep.result()
    assert graph.existing(garbage) == []
    if was_held:
        run.read(live, garbage)
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest


@pytest.mark.parametrize("then", ["it goes over them", "its tables are dropped"])
def test_the_plan_says_that_garbage_waits_and_then_it_goes(db, scene, then):
    graph, live, garbage = scene
    run = Run(db, graph).read(live, garbage)
    dry = db.prune(TASK, dry_run=True)
    assert dry.rows_removed == 0
    assert "synapse_auto_compressor" in dry.detail
    assert "has gone over" in " ".join(" ".join(db.column("SELECT note FROM prune_plan()")).split())
    if then == "it goes over them":
        run.save(last=live, head=live)
    else:
        db.execute("DROP TABLE state_compressor_state, state_compressor_progress")
    assert db.prune(TASK).status == "done"
    assert graph.existing(garbage) == []


def test_tables_that_synapses_role_cannot_read(db, scene):
    db.execute(COMPRESSOR_TABLES)
    outcome = db.prune(TASK)
    assert outcome.status == "refused"
    db.execute(outcome.detail.split("superuser, run ")[1].split(", or drop")[0])
    assert db.prune(TASK).status == "waiting"


@pytest.mark.guard("compressor_elsewhere")
def test_tables_in_the_schema_of_the_tools_own_role(db, scene):
    graph, live, garbage = scene
    db.execute(f"CREATE SCHEMA AUTHORIZATION {OWNER}")
    before, run = db.oracle(), Run(db, graph).read(live, garbage)
    db.prune(TASK)
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest
    assert db.value(REASON) == "compressor_table_elsewhere"


def test_an_open_create_table_puts_the_sweep_off_and_is_not_held_up(db, scene):
    graph, _, garbage = scene
    with db.connect(OWNER, autocommit=False) as migration:
        migration.execute("CREATE TABLE new_in_synapse (n int)")
        outcome = db.prune(TASK)
    assert outcome.status == "waiting" and graph.existing(garbage) == [garbage]
    assert db.prune(TASK).status == "done" and graph.existing(garbage) == []


@pytest.mark.guard("sees_all_sessions")
def test_the_extensions_owner_is_no_longer_a_superuser(db, scene):
    role = f"creator_of_{db.name}"
    db.execute(f"CREATE ROLE {role} SUPERUSER; DROP EXTENSION synapse_prune")
    db.execute(f"SET ROLE {role}; CREATE EXTENSION synapse_prune; RESET ROLE; ALTER ROLE {role} NOSUPERUSER")
    with db.connect(OWNER):  # Synapse
        outcome = db.prune(TASK, offline=True)
    with no_harm():
        assert scene[0].existing(scene[2]) == [scene[2]]
    assert outcome.status == "refused" and "other client" in outcome.detail
