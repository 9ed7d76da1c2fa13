"""Describe a database's state groups, independently of the extension. Memory is O(rows)."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from psycopg import Connection, sql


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


def describe(connection: Connection[Any], schema: str) -> Description:
    def rows(columns: str, table: str) -> Iterator[list[bytes]]:
        query = f"COPY (SELECT {columns} FROM {sql.Identifier(schema, table).as_string()}) TO STDOUT"
        with connection.cursor().copy(query) as lines:
            for line in lines:
                yield bytes(line)[:-1].split(b"\t")

    # One snapshot for all tables: otherwise a group that is made meanwhile would look lost.
    connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    groups = {int(g) for (g,) in rows("id", "state_groups")}
    used = {int(g) for (g,) in rows("DISTINCT state_group", "event_to_state_groups")}
    parents, children = defaultdict(list), defaultdict(list)
    for child, parent in rows("DISTINCT state_group, prev_state_group", "state_group_edges"):
        parents[int(child)].append(int(parent))
        children[int(parent)].append(int(child))
    deltas = defaultdict(list)
    for owner, kind, key, event in rows("state_group, type, state_key, event_id", "state_groups_state"):
        name = kind + b"\t" + key
        deltas[int(owner)].append((name, fingerprint(name + b"\t" + event)))
    connection.execute("COMMIT")

    live, todo = set(), list(used)
    while todo:
        if (group := todo.pop()) not in live:
            live.add(group)
            todo += parents.get(group, ())

    # Walk each tree once, keeping the state and the sum of its entries' fingerprints.
    state: dict[bytes, int] = {}
    resolved: dict[int, int] = {}
    hops: dict[int, int] = {}
    stack: list[tuple[int, int, int] | list[tuple[bytes, int]]] = [(g, 0, 0) for g in sorted(live) if g not in parents]
    while stack:
        if isinstance(item := stack.pop(), list):  # leaving a group: undo its delta
            state.update(reversed(item))
            continue
        group, total, depth = item
        if group in resolved:
            continue
        undo = []
        for name, value in sorted(deltas.get(group, ())):
            undo.append((name, state.get(name, 0)))
            total += value - state.get(name, 0)
            state[name] = value
        resolved[group], hops[group] = total, depth
        stack.append(undo)
        stack += [(c, total, depth + 1) for c in sorted(children.get(group, ())) if c in live]

    depths = [hops[g] for g in used if g in hops] or [0]
    digest = hashlib.sha256(repr([(g, resolved.get(g)) for g in sorted(used)]).encode())
    return Description(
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
