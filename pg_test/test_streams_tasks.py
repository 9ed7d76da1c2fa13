"""The stream tasks other than cache_invalidation, and what holds them back."""

from datetime import timedelta

import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm
from pg_test.support.state import index_left_behind

DELTAS = "current_state_deltas"
DEFAULT_TASKS = [
    "positions",
    "cache_invalidation",
    "ex_outlier",
    "un_partial_stated_events",
    "deleted_pushers",
    "push_rules",
]
ALL_TASKS = [
    *DEFAULT_TASKS,
    DELTAS,
    "superseded_presence",
    "superseded_device_lists",
    "device_federation_inbox",
    "received_transactions",
]
DELTA_CONSUMERS = {
    "stats_incremental_position": "room statistics",
    "user_directory_stream_pos": "user directory",
    "room_forgetter_stream_pos": "room forgetter",
    "delayed_events_stream_pos": "delayed events",
}
NOW_MS = "(extract(epoch FROM now()) * 1000)::bigint"


def age_samples(db, days=8):
    db.execute("UPDATE synapse_prune.stream_samples SET observed_at = observed_at - %s", [timedelta(days)])


def add_events(db, orderings, days):
    db.execute(
        f"""INSERT INTO rooms (room_id) VALUES ('!r') ON CONFLICT DO NOTHING;
            INSERT INTO events (event_id, stream_ordering, topological_ordering, type, room_id, processed, outlier,
                                received_ts)
            SELECT '$' || n, n, 1, 'm', '!r', true, false, {NOW_MS} - {days} * 86400000::bigint
            FROM unnest(ARRAY{list(orderings)}) n"""
    )


def add_deleted_pushers(db, first, last):
    db.execute("INSERT INTO deleted_pushers SELECT generate_series(%s::int, %s), 'a', 'k', '@u'", [first, last])
    db.execute("SELECT setval('pushers_sequence', %s)", [last])


def deleted_pushers(db):
    return db.column("SELECT stream_id FROM deleted_pushers ORDER BY 1")


def lowest_delta(db):
    return db.value("SELECT min(stream_id) FROM current_state_delta_stream")


def sliding_sync(key, token, last_used="NULL", last_position=NOW_MS):
    """A connection that has sent one room only up to this token."""
    return f"""
        INSERT INTO sliding_sync_connections OVERRIDING SYSTEM VALUE VALUES ({key}, '@u', 'd', {key}, 1, {last_used});
        INSERT INTO sliding_sync_connection_positions OVERRIDING SYSTEM VALUE VALUES ({key}, {key}, {last_position});
        INSERT INTO sliding_sync_connection_streams VALUES ({key}, 'rooms', '!a', 'previously', '{token}'),
            ({key}, 'rooms', '!b', 'live', NULL), ({key}, 'receipts', '!a', 'previously', '3')"""


@pytest.fixture
def old_db(fixture_db):
    """What Synapse wrote, a month later."""
    fixture_db.execute(f"UPDATE events SET received_ts = {NOW_MS} - 30 * 86400000::bigint")
    add_events(fixture_db, [fixture_db.value("SELECT nextval('events_stream_seq')")], days=29)
    return fixture_db


def test_a_table_with_no_times_waits_for_its_first_sample(db):
    add_deleted_pushers(db, 2, 10)
    foreseen = db.prune("deleted_pushers", dry_run=True)
    assert (foreseen.status, foreseen.rows_removed) == ("waiting", 8)
    outcome = db.prune("deleted_pushers", offline=True)
    assert (outcome.status, outcome.rows_removed) == ("waiting", 0)
    until = db.row("SELECT waits_until - now() AS wait FROM prune_status WHERE task ~ 'pushers'")
    assert timedelta(days=6, hours=23) < until.wait <= timedelta(days=7)
    assert "is kept for 7d" in outcome.detail

    age_samples(db)
    add_deleted_pushers(db, 11, 15)
    outcome = db.prune("deleted_pushers")
    assert (outcome.status, deleted_pushers(db)) == ("done", [11, 12, 13, 14, 15])


