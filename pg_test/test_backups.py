"""A backup that worked before CREATE EXTENSION goes on working, whoever takes it and wherever it is restored."""

import re
import subprocess

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER, SUPERUSER, Database
from pg_test.support.installation import server_account

CONTENTS = """
    SELECT relname::text, CASE relkind WHEN 'S' THEN pg_sequence_last_value(oid)::text ELSE query_to_xml(
               format('SELECT count(*), sum(hashtext(t::text)) FROM %s t', oid::regclass), false, true, '')::text END
    FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'S') ORDER BY 1"""
PROMISES = """SELECT (SELECT array_agg(h::text) FROM prune_holds h) AS holds, prune_has_gap('events', 'master', 0),
                     (SELECT array_agg(s::text ORDER BY shape_id) FROM prune_shapes s)"""
# Read as SQL, it would do harm.
HOLD = "'; DROP TABLE rooms CASCADE;\nDROP TABLE users; \\q é"


def fill(db):
    """As after some pruning, and with a value in each sequence."""
    db.execute("INSERT INTO synapse_prune.stream_losses VALUES ('events', 'master', 'ex_outlier_stream', 3)")
    db.execute("""SELECT setval(oid, 100000) FROM pg_class
                  WHERE relkind = 'S' AND relnamespace = 'public'::regnamespace""")
    db.execute("INSERT INTO rooms (room_id) VALUES ('!room')")
    return db


def add_promises(db):
    with db.connect(OWNER) as owner:
        owner.execute("SELECT prune_hold(%s, 'events', 5)", [HOLD])
        owner.execute("CREATE PUBLICATION feed; SELECT prune_publication_manage('feed')")
        owner.execute("SELECT prune_shape_add('feed', 'all rooms', 'rooms', expires_in => '1 day')")


def restore(cluster, program, *args):
    """Returns the errors."""
    command = [cluster.bin(program), *args]
    done = subprocess.run(
        command, env=cluster.env, cwd=cluster.directory, capture_output=True, text=True, **server_account()
    )
    return [line for line in done.stderr.splitlines() if re.search("error:", line, re.I)]


def copy(old, new, form, dumper, restorer):
    file = f"{old.name}.dump"
    old.cluster.run("pg_dump", "--role", dumper, "--format", form, "--file", file, old.name)
    program = ["psql", "-Xq", "--file"] if form == "plain" else ["pg_restore"]
    return restore(old.cluster, *program, file, "--username", restorer, "--dbname", new.name)


@pytest.mark.parametrize("form", ["plain", "custom"])
@pytest.mark.parametrize("has_promises", [False, True], ids=["no_holds", "holds"])
def test_the_owner_restores_everything_without_the_extension(db, new_db, form, has_promises):
    old, new = fill(db), new_db(extension=False)
    if has_promises:
        add_promises(old)
    errors = copy(old, new, form, OWNER, OWNER)
    assert new.rows(CONTENTS) == old.rows(CONTENTS)
    if has_promises:
        # psql also stumbles over the line that ends the rows.
        assert all("synapse_prune" in error or "psql" in error and "ERROR" not in error for error in errors)
    else:
        assert len(errors) == 2 and all('extension "synapse_prune"' in error for error in errors)


@pytest.mark.parametrize(("form", "restorer"), [("plain", SUPERUSER), ("custom", SUPERUSER), ("plain", OWNER)])
def test_holds_and_shapes_survive_a_dump_by_a_role_that_owns_only_the_tables(db, new_db, form, restorer):
    old, new = fill(db), new_db(extension=restorer == OWNER)
    add_promises(old)
    old.execute(f"ALTER DATABASE {old.name} OWNER TO {SUPERUSER}")
    errors = copy(old, new, form, OWNER, restorer)
    assert all("must be owner of extension synapse_prune" in error for error in errors)
    assert new.rows(CONTENTS) == old.rows(CONTENTS)
    assert new.row(PROMISES) == old.row(PROMISES) and all(new.row(PROMISES))

    again = new_db(extension=False)
    assert copy(new, again, form, SUPERUSER, SUPERUSER) == [] and again.row(PROMISES) == old.row(PROMISES)


