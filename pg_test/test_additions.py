"""What administrators add to the state tables: we remove only what we can put back, and then we do put it back."""

import psycopg
import pytest

from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import STATE_TABLES, TASK, Graph, checksums

RESTORED = STATE_TABLES[:3]
UNDO_ALL = "SELECT prune_undo('-infinity')"
KEYS = """ALTER TABLE state_groups_state ADD FOREIGN KEY (state_group) REFERENCES state_groups {0};
          ALTER TABLE state_group_edges ADD FOREIGN KEY (state_group) REFERENCES state_groups {0},
                                        ADD FOREIGN KEY (prev_state_group) REFERENCES state_groups {0}"""


@pytest.fixture
def graph(db):
    return Graph(db)


@pytest.fixture
def garbage(graph):
    chain = graph.chain(3)
    graph.event(graph.group(graph.base))
    return chain


def add(db, statements):
    with db.connect(OWNER) as owner:
        owner.execute(statements)


def go_and_come_back(db, graph, garbage):
    """By the rescue, and then by prune_undo()."""
    before = db.oracle().state_rows
    assert db.prune(TASK, offline=True).status == "done" and graph.existing(*garbage) == []
    graph.refer(garbage[1])
    db.prune(TASK)
    assert graph.existing(*garbage) == garbage[:2] and db.oracle().broken == 0
    assert db.value(UNDO_ALL) == 1 and db.oracle().state_rows == before


@pytest.mark.parametrize(
    "addition",
    [
        KEYS.format(""),
        KEYS.format("ON DELETE CASCADE"),
        KEYS.format("ON DELETE RESTRICT"),
        KEYS.format("NOT VALID"),
        KEYS.format("DEFERRABLE"),
        "ALTER TABLE state_groups_state ADD id bigserial PRIMARY KEY",
        "ALTER TABLE state_group_edges ADD id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY",
        "ALTER TABLE state_groups_state ADD id uuid PRIMARY KEY DEFAULT gen_random_uuid()",
        "ALTER TABLE state_groups_state ADD PRIMARY KEY (state_group, type, state_key)",
        "ALTER TABLE state_groups ADD added timestamptz DEFAULT now(), ADD n int GENERATED ALWAYS AS (id % 7) STORED",
    ],
)
def test_groups_go_and_come_back_under(db, graph, garbage, addition):
    add(db, addition)
    go_and_come_back(db, graph, garbage)


@pytest.mark.guard("immediate_constraints")
def test_deferred_keys(db, graph, garbage):
    add(db, KEYS.format("DEFERRABLE INITIALLY DEFERRED"))
    with no_harm(psycopg.Error):  # nothing is ever removed
        go_and_come_back(db, graph, garbage)


def test_a_callers_deferred_keys_stay_deferred(db, graph, garbage):
    add(db, KEYS.format("DEFERRABLE INITIALLY DEFERRED"))
    with db.session.transaction():
        db.prune(TASK, offline=True)
        db.execute("INSERT INTO state_group_edges VALUES (1000, %s)", [graph.base])
        db.execute("INSERT INTO state_groups VALUES (1000, %s, '$later')", [graph.room])
    assert graph.existing(*garbage, 1000) == [1000]


@pytest.mark.guard("extra_column")
@pytest.mark.parametrize("definition", ["text", "text NOT NULL DEFAULT 'none'"])
def test_a_column_of_the_owners_own_data_is_named(db, graph, garbage, definition):
    add(db, f"ALTER TABLE state_groups ADD remark {definition}; UPDATE state_groups SET remark = 'mine'")
    before, outcome = checksums(db, *RESTORED), db.prune(TASK, offline=True)
    db.execute(UNDO_ALL)
    with no_harm():
        assert checksums(db, *RESTORED) == before
    assert outcome.status == "refused" and "Column remark" in outcome.detail


def test_undo_works_under_a_column_that_was_added_after_the_removal(db, graph, garbage):
    db.prune(TASK, offline=True)
    add(db, "ALTER TABLE state_groups ADD remark text")
    assert db.value(UNDO_ALL) == 3 and graph.existing(*garbage) == garbage


