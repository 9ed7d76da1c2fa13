"""What the task reclaim gives back, and what it leaves alone."""

import psycopg
import pytest

from pg_test.support import bloat, templates
from pg_test.support.bloat import STATE, STATE_INDEX, checksum, last_run, reclaim, size
from pg_test.support.database import OWNER
from pg_test.support.harm import no_harm
from pg_test.support.state import index_left_behind
from pg_test.support.waiting import wait_until

CACHE = "cache_invalidation_stream_by_instance"
REASON = "SELECT reason FROM prune_status WHERE task = 'reclaim'"
FILES = """SELECT relname, relfilenode, pg_relation_size(oid) FROM pg_class
           WHERE relnamespace = 'public'::regnamespace ORDER BY 1"""


@pytest.fixture
def db(cluster, new_db):
    return new_db(bloat.bloated(cluster))


def assert_as_small_as_a_rewrite(db, table):
    ours = db.value("SELECT pg_total_relation_size(%s)", [table])
    db.execute(f"VACUUM FULL {table}")
    assert ours <= 1.2 * db.value("SELECT pg_total_relation_size(%s)", [table])


def test_the_owner_shrinks_table_and_index_and_a_second_run_does_nothing(db):
    rows, filenode = checksum(db), db.value("SELECT pg_relation_filenode(%s)", [STATE])
    db.connect(OWNER).execute("CALL prune_all('{reclaim}')")
    status, detail = last_run(db)
    assert (status, detail[:4]) == ("done", "Gave")
    assert (checksum(db), db.value("SELECT pg_relation_filenode(%s)", [STATE])) == (rows, filenode)
    db.execute("CREATE EXTENSION amcheck")
    db.execute("SELECT bt_index_parent_check(%s, heapallindexed => true)", [STATE_INDEX])

    files, versions = db.rows(FILES), db.value(f"SELECT sum(xmin::text::bigint) FROM {STATE}")
    assert reclaim(db) == ("done", "No table or index would shrink by enough to be worth it.")
    assert (db.rows(FILES), db.value(f"SELECT sum(xmin::text::bigint) FROM {STATE}")) == (files, versions)
    assert_as_small_as_a_rewrite(db, STATE)


def test_one_call_removes_rows_and_gives_their_space_back(workload_db):
    db = workload_db(groups=2000, cache_rows=100_000)
    db.set(state_grace=0)
    digest, before = db.oracle().digest, size(db, CACHE)
    db.execute("CALL prune_all()")
    assert last_run(db)[0] == "done"
    assert size(db, CACHE) < before / 20
    assert db.oracle().digest == digest


def test_an_index_that_is_nearly_all_dead_is_rebuilt_instead_of_vacuumed(new_cluster):
    cluster, wal = new_cluster(autovacuum=False), []  # so that nothing else writes WAL
    for budget in ["NULL", "'1h'"]:
        db = cluster.create_database(templates.schema(cluster))
        bloat.add_state(db, 100_000)
        db.execute(f"DELETE FROM {STATE} WHERE state_group < 9800")
        db.execute("CHECKPOINT")
        rows, start = checksum(db), db.value("SELECT pg_current_wal_insert_lsn()::text")
        db.execute(f"CALL prune_all('{{reclaim}}', budget => {budget})")
        wal.append(db.value("SELECT pg_current_wal_insert_lsn() - %s::pg_lsn", [start]))
        assert last_run(db)[0] == "done" and checksum(db) == rows and size(db, STATE_INDEX) < 1 << 20
    assert wal[0] < wal[1] / 2


def test_a_failed_early_rebuild_does_not_keep_the_table_large(db):
    db.execute(f"""CREATE FUNCTION picky(text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$ BEGIN
                       ASSERT current_setting('max_parallel_maintenance_workers') <> '0'; -- as in our REINDEX
                       RETURN $1;
                   END $$;
                   CREATE INDEX picky ON {STATE} (picky(event_id));
                   DELETE FROM {STATE} WHERE state_group % 12 <> 0""")
    db.set(reclaim_min_size="64kB")
    before = size(db)
    status, detail = reclaim(db)
    assert status == "failed" and "picky" in detail and size(db) < before / 4 and bloat.invalid_indexes(db) == []


def test_one_row_in_each_page_is_moved_too(db):
    db.execute(f"DELETE FROM {STATE} WHERE ctid NOT IN (SELECT min(ctid) FROM {STATE} GROUP BY (ctid::text::point)[0])")
    rows, before = checksum(db), size(db)
    assert reclaim(db)[0] == "done"
    assert checksum(db) == rows
    assert size(db) < before / 30


