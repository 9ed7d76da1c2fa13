"""A digest of the room state that Synapse serves. Restart Synapse first, or it answers from its caches."""

import hashlib
from collections.abc import Iterable

from pg_test.support.api import ADMIN, Api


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
