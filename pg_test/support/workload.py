"""The rows of a synthetic homeserver.

Rooms grow the way Synapse grows them: a delta for each state event, a full snapshot
after 100 hops, forks, backfill, purged history, and leaked groups that nothing uses.
With `backfill` and `gaps` they also grow as those of a server that federates.
The same arguments give the same rows; only the cache timestamps follow the clock.
"""

import base64
import itertools
import random
import shutil
import tempfile
from collections import deque
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

MAX_HOPS = 100
BATCH = 70  # state events among the 100 events of one request for history
DAY_MS = 86_400_000
MEMBER = "m.room.member"
COLUMNS = {
    "state_groups": "id, room_id, event_id",
    "state_group_edges": "state_group, prev_state_group",
    "state_groups_state": "state_group, room_id, type, state_key, event_id",
    "event_to_state_groups": "event_id, state_group",
}

State = dict[tuple[str, str], str]


@dataclass
class Group:
    id: int
    hops: int


@dataclass
class Room:
    id: str
    purged: bool  # its early events are gone, as after purge_history
    state: State = field(default_factory=dict)
    members: list[str] = field(default_factory=list)
    past: deque[State] = field(default_factory=lambda: deque(maxlen=4))
    head: Group | None = None
    last_event: str | None = None
    unfetched: list[tuple[State, list[State]]] = field(default_factory=list)  # batches, each after its starting state


@dataclass(frozen=True)
class Workload:
    groups: int = 2000  # about
    rooms: int = 200
    leak: float = 0.15  # the share of steps that leak groups
    cache_rows: int = 0
    cache_days: int = 365  # the age of the oldest cache row
    seed: int = 1
    backfill: float = 0  # the share of rooms that are joined late, and whose history then arrives from new to old
    gaps: float = 0  # the share of steps that miss some events, and take the whole state instead

    def write_script(self, path: Path) -> None:
        """Write the rows as a psql script, for an empty Synapse schema."""
        with path.open("w") as script, ExitStack() as files:
            tables = {table: files.enter_context(tempfile.TemporaryFile("w+")) for table in COLUMNS}
            if self.groups:
                simulation = Simulation(self, tables)
                simulation.grow()
                simulation.dump(script)
            if self.cache_rows:
                script.write(cache_rows_script(self.cache_rows, self.cache_days))


