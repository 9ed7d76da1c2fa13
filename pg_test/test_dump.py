"""Moving and leaving, as the manual describes them: pg_dump and pg_restore, also by the owner, and uninstalling."""

import re

import pytest

from pg_test.support.database import OWNER, SUPERUSER
from pg_test.support.paths import ROOT
from pg_test.support.state import STATE_TABLES, TASK, checksums, pass_grace

PROMISES = """SELECT (SELECT array_agg(h::text) FROM prune_holds h), prune_has_gap('caches', 'master', 0)"""


@pytest.mark.parametrize("user", [SUPERUSER, OWNER])
def test_holds_and_gaps_survive_and_marks_are_not_trusted(fixture_db, new_db, user):
    old, run = fixture_db, fixture_db.cluster.run
    old.execute("UPDATE cache_invalidation_stream_by_instance SET invalidation_ts = 1")
    assert old.prune("cache_invalidation").rows_removed > 0
    old.execute("SELECT prune_hold('reader', 'events', 5)")
    old.prune(TASK)
    pass_grace(old)
    before = old.oracle()

    dump = f"{old.name}.dump"
    run("pg_dump", "--username", user, "--format", "custom", "--file", dump, old.name)
    new = new_db(extension=user == OWNER)
    options = ["--no-comments"] if user == OWNER else []
    run("pg_restore", "--username", user, "--exit-on-error", *options, "--dbname", new.name, dump)

    assert new.row(PROMISES) == old.row(PROMISES) and all(new.row(PROMISES))
    with new.connect(OWNER) as owner:
        outcome = new.prune(TASK, on=owner)
        assert (outcome.status, outcome.rows_removed, new.oracle()) == ("waiting", 0, before)
        pass_grace(new)
        assert new.prune_until_settled(TASK, on=owner).status == "done"
    assert new.oracle().clean and new.oracle().digest == before.digest


def test_the_manuals_uninstall_leaves_synapses_tables_without_our_marks(fixture_db):
    db = fixture_db
    before = checksums(db, *STATE_TABLES)
    db.prune(TASK)
    assert checksums(db, *STATE_TABLES) != before
    steps = re.search(r"## Uninstall.*?```sql(.*?)```", (ROOT / "docs/install.md").read_text(), re.S)[1]
    db.run_script(steps.replace("DATABASE synapse", f"DATABASE {db.name}").encode(), SUPERUSER)
    assert checksums(db, *STATE_TABLES) == before and db.value("SELECT to_regnamespace('synapse_prune')") is None


def test_a_dump_without_the_extension_restores_where_it_is_not_installed(fixture_db, new_db):
    old, run = fixture_db, fixture_db.cluster.run
    old.execute("SELECT prune_hold('reader', 'events', 5)")
    dump = f"{old.name}.dump"
    run("pg_dump", "--username", OWNER, "--extension", "plpgsql", "--format", "custom", "--file", dump, old.name)
    new = new_db(extension=False)
    run("pg_restore", "--username", OWNER, "--exit-on-error", "--dbname", new.name, dump)
    assert new.value("SELECT to_regnamespace('synapse_prune')") is None and new.oracle() == old.oracle()
