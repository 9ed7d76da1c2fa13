"""Makes Synapse's task scheduler look for work at once, not once a minute."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pg_test.support.api import ADMIN, Api


@contextmanager
def hurried(api: Api, every: float = 0.2) -> Iterator[None]:
    """It looks whenever it is given a task, here one with nothing to do."""
    own, finished = Api(api.path, api.admin), threading.Event()
    idle = own.register(f"idle-{secrets.token_hex(4)}")

    def give_tasks() -> None:
        while not finished.wait(every):
            own.call(own.admin, "POST", f"{ADMIN}/user/{idle.id}/redact", {"rooms": []})

    thread = threading.Thread(target=give_tasks)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