class Simulation:
    def __init__(self, args: Workload, out: Mapping[str, IO[str]]) -> None:
        self.args, self.out = args, out
        self.random = random.Random(args.seed)
        self.last_id = 0
        self.rooms = [Room(f"!{self.token(13)}:example.org", n % 5 == 1) for n in range(args.rooms)]

    def token(self, size: int) -> str:
        return base64.urlsafe_b64encode(self.random.randbytes(size)).decode().rstrip("=")

    def event_id(self) -> str:
        return "$" + self.token(32)

    def write(self, table: str, *row: object) -> None:
        self.out[table].write("\t".join(map(str, row)) + "\n")

    def store(self, room: Room, parent: Group | None, delta: State, base: State) -> Group:
        """Store base + delta: as a delta on parent where the hop limit allows."""
        self.last_id += 1
        self.write("state_groups", self.last_id, room.id, self.event_id())
        if parent and parent.hops < MAX_HOPS:
            self.write("state_group_edges", self.last_id, parent.id)
            rows, hops = delta, parent.hops + 1
        else:
            rows, hops = base | delta, 0
        for (kind, key), event in rows.items():
            self.write("state_groups_state", self.last_id, room.id, kind, key, event)
        return Group(self.last_id, hops)

    def refer(self, room: Room, group: Group) -> str | None:
        if room.purged and group.id < self.args.groups // 2:
            return None
        for _ in range(self.random.choice((1, 1, 2, 4))):
            event = self.event_id()
            self.write("event_to_state_groups", event, group.id)
        return event

    def change(self, room: Room, may_join: bool = True) -> State:
        roll = self.random.random()
        if may_join and (len(room.members) < 3 or roll < 0.25):
            room.members.append(f"@{self.token(7).lower()}:example.org")
            return {(MEMBER, room.members[-1]): self.event_id()}
        if roll < 0.95:  # a few members make most of the changes
            member = room.members[int(len(room.members) * self.random.random() ** 3)]
            return {(MEMBER, member): self.event_id()}
        return {(self.random.choice(("m.room.topic", "m.room.power_levels")), ""): self.event_id()}

    def advance(self, room: Room, delta: State) -> None:
        room.head = self.store(room, room.head, delta, room.state)
        room.state.update(delta)
        room.last_event = self.refer(room, room.head)
        if room.head.hops == 50:
            room.past.append(dict(room.state))

    def happens(self, share: float) -> bool:
        """An option that is off draws no number, and so changes no row."""
        return share > 0 and self.random.random() < share

    def miss(self, room: Room, changes: int) -> None:
        """The room changes unseen. That is one batch for backfill."""
        before, deltas = dict(room.state), [self.change(room) for _ in range(changes)]
        for delta in deltas:
            room.state.update(delta)
        room.unfetched.append((before, deltas))

    def take_whole_state(self, room: Room) -> None:
        """The state before an event is stored as a snapshot, which no event uses."""
        room.head = self.store(room, None, {}, room.state)
        self.advance(room, self.change(room))

    def join_late(self, room: Room) -> None:
        room.state["m.room.create", ""] = self.event_id()
        for _ in range(self.random.randint(2, 8)):
            self.miss(room, BATCH)
        self.take_whole_state(room)

    def fetch_batch(self, room: Room) -> None:
        """The newest that is missing, so each snapshot has a higher id and older state than the last."""
        state, deltas = room.unfetched.pop()
        group = self.store(room, None, {}, state)
        for delta in deltas:
            group = self.store(room, group, delta, state)
            state.update(delta)
            self.refer(room, group)

    def step(self, room: Room) -> None:
        roll = self.random.random()
        if room.head is None and self.happens(self.args.backfill):
            self.join_late(room)
        elif room.unfetched and self.happens(0.2):
            self.fetch_batch(room)
        elif room.head and self.happens(self.args.gaps):
            self.miss(room, self.random.randint(10, 30))
            self.take_whole_state(room)
        elif room.head is None:
            self.advance(room, {("m.room.create", ""): self.event_id()} | self.change(room))
        elif roll < self.args.leak:  # one group or a short chain that no event uses
            group, seen = room.head, State()
            for _ in range(self.random.choice((1, 1, 1, 2, 3))):
                seen |= self.change(room, may_join=False)
                group = self.store(room, group, seen, room.state)
        elif roll < self.args.leak + 0.05:  # a fork, then its resolution
            side = self.change(room)
            self.refer(room, self.store(room, room.head, side, room.state))
            self.advance(room, self.change(room))
            self.advance(room, side)
        elif roll < self.args.leak + 0.052 and room.past:  # backfill: old state, stored whole
            old = self.random.choice(room.past)
            self.refer(room, self.store(room, None, self.change(room, may_join=False), old))
        else:
            self.advance(room, self.change(room))

    def grow(self) -> None:
        weights = list(itertools.accumulate(1 / n for n in range(1, len(self.rooms) + 1)))
        while self.last_id < self.args.groups:
            self.step(self.random.choices(self.rooms, cum_weights=weights)[0])
        for room in self.rooms:
            self.advance(room, self.change(room))

    def dump(self, script: IO[str]) -> None:
        for table, rows in self.out.items():
            script.write(f"COPY {table} ({COLUMNS[table]}) FROM STDIN;\n")
            rows.seek(0)
            shutil.copyfileobj(rows, script)
            script.write("\\.\n")
        for n, room in enumerate(self.rooms, 1):
            script.write(f"""
INSERT INTO rooms (room_id, room_version) VALUES ('{room.id}', '10');
INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
VALUES ('{room.last_event}', '{room.id}', '{MEMBER}', true, false, 1, {n});
INSERT INTO event_forward_extremities (event_id, room_id) VALUES ('{room.last_event}', '{room.id}');""")
        script.write(f"DO $$ BEGIN PERFORM setval('events_stream_seq', {len(self.rooms)});")
        script.write(f"PERFORM setval('state_group_id_seq', {self.last_id}); END $$;\n")


def cache_rows_script(rows: int, days: int) -> str:
    """Three writers, gaps in the ids, and one writer whose clock is 90 seconds slow."""
    return f"""
INSERT INTO cache_invalidation_stream_by_instance
SELECT n + n / 7, (ARRAY['master', 'persister1', 'persister2'])[1 + n % 3], 'get_users_in_room',
       ARRAY['!' || md5(n::text) || ':example.org'],
       (extract(epoch FROM now()) * 1000 - ({rows} - n) * {days * DAY_MS}::numeric / {rows})::bigint
       - CASE WHEN n % 3 = 2 THEN 90000 ELSE 0 END
FROM generate_series(1, {rows}::bigint) AS n;
DO $$ BEGIN PERFORM setval('cache_invalidation_stream_seq', {rows + rows // 7}); END $$;
"""
