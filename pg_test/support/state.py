"""Small graphs of state groups, and questions about the state tables."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from pg_test.support.database import Database
from pg_test.support.oracle import Description
from pg_test.support.waiting import wait_until

TASK = "state_groups"
STATE_TABLES = ("state_groups", "state_groups_state", "state_group_edges", "state_groups_pending_deletion")
HANDSHAKES = "SELECT pg_stat_get_tuples_inserted('state_groups_persisting'::regclass)"
# What we read of the tables of synapse_auto_compressor.
COMPRESSOR_TABLES = """
    CREATE TABLE IF NOT EXISTS state_compressor_state (
        room_id text, level_num int, max_size int, current_length int, current_head bigint,
        UNIQUE (room_id, level_num));
    CREATE TABLE IF NOT EXISTS state_compressor_progress (room_id text PRIMARY KEY, last_compressed bigint);"""


def event_id() -> str:
    return "$" + secrets.token_urlsafe(32)


def store_event(db: Database, room: str, group: int, event: str | None = None) -> str:
    event = event or event_id()
    db.main.execute(
        """WITH reference AS (INSERT INTO event_to_state_groups VALUES (%(event)s, %(group)s))
           INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering,
                               received_ts)
           VALUES (%(event)s, %(room)s, 'm.room.message', true, false, 1, nextval('events_stream_seq'),
                   extract(epoch FROM clock_timestamp()) * 1000)""",
        {"event": event, "group": group, "room": room},
    )
    if db.main is not db:
        db.main.close()  # so that offline works
    return event


def store_new_state(db: Database, room: str, parent: int) -> int:
    """Store a delta, and the event for which it was made."""
    group, event = int(db.value("SELECT nextval('state_group_id_seq')")), event_id()
    db.execute(
        """WITH own AS (INSERT INTO state_groups VALUES (%(id)s, %(room)s, %(event)s)),
                edge AS (INSERT INTO state_group_edges VALUES (%(id)s, %(parent)s))
           INSERT INTO state_groups_state VALUES (%(id)s, %(room)s, 'm.room.topic', '', %(event)s)""",
        {"id": group, "parent": parent, "room": room, "event": event},
    )
    store_event(db, room, group, event)
    return group


class Graph:
    """A healthy room whose first group, `base`, is in use."""

    def __init__(self, db: Database, room: str = "!room:example.org") -> None:
        self.db, self.room = db, room
        db.execute("INSERT INTO rooms (room_id, room_version) VALUES (%s, '10')", [room])
        self.base = self.group(None)
        self.event(self.base)

    def group(self, parent: int | None) -> int:
        group, event = int(self.db.value("SELECT nextval('state_group_id_seq')")), event_id()
        kind, key = ("m.room.member", f"@{group}:example.org") if parent else ("m.room.create", "")
        self.db.execute(
            """WITH own AS (INSERT INTO state_groups VALUES (%(id)s, %(room)s, %(event)s)),
                    edge AS (INSERT INTO state_group_edges SELECT %(id)s, %(parent)s WHERE %(parent)s::bigint > 0)
               INSERT INTO state_groups_state VALUES (%(id)s, %(room)s, %(kind)s, %(key)s, %(event)s)""",
            {"id": group, "parent": parent, "room": self.room, "event": event, "kind": kind, "key": key},
        )
        return group

    def chain(self, length: int) -> list[int]:
        """Unreferenced deltas on `base`, parents first."""
        groups = [self.base]
        for _ in range(length):
            groups.append(self.group(groups[-1]))
        return groups[1:]

    def refer(self, group: int) -> str:
        """Store an event without the handshake, as Synapse does for a rejected one."""
        return store_event(self.db, self.room, group)

    def event(self, group: int) -> None:
        """Store an event, and make it the room's latest."""
        own = """SELECT event_id FROM state_groups g
                 WHERE id = %s AND NOT EXISTS (SELECT FROM event_to_state_groups WHERE event_id = g.event_id)"""
        event = store_event(self.db, self.room, group, *self.db.column(own, [group]))
        self.db.execute("DELETE FROM event_forward_extremities WHERE room_id = %s", [self.room])
        self.db.execute("INSERT INTO event_forward_extremities VALUES (%s, %s)", [event, self.room])

    def existing(self, *groups: int) -> list[int]:
        return self.db.column("SELECT id FROM state_groups WHERE id = ANY (%s) ORDER BY 1", [list(groups)])

    def marked(self) -> list[int]:
        return self.db.column("SELECT state_group FROM state_groups_pending_deletion ORDER BY 1")