@pytest.mark.guard("sequence_backward")
@pytest.mark.parametrize("sampled_between", [True, False])
def test_a_sequence_that_goes_backward_voids_its_samples(db, sampled_between):
    add_deleted_pushers(db, 2, 100)
    db.prune("positions")
    age_samples(db)
    assert db.prune("deleted_pushers").rows_removed == 98
    db.execute("TRUNCATE deleted_pushers")
    add_deleted_pushers(db, 2, 20)
    if sampled_between:
        db.prune("positions")
        add_deleted_pushers(db, 21, 200)
    young = db.value("SELECT count(*) FROM deleted_pushers")
    db.prune("deleted_pushers")
    with no_harm():
        assert db.value("SELECT count(*) FROM deleted_pushers") == young
    db.execute("SELECT prune_hold('reader', 'pushers', 20)")


def test_a_newest_row_that_is_superseded_stays_if_the_retention_has_grown_since(db):
    add_deleted_pushers(db, 2, 20_000)  # too large to be walked from the bottom each time
    db.prune("positions")
    age_samples(db)
    db.prune_until_settled("deleted_pushers")
    assert deleted_pushers(db) == [20_000]
    db.set(stream_retention="30d")
    add_deleted_pushers(db, 20_001, 20_001)
    db.prune_until_settled("deleted_pushers")
    assert deleted_pushers(db) == [20_000, 20_001]


def test_ex_outlier_walks_both_of_its_streams_outward(db):
    add_events(db, [10, -10], days=9)
    add_events(db, [20, -20], days=1)
    db.execute(
        """INSERT INTO ex_outlier_stream SELECT sign * n, '$e', 1, CASE n WHEN 3 THEN 'retired' END
           FROM unnest(ARRAY[2, 3, 9, 11, 19]) n, unnest(ARRAY[1, -1]) sign;
           SELECT setval('events_stream_seq', 20), setval('events_backfill_stream_seq', 20);
           SELECT prune_hold('reader', 'backfill', -5)"""
    )
    left = "SELECT event_stream_ordering FROM ex_outlier_stream ORDER BY 1"
    assert db.prune("ex_outlier").status == "waiting"
    assert db.column(left) == [-19, -11, -9, -3, 3, 11, 19]
    db.execute("SELECT prune_release('reader')")
    assert db.prune("ex_outlier").status == "done"
    assert db.column(left) == [-19, -11, -3, 3, 11, 19]
    assert db.value("SELECT pruned_up_to FROM prune_streams WHERE stream = 'backfill'") == -9


@pytest.mark.parametrize(
    ("sign", "sqlstate", "stream", "others_left"),
    [(1, "P0001", "events", 1), (-1, "P0001", "backfill", 1), (1, "XX002", None, 8)],
    ids=["first_stream", "second_stream", "corrupt_index"],
)
def test_a_bad_stream_costs_only_itself_unless_an_index_is_corrupt(db, sign, sqlstate, stream, others_left):
    db.set(stream_retention=0)
    db.execute(
        f"""INSERT INTO ex_outlier_stream SELECT sign * n, '$e', 1
            FROM generate_series(2, 9) n, unnest(ARRAY[1, -1]) sign;
            SELECT setval('events_stream_seq', 9), setval('events_backfill_stream_seq', 9);
            CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE SQLSTATE '{sqlstate}'; END$$;
            CREATE TRIGGER odd BEFORE DELETE ON ex_outlier_stream FOR EACH ROW
            WHEN (OLD.event_stream_ordering = {sign * 5}) EXECUTE FUNCTION refuse()"""
    )
    outcome = db.prune("ex_outlier")
    left = dict(db.rows("SELECT sign(event_stream_ordering)::int, count(*) FROM ex_outlier_stream GROUP BY 1"))
    assert (outcome.status, outcome.rows_removed) == ("failed", 8 - others_left)
    assert left == {sign: 8, -sign: others_left}
    assert f"Set stream {stream} aside" in outcome.detail or stream is None


