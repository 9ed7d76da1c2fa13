"""One large room, stored as a server that joined last would store it, or as one that saw it all happen.

Event 0 creates the room, and each later event is a join. Both ways give each event the same id and the same state.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pg_test.support.database import Database
from pg_test.support.workload import MAX_HOPS

ROOM = "!large:example.org"
HISTORY = """
    CREATE TEMP TABLE history ON COMMIT DROP AS
    SELECT n, CASE n WHEN 0 THEN 'm.room.create' ELSE 'm.room.member' END AS type,
           CASE n WHEN 0 THEN '' ELSE '@' || left(md5(n::text), 10) || ':example.org' END AS state_key,
           '$' || translate(encode(sha256(n::text::bytea), 'base64'), '+/=', '-_') AS event_id
    FROM generate_series(0, %s::int) n"""
STORE = """
    WITH plan AS (SELECT id + %(offset)s AS id, parent + %(offset)s AS parent, first, last, is_used, event_id
                  FROM unnest(%(id)s::bigint[], %(parent)s::bigint[], %(first)s::int[], %(last)s::int[],
                              %(is_used)s::boolean[]) AS p(id, parent, first, last, is_used)
                  JOIN history ON n = last ORDER BY 1),
         groups AS (INSERT INTO state_groups SELECT id, %(room)s, event_id FROM plan),
         edges AS (INSERT INTO state_group_edges SELECT id, parent FROM plan WHERE parent IS NOT NULL),
         used AS (INSERT INTO event_to_state_groups SELECT event_id, id FROM plan WHERE is_used)
    INSERT INTO state_groups_state
    SELECT id, %(room)s, h.type, h.state_key, h.event_id
    FROM plan, LATERAL (SELECT * FROM history WHERE n BETWEEN first AND last OFFSET 0) h"""
HEAD = """
    WITH head AS (SELECT event_id FROM history ORDER BY n DESC LIMIT 1),
         extremity AS (INSERT INTO event_forward_extremities SELECT event_id, %(room)s FROM head)
    INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
    SELECT event_id, %(room)s, 'm.room.member', true, false, 1, nextval('events_stream_seq') FROM head"""


class Group(NamedTuple):
    """Holds the rows of the events from `first` to `last`."""

    id: int
    parent: int | None
    first: int
    last: int
    is_used: bool


def batch(ids: Iterator[int], start: int, end: int) -> Iterator[Group]:
    """A snapshot of the state after event `start`, and a group for each later event up to `end`."""
    group = Group(next(ids), None, 0, start, is_used=start == 0)
    yield group
    for hops, event in enumerate(range(start + 1, end + 1), 1):
        is_snapshot = hops % (MAX_HOPS + 1) == 0
        group = Group(next(ids), None if is_snapshot else group.id, 0 if is_snapshot else event, event, is_used=True)
        yield group


def load(db: Database, members: int, snapshots: int, in_order: bool = False) -> None:
    """Our user joins after `members` others, and their history then arrives in `snapshots` batches, from new to old.

    That is about `members * snapshots / 2` rows.
    """
    if not 0 < snapshots <= members:
        raise ValueError("there must be from one snapshot to one for each member")
    bounds = [0] if in_order else [members * n // snapshots for n in range(snapshots + 1)]
    ids, batches = itertools.count(), list(itertools.pairwise([*bounds, members + 1]))
    groups = [group for start, end in reversed(batches) for group in batch(ids, start, end)]
    columns = {name: [getattr(group, name) for group in groups] for name in Group._fields}
    with db.session.transaction():
        offset = db.value("SELECT nextval('state_group_id_seq')")
        db.execute("SELECT setval('state_group_id_seq', %s)", [offset + len(groups)])
        db.execute("INSERT INTO rooms (room_id, room_version) VALUES (%s, '10')", [ROOM])
        db.execute(HISTORY, [members + 1])
        db.execute("CREATE INDEX ON history (n); ANALYZE history")
        # Building an index afterwards is several times quicker than keeping it up.
        indexes = db.rows("SELECT indexname, indexdef FROM pg_indexes WHERE tablename = 'state_groups_state'")
        for name, _ in indexes:
            db.execute(f"DROP INDEX {name}")
        db.execute(STORE, columns | {"offset": offset, "room": ROOM})
        for _, definition in indexes:
            db.execute(definition)
        db.execute(HEAD, {"room": ROOM})
    db.execute("VACUUM ANALYZE")
