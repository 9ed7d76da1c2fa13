"""What happens to a server that federates, room after room.

`old` makes a room and fills it, and `peer` takes part. `ours` joins late, fetches history, gets bad events, is cut off,
purges history and leaves. It also has a room of its own, which the others join. Each server's administrator stays in
every room. For the task remote_history there are also busy rooms, in which the others say nearly everything.
"""

import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar
from urllib.parse import quote

from pg_test.support.api import CLIENT, Json, User
from pg_test.support.federation import Federation, Node

T = TypeVar("T")
NOTE = "org.example.note"  # state that every member may set
VERSIONS = ("10", "12", "6", "11")
UNSEEN_STEPS = 130  # over one batch of backfill
GAP_STEPS = 25  # more events than a server asks for before it takes the whole state instead
BAD_PAIRS = 3
BUSY_VERSIONS = ("10", "12", "11")
MESSAGES = 12  # from each other server, in each busy room, after each step


class Story:
    def __init__(self, federation: Federation, seed: int, purges_itself: bool = True) -> None:
        self.purges_itself, self.hosted = purges_itself, ""
        self.federation, self.dice = federation, random.Random(seed)
        self.old, self.peer, self.ours = federation.nodes
        self.rooms: list[str] = []  # the newest first
        self.busy_rooms: list[str] = []
        self.purged_below: dict[str, int] = {}  # the depth in each room, set before the purge begins
        self.done: Counter[str] = Counter()
        self.no_kill = threading.Lock()  # Synapse exits if it starts without its database

    def run(self, until: float) -> None:
        """The first room goes through every step, however long that takes."""
        history = self.purge if self.purges_itself else self.read_back
        if not self.purges_itself:
            self.open_busy_rooms()
        steps = (
            self.new_room,
            self.join,
            self.bad_events,
            self.split,
            history,
            self.host,
            self.rejoin,
            self.stay_outside,
        )
        for turn, step in enumerate(itertools.cycle(steps)):
            if turn >= len(steps) and time.monotonic() > until and step != self.join:
                return
            print(f"{time.strftime('%X')} {step.__name__}", flush=True)
            step()
            self.converse()

    def talk(self, steps: int, *nodes: Node, rooms: list[str] | None = None, newcomers: float = 0.2) -> None:
        """By default in the newest room, and in the oldest, which so keeps growing."""
        dice = {node: random.Random(self.dice.random()) for node in self.federation.nodes}
        chosen = rooms or [self.rooms[0], self.rooms[-1]]
        self.federation.each(lambda node: node.chatter(dice[node], chosen, steps, newcomers), *nodes)

    def create(self, **options: object) -> str:
        return self.old.api.create_room(self.old.api.admin, **options)

    def peer_joins(self, user: User, room: str) -> None:
        self.peer.insist(lambda: self.peer.join(user, room, self.old), "peer to join")

    def new_room(self) -> None:
        self.version = VERSIONS[len(self.rooms) % len(VERSIONS)]
        room = self.create(room_version=self.version, power_level_content_override={"events": {NOTE: 0}})
        self.talk(UNSEEN_STEPS, self.old, rooms=[room], newcomers=0.6)
        self.peer_joins(self.peer.api.admin, room)
        self.rooms.insert(0, room)
        self.talk(10, self.old, self.peer, rooms=[room])

    def join(self) -> None:
        """The others talk meanwhile, so that events arrive while ours has only part of the state."""

        def act(node: Node) -> None:
            if node is self.ours:
                self.fast_join()
            self.talk(12, node, rooms=self.rooms[:1])

        self.federation.each(act)
        self.wait_for_full_state()
        self.ours.scroll_back(self.rooms[0], pages=10)
        self.talk(15)

    def despite_crashes(self, attempt: Callable[[], T | None], what: str) -> T:
        """A database error in a join or a resync leaves Synapse stuck until it is restarted."""
        for seconds in (15, 45, 120):
            with suppress(TimeoutError):
                return self.ours.insist(attempt, what, seconds)
            print(f"restarting ours, which is stuck: waited {seconds} s for {what}", flush=True)
            with self.no_kill:
                self.ours.homeserver.restart()
            self.done["restarts of a stuck Synapse"] += 1
        return self.ours.insist(attempt, what)

    def fast_join(self) -> None:
        self.despite_crashes(lambda: self.ours.join(self.ours.api.admin, self.rooms[0], self.old), "a fast join")

    def wait_for_full_state(self) -> None:
        self.despite_crashes(lambda: not self.ours.rows("SELECT FROM partial_state_rooms"), "the resync")

    def event(self, sender: str, member_event: str, kind: str, after: list[str]) -> Json:
        """A state event in the newest room, as a faulty server might make it."""
        room = self.rooms[0]
        kinds = ["m.room.power_levels"] + ["m.room.create"] * (self.version != "12")
        query = "SELECT event_id FROM current_state_events WHERE room_id = %s AND type = ANY (%s)"
        auth = [event for (event,) in self.ours.rows(query, [room, kinds])]
        query = "SELECT max(depth), max(origin_server_ts) FROM events WHERE event_id = ANY (%s)"
        ((depth, sent),) = self.ours.rows(query, [after])
        return {
            "room_id": room,
            "sender": sender,
            "type": kind,
            "state_key": sender,
            "content": {},
            "auth_events": [*auth, member_event],
            "prev_events": after,
            "depth": depth + 1,
            "origin_server_ts": sent + 1,
        }

    def membership(self, user: str, membership: str) -> str:
        """Waits until ours knows of it, and gives its event."""
        query = "SELECT event_id FROM current_state_events WHERE (room_id, state_key, membership) = (%s, %s, %s)"
        params = [self.rooms[0], user, membership]

        def known() -> list[tuple[str]]:
            if not (rows := self.ours.rows(query, params)):
                self.peer.say(self.peer.api.admin, self.rooms[0])  # ours may have dropped it in a crash
            return rows

        return self.despite_crashes(known, f"ours to see {user} {membership}")[0][0]

    def deliver(self, event: Json) -> str:
        def stored() -> str | None:
            event_id = self.federation.send_as_peer(self.version, event)
            query = "SELECT FROM event_to_state_groups WHERE event_id = %s"
            return event_id if self.ours.rows(query, [event_id]) else None

        return self.despite_crashes(stored, "ours to store a bad event")

    def bad_events(self) -> None:
        """Someone who has left writes from before that: a soft failure. Then a member without the power for it writes
        after both branches: a rejection, which alone uses the group that resolves them, and without the handshake.
        """
        room, member = self.rooms[0], self.peer.api.admin.id
        for _ in range(BAD_PAIRS):
            leaver = self.peer.new_user()
            self.peer_joins(leaver, room)
            joined = self.membership(leaver.id, "join")
            self.peer.leave(leaver, room)
            left = self.membership(leaver.id, "leave")
            soft_failed = self.deliver(self.event(leaver.id, joined, NOTE, [joined]))
            self.deliver(self.event(member, self.membership(member, "join"), "org.example.rule", [soft_failed, left]))
            self.talk(3)

    def split(self) -> None:
        """Each side goes on alone, so that the rooms fork and ours has a gap."""
        others, each = (self.old, self.peer), self.federation.each
        self.ours.homeserver.stop()
        banned = [user for user in self.ours.users if self.rooms[0] in user.joined][:1]
        for user in banned:
            self.old.api.call(self.old.api.admin, "POST", f"{CLIENT}/rooms/{self.rooms[0]}/ban", {"user_id": user.id})
        self.talk(GAP_STEPS, *others)
        self.converse(*others)
        with self.no_kill:
            each(lambda node: node.homeserver.start() if node is self.ours else node.homeserver.stop())
        self.talk(GAP_STEPS, self.ours)
        self.converse(self.ours)
        self.ours.users = [user for user in self.ours.users if user not in banned]  # from now on they would be refused
        each(lambda node: node.homeserver.start(), *others)
        self.talk(15)
        self.ours.scroll_back(self.rooms[0], pages=4)
        self.done["splits"] += 1

    def purge(self) -> None:
        """The older half of the newest room, some of which is then fetched again."""
        room = self.rooms[0]
        query = """SELECT event_id, topological_ordering FROM events JOIN event_to_state_groups USING (event_id)
                   WHERE room_id = %s ORDER BY 2"""
        events = self.ours.rows(query, [room])
        event, self.purged_below[room] = events[len(events) // 2]

        def purged() -> bool:
            try:
                self.ours.api.purge_history(room, event)
            except (RuntimeError, TimeoutError):
                return False
            return True

        self.despite_crashes(purged, "a purge")
        self.done["history purges"] += 1
        self.talk(10)
        self.ours.scroll_back(room, pages=self.dice.choice((1, 10)))

    def open_busy_rooms(self) -> None:
        self.busy_rooms = [self.create(room_version=version) for version in BUSY_VERSIONS]
        with self.no_kill:
            for room, node in itertools.product(self.busy_rooms, (self.peer, self.ours)):
                assert node.join(node.api.admin, room, self.old), node.api.errors
                node.insist(node.has_caught_up, "the full state")

    def converse(self, *nodes: Node) -> None:
        """In the busy rooms, where ours says a word now and then."""
        dice = {node: random.Random(self.dice.random()) for node in self.federation.nodes}

        def say(node: Node) -> None:
            for room in self.busy_rooms:
                for _ in range(dice[node].randrange(3) if node is self.ours else MESSAGES):
                    node.say(node.api.admin, room)
                if node is not self.ours:
                    node.chatter(dice[node], [room], 1, newcomers=0.2)

        self.federation.each(say, *nodes)

    def read_back(self) -> None:
        """Some of what was purged is fetched, to be purged again. The last busy room is left until the end."""
        self.ours.scroll_back(self.dice.choice(self.busy_rooms[:-1]), pages=self.dice.choice((4, 10)))

    def host(self) -> None:
        """Ours answers each join from its list of forward extremities. No kill falls here."""
        ours = self.ours
        with self.no_kill:
            self.hosted = (
                self.hosted
                or ours.need(ours.api.admin, "POST", f"{CLIENT}/createRoom", {"preset": "public_chat"})["room_id"]
            )
            for node in (self.old, self.peer):
                ours.insist(lambda: ours.say(ours.api.admin, self.hosted), "ours to take a message")
                user, errors = node.new_user(), len(node.api.errors)
                node.insist(lambda node=node, user=user: node.join(user, self.hosted, ours), "a join")  # type: ignore[misc]
                assert "too old" not in str(node.api.errors[errors:]), node.api.errors[errors:]
                node.insist(node.has_caught_up, "the full state")
                node.leave(user, self.hosted)  # so that its next join goes through ours again
                self.done["joins through ours"] += 1

    def rejoin(self) -> None:
        room = self.rooms[0]
        for user in [*self.ours.users, self.ours.api.admin]:
            if room in user.joined:
                self.ours.leave(user, room)
        self.talk(GAP_STEPS, self.old, rooms=[room])
        self.fast_join()
        self.wait_for_full_state()
        self.ours.scroll_back(room, pages=3)
        self.talk(10)

    def stay_outside(self) -> None:
        """An open invitation, a rejected one and a knock: rooms of which ours has an event, but no state."""
        guest, owner = self.ours.api.admin, self.old.api.admin
        for rejects in (False, True):
            room = self.create(preset="private_chat")
            self.old.api.call(owner, "POST", f"{CLIENT}/rooms/{room}/invite", {"user_id": guest.id})
            if rejects:
                self.ours.leave(guest, room)
        rule = {"type": "m.room.join_rules", "content": {"join_rule": "knock"}}
        room = self.create(preset="private_chat", initial_state=[rule])
        self.ours.api.call(guest, "POST", f"{CLIENT}/knock/{quote(room)}?server_name={self.old.name}")
