"""Changes made behind our back, dumps and upgrades, and whose rights are used."""

import psycopg
import pytest

from pg_test.support.database import OWNER, SUPERUSER
from pg_test.support.harm import no_harm
from pg_test.support.slot import Service

TABLES = "; ".join(f"CREATE TABLE {name} (id int PRIMARY KEY, n int NOT NULL DEFAULT 0, x text)" for name in "abc")


def findings(db, name):
    return db.rows("SELECT severity, detail, hint FROM prune_check() WHERE name = %s", [name])


def test_renames_are_followed(empty_db):
    service = Service.start(empty_db, TABLES, columns=True, filters=True)
    service.add("a", "a")
    service.add("b", "b", columns=["x"], filter="id = 1")
    service.execute("ALTER TABLE a RENAME TO z; ALTER PUBLICATION p RENAME TO q; CREATE PUBLICATION p FOR TABLE c")
    service.execute("ALTER TABLE b RENAME x TO y; ALTER TABLE b RENAME id TO key")
    renamed = Service(empty_db, "q")
    assert service.prune().status == "done" and (renamed.members(), service.members()) == (["b", "z"], ["c"])
    assert (renamed.view("z").shapes, renamed.view("b").columns, renamed.view("b").filter) == (1, None, None)
    assert ("no longer valid" if service.narrows else "PostgreSQL 15") in renamed.view("b").detail
    assert renamed.remove("a") and service.prune().rows_removed == 1


def test_a_publication_that_is_made_again_is_not_managed(empty_db):
    service = Service.start(empty_db, TABLES)
    service.add("a", "a")
    service.execute("DROP PUBLICATION p; CREATE PUBLICATION p FOR TABLE b")
    assert service.prune().status == "done" and service.members() == ["b"]
    assert empty_db.rows("TABLE synapse_prune.shapes") == []


def test_a_table_that_is_made_again_leaves_its_shapes_lost(empty_db):
    service = Service.start(empty_db, TABLES)
    service.add("a", "a")
    service.execute("DROP TABLE a; CREATE TABLE a (id int PRIMARY KEY)")
    for _ in range(2):
        assert service.view("a").state == empty_db.value("SELECT state FROM prune_shapes") == "lost"
        assert service.prune().status == "done" and service.members() == []
    assert [finding.severity for finding in findings(empty_db, "publications")] == ["warning"]
    assert service.add("a", "a") and service.view("a").state == "published"
    assert [finding.severity for finding in findings(empty_db, "publications")] == ["ok"]


def test_changes_by_hand_are_undone_and_the_gap_is_shown(empty_db):
    service = Service.start(empty_db, TABLES)
    service.sync([{"id": "a", "table": "a"}, {"id": "b", "table": "b"}])
    service.execute(f"ALTER PUBLICATION p SET TABLE c{', b (id) WHERE (1 / id > 0)' * service.narrows}")
    assert [service.view(table).state for table in "abc"] == ["widening", "widening", "dropping"]
    assert service.prune().detail == "Stopped publishing 1 table. Widened 2 tables."
    for row in map(service.view, "ab"):
        assert (row.state, row.columns, row.filter) == ("published", None, None) and row.gap_closed_at
    first_gap = service.view("a").gap_closed_at
    service.execute("ALTER PUBLICATION p DROP TABLE a")
    assert service.add("another", "a") and service.view("a").gap_closed_at > first_gap
    service.sync([])
    service.prune()
    assert empty_db.rows("TABLE synapse_prune.publication_gaps") == []


def test_writes_that_a_new_replica_identity_broke_are_mended_without_a_linger(empty_db):
    service = Service.start(empty_db, TABLES, columns=True, filters=True)
    empty_db.set(publication_linger="1h")
    service.add("a", "a", columns=["x"], filter="id = 1")
    service.add("b", "b")
    service.execute("CREATE UNIQUE INDEX by_n ON a (n); ALTER TABLE a REPLICA IDENTITY USING INDEX by_n")
    service.execute("ALTER TABLE b REPLICA IDENTITY NOTHING")
    assert service.view("b").state == "broken" and findings(empty_db, "publications")[0].severity == "error"
    outcome = service.prune()
    assert outcome.status != "done" and "public.b has no replica identity" in outcome.detail
    service.execute("UPDATE a SET n = 1; UPDATE b SET n = 1")
    assert (service.members(), service.view("b").state) == (["a"], "blocked")
    service.execute("ALTER TABLE b REPLICA IDENTITY DEFAULT")
    service.prune()
    assert service.members() == ["a", "b"] and service.view("b").gap_closed_at


def test_a_slot_that_holds_wal_back_is_reported_and_kept(empty_db):
    service = Service.start(empty_db, TABLES)
    assert [finding.severity for finding in findings(empty_db, "replication_slots")] == ["ok"]
    slot = service.slot()
    service.execute("INSERT INTO a SELECT generate_series(1, 1000)")
    (finding,) = findings(empty_db, "replication_slots")
    assert finding.severity == "warning" and f"{slot.name} has no reader" in finding.detail and " kB " in finding.detail
    service.prune()
    assert empty_db.column("SELECT slot_name::text FROM pg_replication_slots") == [slot.name]


def with_shapes(db):
    service = Service.start(db, TABLES + "; CREATE TABLE d (id int PRIMARY KEY)", columns=True, filters=True)
    service.sync([{"id": name, "table": name, "columns": ["id"], "filter": "id = 1"} for name in "abcd"])
    service.execute("DROP TABLE c")
    service.prune()
    service.execute("DROP TABLE d")
    return service


