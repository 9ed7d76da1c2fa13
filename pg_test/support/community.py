"""Client traffic as a small community makes it, with the requests that leak state groups."""

import random
import secrets
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from pg_test.support.api import CLIENT, Api, User


class Community:
    """New users, in new rooms and older public ones. A user has one thread, so answers can be foretold.

    `leak` is the share of actions that leak a state group. `seed` fixes the choices, but not ids or timing.
    """

    def __init__(
        self, api: Api, *, users: int = 8, rooms: int = 3, threads: int = 2, leak: float = 0.15, seed: int = 1
    ) -> None:
        self.api, self.threads, self.leak, self.random = api, min(threads, users), leak, random.Random(seed)
        prefix = f"user-{secrets.token_hex(3)}-"
        older = [r["room_id"] for r in api.rooms() if r["join_rules"] == "public" and r["joined_local_members"]]
        self.users = [api.register(f"{prefix}{n}") for n in range(users)]
        self.owners: dict[str, User] = {}
        versions = api.need(api.admin, "GET", f"{CLIENT}/capabilities")["capabilities"]["m.room_versions"]["available"]
        for n in range(rooms):
            owner = api.register(f"{prefix}owner{n}") if n < 3 else self.random.choice(list(self.owners.values()))
            version = self.random.choice([v for v in ("6", "9", "10", "11", "12") if v in versions])
            body = {"preset": "public_chat", "name": f"Room {n}", "room_version": version}
            self.owners[api.need(owner, "POST", f"{CLIENT}/createRoom", body)["room_id"]] = owner
        self.rooms: list[str] = [*older, *self.owners]
        if older:
            self.random.shuffle(self.rooms)

    def act(self, dice: random.Random, user: User) -> None:
        """One thing in one room; the first rooms are the busiest."""
        (room,) = dice.choices(self.rooms, [1 / n for n in range(1, len(self.rooms) + 1)])
        call, path, owner = self.api.call, f"{CLIENT}/rooms/{room}", self.owners.get(room)
        word, roll = secrets.token_hex(4), dice.random()
        if room not in user.joined:
            if call(user, "POST", f"{path}/join"):
                user.joined.add(room)
        elif dice.random() < self.leak:  # Synapse stores the new group before it judges the event
            if roll < 0.4:  # a repeat, which is dropped
                for _ in range(2):
                    call(owner or user, "PUT", f"{path}/state/m.room.name", {"name": "Hall"}, 200 if owner else 403)
            elif roll < 0.7 and owner:
                call(user, "POST", f"{path}/kick", {"user_id": owner.id}, expect=403)
            else:
                call(user, "PUT", f"{path}/state/m.room.topic", {"topic": word}, expect=403)
        elif roll < 0.08:
            call(user, "POST", f"{path}/leave")
            user.joined.remove(room)
        elif roll < 0.33:  # membership queues apart from other events, so this forks the room
            call(user, "PUT", f"{path}/state/m.room.member/{user.id}", {"membership": "join", "displayname": word})
        elif roll < 0.55 and owner:
            kind = dice.choice(("m.room.topic", f"org.example.widget/{dice.randrange(12)}"))
            call(owner, "PUT", f"{path}/state/{kind}", {"topic": word})
        else:
            sent = call(user, "PUT", f"{path}/send/m.room.message/{word}", {"msgtype": "m.text", "body": word})
            if sent and roll > 0.9:
                call(user, "POST", f"{path}/receipt/m.read/{sent['event_id']}")

    @contextmanager
    def _threads(self, steps: int) -> Iterator[list[Future[None]]]:
        stop = threading.Event()

        def work(users: list[User], dice: random.Random) -> None:
            for _ in range(steps // self.threads):
                if stop.is_set():
                    return
                self.act(dice, dice.choice(users))

        with ThreadPoolExecutor(self.threads) as pool:
            shares = [self.users[n :: self.threads] for n in range(self.threads)]
            jobs = [pool.submit(work, users, random.Random(self.random.random())) for users in shares]
            try:
                yield jobs
            finally:
                stop.set()
        for job in jobs:
            job.result()

    def run(self, steps: int) -> None:
        with self._threads(steps) as jobs:
            for job in jobs:
                job.result()

    @contextmanager
    def chatting(self) -> Iterator[None]:
        """Keep the traffic going for as long as the block runs."""
        with self._threads(sys.maxsize):
            yield