def pinned(db: Database) -> list[int]:
    return db.column("SELECT state_group FROM state_groups_persisting WHERE instance_name = 'synapse_prune' ORDER BY 1")


def handshake(db: Database) -> None:
    """Leave the trace that Synapse leaves with each event, and wait until the statistics show it."""
    before = db.value(HANDSHAKES)
    with db.connect() as synapse:
        process = synapse.info.backend_pid
        synapse.execute("""SET track_counts = on; INSERT INTO state_groups_persisting VALUES (0, 'master');
                           DELETE FROM state_groups_persisting WHERE state_group = 0""")
    has_left = "SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE pid = %s)"
    wait_until(lambda: db.value(has_left, [process]) and db.value(HANDSHAKES) != before, "the statistics")


def pass_grace(db: Database, *, later_event: bool = True) -> None:
    """Age our marks by two hours, and store an event: on a group that is in use, or with two databases on a new one."""
    db.execute("UPDATE synapse_prune.ledger SET marked_at = marked_at - interval '2 hours'")
    if later_event:
        query = """SELECT room_id, state_group FROM event_forward_extremities
                   JOIN event_to_state_groups USING (event_id) ORDER BY state_group LIMIT 1"""
        (store_event if db.main is db else store_new_state)(db, *db.row(query))
        handshake(db)


def row_count(db: Database) -> int:
    return sum(db.value(f"SELECT count(*) FROM {table}") for table in STATE_TABLES)


def checksums(db: Database, *tables: str) -> dict[str, str]:
    """Of the rows of these tables; by default of all tables, ours included."""
    everything = "SELECT oid::regclass::text FROM pg_class WHERE relkind = 'r' AND oid >= 16384"
    query = "SELECT md5(string_agg(t::text, '' ORDER BY t::text)) FROM {} t"
    return {table: db.value(query.format(table)) for table in tables or db.column(everything)}


def assert_clean(db: Database, before: Description) -> None:
    """There was garbage, now there is none, and every event has the state that it had."""
    after = db.oracle()
    assert before.garbage > 0
    assert after.digest == before.digest and after.clean, (before, after)


@contextmanager
def index_left_behind(db: Database, table: str, column: str, twin: int = 0) -> Iterator[None]:
    """Really damages an index that leads with this column: it misses whatever happens to the table in the block.

    Of several, `twin` picks one, from the oldest.
    """
    index = db.value(
        """SELECT indexrelid FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[0]
           WHERE indrelid = %s::regclass AND attname = %s ORDER BY 1 OFFSET %s LIMIT 1""",
        [table, column, twin],
    )
    flags = "UPDATE pg_index SET indisready = %(on)s, indisvalid = %(on)s WHERE indexrelid = %(index)s"
    for on in (False, True):
        db.execute(flags, {"on": on, "index": index})
        db.execute("UPDATE pg_class SET relhasindex = true WHERE oid = %s::regclass", [table])  # reloads the list
        if not on:
            yield


def take_purge_lock(db: Database, room: str) -> None:
    db.main.execute(
        """INSERT INTO worker_read_write_locks
           VALUES ('purge_pagination_lock', %s, 'master', true, 'token', extract(epoch FROM now()) * 1000)""",
        [room],
    )
