"""The whole database, after rooms are deleted and history is purged through a running Synapse."""

import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pg_test.bench import Bench
from pg_test.support import templates
from pg_test.support.api import ADMIN, CLIENT, Api
from pg_test.support.database import OWNER, Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.room_copies import copy_rooms
from pg_test.support.waiting import wait_until

MB = 1 << 20
EVENTS, COPIES, DELETED, PURGED = 400, 50, 25, 8
GRACE_SECONDS = 5
LOGGED_FROM_MS = 10
SIZE = """SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
          WHERE relkind = 'r' AND relnamespace::regnamespace::text IN ('public', 'synapse_prune')"""
COPIED_TABLES = """rooms room_depth room_stats_state room_stats_current events event_json event_edges event_auth
    event_auth_chains event_auth_chain_links event_forward_extremities event_search state_events room_memberships
    current_state_events current_state_delta_stream local_current_membership event_to_state_groups state_groups
    state_group_edges state_groups_state sliding_sync_joined_rooms sliding_sync_membership_snapshots"""


def live_in_a_room(api: Api) -> None:
    """Messages, a sixth of them long enough for TOAST, and changes of state."""
    dice = random.Random(1)
    words = ["".join(dice.choices("abcdefghijklmnopqrstuvwxyz", k=dice.randint(3, 9))) for _ in range(5000)]
    owner, *guests = [api.register(f"user{n}") for n in range(3)]
    room = api.create_room(owner, room_version="2")  # its event ids are no hashes, so a copy can have others
    for guest in guests:
        api.need(guest, "POST", f"{CLIENT}/rooms/{room}/join")
    for _ in range(EVENTS):
        if dice.random() < 0.4:
            path = f"{CLIENT}/rooms/{room}/state/org.example.widget/{dice.randrange(120)}"
            api.need(owner, "PUT", path, {"name": " ".join(dice.choices(words, k=3))})
        else:
            length = dice.randint(300, 1500) if dice.random() < 1 / 6 else dice.randint(3, 40)
            api.send(dice.choice([owner, *guests]), room, " ".join(dice.choices(words, k=length)))


def copy_the_room(db: Database) -> None:
    copy_rooms(db, COPIES, COPIED_TABLES)
    db.execute("UPDATE stream_positions SET stream_id = currval('events_stream_seq') WHERE stream_name = 'events'")
    for follower in ["stats_incremental_position", "user_directory_stream_pos", "room_forgetter_stream_pos"]:
        db.execute(f"UPDATE {follower} SET stream_id = (SELECT max(stream_id) FROM current_state_delta_stream)")
    db.execute("VACUUM ANALYZE")


def fill(db: Database) -> None:
    with Homeserver(db) as homeserver:
        live_in_a_room(homeserver.api)
    copy_the_room(db)
    with Homeserver(db) as homeserver:
        wait_until(lambda: not db.rows("SELECT 1 FROM background_updates"), "Synapse's background updates", timeout=300)
        delete_and_purge(db, homeserver.api)


def delete_and_purge(db: Database, api: Api) -> None:
    rooms = db.column("SELECT room_id FROM rooms ORDER BY md5(room_id)")
    for room in rooms[:DELETED]:
        api.need(api.admin, "DELETE", f"{ADMIN}/rooms/{room}", {"purge": True, "force_purge": True})
    for room in rooms[DELETED : DELETED + PURGED]:
        query = "SELECT event_id FROM events WHERE room_id = %s ORDER BY depth DESC OFFSET 50 LIMIT 1"
        api.purge_history(room, db.value(query, [room]))


@contextmanager
def chatting(api: Api) -> Iterator[None]:
    """A user who sends and reads two messages a second."""
    user, finished = api.register("chatter"), threading.Event()
    room = api.create_room(user)

    def chat() -> None:
        while not finished.wait(0.5):
            api.need(user, "GET", f"{CLIENT}/rooms/{room}/event/{api.send(user, room)}")

    with ThreadPoolExecutor(1) as pool:
        chatter = pool.submit(chat)
        try:
            yield
        finally:
            finished.set()
    chatter.result()


def call_twice(db: Database) -> None:
    db.execute("CALL prune_all()")
    time.sleep(GRACE_SECONDS + 1)
    db.execute("CALL prune_all()")


def leave_it_to_the_worker(db: Database) -> None:
    query = """SELECT bool_and(status = 'done' AND (task <> 'reclaim' OR detail LIKE 'No table%'))
               FROM prune_status WHERE task IN ('state_groups', 'compress', 'reclaim')"""
    db.cluster.reload(prune_enabled=True)
    busy_at = time.monotonic()

    def has_rested() -> bool:
        nonlocal busy_at
        time.sleep(0.5)
        if not db.value(query):
            busy_at = time.monotonic()
        return time.monotonic() - busy_at > 3 * GRACE_SECONDS

    wait_until(has_rested, "the worker to finish", timeout=1800)
    db.cluster.reload(prune_enabled=False)


def measure_one(bench: Bench, template: str, name: str, prune: Callable[[Database], None]) -> None:
    with bench.fresh(template) as db:
        db.execute(f"ALTER ROLE {OWNER} IN DATABASE {db.name} SET log_min_duration_statement = {LOGGED_FROM_MS}")
        with Homeserver(db) as homeserver:
            api = homeserver.api
            bench.say(f"{db.value(SIZE) / MB:.0f} MB")
            bench.say(db.prune("reclaim", dry_run=True).detail)
            with chatting(api):
                log_start, start = len(bench.cluster.log), time.monotonic()
                prune(db)
                seconds, log = time.monotonic() - start, bench.cluster.log[log_start:]
            if api.errors:
                raise RuntimeError(f"Synapse answered with errors: {api.errors[:3]}")
        ours = db.value(SIZE)
        bench.say(db.value("SELECT string_agg(detail, ' | ') FROM prune_history WHERE task = 'reclaim'"))
        db.close()
        db.execute("CALL prune_all(offline => true)")
        db.execute("VACUUM FULL")
        durations = [float(ms) for ms in re.findall(r"duration: ([\d.]+) ms", log)]
        bench.report(f"{name}: all tables after", ours / MB, db.value(SIZE) / MB, unit="MB", at_most=1.1)
        bench.say(max(re.findall(r"duration: .*", log), key=lambda line: float(line.split()[1]), default="")[:200])
        bench.report(f"{name}: Synapse's slowest statement", max([LOGGED_FROM_MS, *durations]), unit="ms", limit=250)
        bench.report(f"{name}: time", seconds, unit="s")


def run(bench: Bench) -> None:
    """Runs once, whatever --runs says. All is at its default, but for the two waiting times."""
    bench.runs = 1
    bench.cluster.restart(
        shared_preload_libraries="synapse_prune",
        autovacuum=True,
        prune_enabled=False,
        prune_state_grace=f"{GRACE_SECONDS}s",
        prune_interval=f"{GRACE_SECONDS}s",
    )
    template = bench.cluster.template("many rooms", fill, templates.schema(bench.cluster))
    measure_one(bench, template, "prune_all()", call_twice)
    measure_one(bench, template, "the worker", leave_it_to_the_worker)