def test_a_sequence_that_cannot_be_read_is_named_and_the_others_are_sampled(fixture_db):
    fixture_db.execute("ALTER SEQUENCE events_stream_seq OWNER TO postgres")
    outcome = fixture_db.prune("positions")
    assert outcome.status == "failed" and "Set stream events aside" in outcome.detail
    sampled = fixture_db.column("SELECT stream FROM synapse_prune.stream_samples")
    assert "receipts" in sampled and "events" not in sampled


def test_un_partial_stated_events_go_and_their_events_stay(db):
    add_events(db, range(2, 7), days=0)
    db.execute(
        """INSERT INTO un_partial_stated_event_stream
           SELECT nextval('un_partial_stated_event_stream_sequence'), 'master', event_id, false FROM events"""
    )
    db.set(stream_retention=0)
    assert db.prune("un_partial_stated_events").rows_removed == 4
    assert db.value("SELECT count(*) FROM events") == 5


@pytest.mark.guard("stream_index")
def test_a_damaged_index_does_not_cost_the_newest_row(db):
    """Two rows share an old id, and the entry of one is left pointing at the place where the newest row lands."""
    add_deleted_pushers(db, 2, 100)
    add_deleted_pushers(db, 100, 101)
    with index_left_behind(db, "deleted_pushers", "stream_id"):
        db.execute(
            "DELETE FROM deleted_pushers WHERE ctid = (SELECT max(ctid) FROM deleted_pushers WHERE stream_id = 100)"
        )
        db.execute("VACUUM (INDEX_CLEANUP ON) deleted_pushers")
        add_deleted_pushers(db, 200, 200)
    db.prune("positions")
    age_samples(db)
    outcome = db.prune("deleted_pushers")
    with no_harm():
        assert 200 in db.column("SELECT stream_id + 0 FROM deleted_pushers")
    assert outcome.status == "failed" and "REINDEX" in outcome.detail


@pytest.mark.guard("superseded_only")
def test_push_rules_keeps_each_users_newest_row(old_db):
    db, newest = old_db, "SELECT user_id, max(stream_id) FROM push_rules_stream GROUP BY 1 ORDER BY 1"
    before = db.rows(newest)
    assert db.prune("push_rules").rows_removed > 100
    with no_harm():
        assert db.rows(newest) == before
    assert db.rows("SELECT user_id, stream_id FROM push_rules_stream ORDER BY 1") == before


def test_a_push_rule_from_a_lagging_writer_is_not_taken_for_old(old_db):
    old_db.prune("positions")
    old_db.execute(
        """INSERT INTO push_rules_stream SELECT nextval('push_rules_stream_sequence'), 5, '@late', 'r', 'ADD'
           FROM generate_series(1, 3)"""
    )
    old_db.prune("push_rules")
    assert old_db.value("SELECT count(*) FROM push_rules_stream WHERE user_id = '@late'") == 3


@pytest.mark.parametrize(
    ("task", "table", "keys"),
    [
        ("superseded_presence", "presence_stream", "user_id"),
        ("superseded_device_lists", "device_lists_stream", "user_id, device_id"),
    ],
)
def test_a_live_table_loses_only_superseded_rows(fixture_db, task, table, keys):
    db, everything = fixture_db, f"SELECT * FROM {table} ORDER BY stream_id"
    db.set(stream_retention=0)
    live = db.rows(everything)
    db.execute(f"INSERT INTO {table} (stream_id, {keys}) SELECT 1, {keys} FROM {table}")
    assert db.prune(task).rows_removed == len(live)
    assert db.rows(everything) == live


