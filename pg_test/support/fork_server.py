"""Runs in Synapse's virtualenv. Importing Synapse takes longer than most tests, so this does it once and then forks.

A request has a command, its directory and its environment, and four files: see `forked.Forked`.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys

MODULES = ("synapse.app.homeserver", "synapse.app.generic_worker", "synapse._scripts.update_synapse_database")


def run(command: list[str], directory: str, env: dict[str, str], parent: int, streams: list[int]) -> None:
    os.write(parent, str(os.getpid()).encode())
    waker = importlib.import_module("twisted.internet.reactor").waker
    for new, old in zip((*streams, *os.pipe2(os.O_NONBLOCK)), (0, 1, 2, waker.i, waker.o), strict=True):
        os.dup2(new, old)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(env)
    sys.path[:0] = filter(None, env.get("PYTHONPATH", "").split(os.pathsep))
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


def main(requests: socket.socket) -> None:
    gc.disable()  # as Synapse does once it runs
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    importlib.import_module("twisted.internet.pollreactor").install()  # the children would share one epoll
    for module in MODULES:
        importlib.import_module(module)
    while (request := socket.recv_fds(requests, 1 << 17, 4))[0]:
        text, files, *_ = request
        if os.fork() == 0:
            command, directory, env = json.loads(text)
            return run(command, directory, env, files[0], files[1:])
        for file in files:
            os.close(file)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
