"""What Synapse and its backups feel of the extension at its defaults, beside a second server that lacks it.

Both get the same treatment at the same time: every table is bloated again and again, large rooms are left,
notifications are rotated, and a dump starts every few seconds. On one the worker runs, and calls follow each other.
"""

import itertools
import re
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import psycopg

from pg_test.soak.traffic import Traffic
from pg_test.support import templates
from pg_test.support.api import CLIENT
from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER, Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

CLIENTS = 2
ROOM_MEMBERS, NOTIFIED_USERS = 60_000, 30_000
# Between the end of one turn and the next.
SECONDS = {"bloat": 240, "leave": 8, "notify": 25, "dump": 3, "call": 2}
DUMPS_PER_PARALLEL_DUMP = 10

# For each table, a statement that adds as many made-up rows as its parameter says.
FILLERS = """
    SELECT c.oid::regclass::text, format('INSERT INTO %s (%s) SELECT %s FROM generate_series(1, %%s::int) n',
               c.oid::regclass, string_agg(quote_ident(attname), ', '),
               string_agg(format('(%s)::%s', CASE typcategory
                   WHEN 'N' THEN '-n' WHEN 'B' THEN 'false' WHEN 'A' THEN '''{}''' WHEN 'D' THEN 'now()'
                   WHEN 'S' THEN 'md5(n::text) || md5(n::text)' ELSE 'n::text' END,
                   format_type(atttypid, atttypmod)), ', '))
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid JOIN pg_type t ON t.oid = atttypid
    WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND attnum > 0 AND NOT attisdropped
      AND attidentity = '' AND attgenerated = '' GROUP BY c.oid"""
ADD_MEMBERS = f"""
    INSERT INTO current_state_events (event_id, room_id, type, state_key, membership)
    SELECT '$' || md5(%(room)s || n), %(room)s, 'm.room.member', '@' || md5(n::text) || ':example.org', 'leave'
    FROM generate_series(1, {ROOM_MEMBERS}) n"""
NOTIFY = f"""
    DELETE FROM event_push_actions
    WHERE room_id = '!news' AND stream_ordering < (SELECT stream_ordering FROM event_push_summary_stream_ordering);
    INSERT INTO event_push_actions
           (room_id, event_id, user_id, actions, stream_ordering, notif, highlight, unread, thread_id)
    SELECT '!news', '$' || now(), '@reader' || n, '', (SELECT max(stream_ordering) FROM events), 1, 0, 1, 'main'
    FROM generate_series(1, {NOTIFIED_USERS}) n"""
INDEX_FILES = """SELECT oid, relfilenode FROM pg_class WHERE relkind = 'i' AND relnamespace = 'public'::regnamespace"""


@dataclass
class Felt:
    failed_requests: list[str]
    error_lines: list[str]
    retries_used_up: int
    retries: int
    wrong_dumps: list[str]


class Server:
    def __init__(self, homeserver: Homeserver, seed: int, dead_rows: int) -> None:
        self.dead_rows = dead_rows
        self.homeserver, self.db, self.api = homeserver, homeserver.db, homeserver.api
        self.traffic = Traffic(self.api, seed)
        self.leaver = self.api.register("leaver")
        self.connections = {name: self.db.connect() for name in SECONDS}
        self.large_rooms: list[str] = []
        self.schema = self.without_comments(self.run("pg_dump", "--schema-only", self.db.name))
        self.wrong_dumps: list[str] = []
        self.bloated: set[str] = set()
        self.turns = dict.fromkeys(SECONDS, 0)

    def run(self, program: str, *args: object) -> str:
        return self.db.cluster.run(program, "--username", OWNER, *args)

    @staticmethod
    def without_comments(script: str) -> list[str]:
        return [line for line in script.splitlines() if line and not line.startswith(("--", "\\"))]

    def bloat(self) -> None:
        """With rows that nobody ever sees. A table that may have only one row refuses them."""
        connection = self.connections["bloat"]
        connection.execute("SET session_replication_role = replica")
        for table, fill in connection.execute(FILLERS).fetchall():
            with suppress(psycopg.IntegrityError), connection.transaction():
                connection.execute(fill, [self.dead_rows])
                connection.execute(f"DELETE FROM {table} WHERE xmin = xid(pg_current_xact_id())")
                self.bloated.add(table)

    def leave(self) -> None:
        """The next room's rows lie behind those that go, so they are the ones to be moved."""
        self.large_rooms.append(self.api.create_room(self.leaver))
        self.connections["leave"].execute(ADD_MEMBERS, {"room": self.large_rooms[-1]})
        if len(self.large_rooms) > 1:
            self.api.call(self.leaver, "POST", f"{CLIENT}/rooms/{self.large_rooms.pop(0)}/leave")

    def notify(self) -> None:
        self.connections["notify"].execute(NOTIFY)

    def dump(self) -> None:
        try:
            if self.turns["dump"] % DUMPS_PER_PARALLEL_DUMP:
                script = self.run("pg_dump", "--schema-only", self.db.name)
            else:
                shutil.rmtree(self.db.cluster.directory / "dump", ignore_errors=True)
                self.run("pg_dump", "--format=directory", "--jobs=2", "--compress=0", "--file=dump", self.db.name)
                script = self.run("pg_restore", "--schema-only", "--file=-", "dump")
        except RuntimeError as error:
            self.wrong_dumps.append(str(error))
            return
        if (schema := self.without_comments(script)) != self.schema:
            self.wrong_dumps.append(f"it differs in {set(schema) ^ set(self.schema)}")

    def call(self) -> None:
        self.connections["call"].execute("CALL prune_all()")

    def repeat(self, name: str, stop: threading.Event) -> None:
        work: Callable[[], None] = getattr(self, name)
        for turn in itertools.count(1):
            work()
            self.turns[name] = turn
            if stop.wait(SECONDS[name]):
                return

    def felt(self) -> Felt:
        log = self.homeserver.log()
        tries = re.findall(r"\[TXN (?:OPERROR|DEADLOCK)\].*? (\d)/5$", log, re.S | re.M)
        errors = re.findall(r"^.* - (?:ERROR|CRITICAL) - .*", log, re.M)
        return Felt(self.api.errors, errors, tries.count("4"), len(tries), self.wrong_dumps)

    def summary(self) -> str:
        felt = self.felt()
        return (
            f"{len(felt.failed_requests)} of {len(self.api.seconds):,} requests failed; {len(felt.error_lines)} ERROR "
            f"lines; {felt.retries} retries, used up {felt.retries_used_up} times; {self.turns['leave'] - 1} large "
            f"rooms left; {len(felt.wrong_dumps)} of {self.turns['dump']} dumps failed or differed"
        )


