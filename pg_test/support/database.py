"""One database of a private server. Rows come back as named tuples."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo
from psycopg.rows import namedtuple_row

from pg_test.support import oracle
from pg_test.support.waiting import SLOWDOWN, Background, Connection, Params, wait_until

SUPERUSER = "postgres"
OWNER = "synapse"  # owns the database and Synapse's tables, and is no superuser
PAUSE_LOCK = "7331, 1"  # the advisory lock that a test_hooks build waits for at a pause point

Query = str | sql.SQL | sql.Composed


class Outcome(NamedTuple):
    """A row of prune_now()."""

    task: str
    status: str
    rows_removed: int
    remaining: int | None
    elapsed: timedelta
    detail: str


class Notice(NamedTuple):
    severity: str
    message: str
    detail: str | None
    hint: str | None


def setting_text(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


class Server(Protocol):
    """What a database, and whoever holds one, may ask of the cluster that it is in."""

    major: int
    directory: Path
    data: Path
    admin: "Database"

    @property
    def env(self) -> dict[str, str]: ...
    @property
    def log(self) -> str: ...
    def bin(self, program: str) -> Path: ...
    def run(self, program: str, *args: object) -> str: ...
    def reload(self, **settings: object) -> None: ...
    def wait_until_ready(self) -> None: ...


class Database:
    """The conveniences share one superuser session in autocommit mode, which opens when it is needed."""

    def __init__(self, cluster: Server, name: str) -> None:
        self.cluster, self.name = cluster, name
        self.main = self  # where Synapse's main store is
        self.notices: list[Notice] = []  # from all connections
        self._session: Connection | None = None
        self._connections: list[Connection] = []

    def dsn_for(self, user: str) -> str:
        env = self.cluster.env
        return make_conninfo(host=env["PGHOST"], port=env["PGPORT"], dbname=self.name, user=user)

    @property
    def dsn(self) -> str:
        return self.dsn_for(SUPERUSER)

    def connect(self, user: str = SUPERUSER, *, autocommit: bool = True) -> Connection:
        """A further connection, closed with the database at the latest."""
        connection = psycopg.connect(
            self.dsn_for(user), autocommit=autocommit, row_factory=namedtuple_row, prepare_threshold=None
        )
        connection.add_notice_handler(self._record)
        self._connections.append(connection)
        return connection

    def _record(self, notice: psycopg.errors.Diagnostic) -> None:
        severity, message = notice.severity_nonlocalized or "", notice.message_primary or ""
        self.notices.append(Notice(severity, message, notice.message_detail, notice.message_hint))

    @property
    def session(self) -> Connection:
        if self._session is None or self._session.closed:
            self._session = self.connect()
        return self._session

    def close(self) -> None:
        """Close every connection. The conveniences still work afterwards."""
        while self._connections:
            self._connections.pop().close()

    def drop(self) -> None:
        self.close()
        self.cluster.admin.execute(sql.SQL("DROP DATABASE IF EXISTS {} (FORCE)").format(sql.Identifier(self.name)))

    def execute(self, query: Query, params: Params = None) -> psycopg.Cursor[Any]:
        return self.session.execute(query, params)

    def rows(self, query: Query, params: Params = None) -> list[Any]:
        return self.execute(query, params).fetchall()

    def row(self, query: Query, params: Params = None) -> Any:
        (row,) = self.rows(query, params)
        return row

    def column(self, query: Query, params: Params = None) -> list[Any]:
        return [value for (value,) in self.rows(query, params)]

    def value(self, query: Query, params: Params = None) -> Any:
        (value,) = self.row(query, params)
        return value

    def run_script(self, script: Path | bytes, user: str = OWNER) -> None:
        """Run a psql script, such as a dump."""
        command = [str(self.cluster.bin("psql")), "-Xq", "-v", "ON_ERROR_STOP=1", "-d", self.dsn_for(user)]
        source, text = (script, b"") if isinstance(script, Path) else ("-", script)
        done = subprocess.run([*command, "-f", str(source)], input=text, capture_output=True, env=self.cluster.env)
        if done.returncode:
            raise RuntimeError(f"psql failed: {done.stderr.decode()[-2000:]}")

    def set(self, **settings: object) -> None:
        """Set synapse_prune.* for this session and all later ones. None resets."""
        self.execute("LOAD 'synapse_prune'")  # so that names and values are checked
        for name, value in settings.items():
            text = sql.DEFAULT if value is None else sql.Literal(setting_text(value))
            change = sql.SQL("SET {} TO {}").format(sql.Identifier("synapse_prune", name), text)
            self.execute(sql.SQL("ALTER DATABASE {} {}").format(sql.Identifier(self.name), change))
            if value is None:  # the session's own default may be the value that was just taken away
                with self.connect() as fresh:
                    fresh.execute("LOAD 'synapse_prune'")
                    (default,) = fresh.execute("SELECT current_setting(%s)", [f"synapse_prune.{name}"]).fetchall()
                self.execute("SELECT set_config(%s, %s, false)", [f"synapse_prune.{name}", default[0]])
            else:
                self.execute(change)

    def prune(self, task: str, *, on: Connection | None = None, **args: object) -> Outcome:
        """Call prune_now() for one task, as in `prune("state_groups", offline=True, budget="1s")`."""
        if SLOWDOWN > 1:
            args.setdefault("budget", "1min")
        named = "".join(f", {name} => %({name})s" for name in args)
        query = f"SELECT {', '.join(Outcome._fields)} FROM prune_now(tasks => ARRAY[%(task)s::text]{named})"
        (row,) = (on or self.session).execute(query, args | {"task": task}).fetchall()
        return Outcome(*row)

    def prune_until_settled(self, task: str, *, timeout: float = 240, **args: Any) -> Outcome:
        """Prune until the status is not `more`. Gives the last outcome, with the rows removed by all the calls."""
        deadline, removed = time.monotonic() + timeout, 0
        while time.monotonic() < deadline:
            outcome = self.prune(task, **args)
            removed += outcome.rows_removed or 0
            if outcome.status != "more":
                return outcome._replace(rows_removed=removed)
        raise TimeoutError(f"{task} still had more to do after {timeout} s")

    def oracle(self, schema: str = "public") -> oracle.Description:
        with self.connect() as connection:
            return oracle.describe(connection, schema, schema if self.main is self else "main")

    def event_states(self) -> dict[str, int | None]:
        with self.connect() as connection:
            return oracle.event_states(connection)

    def background(self, query: str, params: Params = None, *, on: Connection | None = None) -> Background:
        """Start a statement in a thread, on a new connection unless one is given."""
        return Background(on or self.connect(), query, params, self.is_blocked)

    def is_blocked(self, pid: int) -> bool:
        return bool(
            self.cluster.admin.value("SELECT EXISTS (SELECT FROM pg_locks WHERE pid = %s AND NOT granted)", [pid])
        )

    @contextmanager
    def paused(self, *points: str) -> Iterator[Callable[[], object]]:
        """Within the block, the worker and connections opened from now on stop at these points of the code.

        Gives a function that lets them go on as far as the next point.
        """
        self.set(test_pause=",".join(points))
        self.execute("SET synapse_prune.test_pause = ''")  # the test's own session must stay free to act
        with self.connect() as holder:
            holder.execute(f"SELECT pg_advisory_lock({PAUSE_LOCK})")
            yield lambda: holder.execute(f"SELECT pg_advisory_unlock({PAUSE_LOCK}), pg_advisory_lock({PAUSE_LOCK})")
        self.close_if_broken()
        self.set(test_pause="")

    def close_if_broken(self) -> None:
        """After a crash of the server, let the next statement open a new session."""
        try:
            self.execute("SELECT")
        except psycopg.OperationalError:
            self.cluster.wait_until_ready()

    def wait_until_paused(self) -> int:
        """Wait until a backend stands at a pause point, and return its process id."""
        query = f"""SELECT min(pid) FROM pg_locks JOIN pg_database d ON d.oid = database
                    WHERE locktype = 'advisory' AND (classid, objid) = ({PAUSE_LOCK})
                      AND NOT granted AND datname = %s"""
        return int(wait_until(lambda: self.cluster.admin.value(query, [self.name]), "a backend to reach the pause"))
