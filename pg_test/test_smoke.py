"""A little of everything, for each PostgreSQL version: every call as the database's owner, the worker, pg_upgrade."""

import os
import re
from contextlib import ExitStack

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER
from pg_test.support.installation import Installation
from pg_test.support.state import TASK, assert_clean, pass_grace
from pg_test.support.waiting import wait_until

SHAPE = [
    "CREATE PUBLICATION feed",
    "SELECT prune_publication_manage('feed') = 0",
    "SELECT prune_shape_add('feed', 'all rooms', 'rooms')",
]
CALLS = [
    *SHAPE,
    """SELECT added = 1 FROM prune_shapes_sync('feed', '[{"id": "other", "table": "public.rooms"}]')""",
    "SELECT prune_shape_remove('feed', 'other')",
    "SELECT prune_publication_unmanage('feed') = 0",
    "SELECT prune_now(dry_run => true)",
    "SELECT prune_plan()",
    "SELECT prune_explain()",
    "SELECT prune_report()",
    "SELECT prune_rooms()",
    "SELECT prune_state_digest(min(room_id)) FROM rooms",
    "SELECT prune_hold('reader', 'events', 5)",
    "SELECT prune_wait_for('events', 'master', 5)",
    "SELECT NOT prune_has_gap('events', 'master', 5)",
    "SELECT prune_release('reader')",
    "CALL prune_baseline()",
    "CALL prune_all(offline => true)",
    "SELECT prune_undo('-infinity')",
    "CALL prune_all(ARRAY['compress'], offline => true)",
    "CALL prune_all(ARRAY['state_groups', 'reclaim'], offline => true)",
    "SELECT bool_and(status = 'same') FROM prune_verify()",
    "SELECT count(*) > 0 FROM prune_growth, prune_metric_samples",
    "SELECT bool_and(severity <> 'error') FROM prune_check(thorough => true)",
    """SELECT prune_metrics() !~ 'part_up[^\n]* 0\n'""",
    "SELECT bool_and(status NOT IN ('failed', 'refused')) FROM prune_history",
]


def test_the_owner_can_use_every_call(fixture_db):
    db = fixture_db
    before = db.oracle()
    names = db.column(r"SELECT proname FROM pg_proc WHERE proname LIKE 'prune\_%'")
    assert set(names) - {"prune_worker_start"} == set(re.findall(r"(prune_\w+)\(", " ".join(CALLS)))
    db.close()
    with db.connect(OWNER) as owner:
        for call in CALLS:
            cursor = owner.execute(call)
            assert not cursor.description or cursor.fetchone()[0], call
    assert_clean(db, before)


def test_the_worker_prunes(new_cluster):
    cluster = new_cluster(preload=True, prune_interval="1s", prune_state_grace=0)
    db = cluster.create_database(templates.fixture(cluster), extension=False)
    before = db.oracle()
    db.execute("CREATE EXTENSION synapse_prune")
    ran = "SELECT bool_and(status = 'off' OR last_run IS NOT NULL) FROM prune_status"
    wait_until(lambda: db.value(ran) and db.oracle().clean, "every task to run, and the garbage to go", timeout=60)
    assert db.rows("SELECT * FROM prune_history WHERE status IN ('failed', 'refused')") == []
    assert_clean(db, before)


def test_pg_upgrade_keeps_promises_and_distrusts_marks(installation, new_cluster):
    with ExitStack() as stack:
        major = os.environ.get("UPGRADE_FROM")
        source = stack.enter_context(
            Cluster(stack.enter_context(Installation(major=int(major))) if major else installation)
        )
        old = source.create_database(templates.fixture(source))
        old.execute("SELECT prune_hold('reader', 'events', 5)")
        old.connect(OWNER).execute(";".join(SHAPE))
        old.prune(TASK)
        pass_grace(old)
        before = old.oracle()
        source.drop_templates()
        source.stop()
        source.configure(shared_preload_libraries="synapse_prune")

        target = new_cluster(preload=True, prune_interval="1s", prune_tasks="-compress")  # so that no row changes
        target.drop_templates()
        target.admin.execute(f"DROP ROLE {OWNER}")
        target.stop()
        if target.major >= 18 > source.major:  # whose initdb turns checksums on
            target.run("pg_checksums", "--disable", "--no-sync", target.data)
        programs = ["-b", source.installation.bindir, "-B", installation.bindir]
        target.run("pg_upgrade", *programs, "-d", source.data, "-D", target.data, *["--no-sync"] * (target.major >= 15))

    target.start()
    new = target.database(old.name)
    marked = "SELECT count(*) FROM synapse_prune.ledger WHERE marked_at > now() - interval '1 hour'"
    wait_until(lambda: new.value(marked) or new.oracle() != before, "the worker to mark afresh")
    assert new.oracle() == before and new.column("SELECT name FROM prune_holds") == ["reader"]
    assert new.rows("SELECT publication, table_name, state FROM prune_shapes") == [("feed", "public.rooms", "live")]
    target.reload(prune_state_grace=0)
    wait_until(lambda: new.oracle().clean, "the garbage to go")
    assert_clean(new, before)
