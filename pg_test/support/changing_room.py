"""A large room whose members change in turn."""

from typing import NamedTuple

from psycopg.types.numeric import Int4

from pg_test.support.database import Database
from pg_test.support.state import Graph


class Shape(NamedTuple):
    """A room that starts with all its members, who then change in turn, one in each group."""

    members: int
    groups: int
    period: int  # one group in this many is a snapshot

    def fill(self, db: Database) -> None:
        room = Graph(db)
        create = db.value("SELECT event_id FROM state_groups_state WHERE state_group = %s", [room.base])
        for statement in (
            """INSERT INTO state_groups
               SELECT n + %(first)s, %(room)s, '$' || n FROM generate_series(0, %(groups)s - 1) n""",
            """INSERT INTO event_to_state_groups
               SELECT '$' || n, n + %(first)s FROM generate_series(0, %(groups)s - 1) n""",
            """INSERT INTO state_group_edges
               SELECT n + %(first)s, n + %(first)s - 1
               FROM generate_series(0, %(groups)s - 1) n WHERE mod(n, %(period)s) > 0""",
            """INSERT INTO state_groups_state
               SELECT n + %(first)s, %(room)s, 'm.room.create', '', %(create)s
               FROM generate_series(0, %(groups)s - 1, %(period)s) n""",
            # Group n's state has the changes from n - members + 1 to n.
            """INSERT INTO state_groups_state
               SELECT n + %(first)s, %(room)s, 'm.room.member',
                      '@member' || lpad(mod(change + %(members)s, %(members)s)::text, 7, '0') || ':example.org',
                      '$' || rtrim(encode(sha256(int8send(change)), 'base64'), '=')
               FROM generate_series(0, %(groups)s - 1) n,
                    generate_series(CASE WHEN mod(n, %(period)s) = 0 THEN n - %(members)s + 1 ELSE n END, n) change""",
            "SELECT setval('state_group_id_seq', %(first)s + %(groups)s - 1)",
        ):
            numbers = {name: Int4(value) for name, value in self._asdict().items()}
            db.execute(statement, numbers | {"room": room.room, "create": create, "first": Int4(room.base + 1)})
        room.event(room.base + self.groups)
        db.execute("VACUUM ANALYZE")
