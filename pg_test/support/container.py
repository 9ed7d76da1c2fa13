"""PostgreSQL in a container of a stand-in image, reachable only through a Unix socket in its own directory."""

import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

import psycopg

from pg_test.support.cluster import PORT
from pg_test.support.database import OWNER, SUPERUSER, Database, Server
from pg_test.support.installation import Installation
from pg_test.support.paths import ROOT
from pg_test.support.stand_ins import BUILDAH, buildah
from pg_test.support.waiting import wait_until

# The variable names the official image's own script, to try that instead.
ENTRYPOINT = Path(os.environ.get("POSTGRES_ENTRYPOINT") or ROOT / "pg_test/fixtures/entrypoint")
POSTGRES_UID = 999


class Volume:
    """A data directory, which outlives the containers that run on it. `clients` has this machine's psql."""

    def __init__(self, directory: Path, image: str, clients: Installation) -> None:
        self.directory, self.data, self.image, self.clients = directory, directory / "data", image, clients
        self.admin, self.db = (Database(cast(Server, self), name) for name in ("postgres", "synapse"))
        self.env = {"PGHOST": str(directory), "PGPORT": str(PORT), "PGUSER": SUPERUSER}
        directory.mkdir()
        os.chown(directory, POSTGRES_UID, POSTGRES_UID)
        self.run_once(image, "initdb", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        with (self.data / "postgresql.conf").open("a") as conf:
            conf.write("listen_addresses = ''\nunix_socket_directories = '/volume'\nfsync = off\n")

    def bin(self, program: str) -> Path:
        return self.clients.bindir / program

    @property
    def log(self) -> str:
        """Of the latest container."""
        return (self.directory / "log").read_text(errors="replace")

    @contextmanager
    def _command(self, image: str, mounts: Sequence[str], user: int) -> Iterator[list[str]]:
        container = buildah("from", "--pull-never", image)
        mounts = [f"{self.directory}:/volume", f"{ENTRYPOINT}:/usr/local/bin/docker-entrypoint.sh:ro", *mounts]
        options = [f"--user={user}:{user}", "--env=PGDATA=/volume/data", *(f"--volume={mount}" for mount in mounts)]
        try:
            yield [*BUILDAH, "run", "--isolation=chroot", *options, *["--cap-drop=ALL"] * (user > 0), container, "--"]
        finally:
            buildah("rm", container)

    def run_once(self, image: str, *command: str, mounts: Sequence[str] = ()) -> str:
        with self._command(image, mounts, POSTGRES_UID) as run:
            return subprocess.check_output([*run, *command], text=True, stdin=subprocess.DEVNULL)

    @contextmanager
    def server(
        self, mounts: Sequence[str] = (), command: Sequence[str] = ("postgres",), user: int = 0, image: str = ""
    ) -> Iterator[Database]:
        """A new container, as after a change of its recipe. Gives Synapse's database."""
        subprocess.run(["chown", "-R", str(user or POSTGRES_UID), self.directory], check=True)
        with self._command(image or self.image, mounts, user) as run, (self.directory / "log").open("w") as log:
            command = [*run, "/usr/local/bin/docker-entrypoint.sh", *command]
            with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process:
                try:
                    wait_until(lambda: self._is_ready(process), "the container's server", timeout=120)
                    yield self.db
                finally:
                    self.admin.close()
                    self.db.close()
                    with suppress(FileNotFoundError):
                        os.kill(int((self.data / "postmaster.pid").read_text().split()[0]), signal.SIGINT)

    def _is_ready(self, process: "subprocess.Popen[bytes]") -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"the container has ended:\n{self.log[-2000:]}")
        with suppress(psycopg.OperationalError), psycopg.connect(self.admin.dsn):
            return True
        return False

    def restore(self, dump: str) -> None:
        with self.server():
            self.admin.execute(f"CREATE ROLE {OWNER} LOGIN")
            self.admin.execute(f"CREATE DATABASE synapse OWNER {OWNER}")
            self.db.run_script(dump.encode())
