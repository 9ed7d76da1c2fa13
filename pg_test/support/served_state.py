"""The room state that Synapse serves. Restart Synapse first, or it answers from its caches."""

import hashlib
from collections.abc import Iterable

from pg_test.support.api import ADMIN, Api
from pg_test.support.database import Database
from pg_test.support.oracle import state_fingerprint


def sample(api: Api, every: int = 5, rooms: Iterable[str] | None = None, current: bool = True) -> list[str]:
    """What to ask for: the state at every nth event, and the current state, which later traffic changes."""
    paths = []
    for room in rooms or [room["room_id"] for room in api.rooms()]:
        events = api.timeline(room)[::-every]  # backwards, to include the latest
        paths += [f"{room}/state"] * current + [f"{room}/context/{event}?limit=0" for event in events]
    return paths


def digest(api: Api, paths: Iterable[str] | None = None) -> str:
    total = hashlib.sha256()
    for path in sample(api) if paths is None else paths:
        state = api.need(api.admin, "GET", f"{ADMIN}/rooms/{path}")["state"]
        total.update(repr((path, sorted((e["type"], e["state_key"], e["event_id"]) for e in state))).encode())
    return total.hexdigest()[:16]


def questions(db: Database, every: int) -> dict[str, str]:
    """Events, with their rooms: every nth, and one on or just after each snapshot.

    Unlike `sample`, it finds backfilled events too. It leaves out rejected ones, which Synapse does not serve.
    """
    query = """
        WITH served AS (SELECT event_id, room_id, state_group, row_number() OVER (ORDER BY stream_ordering) AS n
                        FROM events JOIN event_to_state_groups USING (event_id)
                        WHERE NOT outlier AND event_id NOT IN (SELECT event_id FROM rejections))
        SELECT event_id, room_id FROM served WHERE n %% %s = 0
        UNION (SELECT DISTINCT ON (snapshot) event_id, room_id
               FROM served LEFT JOIN state_group_edges USING (state_group),
                    coalesce(prev_state_group, state_group) AS snapshot
               WHERE snapshot NOT IN (SELECT state_group FROM state_group_edges) ORDER BY snapshot, n)"""
    return dict(db.rows(query, [every]))


def event_states(api: Api, rooms_of_events: dict[str, str]) -> dict[str, int]:
    """The state after each event, to compare with `Database.event_states()`."""
    states = {}
    for event, room in rooms_of_events.items():
        state = api.need(api.admin, "GET", f"{ADMIN}/rooms/{room}/context/{event}?limit=0")["state"]
        states[event] = state_fingerprint((e["type"], e["state_key"], e["event_id"]) for e in state)
    return states
