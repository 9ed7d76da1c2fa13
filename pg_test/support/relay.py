"""A relay between two Unix sockets that can be cut, as a network can."""

import select
import socket
import socketserver
import threading
from contextlib import suppress
from pathlib import Path


class Relay:
    def __init__(self, path: Path, target: Path) -> None:
        self.path, self.target = path, target
        self._cut = threading.Event()
        self._server = socketserver.ThreadingUnixStreamServer(str(path), self._forward)  # type: ignore[arg-type]
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def _forward(self, client: socket.socket, *_: object) -> None:
        with socket.socket(socket.AF_UNIX) as upstream, suppress(OSError):
            upstream.connect(str(self.target))
            other_end = {client: upstream, upstream: client}
            while not self._cut.is_set():
                for source in select.select(list(other_end), [], [], 0.05)[0]:
                    if not (data := source.recv(65536)) or self._cut.is_set():
                        return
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