def test_the_thresholds_are_settings(db):
    files = db.rows(FILES)
    for settings in ({"reclaim_min_percent": 90}, {"reclaim_min_percent": 10, "reclaim_min_size": "50MB"}):
        db.set(**settings)
        assert reclaim(db)[0] == "done"
        assert db.rows(FILES) == files


@pytest.mark.parametrize("dry_run", [False, True])
def test_prune_now_says_what_it_cannot_do(db, dry_run):
    files, before = db.rows(FILES), db.value("SELECT pg_total_relation_size(%s)", [STATE])
    outcome = db.prune("reclaim", dry_run=dry_run)
    assert (outcome.status, outcome.rows_removed, db.rows(FILES)) == ("done", 0, files)
    assert "prune_now() cannot" in outcome.detail
    promised = db.value("SELECT pg_size_bytes(substring(%s FROM 'about (.*B) back'))", [outcome.detail])
    reclaim(db)
    assert promised == pytest.approx(before - db.value("SELECT pg_total_relation_size(%s)", [STATE]), rel=0.15)


def test_events_shrink_without_waking_their_foreign_keys(db):
    db.execute("""
        INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
        SELECT '$' || n, '!room', 'm.room.message', true, false, n, n FROM generate_series(1, 4000) n;
        DELETE FROM events WHERE stream_ordering <= 3600;
        INSERT INTO un_partial_stated_event_stream SELECT stream_ordering, 'master', event_id, false FROM events""")
    tables = ["events", "un_partial_stated_event_stream"]  # the second has ON DELETE CASCADE
    rows, before = [checksum(db, table) for table in tables], size(db, "events")
    db.set(reclaim_min_size="100kB", reclaim_tables="")
    reclaim(db)
    assert size(db, "events") == before
    db.set(reclaim_tables="events, evnets")
    status, detail = reclaim(db)
    assert (status, [checksum(db, table) for table in tables]) == ("done", rows)
    assert size(db, "events") < before / 5
    assert "does not have: evnets" in detail


def test_marks_keep_their_sequence_numbers(db):
    marks = "state_groups_pending_deletion"
    db.execute(f"INSERT INTO {marks} (state_group, insertion_ts) SELECT n, n FROM generate_series(1, 50000) n")
    db.execute(f"DELETE FROM {marks} WHERE state_group <= 45000")
    rows, before = checksum(db, marks), size(db, marks)
    assert reclaim(db)[0] == "done"
    assert checksum(db, marks) == rows
    assert size(db, marks) < before / 5


SPOIL = f"""CREATE FUNCTION spoil() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.event_id = 0; RETURN NEW; END';
            CREATE TRIGGER spoil BEFORE UPDATE ON {STATE} FOR EACH ROW EXECUTE FUNCTION spoil()"""


@pytest.mark.guard("moves_fire_no_trigger")
def test_moves_fire_no_trigger(db):
    db.execute(SPOIL)
    rows, before, owner = checksum(db), size(db), db.connect(OWNER)
    owner.execute("CALL prune_all('{reclaim}')")
    with no_harm():
        assert checksum(db) == rows
    assert size(db) < before / 2
    assert owner.execute("SHOW session_replication_role").fetchall() == [("origin",)]


@pytest.mark.parametrize(
    "change",
    [
        f"CREATE RULE never AS ON UPDATE TO {STATE} DO INSTEAD NOTHING",
        f"ALTER TABLE {STATE} ADD CHECK (state_group >= 0) NOT VALID",
        f"ALTER TABLE {STATE} ADD FOREIGN KEY (state_group) REFERENCES state_groups NOT VALID",
        f"ALTER TABLE {STATE} ADD UNIQUE (state_key) DEFERRABLE INITIALLY DEFERRED",
    ],
)
def test_rules_and_constraints_do_not_stop_moves(db, change):
    db.execute(change)
    rows, before = checksum(db), size(db)
    assert (reclaim(db)[0], checksum(db)) == ("done", rows)
    assert size(db) < before / 2


