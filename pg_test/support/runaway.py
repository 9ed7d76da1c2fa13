"""Plants the tables that have run away on real servers. At the default counts, each takes 10 to 20 MB."""

from pg_test.support.database import Database

NOW_MS = "(extract(epoch FROM now()) * 1000)::bigint"
FILLER = "(SELECT string_agg(md5(n || '.' || part), '') FROM generate_series(1, 30) part)"


def extremities(db: Database, room: str, heads: int = 1000, sets: int = 100) -> None:
    """The room gets so many forward extremities, and its first events each a copy of them."""
    db.execute(
        """WITH head AS (SELECT * FROM events JOIN event_to_state_groups USING (event_id)
                         WHERE event_id = (SELECT min(event_id) FROM event_forward_extremities
                                           WHERE room_id = %(room)s)),
                forks AS (SELECT '$fork' || md5(n::text) AS event_id, -1000000 - n AS place
                          FROM generate_series(2, %(heads)s::int) n),
                stored AS (INSERT INTO events (event_id, room_id, type, processed, outlier, topological_ordering, depth,
                                               stream_ordering, received_ts)
                           SELECT forks.event_id, room_id, 'm', true, false, depth, depth, place, received_ts
                           FROM forks, head),
                states AS (INSERT INTO event_to_state_groups SELECT forks.event_id, state_group FROM forks, head)
           INSERT INTO event_forward_extremities SELECT event_id, %(room)s FROM forks""",
        {"room": room, "heads": heads},
    )
    db.execute(
        """INSERT INTO stream_ordering_to_exterm
           SELECT place, room_id, event_id FROM generate_series(1, %s::int) place, event_forward_extremities
           WHERE room_id = %s ORDER BY place""",
        [sets, room],
    )


def inbox(db: Database, user: str, device: str, rows: int = 15_000) -> None:
    db.execute(
        f"""INSERT INTO device_inbox SELECT %s, %s, nextval('device_inbox_sequence'),
                json_build_object('type', 'm', 'sender', %s::text, 'content', json_build_object('a', {FILLER})),
                'master'
            FROM generate_series(1, %s::int) n""",
        [user, device, user, rows],
    )


def mark_unreachable(db: Database, server: str) -> None:
    db.execute(
        f"""INSERT INTO destinations (destination, retry_last_ts, retry_interval, failure_ts)
            VALUES (%s, {NOW_MS}, 86400000, {NOW_MS} - 8640000000) ON CONFLICT (destination)
            DO UPDATE SET (retry_last_ts, retry_interval, failure_ts)
                        = (excluded.retry_last_ts, excluded.retry_interval, excluded.failure_ts)""",
        [server],
    )


def outbox(db: Database, server: str, rows: int = 15_000) -> None:
    mark_unreachable(db, server)
    db.execute(
        f"""INSERT INTO device_federation_outbox SELECT %s, nextval('device_inbox_sequence'), {NOW_MS},
                json_build_object('messages', json_build_object(), 'a', {FILLER}), 'master'
            FROM generate_series(1, %s::int) n""",
        [server, rows],
    )


def pokes(db: Database, server: str, rows: int = 80_000) -> None:
    mark_unreachable(db, server)
    db.execute(
        f"""INSERT INTO device_lists_outbound_pokes
                (destination, stream_id, user_id, device_id, sent, ts, instance_name)
            SELECT %s, nextval('device_lists_sequence'), '@user' || n %% 100 || ':example.org', md5(n::text), false,
                   {NOW_MS}, 'master'
            FROM generate_series(1, %s::int) n""",
        [server, rows],
    )


def device_changes(db: Database, user: str, rows: int = 70_000) -> None:
    db.execute(
        """INSERT INTO device_lists_changes_in_room (user_id, device_id, room_id, stream_id, converted_to_destinations)
           SELECT %s, md5(n::text), '!room' || n %% 50 || ':example.org', nextval('device_lists_sequence'), true
           FROM generate_series(1, %s::int) n""",
        [user, rows],
    )


def private_room(db: Database, room: str, members: int = 280) -> None:
    db.execute(
        """INSERT INTO users_who_share_private_rooms
           SELECT '@member' || a || ':example.org', '@member' || b || ':example.org', %s
           FROM generate_series(1, %s::int) a, generate_series(1, %s::int) b""",
        [room, members, members],
    )
