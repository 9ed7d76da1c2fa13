"""Very many small state groups, half of them garbage, with the rooms taking turns. Ten million take about 6 GB.

Step i makes the live group 2i + 2, at place i / rooms of its room, and the dead group 2i + 1 beside it.
"""

from pg_test.support.database import Database

SCRIPT = """
    CREATE TEMP VIEW steps AS
    SELECT 2 * i + 2 AS id, i / {rooms} AS place, '$' || md5(i::text) AS event_id, i,
           '!' || left(md5((i % {rooms})::text), 18) || ':example.org' AS room_id
    FROM generate_series(0::bigint, {groups} / 2 - 1) i;
    INSERT INTO rooms (room_id, room_version) SELECT room_id, '10' FROM steps WHERE i < {rooms};
    INSERT INTO state_groups SELECT id - dead, room_id, event_id FROM steps, (VALUES (1), (0)) v (dead)
    WHERE place > 0 OR dead = 0;
    INSERT INTO state_group_edges SELECT id - dead, id - 2 * {rooms} FROM steps, (VALUES (1), (0)) v (dead)
    WHERE place > 0 AND (dead = 1 OR place % 100 > 0);
    INSERT INTO state_groups_state SELECT r.* FROM steps, LATERAL (
        SELECT id - 1, room_id, 'm.room.member', '@guest' || n || ':example.org', event_id
        FROM generate_series(1, 2) n WHERE place > 0
      UNION ALL
        SELECT id, room_id, 'm.room.member', '@user' || place % 20 || ':example.org', event_id WHERE place % 100 > 0
      UNION ALL
        SELECT id, room_id, 'm.room.create', '', '$' || md5(room_id) WHERE place % 100 = 0
      UNION ALL
        SELECT id, room_id, 'm.room.member', '@user' || n || ':example.org',
               '$' || md5((i - (20 - n) % 20 * {rooms})::text)
        FROM generate_series(0, 19) n WHERE place % 100 = 0) r;
    INSERT INTO event_to_state_groups SELECT event_id, id FROM steps;
    INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, stream_ordering)
    SELECT event_id, room_id, 'm.room.member', true, false, place, nextval('events_stream_seq')
    FROM steps WHERE i >= {groups} / 2 - {rooms};
    INSERT INTO event_forward_extremities SELECT event_id, room_id FROM events;
    SELECT setval('state_group_id_seq', {groups})"""
LARGE_TABLES = ["state_groups", "state_group_edges", "state_groups_state", "event_to_state_groups"]
PLAIN_INDEXES = """SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index
                   WHERE indrelid = ANY (%s::regclass[])
                     AND NOT EXISTS (SELECT FROM pg_constraint WHERE conindid = indexrelid)"""


def fill(db: Database, groups: int, rooms: int = 2000) -> None:
    """An empty Synapse schema. Indexes are quicker to build afterwards."""
    indexes = db.rows(PLAIN_INDEXES, [LARGE_TABLES])
    for name, _ in indexes:
        db.execute(f"DROP INDEX {name}")
    db.execute("SET wal_compression = on; SET maintenance_work_mem = '1GB'")
    db.execute(SCRIPT.format(groups=groups, rooms=rooms))
    for _, definition in indexes:
        db.execute(definition)
    db.execute("VACUUM (FREEZE, ANALYZE)")
