"""Clients that carry on through outages, and remember what Synapse has acknowledged."""

import random
import secrets
import threading
import time
from collections import Counter
from dataclasses import dataclass, field

from pg_test.support.api import ADMIN, CLIENT, Api, User

NOTE = "org.example.note"
ROOMS = 4
PAUSE_SECONDS = 0.25  # between one client's requests, so that a small machine keeps up


@dataclass
class Room:
    id: str
    owner: User
    # Each event that was acknowledged and has not been purged; for a note, with its state key.
    events: list[tuple[str, str | None]] = field(default_factory=list)


class Traffic:
    def __init__(self, api: Api, seed: int) -> None:
        self.api, self.seed, self.stop = api, seed, threading.Event()
        self.users = [api.register(f"user{n}") for n in range(12)]
        self.rooms: list[Room] = []
        self.acknowledged: Counter[str] = Counter()
        while len(self.rooms) < ROOMS:
            self.create_room()

    def create_room(self) -> None:
        owner = self.api.admin
        if created := self.api.call(owner, "POST", f"{CLIENT}/createRoom", {"preset": "public_chat"}):
            self.rooms.append(Room(created["room_id"], owner))

    def act(self, dice: random.Random) -> None:
        room, user, word, roll = (
            dice.choice(list(self.rooms)),
            dice.choice(self.users),
            secrets.token_hex(4),
            dice.random(),
        )
        call, path, key = self.api.call, f"{CLIENT}/rooms/{room.id}", None
        if room.id not in user.joined:
            kind, answer = "joins", call(user, "POST", f"{path}/join")
            user.joined.update([room.id] if answer else [])
        elif roll < 0.2:  # Synapse stores the group, and then refuses the event
            kind, answer = "leaks", call(user, "PUT", f"{path}/state/m.room.topic", {"topic": word}, expect=403)
        elif roll < 0.25:
            user.joined.discard(room.id)
            kind, answer = "leaves", call(user, "POST", f"{path}/leave")
        elif roll < 0.45:
            content = {"membership": "join", "displayname": word}
            kind, answer = "state changes", call(user, "PUT", f"{path}/state/m.room.member/{user.id}", content)
        elif roll < 0.75:
            key = str(dice.randrange(30))
            kind, answer = "state changes", call(room.owner, "PUT", f"{path}/state/{NOTE}/{key}", {"text": word})
        else:
            kind, answer = (
                "sends",
                call(user, "PUT", f"{path}/send/m.room.message/{word}", {"msgtype": "m.text", "body": word}),
            )
        self.acknowledged.update([kind] if answer else [])
        if "event_id" in answer:
            room.events.append((answer["event_id"], key))

    def administer(self, turn: int) -> None:
        """Purges part of a room's history, or deletes a room. The first room keeps all its events."""
        if turn % 3 == 2 and len(self.rooms) >= ROOMS:
            room = self.rooms.pop()
            self.acknowledged["room deletions"] += bool(
                self.api.call(self.api.admin, "DELETE", f"/_synapse/admin/v2/rooms/{room.id}", {"purge": True})
            )
        elif len((room := self.rooms[1 + turn % (len(self.rooms) - 1)]).events) > 12:
            body = {"purge_up_to_event_id": room.events[len(room.events) // 3][0], "delete_local_events": True}
            del room.events[: len(room.events) // 3 + 5]  # forks make the order a little loose
            self.acknowledged["history purges"] += bool(
                self.api.call(self.api.admin, "POST", f"{ADMIN}/purge_history/{room.id}", body)
            )
        if len(self.rooms) < ROOMS:
            self.create_room()

    def chat(self, number: int) -> None:
        dice = random.Random(f"{self.seed}-{number}")
        while not self.stop.is_set():
            self.act(dice)
            time.sleep(PAUSE_SECONDS)

    def keep_house(self) -> None:
        turn = 0
        while not self.stop.wait(8):
            self.administer(turn)
            turn += 1
