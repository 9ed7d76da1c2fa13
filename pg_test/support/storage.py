"""Synapse's real storage code, driven one step at a time. The steps are in `storage_server`."""

import json
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pg_test.support.database import Database
from pg_test.support.homeserver import NEWEST, Homeserver
from pg_test.support.synapse_config import MAIN
from pg_test.support.waiting import Connection, wait_until

GATE = 4242  # an advisory lock


class Storage:
    def __init__(self, db: Database, version: str = NEWEST, config: dict[str, Any] | None = None) -> None:
        self.db, self.files = db, Homeserver(db, version, config=config)
        self._steps, theirs = socket.socketpair()
        self._answers = self._steps.makefile("rb")
        with theirs:
            script = Path(__file__).with_name("storage_server.py")
            self.files.fork(MAIN, script, self.files.write_config(MAIN), talks_on=theirs)

    def start(self, step: str, *args: object) -> None:
        self._steps.sendall(json.dumps([step, *args]).encode() + b"\n")

    def has_answered(self, timeout: float = 0) -> bool:
        return bool(select.select([self._steps], [], [], timeout)[0])

    def answer(self, timeout: float = 120) -> dict[str, Any]:
        """Has the key `result` or `error`."""
        if not self.has_answered(timeout) or not (line := self._answers.readline()):
            raise RuntimeError(f"Synapse did not answer:\n{self.files.log()[-3000:]}")
        return dict(json.loads(line))

    def do(self, step: str, *args: object, timeout: float = 120) -> Any:
        self.start(step, *args)
        if "error" in (answer := self.answer(timeout)):
            raise RuntimeError(f"{step}: {answer['error']}")
        return answer["result"]

    def blocks(self) -> bool:
        """Wait until the started step either waits for a lock (True) or has ended (False)."""
        query = """SELECT EXISTS (SELECT FROM pg_stat_activity WHERE datname = %s AND application_name = 'synapse'
                                  AND cardinality(pg_blocking_pids(pid)) > 0)"""
        wait_until(lambda: self.has_answered() or self.db.cluster.admin.value(query, [self.db.name]), "Synapse's step")
        return not self.has_answered()

    @contextmanager
    def held_before(self, action: str, table: str) -> Iterator[Connection]:
        """Within the block, Synapse's transaction stops before such a statement. Yields the holder of `GATE`."""
        self.db.execute(f"""
            CREATE FUNCTION public.hold() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                PERFORM pg_advisory_lock_shared({GATE}), pg_advisory_unlock_shared({GATE});
                RETURN NULL;
            END $$;
            CREATE TRIGGER hold BEFORE {action} ON {table}
            WHEN (current_setting('application_name') = 'synapse') EXECUTE FUNCTION public.hold()""")
        with self.db.connect() as holder:
            holder.execute(f"SELECT pg_advisory_lock({GATE})")
            yield holder

    def __enter__(self) -> "Storage":
        try:
            self.answer()
        except BaseException:
            self.files.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.files.close()
