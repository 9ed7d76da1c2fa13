"""The sweep beside synapse_auto_compressor, whose steps are played here. `make soak` races the real one."""

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import TASK, Graph, pass_grace
from pg_test.support.waiting import wait_until

SWEEP = "SELECT * FROM prune_now(ARRAY['state_groups'], budget => '1min')"
FIRST_STATEMENT = """CREATE TABLE IF NOT EXISTS state_compressor_state
                     (room_id text, level_num int, max_size int, current_length int, current_head bigint)"""


class Run:
    """One run of the tool. It keeps a connection for its own tables, and reads and writes groups on others."""

    def __init__(self, db):
        self.db, self.own = db, db.connect(OWNER)
        self.start = db.background(FIRST_STATEMENT, on=self.own)

    def read(self, graph, live, garbage):
        """It plans to store `live` as a delta on the newest earlier group, garbage or not."""
        self.start.result()
        self.own.execute("SELECT current_head FROM state_compressor_state")
        self.plan = (graph.existing(garbage) or [graph.base])[0], live

    def write(self):
        self.db.execute("UPDATE state_group_edges SET prev_state_group = %s WHERE state_group = %s", self.plan)
        self.own.close()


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
def test_the_sweep_waits_while_a_run_is_under_way(db, scene):
    before, run = db.oracle(), Run(db)
    run.read(*scene)
    outcome = db.prune(TASK)
    process = run.own.info.backend_pid
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest
    assert outcome.status == "waiting" and f"process {process}" in outcome.detail


@pytest.mark.guard("outside_compressor_starts")
@pytest.mark.parametrize("is_first_run", [True, False])
def test_a_run_that_starts_during_the_sweep_reads_after_it(db, scene, is_first_run):
    graph, _, garbage = scene
    before = db.oracle()
    if not is_first_run:
        with db.connect(OWNER) as earlier:
            earlier.execute(FIRST_STATEMENT)
    with db.paused("sweep_checked"):
        sweep, run = db.background(SWEEP).wait_until_blocked(), Run(db)
        if not (was_held := run.start.blocks()):
            run.read(*scene)
    sweep.result()
    assert graph.existing(garbage) == []
    if was_held:
        run.read(*scene)
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest


def test_the_sweep_goes_on_when_the_run_has_ended(db, scene):
    graph, _, garbage = scene
    run = Run(db)
    run.start.result()
    assert db.prune(TASK).status == "waiting" and graph.existing(garbage) == [garbage]
    db.execute("SELECT pg_terminate_backend(%s, 10000)", [run.own.info.backend_pid])
    assert db.prune(TASK).status == "done" and graph.existing(garbage) == []


def test_a_connection_whose_statements_are_hidden_could_be_the_tool(db, scene):
    graph, _, garbage = scene
    with db.connect() as hidden:
        hidden.execute("SET track_activities = off")
        hidden.execute(f"SET ROLE {OWNER}; {FIRST_STATEMENT}")
        outcome = db.prune(TASK)
    assert outcome.status == "refused" and "track_activities" in outcome.detail
    assert graph.existing(garbage) == [garbage]


def test_an_open_create_table_puts_the_sweep_off_and_is_not_held_up(db, scene):
    graph, _, garbage = scene
    with db.connect(OWNER, autocommit=False) as migration:
        migration.execute("CREATE TABLE new_in_synapse (n int)")
        outcome = db.prune(TASK)
    assert outcome.status == "waiting" and graph.existing(garbage) == [garbage]
    assert db.prune(TASK).status == "done" and graph.existing(garbage) == []


@pytest.mark.guard("idle_session_timeout")
def test_a_run_outlives_its_idle_connection(db, scene):
    db.execute(f"ALTER ROLE {OWNER} IN DATABASE {db.name} SET idle_session_timeout = '1h'")
    before, run = db.oracle(), Run(db)
    run.read(*scene)
    db.execute("SELECT pg_terminate_backend(%s, 10000)", [run.own.info.backend_pid])  # as that hour would
    outcome = db.prune(TASK)
    run.write()
    with no_harm():
        assert db.oracle().digest == before.digest
    assert outcome.status == "refused" and "idle_session_timeout" in outcome.detail and scene[0].marked() == []


def test_the_worker_waits_after_a_restart(new_cluster):
    cluster = new_cluster(preload=True, prune_enabled=False, prune_tasks=TASK)
    db = cluster.create_database(templates.fixture(cluster))
    with db.connect(OWNER) as earlier:
        earlier.execute(FIRST_STATEMENT)
    db.prune(TASK)
    pass_grace(db)
    cluster.reload(prune_enabled=True)
    reason = "SELECT reason FROM prune_status WHERE task = 'state_groups'"
    wait_until(lambda: db.value(reason) == "compressor_after_restart", "the worker to wait")
    assert db.oracle().garbage == 412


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


def test_an_administrators_session_is_not_taken_for_the_tool(db, scene):
    with db.connect() as psql, db.connect() as other:
        psql.execute(f"SET application_name = psql; SET ROLE {OWNER}; {FIRST_STATEMENT}")
        psql.execute("SELECT * FROM state_compressor_state")
        other.execute(f"GRANT SELECT ON state_compressor_state TO {OWNER}")
        assert db.prune(TASK).status == "done"


def test_waiting_for_the_tool_does_not_cost_a_bumped_mark_its_lease(db, scene):
    run = Run(db)
    run.read(*scene)
    assert db.prune(TASK).status == "waiting"
    db.execute("""UPDATE state_groups_pending_deletion
                  SET sequence_number = DEFAULT, insertion_ts = extract(epoch FROM now()) * 1000""")
    assert db.prune(TASK).status == "waiting"
    assert db.value("SELECT to_timestamp(insertion_ts / 1000) > now() + '30 days' FROM state_groups_pending_deletion")
