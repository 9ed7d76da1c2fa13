"""PgBouncer in transaction mode, in front of a private server. `PGBOUNCER` names its program."""

import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER
from pg_test.support.homeserver import listening
from pg_test.support.installation import server_account
from pg_test.support.waiting import wait_until

PORT = 6432  # only names the socket file


def program() -> str:
    if not (found := shutil.which(os.environ.get("PGBOUNCER", "pgbouncer"), path=f"{os.environ['PATH']}:/usr/sbin")):
        raise SystemExit("install PgBouncer, or set PGBOUNCER to the path of its program")
    return found


@contextmanager
def pooler(cluster: Cluster, database: str) -> Iterator[str]:
    """Yields the address at which Synapse's role reaches the database through it."""
    directory: Path = cluster.directory
    (directory / "pgbouncer.users").write_text(f'"{OWNER}" ""\n')
    (directory / "pgbouncer.ini").write_text(f"""
[databases]
{database} = host={directory} port={cluster.env["PGPORT"]}
[pgbouncer]
pool_mode = transaction
listen_port = {PORT}
unix_socket_dir = {directory}
auth_type = trust
auth_file = {directory}/pgbouncer.users
""")
    with (directory / "pgbouncer.log").open("wb") as log:
        command = [program(), str(directory / "pgbouncer.ini")]
        process = subprocess.Popen(command, cwd=directory, stdout=log, stderr=log, **server_account())
    try:
        wait_until(lambda: process.poll() is not None or listening(directory / f".s.PGSQL.{PORT}"), "PgBouncer")
        if process.poll() is not None:
            raise RuntimeError(f"PgBouncer did not start:\n{(directory / 'pgbouncer.log').read_text()}")
        yield f"host={directory} port={PORT} dbname={database} user={OWNER}"
    finally:
        process.kill()
        process.wait()