def assert_still_managed(service):
    before = service.catalogue()
    assert service.prune().status == "done" and service.catalogue() == before
    assert [service.view(table).state for table in "abc"] == ["published", "published", "lost"]
    assert service.view("a").filter == ("(id = 1)" if service.narrows else None)
    assert service.remove("b") and service.prune().rows_removed == 1 and service.members() == ["a"]


@pytest.mark.parametrize("role", [SUPERUSER, OWNER])
def test_shapes_survive_a_dump(cluster, new_db, role):
    source, target = with_shapes(new_db()).db, new_db()
    Service.start(source, "CREATE TABLE e (id int PRIMARY KEY)", publication="again")
    Service(source).execute("DROP PUBLICATION again; CREATE PUBLICATION again FOR TABLE e")
    target.set(publication_linger=0)
    dump = cluster.run("pg_dump", "--no-comments", "--no-acl", "-d", source.dsn_for(role))
    target.run_script(dump.encode(), role)
    assert target.column("SELECT shape_id FROM prune_shapes ORDER BY 1") == ["a", "b", "c"]
    assert_still_managed(Service(target))


def test_shapes_survive_pg_upgrade(new_cluster):
    old, new = new_cluster(), new_cluster()
    old.drop_templates()
    db = with_shapes(old.create_database()).db
    new.admin.execute(f"DROP ROLE {OWNER}")
    old.stop(), new.stop()
    programs, sockets = old.installation.bindir, f"-c unix_socket_directories={new.directory}"
    new.run(
        "pg_upgrade",
        "-b",
        programs,
        "-B",
        programs,
        "-d",
        old.data,
        "-D",
        new.data,
        "-o",
        sockets,
        *["-N"] * (old.major >= 15),
    )
    new.start()
    assert_still_managed(Service(new.database(db.name)))


def test_a_caller_leaves_others_publications_and_tables_alone(empty_db):
    service = Service.start(empty_db, TABLES, "FOR TABLE a")
    empty_db.execute("CREATE TABLE secret (id int PRIMARY KEY); CREATE PUBLICATION theirs FOR TABLE secret")
    empty_db.execute("SELECT prune_publication_manage('theirs')")
    outcome = service.prune(on=service.connection)
    assert outcome.status == "done" and "Left theirs alone" in outcome.detail
    assert (service.members(), Service(empty_db, "theirs").members()) == ([], ["secret"])
    for caller in service.connection, empty_db.session:
        with pytest.raises(psycopg.errors.InsufficientPrivilege, match=r"who owns public\.secret"):
            service.add("secret", "secret", on=caller)


@pytest.mark.guard("restored_rows")
@pytest.mark.parametrize("row", ["publication", "shape", "filter"])
def test_a_row_written_by_hand_gives_no_rights_over_anothers_publication(empty_db, row):
    service = Service.start(empty_db, TABLES)
    service.execute("""
        CREATE FUNCTION tell() RETURNS boolean LANGUAGE plpgsql AS
            $$ BEGIN RAISE WARNING 'ran as %', current_user; RETURN true; END $$;
        CREATE DOMAIN telling AS int CHECK (public.tell())""")
    empty_db.execute("CREATE TABLE secret (id int PRIMARY KEY); CREATE PUBLICATION theirs FOR TABLE a")
    if row == "publication":
        service.execute("INSERT INTO synapse_prune.publications VALUES (1, 'theirs', false, 0, 'postgres')")
    else:
        empty_db.execute(
            "SELECT prune_publication_manage('theirs', filters => true), prune_shape_add('theirs', 'a', 'a')"
        )
        terms = "ARRAY[$$'{1}'::public.telling[] IS NULL$$]" if row == "filter" else "NULL"
        service.execute(f"""INSERT INTO synapse_prune.shapes (publication, shape_id, relation, table_name, terms)
                            SELECT id, 's', 'secret', '', {terms} FROM synapse_prune.publications
                            WHERE name = 'theirs'""")
    service.prune()
    severities = [finding.severity for finding in findings(empty_db, "publications")]
    with no_harm():
        assert not any("ran as postgres" in notice.message for notice in empty_db.notices)
        assert Service(empty_db, "theirs").members() == ["a"]
    assert severities == ["warning"]


@pytest.mark.guard("filter_recheck")
@pytest.mark.parametrize("term", ["1 / id > 0", "true), public.b WHERE (true"])
def test_a_stored_filter_is_checked_again_before_it_reaches_ddl(empty_db, term, guard_off):
    service = Service.start(empty_db, TABLES, filters=True)
    if guard_off and not service.narrows:
        pytest.skip("PostgreSQL 14 is given no filters, so the guard has nothing to prevent")
    insert = """INSERT INTO synapse_prune.shapes (publication, shape_id, relation, table_name, terms)
                SELECT id, 's', 'a', '', ARRAY[%s] FROM synapse_prune.publications"""
    service.connection.execute(insert, [term])
    outcome = service.prune()
    slot = service.slot()
    service.execute("INSERT INTO a VALUES (0)")
    with no_harm(psycopg.errors.DivisionByZero):
        assert "b" not in service.members() and slot.ids() == [("a", 0)], outcome
    assert outcome.status == "done" and service.view("a").filter is None, outcome
