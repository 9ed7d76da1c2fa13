"""Prune a real Synapse's database while it serves clients, on a private server that is gone afterwards."""

import signal
import sys
import textwrap
import time

from pg_test.support import served_state, templates
from pg_test.support.cluster import Cluster
from pg_test.support.community import Community
from pg_test.support.database import OWNER, Database
from pg_test.support.homeserver import NEWEST, Homeserver
from pg_test.support.installation import Installation
from pg_test.support.table import print_table

GRACE_SECONDS = 5
MAX_ROUNDS = 6
WHOLE = "the whole database"
TABLES = ("state_groups", "state_groups_state", "state_group_edges", "cache_invalidation_stream_by_instance")

# Ids come from Synapse's sequences, so they cannot collide with those that it draws meanwhile.
BULK_ROWS = """
WITH used AS (
    SELECT id, room_id FROM state_groups WHERE id IN (SELECT state_group FROM event_to_state_groups)
), leaked AS MATERIALIZED (
    SELECT nextval('state_group_id_seq') AS id, used.id AS parent, room_id, n % 10 = 0 AS is_snapshot
    FROM generate_series(1, 20000 / (SELECT count(*) FROM used)) AS n, used
), groups AS (
    INSERT INTO state_groups (id, room_id, event_id) SELECT id, room_id, '$' || md5(id::text) FROM leaked
), edges AS (
    INSERT INTO state_group_edges (state_group, prev_state_group) SELECT id, parent FROM leaked WHERE NOT is_snapshot
)
INSERT INTO state_groups_state (state_group, room_id, type, state_key, event_id)
SELECT id, room_id, 'm.room.member', '@member' || n || ':example.org', '$' || md5(room_id || n)
FROM leaked, generate_series(1, CASE WHEN is_snapshot THEN 250 ELSE 1 END) AS n;

-- Older rows have lower ids, so those that Synapse has written so far must age as well.
UPDATE cache_invalidation_stream_by_instance SET invalidation_ts = invalidation_ts - 100 * 86400000::bigint;
INSERT INTO cache_invalidation_stream_by_instance (stream_id, instance_name, cache_func, keys, invalidation_ts)
SELECT nextval('cache_invalidation_stream_seq'), 'master', 'get_users_in_room', ARRAY['!' || md5(n::text)],
       extract(epoch FROM now() - interval '90 days' + n * interval '10 seconds') * 1000
FROM generate_series(1, 500000) AS n;

ANALYZE;
"""

Sizes = dict[str, tuple[int | None, int]]


def step(text: str) -> None:
    print(f"\n== {text}")


def sizes(db: Database) -> Sizes:
    """Rows and bytes by table."""
    found: Sizes = {t: db.row(f"SELECT count(*), pg_total_relation_size('{t}') FROM {t}") for t in TABLES}
    return found | {WHOLE: (None, db.value("SELECT pg_database_size(current_database())"))}


def print_sizes(before: Sizes, after: Sizes) -> None:
    def cells(name: str) -> list[str]:
        both = before[name], after[name]
        rows = ["" if count is None else f"{count:,}" for count, _ in both]
        return [name, *rows, *(f"{size / 2**20:.1f} MB" for _, size in both)]

    print_table(["table", "rows before", "rows after", "size before", "size after"], map(cells, before), "<>>>>")


def print_plan(db: Database) -> int:
    """Returns its total."""
    print("   synapse=> SELECT * FROM prune_plan();")
    table = db.cluster.run("psql", "-X", "-d", db.dsn_for(OWNER), "-c", "SELECT * FROM prune_plan()")
    print(textwrap.indent(table, "   "))
    return int(db.value("SELECT bytes FROM prune_plan() WHERE step = 'total'"))


def prune_all(db: Database) -> None:
    """As the database's owner, who is no superuser."""
    print("   synapse=> CALL prune_all();")
    with db.connect(OWNER) as owner:
        owner.add_notice_handler(lambda notice: print(f"   {notice.severity}: {notice.message_primary}"))
        owner.execute("CALL prune_all()")


