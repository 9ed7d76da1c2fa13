"""Waiting for a condition, and statements that run while the test goes on.

Nothing here raises AssertionError, so a scenario that merely hangs inside `no_harm()` never passes for the harm.
"""

import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import psycopg

T = TypeVar("T")
Connection = psycopg.Connection[Any]
Params = Sequence[Any] | Mapping[str, Any] | None

# How many times longer to wait for a server that runs under emulation.
SLOWDOWN = float(os.environ.get("SYNAPSE_PRUNE_TEST_SLOWDOWN", "1"))


def wait_until(condition: Callable[[], T | None], what: str = "a condition", timeout: float = 30) -> T:
    """Poll until the condition gives something true, and return that."""
    timeout *= SLOWDOWN
    deadline, rest = time.monotonic() + timeout, 0.005
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(rest)
        rest = min(rest * 1.5, 0.1)
    return result


class Background:
    """One statement, running in a thread."""

    def __init__(self, connection: Connection, query: str, params: Params, is_blocked: Callable[[int], bool]) -> None:
        self.connection, self.query, self.pid = connection, query, connection.info.backend_pid
        self._is_blocked = is_blocked
        self._outcome: Future[list[Any]] = Future()
        threading.Thread(target=self._run, args=(params,), daemon=True).start()

    def _run(self, params: Params) -> None:
        try:
            cursor = self.connection.execute(self.query, params)
            self._outcome.set_result(cursor.fetchall() if cursor.description else [])
        except Exception as error:
            self._outcome.set_exception(error)

    @property
    def done(self) -> bool:
        return self._outcome.done()

    def blocks(self) -> bool:
        """Wait until the statement either waits for a lock (True) or ends (False)."""
        wait_until(lambda: self.done or self._is_blocked(self.pid), f"a lock wait or the end of: {self.query}")
        return not self.done

    def wait_until_blocked(self) -> "Background":
        if not self.blocks():
            raise RuntimeError(f"{self.query} never waited for a lock, and gave {self.result()}")
        return self

    def result(self, timeout: float = 60) -> list[Any]:
        """The statement's rows, or its error raised."""
        return self._outcome.result(timeout * SLOWDOWN)