def check_indexes(db: Database) -> None:
    db.execute("CREATE EXTENSION amcheck")
    db.execute("""SELECT bt_index_check(c.oid, heapallindexed => true)
                  FROM pg_class c JOIN pg_am a ON a.oid = relam JOIN pg_index ON indexrelid = c.oid
                  WHERE amname = 'btree' AND relnamespace = 'public'::regnamespace AND indisvalid""")


def run(with_us: Cluster, without_us: Cluster, seconds: float, seed: int, dead_rows: int = 3000) -> str:
    db = with_us.create_database(templates.schema(with_us))
    control_db = without_us.create_database(templates.schema(without_us), extension=False)
    index_files = set(db.rows(INDEX_FILES))

    def reclaimed() -> tuple[int, int]:
        given_back = db.value("SELECT sum(total_bytes_given_back)::bigint FROM synapse_prune.last_runs")
        return given_back or 0, len(set(db.rows(INDEX_FILES)) - index_files)

    with Homeserver(db) as first, Homeserver(control_db) as second, ThreadPoolExecutor(32) as pool:
        ours, control, stop = Server(first, seed, dead_rows), Server(second, seed, dead_rows), threading.Event()
        jobs = [pool.submit(ours.repeat, "call", stop)]
        for server in (ours, control):
            server.traffic.stop = stop
            jobs += [pool.submit(server.traffic.chat, number) for number in range(CLIENTS)]
            jobs += [pool.submit(server.repeat, name, stop) for name in SECONDS if name != "call"]
        for job in jobs:
            job.add_done_callback(lambda _: stop.set())  # only an error ends one early
        try:
            stop.wait(seconds)
            wait_until(lambda: stop.is_set() or all(reclaimed()), "something to be reclaimed", timeout=300)
        finally:
            stop.set()
        for job in jobs:
            job.result()
        felt, usual = ours.felt(), control.felt()
        summaries = f"with us, {ours.summary()}. Without us, {control.summary()}"

    assert not felt.wrong_dumps, f"{summaries}: {felt.wrong_dumps[0]}"
    assert len(felt.failed_requests) <= len(usual.failed_requests), f"{summaries}: {felt.failed_requests}"
    assert len(felt.error_lines) <= len(usual.error_lines), f"{summaries}: {felt.error_lines}"
    assert felt.retries_used_up <= usual.retries_used_up, summaries
    check_indexes(db)
    assert db.oracle().broken == 0
    given_back, rebuilt = reclaimed()
    assert db.value("SELECT count(*) FROM event_push_summary WHERE room_id = '!news'") or seconds < 120, "no rotation"
    return (
        f"unnoticed: in {seconds / 60:g} minutes, {len(ours.bloated)} tables bloated {ours.turns['bloat']} times, "
        f"{given_back >> 20:,} MB given back and {rebuilt} indexes rebuilt; {summaries}"
    )