def test_a_table_with_synapses_deferred_key_shrinks(db):
    heads = "event_forward_extremities"
    db.execute(f"""
        INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
        SELECT '$' || md5(n::text), '!room', 'm.room.message', true, false, n, n FROM generate_series(1, 4000) n;
        INSERT INTO {heads} SELECT event_id, room_id FROM events ORDER BY stream_ordering""")
    db.execute(f"DELETE FROM {heads} WHERE event_id IN (SELECT event_id FROM events WHERE stream_ordering < 3800)")
    db.set(reclaim_min_size="100kB")
    rows, before = checksum(db, heads), size(db, heads)
    assert (reclaim(db)[0], checksum(db, heads)) == ("done", rows)
    assert size(db, heads) < before / 5


def bloat_the_cache_table(db):
    db.execute(f"INSERT INTO {CACHE} SELECT n, 'master', 'f', ARRAY[md5(n::text)], 1 FROM generate_series(2, 20000) n")
    db.execute(f"DELETE FROM {CACHE} WHERE stream_id < 19000")
    return size(db, CACHE)


@pytest.mark.parametrize("fails_in", ["move", "reindex"])
def test_a_duplicate_costs_only_its_table_and_the_remedy_works(db, fails_in):
    db.execute(f"UPDATE pg_index SET indisunique = true WHERE indexrelid = '{STATE_INDEX}'::regclass")
    with index_left_behind(db, STATE, "state_group"):
        db.execute(f"INSERT INTO {STATE} SELECT * FROM {STATE} WHERE state_group = 6000")
    db.execute(f"ALTER TABLE {STATE} SET (vacuum_truncate = {fails_in == 'move'})")
    rows, cache = checksum(db), bloat_the_cache_table(db)
    with pytest.raises(psycopg.errors.UniqueViolation):
        db.execute("CALL prune_all('{reclaim}')")
    status, detail = last_run(db)
    assert (status, db.value(REASON), checksum(db)) == ("failed", "duplicate_rows", rows)
    for words in ["SQLSTATE 23505", "=(6000, m.room.member, @60000)", f"REINDEX TABLE CONCURRENTLY public.{STATE}"]:
        assert words in detail
    assert size(db, CACHE) < cache / 5 and bloat.invalid_indexes(db) == []

    db.execute("SET enable_indexscan = off; SET enable_bitmapscan = off")
    db.execute(f"DELETE FROM {STATE} WHERE ctid = (SELECT max(ctid) FROM {STATE} WHERE state_group = 6000)")
    db.execute(f"REINDEX TABLE CONCURRENTLY public.{STATE}")
    assert reclaim(db)[0] == "done"


def test_a_row_that_breaks_a_not_valid_check_costs_only_its_table(db):
    db.execute(f"ALTER TABLE {STATE} ADD CONSTRAINT late CHECK (state_group < 0) NOT VALID")
    rows, cache = checksum(db), bloat_the_cache_table(db)
    status, detail = reclaim(db)
    assert (status, db.value(REASON), checksum(db)) == ("done", "row_breaks_constraint", rows)
    assert 'constraint "late"' in detail and size(db, CACHE) < cache / 5


def test_a_locked_table_costs_only_itself(db):
    cache, locker = bloat_the_cache_table(db), db.connect()
    locker.execute(f"BEGIN; LOCK {STATE} IN EXCLUSIVE MODE")
    status, detail = reclaim(db)
    assert status == "waiting" and STATE in detail
    assert size(db, CACHE) < cache / 5


def test_a_vacuum_whose_library_is_another_does_not_start(db):
    before = size(db)
    db.set(test_without="same_library")
    assert (reclaim(db)[0], db.value(REASON), size(db)) == ("refused", "library_replaced", before)


@pytest.mark.guard("move_obstacles")
def test_a_trigger_that_always_fires_stops_moves_but_not_the_rest(db):
    db.execute(f"{SPOIL}; ALTER TABLE {STATE} ENABLE ALWAYS TRIGGER spoil")
    db.execute(f"DELETE FROM {STATE} WHERE state_group > 4000")
    rows, table, index = checksum(db), size(db), size(db, STATE_INDEX)
    status, detail = reclaim(db)
    with no_harm():
        assert checksum(db) == rows
    assert status == "done" and "trigger spoil would fire" in detail
    assert size(db) < 0.7 * table and size(db, STATE_INDEX) < index / 3
    assert reclaim(db)[1].startswith("About")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (f"CREATE PUBLICATION feed FOR TABLE {STATE}", "publication feed"),
        (f"{SPOIL}; ALTER TABLE {STATE} ENABLE REPLICA TRIGGER spoil", "trigger spoil"),
        (f"{SPOIL}; ALTER TABLE {STATE} ADD CONSTRAINT own CHECK (random() < 2)", "constraint own"),
        (f"ALTER TABLE {STATE} SET (vacuum_truncate = off)", "vacuum_truncate is off"),
        (f"ALTER TABLE {STATE} ENABLE ROW LEVEL SECURITY", "Row-level security"),
    ],
)
def test_rows_stay_where_moving_is_unsafe_or_useless(db, change, named):
    db.execute(change)
    places = db.column(f"SELECT ctid::text FROM {STATE}")
    status, detail = reclaim(db)
    assert (status, db.column(f"SELECT ctid::text FROM {STATE}")) == ("done", places)
    assert named in detail


