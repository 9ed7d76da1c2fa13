"""Task compress on two very large rooms: its memory, and its time per row against a room a tenth the size.

Each takes minutes, so it runs once whatever --runs says.
"""

import shutil
from typing import NamedTuple

from psycopg.types.numeric import Int4

from pg_test.bench import Bench
from pg_test.bench.case_compress import compress
from pg_test.support import templates
from pg_test.support.database import Database
from pg_test.support.state import Graph


class Shape(NamedTuple):
    """A room that starts with all its members, who then change in turn, one in each group."""

    members: int
    groups: int
    period: int  # one group in this many is a snapshot

    def fill(self, db: Database) -> None:
        room = Graph(db)
        create = db.value("SELECT event_id FROM state_groups_state")
        for statement in (
            "INSERT INTO state_groups SELECT n + 2, %(room)s, '$' || n FROM generate_series(0, %(groups)s - 1) n",
            "INSERT INTO event_to_state_groups SELECT '$' || n, n + 2 FROM generate_series(0, %(groups)s - 1) n",
            """INSERT INTO state_group_edges
               SELECT n + 2, n + 1 FROM generate_series(0, %(groups)s - 1) n WHERE mod(n, %(period)s) > 0""",
            """INSERT INTO state_groups_state
               SELECT n + 2, %(room)s, 'm.room.create', '', %(create)s
               FROM generate_series(0, %(groups)s - 1, %(period)s) n""",
            # Group n's state has the changes from n - members + 1 to n.
            """INSERT INTO state_groups_state
               SELECT n + 2, %(room)s, 'm.room.member',
                      '@member' || lpad(mod(change + %(members)s, %(members)s)::text, 7, '0') || ':example.org',
                      '$' || rtrim(encode(sha256(int8send(change)), 'base64'), '=')
               FROM generate_series(0, %(groups)s - 1) n,
                    generate_series(CASE WHEN mod(n, %(period)s) = 0 THEN n - %(members)s + 1 ELSE n END, n) change""",
            "SELECT setval('state_group_id_seq', %(groups)s + 1)",
        ):
            numbers = {name: Int4(value) for name, value in self._asdict().items()}
            db.execute(statement, numbers | {"room": room.room, "create": create})
        room.event(self.groups + 1)
        db.execute("VACUUM ANALYZE")


BYTES_PER_ROW = 300
ROOM_FOR_WAL = 16 * 2**30


def run(bench: Bench) -> None:
    bench.runs = 1
    fitting = (shutil.disk_usage(bench.cluster.data).free - ROOM_FOR_WAL) // (16_000 * BYTES_PER_ROW)
    snapshots = min(5000, max(100, fitting // 100 * 100))
    shapes = {
        # With a snapshot in every hundred groups, it would take 300 GB.
        "100,000 members, 1,000,000 groups": Shape(100_000, 1_000_000, 50_000),
        f"{snapshots:,} snapshots of 16,000 rows": Shape(16_000, snapshots, 1),
    }
    for name, shape in shapes.items():
        costs = []
        for size in (shape._replace(groups=shape.groups // 10), shape):
            with bench.fresh(templates.schema(bench.cluster)) as db:
                size.fill(db)
                db.execute("CHECKPOINT")
                db.close()  # so that the memory is a new backend's
                costs.append(compress(db))
        tenth, whole = costs
        bench.report(f"{name}: private memory", whole.backend_bytes / 2**20, unit="MB", limit=128)
        bench.report(
            f"{name}: time, against ten times a tenth's", whole.seconds, 10 * tenth.seconds, unit="s", at_most=1.5
        )
        bench.report(f"{name}: longest transaction", whole.longest_transaction, unit="s")