def prune_beside_traffic(db: Database, community: Community) -> None:
    """One call marks the garbage, and a later one removes it, once Synapse has stored an event in between."""
    community.leak = 0
    with community.chatting():
        prune_all(db)
        print(f"\n   Users keep chatting while the {GRACE_SECONDS} s pass.\n")
        time.sleep(GRACE_SECONDS + 1)
        prune_all(db)

    room, owner = next(iter(community.owners.items()))
    for _ in range(MAX_ROUNDS):
        if db.oracle().clean:
            return
        print("\n   That traffic left garbage of its own, which needs its own grace period.\n")
        community.api.send(owner, room)
        time.sleep(GRACE_SECONDS + 1)
        prune_all(db)


def demonstrate(db: Database, homeserver: Homeserver) -> list[str]:
    """Returns what went wrong."""
    api = homeserver.api
    step("Users join, chat, rename themselves, and try things that they may not do")
    community = Community(api, users=12, rooms=4, threads=4, leak=0.25)
    community.run(steps=600)
    real = db.oracle()
    print(f"   After {len(api.seconds):,} requests, no event needs {real.garbage} of {real.groups} state groups.")
    questions = served_state.sample(api, every=1, current=False)
    state_before = served_state.digest(api, questions)

    step("Adding the bulk that months would leave: leaked state groups and old cache invalidations")
    db.execute(BULK_ROWS)
    before, garbage = sizes(db), db.oracle()
    print(f"   Now {garbage.garbage:,} state groups with {garbage.garbage_rows:,} rows are garbage.")

    step("Pruning, while Synapse serves its users")
    print("   postgres=# CREATE EXTENSION synapse_prune;")
    db.execute("CREATE EXTENSION synapse_prune")
    db.set(state_grace=f"{GRACE_SECONDS}s")
    print(f"   To finish in one go, synapse_prune.state_grace is {GRACE_SECONDS} s here. Keep the default of 1 h.\n")
    planned = print_plan(db)
    api.seconds.clear()
    prune_beside_traffic(db, community)
    print(f"\n   Synapse answered {len(api.seconds):,} requests meanwhile, and {len(api.errors)} failed.")

    step("Before and after")
    after, left = sizes(db), db.oracle()
    print_sizes(before, after)
    given_back = before[WHOLE][1] - after[WHOLE][1]
    print(f"\n   The plan promised {planned / 2**20:.0f} MB, and {given_back / 2**20:.0f} MB came back.")
    print(f"   State groups that are garbage: {garbage.garbage:,} before, {left.garbage:,} after.")

    step(f"Restarting Synapse to empty its caches, and asking again for the room state at {len(questions)} events")
    homeserver.restart()
    state_after = served_state.digest(api, questions)
    print(f"   digest before: {state_before}\n   digest after:  {state_after}")

    checks = {
        "the traffic left no garbage to show": real.garbage > 0,
        "Synapse returns different room state": state_after == state_before,
        f"garbage or damage is left: {left}": left.clean,
        f"requests failed: {api.errors[:3]}": not api.errors,
    }
    return [problem for problem, passed in checks.items() if not passed]


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers stop
    step("Building synapse_prune and starting a private PostgreSQL")
    with Installation("release") as installation, Cluster(installation) as cluster:
        step(f"Starting Synapse {NEWEST} on PostgreSQL {cluster.major}")
        db = cluster.create_database(templates.schema(cluster), name="synapse", extension=False)
        with Homeserver(db) as homeserver:
            problems = demonstrate(db, homeserver)
    if problems:
        sys.exit("\nFAILED: " + "; ".join(problems))
    print("\nThe garbage is gone and the room state is the same. Both servers have been stopped and removed.")


if __name__ == "__main__":
    main()