@pytest.mark.guard("rehearse_undo")
@pytest.mark.parametrize(
    "obstacle",
    [
        "ALTER TABLE state_groups_state ADD CHECK (room_id <> '!room:example.org') NOT VALID",
        """CREATE FUNCTION drop_it() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END';
           CREATE TRIGGER drop_it BEFORE INSERT ON state_groups_state FOR EACH ROW
           WHEN (NEW.room_id = '!room:example.org') EXECUTE FUNCTION drop_it()""",
    ],
)
def test_what_could_not_come_back_stays_and_other_rooms_go_on(db, graph, garbage, obstacle):
    other = Graph(db, "!other:example.org")
    others = other.chain(2)
    other.event(other.group(other.base))
    add(db, obstacle)
    outcome = db.prune(TASK, offline=True)
    assert other.existing(*others) == []
    db.execute(UNDO_ALL)
    with no_harm():
        assert graph.existing(*garbage) == garbage
    assert other.existing(*others) == others
    assert graph.room in outcome.detail and "could not be brought back" in outcome.detail


@pytest.mark.parametrize("left", ["rows", "other rows", "edge", "own row"])
@pytest.mark.parametrize("way", ["rescue", "undo"])
def test_a_group_that_is_half_there_comes_back_whole(db, graph, garbage, left, way):
    before, group = checksums(db, *RESTORED), garbage[0]
    db.execute("CREATE TEMP TABLE old_rows AS SELECT * FROM state_groups_state WHERE state_group = %s", [group])
    db.execute("CREATE TEMP TABLE old_group AS SELECT * FROM state_groups WHERE id = %s", [group])
    db.prune(TASK, offline=True)
    leftover = {
        "rows": "INSERT INTO state_groups_state TABLE old_rows",
        "other rows": f"INSERT INTO state_groups_state VALUES ({group}, '{graph.room}', 'm.room.name', '', '$other')",
        "edge": f"INSERT INTO state_group_edges VALUES ({group}, {graph.base})",
        "own row": "INSERT INTO state_groups TABLE old_group",
    }
    db.execute(leftover[left])
    if way == "rescue":
        graph.refer(garbage[-1])
        db.prune(TASK)
    else:
        db.execute(UNDO_ALL)
    assert checksums(db, *RESTORED) == before


def test_undo_is_in_the_history_and_the_log(db, graph, garbage):
    db.prune(TASK, offline=True)
    logged = len(db.cluster.log)
    with db.connect(OWNER) as owner:
        owner.execute(UNDO_ALL)
    assert "Restored 3 state groups" in db.value("SELECT detail FROM prune_history WHERE driver = 'prune_undo'")
    db.cluster.wait_for_log(rf"prune_undo\(\) by {OWNER}: Restored 3 state groups", logged)


@pytest.mark.guard("unknown_reference")
def test_a_reference_that_synapse_adds_within_the_newest_schema(db, graph, garbage):
    add(db, f"CREATE TABLE pinned (state_group bigint); INSERT INTO pinned VALUES ({garbage[0]})")
    outcome = db.prune(TASK, offline=True)
    with no_harm():
        assert graph.existing(garbage[0]) == garbage[:1]
    assert outcome.status == "refused" and "pinned.state_group" in outcome.detail


def test_the_outside_compressors_notes_are_no_reference_in_a_newer_schema(db, graph, garbage):
    add(db, "CREATE TABLE state_compressor_total_progress (lock char, lowest_uncompressed_group bigint)")
    db.execute("UPDATE schema_version SET version = version + 1")
    assert db.prune(TASK, offline=True).status == "done" and graph.existing(*garbage) == []


def test_an_odd_row_costs_only_its_room(db, graph, garbage):
    other = Graph(db, "!other:example.org")
    others = other.chain(2)
    other.event(other.group(other.base))
    move = "UPDATE state_groups_state SET room_id = %s WHERE state_group = %s"
    db.execute(move, ["!elsewhere:example.org", garbage[-1]])
    outcome = db.prune(TASK, offline=True)
    assert other.existing(*others) == [] and graph.existing(*garbage) == garbage
    assert f"State group {garbage[-1]} has a row" in outcome.detail and "REINDEX" not in outcome.detail
    db.execute(move, [graph.room, garbage[-1]])
    assert db.prune(TASK, offline=True).status == "done" and graph.existing(*garbage) == []


def test_a_group_comes_back_on_a_parent_that_has_only_its_rows(db, graph):
    parent, used = graph.chain(2)
    child = graph.group(parent)
    graph.refer(used)
    graph.event(graph.group(graph.base))
    db.execute("DELETE FROM state_groups WHERE id = %s", [parent])
    db.prune(TASK, offline=True)
    assert graph.existing(child) == [] and db.value(UNDO_ALL) == 1 and graph.existing(child) == [child]
