"""A real Synapse of any release on a test database, as one process or with workers."""

import functools
import json
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pg_test.support import synapse_config
from pg_test.support.api import Api, Json
from pg_test.support.database import Database
from pg_test.support.forked import Forked
from pg_test.support.paths import ROOT
from pg_test.support.relay import Relay
from pg_test.support.synapse_config import MAIN, PERSISTER, SYNC, client_socket, redis_socket
from pg_test.support.waiting import wait_until

OLDEST, NEWEST = "1.126.0", "1.163.2"
REDIS = "redis"


@functools.cache
def virtualenv(version: str = NEWEST) -> Path:
    """Where this release of Synapse is installed. Installs it if need be."""
    return Path(subprocess.check_output([ROOT / "scripts/install-synapse", version], text=True).strip())


def listening(path: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.connect(str(path))
        return True
    return False


class Homeserver:
    """Runs within a `with` block.

    With `workers`, MAIN and PERSISTER share the writing of events and SYNC serves readers, through a private Redis.
    `config` is laid over each process's settings, or is a function that edits them, given the process's name.
    """

    def __init__(
        self,
        db: Database,
        version: str = NEWEST,
        *,
        workers: bool = False,
        config: Json | Callable[[str, Json], None] | None = None,
    ) -> None:
        self.db, self.version, self.workers, self.config = db, version, workers, config
        self.names = [MAIN, PERSISTER, SYNC] if workers else [MAIN]
        self.processes: dict[str, subprocess.Popen[bytes] | Forked] = {}
        self._relays: dict[str, Relay] = {}
        self.directory = Path(tempfile.mkdtemp(prefix="synapse_prune-"))
        (self.directory / "signing.key").write_text(synapse_config.SIGNING_KEY)

    def write_config(self, name: str) -> Path:
        settings = synapse_config.settings(self.db, self.directory, name, self.workers)
        if callable(self.config):
            self.config(name, settings)
        else:
            settings |= self.config or {}
        path = self.directory / f"{name}.yaml"
        path.write_text(json.dumps(settings, indent=1))  # JSON is valid YAML
        return path

    def _spawn(self, name: str, *command: object) -> subprocess.Popen[bytes]:
        with (self.directory / f"{name}.log").open("ab") as log:
            process = self.processes[name] = subprocess.Popen(
                [*map(str, command)], cwd=self.directory, env=self.db.cluster.env, stdout=log, stderr=log
            )
        return process

    def fork(self, name: str, *command: object, talks_on: socket.socket | None = None) -> None:
        """Run a Python program that imports Synapse. `talks_on` is its input and output."""
        with (self.directory / f"{name}.log").open("ab") as log:
            streams = [(talks_on or log).fileno()] * 2 + [log.fileno()]
            self.processes[name] = Forked(
                virtualenv(self.version), [*command], self.directory, self.db.cluster.env, streams
            )

    def _wait_for_socket(self, name: str, path: Path) -> None:
        def ready() -> bool:
            if self.processes[name].poll() is not None:
                raise RuntimeError(f"{name} did not start:\n{self.log(name)[-3000:]}")
            return listening(path)

        wait_until(ready, f"{name} to start", timeout=180)

    def migrate(self) -> None:
        """Create or upgrade the schema and finish the background updates, without serving."""
        program = virtualenv(self.version) / "bin/update_synapse_database"
        if self._spawn(MAIN, program, "--database-config", self.write_config(MAIN), "--run-background-updates").wait():
            raise RuntimeError(f"the migration failed:\n{self.log()[-3000:]}")
        del self.processes[MAIN]

    def start(self, *names: str) -> None:
        """Start the named processes, or all."""
        if self.workers and REDIS not in self.processes:
            path = redis_socket(self.directory, REDIS)
            self._spawn(REDIS, "redis-server", "--port", 0, "--unixsocket", path, "--save", "")
            self._wait_for_socket(REDIS, path)
            self._relays = {name: Relay(redis_socket(self.directory, name), path) for name in self.names}
        if MAIN in (names := names or tuple(self.names)) and len(names) > 1:
            self.start(MAIN)  # it prepares the database for the others
            names = tuple(name for name in names if name != MAIN)
        for name in names:
            for stale in ("client", "replication"):
                (self.directory / f"{name}.{stale}").unlink(missing_ok=True)
            program = "synapse_homeserver" if name == MAIN else "synapse_worker"
            self.fork(name, virtualenv(self.version) / "bin" / program, "--config-path", self.write_config(name))
        for name in names:
            self._wait_for_socket(name, client_socket(self.directory, name))

    def stop(self, *names: str, kill: bool = False) -> None:
        """Stop the named processes, or all. With `kill` they get no chance to tidy up."""
        stopping = [self.processes.pop(name) for name in names or self.names if name in self.processes]
        for process in stopping:
            process.kill() if kill else process.terminate()
        for process in stopping:
            with suppress(subprocess.TimeoutExpired):
                process.wait(20)
            process.kill()
            process.wait()

    def restart(self, *names: str) -> None:
        self.stop(*names)
        self.start(*names)

    def cut_off(self, name: str) -> None:
        """Part a process from Redis, and so from the others' news, until `reconnect`."""
        self._relays[name].cut()

    def reconnect(self, name: str) -> None:
        """Let the process reach Redis again. It tries after a back-off of its own."""
        self._relays[name].mend()

    def log(self, name: str = MAIN) -> str:
        return (self.directory / f"{name}.log").read_text(errors="replace")

    @functools.cached_property
    def api(self) -> Api:
        return Api(client_socket(self.directory, MAIN))

    def api_of(self, name: str) -> Api:
        """The API as one process serves it, with a record of errors of its own."""
        return Api(client_socket(self.directory, name), self.api.admin)

    def close(self) -> None:
        self.stop(*self.names, kill=True)
        for relay in self._relays.values():
            relay.close()
        self.stop(REDIS)
        shutil.rmtree(self.directory)

    def __enter__(self) -> "Homeserver":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
