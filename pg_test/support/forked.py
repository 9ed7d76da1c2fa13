"""A Python program in Synapse's virtualenv, started from a process that has imported Synapse already."""

import functools
import json
import os
import select
import signal
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

STARTING = threading.Lock()


@functools.cache
def fork_server(virtualenv: Path) -> socket.socket:
    """It ends when this socket is closed."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [virtualenv / "bin/python", "-I", Path(__file__).with_name("fork_server.py"), theirs.fileno()]
        subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    return ours


class Forked:
    """Has the methods of `subprocess.Popen` that we use, but no exit status. `streams` are its three standard ones."""

    def __init__(
        self, virtualenv: Path, command: list[object], directory: Path, env: dict[str, str], streams: list[int]
    ) -> None:
        self._child, theirs = socket.socketpair()  # the child sends its id, and its exit closes the socket
        with theirs, STARTING:
            request = json.dumps([command, directory, env], default=str).encode()
            socket.send_fds(fork_server(virtualenv), [request], [theirs.fileno(), *streams])
        self.pid = int(self._child.recv(16))

    def poll(self, timeout: float | None = 0) -> int | None:
        return 0 if select.select([self._child], [], [], timeout)[0] else None

    def wait(self, timeout: float | None = None) -> None:
        if self.poll(timeout) is None:
            raise subprocess.TimeoutExpired(str(self.pid), timeout or 0)

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