@pytest.mark.guard("stream_consumers")
def test_a_stuck_consumer_holds_the_deltas_back_and_is_named(old_db):
    db = old_db
    ids = db.column("SELECT DISTINCT stream_id FROM current_state_delta_stream ORDER BY 1")
    for place, (table, name) in zip(ids[10::10], DELTA_CONSUMERS.items(), strict=False):
        db.execute(f"UPDATE {table} SET stream_id = %s", [place])
        outcome = db.prune(DELTAS)
        with no_harm():
            assert lowest_delta(db) <= place
        assert (outcome.status, lowest_delta(db)) == ("waiting", place)
        assert name in outcome.detail
        shown = db.row("SELECT position + behind, limits_task FROM prune_consumers WHERE consumer = %s", [name])
        assert shown == (db.value("SELECT last_value FROM events_stream_seq"), DELTAS)
        db.execute(f"UPDATE {table} SET stream_id = %s", [ids[-1] + 1])
    assert (db.prune(DELTAS).status, lowest_delta(db)) == ("done", ids[-1])


@pytest.mark.parametrize(
    ("change", "name", "may_go_below"),
    [
        ("UPDATE user_directory_stream_pos SET stream_id = NULL", "user directory", 0),
        ("DELETE FROM stats_incremental_position", "room statistics", 0),
        (
            """CREATE TABLE _temp_populate_user_directory_position AS SELECT 300::bigint AS position;
               ALTER TABLE _temp_populate_user_directory_position OWNER TO synapse""",
            "rebuild",
            300,
        ),
        *(
            (
                sliding_sync(1, token),
                "sliding sync",
                bound,
            )
            for token, bound in [("s300", 300), ("m300~1.900~2.800", 300), ("t5-900", 0)]
        ),
    ],
    ids=["not_begun", "no_row", "rebuild", "token", "sharded_token", "strange_token"],
)
def test_other_readers_of_the_deltas(old_db, change, name, may_go_below):
    old_db.execute(change)
    expected = old_db.value(
        "SELECT min(stream_id) FROM current_state_delta_stream WHERE stream_id >= %s", [may_go_below]
    )
    assert name in old_db.prune(DELTAS).detail
    assert lowest_delta(old_db) == expected


def test_only_a_sliding_sync_connection_in_use_holds_the_deltas_back(old_db):
    db, ago = old_db, lambda days: f"{NOW_MS} - {days} * 86400000::bigint"
    ids = db.column("SELECT DISTINCT stream_id FROM current_state_delta_stream ORDER BY 1")
    db.execute(sliding_sync(1, f"s{ids[10]}", "NULL", ago(12)))
    db.execute(sliding_sync(2, f"s{ids[20]}", ago(7), ago(20)))
    db.execute(sliding_sync(3, f"s{ids[30]}", "NULL", ago(7)))
    db.set(stream_retention="14d")
    assert (db.prune(DELTAS).status, lowest_delta(db)) == ("waiting", ids[10])
    db.set(stream_retention=None)
    assert (db.prune(DELTAS).status, lowest_delta(db)) == ("waiting", ids[20])
    db.execute("ALTER TABLE sliding_sync_connections DROP last_used_ts")  # as before schema 93
    assert (db.prune(DELTAS).status, lowest_delta(db)) == ("waiting", ids[30])
    db.execute(f"UPDATE sliding_sync_connection_positions SET created_ts = {ago(9)}")
    assert "sliding sync" not in db.prune(DELTAS).detail
    assert lowest_delta(db) == ids[-1]


def test_the_deltas_are_opt_in_and_stay_for_eight_days(fixture_db):
    db = fixture_db
    db.set(stream_retention=0)
    db.execute(f"UPDATE events SET received_ts = {NOW_MS} - 7.5 * 86400000")
    assert db.value("SELECT status FROM prune_status WHERE task = %s", [DELTAS]) == "off"
    assert db.prune(DELTAS).rows_removed == 0


