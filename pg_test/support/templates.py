"""Template databases with Synapse's schema. Each function returns a name for `Cluster.create_database`."""

import hashlib
import lzma
from contextlib import closing
from pathlib import Path
from typing import Any

from pg_test.support import workload as workload_module
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database
from pg_test.support.homeserver import NEWEST, Homeserver
from pg_test.support.paths import ROOT, cached
from pg_test.support.workload import Workload

FIXTURE = ROOT / "pg_test/fixtures/homeserver.sql.xz"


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


def load_workload(db: Database, **args: Any) -> None:
    """Fill an empty Synapse schema with the rows of `Workload(**args)`."""
    rows = Workload(**args)
    key = hashlib.sha256(repr(rows).encode() + Path(workload_module.__file__).read_bytes()).hexdigest()[:16]
    db.run_script(cached(f"workload-{key}.sql", rows.write_script))
    db.execute("VACUUM ANALYZE")


def workload(cluster: Cluster, version: str = NEWEST, **args: Any) -> str:
    key = f"{Workload(**args)} on {version}"
    return cluster.template(key, lambda db: load_workload(db, **args), schema(cluster, version))
