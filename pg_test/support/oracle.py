"""Describe a database's state groups, independently of the extension. Memory is O(rows)."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from psycopg import Connection, sql

Entry = tuple[int, int]  # the group that a key's value comes from, and the fingerprint of both
ABSENT: Entry = (-(2**63), 0)


class Description(NamedTuple):
    digest: str  # of the resolved state of every group that an event uses: nothing may change it
    groups: int
    garbage: int
    state_rows: int
    garbage_rows: int
    garbage_edges: int
    max_hops: int
    mean_hops: float
    broken: int  # groups that are needed, but missing or unresolvable

    @property
    def clean(self) -> bool:
        return not (self.garbage or self.garbage_rows or self.garbage_edges or self.broken)


def fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=12).digest(), "big")


def state_fingerprint(state: Iterable[tuple[str, str, str]]) -> int:
    """What `resolve` gives for these types, state keys and event ids, if COPY would escape none of them."""
    return sum(fingerprint("\t".join(entry).encode()) for entry in state)


def with_ancestors(groups: Iterable[int], parents: dict[int, list[int]]) -> set[int]:
    found, todo = set(), list(groups)
    while todo:
        if (group := todo.pop()) not in found:
            found.add(group)
            todo += parents.get(group, ())
    return found


@contextmanager
def one_snapshot(connection: Connection[Any]) -> Iterator[None]:
    """For all tables: otherwise a group that is made meanwhile would look lost."""
    connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    yield
    connection.execute("COMMIT")


def describe(connection: Connection[Any], schema: str, main_schema: str) -> Description:
    with one_snapshot(connection):
        return resolve(connection, schema, main_schema)[0]


def event_states(connection: Connection[Any]) -> dict[str, int | None]:
    """A fingerprint of the state after each event."""
    with one_snapshot(connection):
        _, states = resolve(connection)
        references = connection.execute("SELECT event_id, state_group FROM event_to_state_groups")
        return {event: states.get(group) for event, group in references}


def resolve(
    connection: Connection[Any], schema: str = "public", main_schema: str = "public"
) -> tuple[Description, dict[int, int]]:
    """Also gives a fingerprint of each live group's state. Call it within `one_snapshot`.

    As in Synapse, a key's value is that of the highest id among a group and its ancestors, not that of the nearest.
    """

    def rows(columns: str, table: str, schema: str = schema) -> Iterator[list[bytes]]:
        query = f"COPY (SELECT {columns} FROM {sql.Identifier(schema, table).as_string()}) TO STDOUT"
        with connection.cursor().copy(query) as lines:
            for line in lines:
                yield bytes(line)[:-1].split(b"\t")

    groups = {int(g) for (g,) in rows("id", "state_groups")}
    used = {int(g) for (g,) in rows("DISTINCT state_group", "event_to_state_groups", main_schema)}
    parents, children = defaultdict(list), defaultdict(list)
    for child, parent in rows("DISTINCT state_group, prev_state_group", "state_group_edges"):
        parents[int(child)].append(int(parent))
        children[int(parent)].append(int(child))
    deltas = defaultdict(list)
    for owner, kind, key, event in rows("state_group, type, state_key, event_id", "state_groups_state"):
        name = kind + b"\t" + key
        deltas[int(owner)].append((name, fingerprint(name + b"\t" + event)))
    live = with_ancestors(used, parents)

    # Walk each tree once, keeping the state and the sum of its entries' fingerprints.
    state: dict[bytes, Entry] = {}
    resolved: dict[int, int] = {}
    hops: dict[int, int] = {}
    stack: list[tuple[int, int, int] | list[tuple[bytes, Entry]]] = [
        (g, 0, 0) for g in sorted(live) if g not in parents
    ]
    while stack:
        if isinstance(item := stack.pop(), list):  # leaving a group: undo its delta
            state.update(reversed(item))
            continue
        group, total, depth = item
        if group in resolved:
            continue
        undo = []
        for source in with_ancestors([group], parents) if len(parents.get(group, ())) > 1 else [group]:
            for name, value in sorted(deltas.get(source, ())):
                old_source, old_value = old = state.get(name, ABSENT)
                if source >= old_source:
                    undo.append((name, old))
                    total += value - old_value
                    state[name] = source, value
        resolved[group], hops[group] = total, depth
        stack.append(undo)
        stack += [(c, total, depth + 1) for c in sorted(children.get(group, ())) if c in live]

    depths = [hops[g] for g in used if g in hops] or [0]
    digest = hashlib.sha256(repr([(g, resolved.get(g)) for g in sorted(used)]).encode())
    description = Description(
        digest=digest.hexdigest()[:16],
        groups=len(groups),
        garbage=len(groups - live),
        state_rows=sum(map(len, deltas.values())),
        garbage_rows=sum(len(d) for g, d in deltas.items() if g not in live),
        garbage_edges=sum(len(p) for g, p in parents.items() if g not in live),
        max_hops=max(depths),
        mean_hops=round(sum(depths) / len(depths), 1),
        broken=len(live - groups) + len(live - resolved.keys()),
    )
    return description, resolved