@pytest.mark.guard("least_retention")
@pytest.mark.parametrize(
    ("table", "columns", "days"),
    [
        ("device_federation_inbox", "origin, message_id, received_ts", 7),
        ("received_transactions", "origin, transaction_id, ts", 1),
    ],
)
def test_what_other_servers_sent_is_kept_as_long_as_synapse_keeps_it(db, table, columns, days):
    db.set(stream_retention=0)
    db.execute(
        f"""DROP INDEX device_federation_inbox_received_ts_index;
            INSERT INTO {table} ({columns}) SELECT n % 2, n, {NOW_MS} - ({days} - 0.1 + n % 2 * 0.2) * 86400000
            FROM generate_series(1, 40000) n"""
    )
    dry, outcome = db.prune(table, dry_run=True), db.prune_until_settled(table, budget="0")
    with no_harm():
        assert db.value(f"SELECT count(*) FROM {table} WHERE origin = '0'") == 20_000
    assert (dry.rows_removed, outcome.status, outcome.rows_removed) == (20_000, "done", 20_000)
    assert db.rows(f"SELECT origin, count(*) FROM {table} GROUP BY 1") == [("0", 20_000)]


def run_all(db):
    return {row.task: row for row in db.rows("SELECT * FROM prune_now(%s, budget => '1min')", [ALL_TASKS])}


@pytest.mark.parametrize("version", ["1.123.0", "1.126.0"])
def test_an_older_synapse_is_pruned_and_what_it_lacks_is_named(cluster, new_db, version):
    db = new_db(templates.workload(cluster, version, groups=0, cache_rows=1000))
    outcomes = run_all(db)
    assert {row.status for row in outcomes.values()} == {"done"}
    assert outcomes["cache_invalidation"].rows_removed > 500
    assert "sticky_events" in outcomes["positions"].detail
    assert db.value("SELECT policy FROM prune_stream_tables WHERE table_name = 'sticky_events'") == "absent"
    assert "room statistics" in db.column("SELECT consumer FROM prune_consumers")


def test_a_missing_table_or_column_is_passed_over_and_a_missing_index_refused(db):
    db.execute(
        """DROP TABLE deleted_pushers; ALTER TABLE ex_outlier_stream DROP instance_name;
           DROP INDEX push_rules_stream_user_stream_id"""
    )
    outcomes = run_all(db)
    assert "Passed over deleted_pushers" in outcomes["deleted_pushers"].detail
    assert "Passed over ex_outlier_stream" in outcomes["ex_outlier"].detail
    assert outcomes["push_rules"].status == "refused"


def test_the_tables_may_be_in_another_schema(cluster, new_db):
    db = new_db(templates.fixture(cluster), extension=False)
    db.execute('ALTER SCHEMA public RENAME TO "My $id Synapse"; CREATE SCHEMA public; CREATE EXTENSION synapse_prune')
    db.set(stream_retention=0)
    outcomes = run_all(db)
    assert {row.status for row in outcomes.values()} == {"done"}
    assert all(outcomes[task].rows_removed for task in ("cache_invalidation", "deleted_pushers", "push_rules"))


def test_every_stream_table_has_a_verdict_and_only_the_pruned_ones_change(old_db):
    db = old_db
    verdicts = {row.table_name: row for row in db.rows("SELECT * FROM prune_stream_tables")}
    assert all(row.bytes and row.reason for row in verdicts.values())
    with_writers = db.column(
        """SELECT table_name FROM information_schema.columns WHERE table_schema = 'public'
           AND column_name IN ('instance_name', 'stream_id') GROUP BY 1 HAVING count(*) = 2"""
    )
    assert {name for name in with_writers if "position" not in name} <= set(verdicts)

    def counts():
        return {name: db.value(f"SELECT count(*) FROM {name}") for name in verdicts}

    before = counts()
    db.set(stream_retention=0)
    removed = {task: row.rows_removed for task, row in run_all(db).items()}
    assert counts() == {name: count - removed.get(verdicts[name].task, 0) for name, count in before.items()}
