"""A private PostgreSQL server, reachable only through a Unix socket in its own temporary directory."""

import itertools
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import psycopg
from psycopg import sql

from pg_test.support.database import OWNER, SUPERUSER, Database, setting_text
from pg_test.support.installation import Installation, server_account, server_directory
from pg_test.support.waiting import wait_until

StopMode = Literal["smart", "fast", "immediate"]
STOP_SIGNALS = {"smart": signal.SIGTERM, "fast": signal.SIGINT, "immediate": signal.SIGQUIT}
PORT = 5432  # only names the socket file
DEFAULTS = {
    "listen_addresses": "",
    "port": PORT,
    "fsync": False,
    "wal_level": "logical",
    "max_worker_processes": 16,
    "log_line_prefix": "%m [%p] %b %d: ",
    "timezone": "UTC",
    "log_timezone": "UTC",
}


class Cluster:
    """Starts when made. Among settings, `prune_x` stands for `synapse_prune.x`, and None removes one.

    `like` is a stopped cluster to copy, with its templates. The two then share their system identifier.
    """

    def __init__(
        self,
        installation: Installation,
        *,
        preload: bool = False,
        primary: "Cluster | None" = None,
        like: "Cluster | None" = None,
        **settings: object,
    ) -> None:
        self.installation, self.major = installation, installation.major
        self.directory = server_directory()
        self.data, self.log_path = self.directory / "data", self.directory / "server.log"
        self.settings: dict[str, object] = {}
        self.admin = Database(self, "postgres")
        self._process: subprocess.Popen[bytes] | None = None
        self._standbys: list[Cluster] = []
        self._databases = [self.admin]
        self._templates: dict[str, str] = dict(like._templates) if like else {}
        self._numbers = itertools.count(1 + len(self._templates))
        try:
            if primary:
                self.run("pg_basebackup", "-D", self.data, "-d", primary.admin.dsn, "-R", "-c", "fast", "--no-sync")
            elif like:
                subprocess.run(["cp", "-a", like.data, self.data], check=True)
            else:
                self.run("initdb", "-D", self.data, "-U", SUPERUSER, "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
                with (self.data / "postgresql.conf").open("a") as conf:
                    conf.write("include '../settings.conf'\n")
            libraries = {"shared_preload_libraries": "synapse_prune"} if preload else {}
            self.configure(**DEFAULTS | libraries | settings | {"unix_socket_directories": self.directory})
            self.start()
            if not (primary or like):
                self.admin.execute(f"CREATE ROLE {OWNER} LOGIN")
        except BaseException:
            self.close()
            raise

    def bin(self, program: str) -> Path:
        return self.installation.bindir / program

    @property
    def env(self) -> dict[str, str]:
        """The environment in which a client program reaches this server and no other."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
        return inherited | {"PGHOST": str(self.directory), "PGPORT": str(PORT), "PGUSER": SUPERUSER}

    def run(self, program: str, *args: object) -> str:
        """Run one of PostgreSQL's programs as the server's user, in `directory`, and return its output."""
        command = [str(self.bin(program)), *map(str, args)]
        done = subprocess.run(
            command, env=self.env, cwd=self.directory, capture_output=True, text=True, **server_account()
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}")
        return str(done.stdout)

    def start(self) -> None:
        with self.log_path.open("ab") as log:
            command = [self.bin("postgres"), "-D", self.data]
            self._process = subprocess.Popen(
                [*map(str, command)], env=self.env, cwd=self.directory, stdout=log, stderr=log, **server_account()
            )
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        """Also for use after a backend has crashed, when the server restarts by itself."""

        def ready() -> bool:
            if not self._process or self._process.poll() is not None:
                raise RuntimeError(f"PostgreSQL is not running:\n{self.log[-2000:]}")
            try:
                psycopg.connect(self.admin.dsn).close()
            except psycopg.OperationalError:
                return False
            return True

        wait_until(ready, "PostgreSQL to accept connections", timeout=120)

    def stop(self, mode: StopMode = "fast") -> None:
        if mode == "smart":
            self._disconnect()
        if self._process:
            self._process.send_signal(STOP_SIGNALS[mode])
            self._process.wait(120)
            self._process = None
        self._disconnect()

    def _disconnect(self) -> None:
        for database in self._databases:
            database.close()

    def restart(self, mode: StopMode = "fast", **settings: object) -> None:
        self.stop(mode)
        self.configure(**settings)
        self.start()

    def configure(self, **settings: object) -> None:
        """Write settings, unchecked, for the next start or reload."""
        self.settings |= {re.sub("^prune_", "synapse_prune.", name): value for name, value in settings.items()}
        with (self.directory / "settings.conf").open("w") as conf:
            os.fchmod(conf.fileno(), 0o644)
            for name, value in self.settings.items():
                if value is not None:
                    text = setting_text(value).replace("\\", "\\\\").replace("'", "''")
                    conf.write(f"{name} = '{text}'\n")

    def reload(self, **settings: object) -> None:
        """Write settings, and wait until the server has read them."""
        self.configure(**settings)
        before = self.admin.value("SELECT pg_conf_load_time()")
        self.admin.execute("SELECT pg_reload_conf()")
        wait_until(lambda: self.admin.value("SELECT pg_conf_load_time()") != before, "the reload")

    @property
    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait_for_log(self, pattern: str, since: int = 0, timeout: float = 30) -> re.Match[str]:
        """Wait for a regular expression to match the log. `since` is an earlier `len(cluster.log)`."""
        return wait_until(lambda: re.search(pattern, self.log[since:]), f"{pattern!r} in the log", timeout)

    def standby(self, **settings: object) -> "Cluster":
        """A streaming standby with this server's settings, closed with it."""
        self._standbys.append(
            Cluster(self.installation, preload=False, primary=self, like=None, **self.settings | settings)
        )
        return self._standbys[-1]

    def wait_for_replay(self, standby: "Cluster") -> None:
        self.admin.execute("SELECT pg_logical_emit_message(true, 'flush', '')")  # its commit flushes all before it
        position = self.admin.value("SELECT pg_current_wal_flush_lsn()::text")
        query = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: standby.admin.value(query, [position]), "the standby to catch up")

    def database(self, name: str) -> Database:
        """A database that exists already, as on a standby."""
        self._databases.append(Database(self, name))
        return self._databases[-1]

    def create_database(self, template: str = "template0", *, name: str = "", extension: bool = True) -> Database:
        database = self.database(name or f"db{next(self._numbers)}")
        create = f"CREATE DATABASE {{}} OWNER {OWNER} TEMPLATE {{}}" + " STRATEGY FILE_COPY" * (self.major >= 15)
        self.admin.execute(sql.SQL(create).format(sql.Identifier(database.name), sql.Identifier(template)))
        if extension:
            database.execute("CREATE EXTENSION synapse_prune")
            database.notices.clear()  # the warning about pg_restore
        return database

    def template(self, key: str, fill: Callable[[Database], object], base: str = "template0") -> str:
        """The name of a template database: a copy of `base` that `fill` changes the first time `key` is asked for."""
        if key not in self._templates:
            database = self.create_database(base, extension=False)
            fill(database)
            database.close()
            # Keeps the background worker out, whose connection would hold up a copy.
            self.admin.execute(f"ALTER DATABASE {database.name} ALLOW_CONNECTIONS false")
            self._templates[key] = database.name
        return self._templates[key]

    def drop_templates(self) -> None:
        """pg_upgrade takes no database that refuses connections."""
        while self._templates:
            self.database(self._templates.popitem()[1]).drop()

    def close(self) -> None:
        for standby in self._standbys:
            standby.close()
        self.stop("immediate")
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
