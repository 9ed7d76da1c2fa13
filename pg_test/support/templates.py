"""Template databases with Synapse's schema. Each function returns a name for `Cluster.create_database`."""

import hashlib
import lzma
from contextlib import closing
from pathlib import Path
from typing import Any

from psycopg import sql

from pg_test.support import workload as workload_module
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database
from pg_test.support.homeserver import NEWEST, Homeserver
from pg_test.support.paths import ROOT, cached
from pg_test.support.workload import Workload

FIXTURE = ROOT / "pg_test/fixtures/homeserver.sql.xz"
FEDERATED = ROOT / "pg_test/fixtures/federated.sql.xz"
FEDERATED_CONFIG = {"server_name": "localhost:41935", "send_federation": False}  # for a Homeserver on that fixture
SCHEMA_RECORDS = "^(schema_.*version|applied_.*|background_updates)$"


def schema(cluster: Cluster, version: str = NEWEST) -> str:
    """The empty schema, as that release of Synapse creates it."""

    def dump(path: Path) -> None:
        scratch = cluster.create_database(extension=False)
        with closing(Homeserver(scratch, version)) as homeserver:
            homeserver.migrate()
        path.write_text(cluster.run("pg_dump", "--no-owner", scratch.name))
        scratch.drop()

    name = f"schema-{version}-pg{cluster.major}.sql"
    return cluster.template(name, lambda db: db.run_script(cached(name, dump)))


def fixture(cluster: Cluster) -> str:
    """A database that Synapse wrote: see fixtures/README.md."""
    return cluster.template("fixture", lambda db: db.run_script(lzma.decompress(FIXTURE.read_bytes())), schema(cluster))


def federated(cluster: Cluster, version: str = NEWEST) -> str:
    """A database that a federating Synapse wrote, in the schema of that release: see fixtures/README.md."""

    def fill(db: Database) -> None:
        if version == NEWEST:
            return db.run_script(lzma.decompress(FEDERATED.read_bytes()))
        source = cluster.create_database(federated(cluster), extension=False)
        copy_rows(source, db)
        source.drop()

    return cluster.template(f"federated on {version}", fill, schema(cluster, version))


def copy_rows(source: Database, target: Database) -> None:
    """Replace the rows of Synapse in `target`, as far as both schemas have the same tables, columns and sequences."""
    columns = """SELECT table_name::text, column_name::text FROM information_schema.columns
                 JOIN pg_tables ON (schemaname, tablename) = (table_schema, table_name)
                 WHERE table_schema = 'public' AND table_name !~ %s AND is_generated = 'NEVER'"""
    shared: dict[str, list[sql.Identifier]] = {}
    for table, column in set(source.rows(columns, [SCHEMA_RECORDS])) & set(target.rows(columns, [SCHEMA_RECORDS])):
        shared.setdefault(table, []).append(sql.Identifier(column))
    with source.connect() as reader, target.connect() as writer:
        writer.execute("SET session_replication_role = replica")  # no triggers, so the tables may come in any order
        for table, names in shared.items():
            writer.execute(sql.SQL("DELETE FROM {}").format(sql.Identifier(table)))
            copy = sql.SQL("COPY {} ({}) ").format(sql.Identifier(table), sql.SQL(", ").join(names))
            with (
                reader.cursor().copy(copy + sql.SQL("TO STDOUT")) as rows,
                writer.cursor().copy(copy + sql.SQL("FROM STDIN")) as sink,
            ):
                for row in rows:
                    sink.write(row)
        sequences = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = 'public' AND last_value > 0"
        writer.cursor().executemany("SELECT setval(to_regclass(%s), %s)", reader.execute(sequences).fetchall())
        writer.execute("ANALYZE")


def load_workload(db: Database, **args: Any) -> None:
    """Fill an empty Synapse schema with the rows of `Workload(**args)`."""
    rows = Workload(**args)
    key = hashlib.sha256(repr(rows).encode() + Path(workload_module.__file__).read_bytes()).hexdigest()[:16]
    db.run_script(cached(f"workload-{key}.sql", rows.write_script))
    db.execute("VACUUM ANALYZE")


def workload(cluster: Cluster, version: str = NEWEST, **args: Any) -> str:
    key = f"{Workload(**args)} on {version}"
    return cluster.template(key, lambda db: load_workload(db, **args), schema(cluster, version))