def test_the_owners_code_never_runs_as_a_superuser(db):
    db.connect(OWNER).execute(f"""
        CREATE FUNCTION checked(n bigint) RETURNS bigint IMMUTABLE LANGUAGE plpgsql AS
          $$ BEGIN IF current_user <> '{OWNER}' THEN RAISE 'run as %', current_user; END IF; RETURN n; END $$;
        CREATE INDEX "odd "" name" ON {STATE} (checked(state_group), event_id)""")
    db.execute(f"DELETE FROM {STATE} WHERE state_group < 4000")
    before = size(db, '"odd "" name"')
    db.set(reclaim_min_size="100kB")
    assert reclaim(db)[0] == "done"
    assert size(db, '"odd "" name"') < before / 2


def test_without_a_worker_slot_it_says_so(new_cluster):
    cluster = new_cluster(max_worker_processes=0)
    status, detail = reclaim(cluster.create_database(bloat.bloated(cluster)))
    assert status == "waiting" and "max_worker_processes" in detail


def test_the_worker_reclaims_within_work_hours_and_then_rests(new_cluster):
    cluster = new_cluster(preload=True, autovacuum=False, prune_enabled=False, prune_tasks="reclaim")
    db = cluster.create_database(templates.schema(cluster))
    bloat.add_state(db, 60_000)
    db.execute(f"ANALYZE {STATE}")
    db.execute(f"DELETE FROM {STATE} WHERE state_group < 4000")
    db.close()
    before, hour = size(db), db.value("SELECT extract(hour FROM now())::int")
    closed = f"{(hour + 2) % 24:02}:00-{(hour + 3) % 24:02}:00"
    cluster.reload(prune_enabled=True, prune_interval="1s", prune_work_hours=closed)
    wait_until(lambda: "work_hours" in last_run(db)[1])
    assert size(db) == before

    cluster.reload(prune_work_hours="")
    cluster.wait_for_log("reclaim: Gave")
    assert size(db) < before / 2

    def cost():
        """Transaction ids used, and pages of the table and its index read, after two more rounds."""
        for _ in range(2):
            query = "SELECT next_run FROM prune_status WHERE task = 'reclaim'"
            seen = wait_until(lambda query=query: db.value(query))
            wait_until(lambda query=query, seen=seen: (db.value(query) or seen) > seen)
        return db.row(
            """SELECT pg_snapshot_xmax(pg_current_snapshot())::text,
                      heap_blks_read + heap_blks_hit + idx_blks_read + idx_blks_hit AS pages
               FROM pg_statio_user_tables WHERE relname = %s""",
            [STATE],
        )

    wait_until(lambda: last_run(db)[1].startswith("No table"))
    first, second = cost(), cost()
    assert first[0] == second[0]
    assert second.pages - first.pages < 20


@pytest.mark.parametrize(("duty_cycle", "is_slow"), [(99, True), (100, False)])
def test_beside_other_writers_the_worker_vacuums_slowly_unless_it_may_take_all_the_time(
    new_cluster, duty_cycle, is_slow
):
    # With this limit, a vacuum at the usual pace would rest fewer than ten times.
    cluster = new_cluster(preload=True, prune_enabled=False, prune_tasks="reclaim", vacuum_cost_limit=10_000)
    db = cluster.create_database(bloat.bloated(cluster))
    before, rests = size(db), []
    db.execute("CHECKPOINT")  # a page costs most when it is first changed
    cluster.reload(prune_enabled=True, prune_duty_cycle=duty_cycle)

    def write_and_look():
        db.execute("SELECT pg_current_xact_id()")
        rests.extend(db.column("SELECT pid FROM pg_stat_activity WHERE wait_event = 'VacuumDelay' AND query ~ '^VAC'"))
        return len(rests) >= 10 or size(db) < before

    wait_until(write_and_look, "ten rests, or the file to shrink", timeout=90)
    assert (len(rests) >= 10) == is_slow
