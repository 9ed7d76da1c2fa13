"""A relay between two Unix sockets that can be cut, stall or lag, as a network can."""

import select
import shutil
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from pg_test.support.installation import server_directory


class Relay:
    def __init__(self, path: Path, target: Path) -> None:
        self.path, self.target = path, target
        self.delay = 0.0  # seconds added to each request
        self.is_stalled = False
        self._cut = threading.Event()
        self._server = socketserver.ThreadingUnixStreamServer(str(path), self._forward)  # type: ignore[arg-type]
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _forward(self, client: socket.socket, *_: object) -> None:
        with socket.socket(socket.AF_UNIX) as upstream, suppress(OSError):
            upstream.connect(str(self.target))
            other_end = {client: upstream, upstream: client}
            while not self._cut.is_set():
                for source in select.select(list(other_end), [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 20)) or self._cut.is_set():
                        return
                    while self.is_stalled and not self._cut.is_set():
                        time.sleep(0.01)
                    if self.delay and source is client:
                        time.sleep(self.delay)
                    other_end[source].sendall(data)

    def cut(self) -> None:
        """Drop the open connections, and every new one."""
        self._cut.set()

    def mend(self) -> None:
        self._cut.clear()

    def close(self) -> None:
        self.cut()
        self._server.shutdown()
        self._server.server_close()


@contextmanager
def relay_to(directory: Path) -> Iterator[Relay]:
    """To the PostgreSQL whose socket is in this directory. The relay's own is in `path.parent`."""
    name, own = ".s.PGSQL.5432", server_directory()
    with closing(Relay(own / name, directory / name)) as relay:
        relay.path.chmod(0o777)
        try:
            yield relay
        finally:
            shutil.rmtree(own)