def test_each_kind_of_backup_role_can_dump_and_a_stranger_learns_nothing(db):
    add_promises(fill(db))
    granted, reads_all, stranger = (f"{db.name}_{role}" for role in ["granted", "reads_all", "stranger"])
    db.execute(f"""CREATE ROLE {granted}; CREATE ROLE {reads_all} IN ROLE pg_read_all_data; CREATE ROLE {stranger}""")
    names = db.column("""SELECT oid::regclass::text FROM pg_class
                         WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'S')""")
    db.execute(f"GRANT SELECT ON {', '.join(names)} TO {granted}")
    for role in (granted, reads_all):
        dump = db.cluster.run("pg_dump", "--role", role, db.name)
        assert "DROP TABLE rooms" in dump and "all rooms" in dump
    db.execute(f"SET ROLE {stranger}; CREATE TEMP TABLE stream_positions ()")
    assert db.column("SELECT table_name FROM synapse_prune.rows_to_dump()") == ["publications"]


def test_holds_are_dumped_when_the_extensions_creator_is_no_longer_a_superuser(cluster, new_db):
    db = new_db(templates.schema(cluster), extension=False)
    db.execute(f"""CREATE ROLE {db.name} SUPERUSER IN ROLE pg_monitor; SET ROLE {db.name};
                   CREATE EXTENSION synapse_prune; RESET ROLE; ALTER ROLE {db.name} NOSUPERUSER""")
    db.execute("SELECT prune_hold('reader', 'events', 5)")
    assert '"reader"' in cluster.run("pg_dump", "--role", OWNER, db.name)


def test_a_restore_without_triggers_says_that_it_loses_the_holds(db, new_db):
    add_promises(db)
    new, file = new_db(templates.schema(db.cluster)), f"{db.name}.dump"
    db.cluster.run("pg_dump", "-Fc", "--schema=synapse_prune", "--extension=synapse_prune", "-f", file, db.name)
    errors = restore(db.cluster, "pg_restore", "--data-only", "--disable-triggers", "--dbname", new.name, file)
    assert "restore_needs_triggers" in errors[0]


def test_a_shape_whose_table_is_left_out_of_the_dump_costs_no_other(db, new_db):
    add_promises(db)
    db.execute("CREATE TABLE extra (id int PRIMARY KEY); ALTER TABLE extra OWNER TO synapse")
    db.execute("SELECT prune_shape_add('feed', 'extra', 'extra')")
    new, file = new_db(extension=False), f"{db.name}.dump"
    db.cluster.run("pg_dump", "--exclude-table=extra", "--file", file, db.name)
    restore(db.cluster, "psql", "-Xq", "--file", file, new.name)
    assert dict(new.rows("SELECT shape_id, state FROM prune_shapes")) == {"all rooms": "live", "extra": "lost"}


def test_a_dump_has_rows_of_ours_only_while_there_is_a_hold_or_a_managed_publication(db):
    def is_dumped():
        return "synapse_prune.dump" in db.cluster.run("pg_dump", "--data-only", db.name)

    db.execute("CREATE PUBLICATION feed")
    for begin, end in [
        ("prune_hold('reader', 'events', 5)", "prune_release('reader')"),
        ("prune_hold('reader', 'events', 5, '1 ms')", "prune_now('{positions}')"),
        ("prune_publication_manage('feed')", "prune_publication_unmanage('feed')"),
    ]:
        db.execute(f"SELECT {begin}")
        assert is_dumped()
        db.execute(f"SELECT {end}")
        assert not is_dumped()

    # The last hold goes while another is being taken.
    db.execute("SELECT prune_hold('first', 'events', 5)")
    with db.connect(autocommit=False) as second:
        second.execute("SELECT prune_hold('second', 'events', 5)")
        db.execute("SELECT prune_release('first')")
    assert is_dumped()


@pytest.mark.parametrize("has_files", [True, False], ids=["with_the_extension", "without"])
def test_pg_dumpall(new_cluster, has_files):
    source = new_cluster()
    old = fill(source.create_database(templates.schema(source)))
    add_promises(old)
    script = source.run("pg_dumpall", *(f"--exclude-database={name}" for name in other_databases(old)))
    if not has_files:
        script = re.sub("CREATE EXTENSION IF NOT EXISTS synapse_prune", r"\g<0>_missing", script)
    target = new_cluster()
    (target.directory / "all.sql").write_text(script)
    errors = restore(target, "psql", "-Xq", "--file", "all.sql", "postgres")
    new = Database(target, old.name)
    assert new.rows(CONTENTS) == old.rows(CONTENTS)
    assert all(re.search("role .* already exists|synapse_prune", error) for error in errors if "ERROR" in error)
    assert not has_files or new.row(PROMISES) == old.row(PROMISES)
    new.close()


def other_databases(db):
    return db.column("SELECT datname FROM pg_database WHERE datname <> current_database()")
