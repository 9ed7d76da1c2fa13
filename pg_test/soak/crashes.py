"""A real Synapse with workers takes traffic while the worker prunes every second and PostgreSQL is killed.

There is no quarantine, so nothing that was wrongly removed can come back unseen.
"""

import os
import random
import re
import signal
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from pg_test.soak.traffic import NOTE, Traffic
from pg_test.support import templates
from pg_test.support.api import ADMIN, Api
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver
from pg_test.support.waiting import wait_until

CLIENTS = 3
MOST_ASKED_OF_SYNAPSE = 1500
SETTINGS = {
    "log_line_prefix": "%m [%p] %a/%b: ",
    "prune_interval": "1s",
    "prune_state_grace": "3s",
    "prune_stream_retention": "60s",
    "prune_quarantine": 0,
    "prune_batch_time": "10ms",
    "prune_reclaim_min_size": "64kB",
    "prune_max_hops": 20,  # so that small rooms too are rewritten
    "prune_tasks": "positions, cache_invalidation, ex_outlier, deleted_pushers, push_rules, "
    "state_groups, compress, reclaim",
}
WORKER = """SELECT min(pid) FROM pg_stat_activity
            WHERE backend_type = 'synapse_prune worker' AND datname = %s AND query ~ %s"""
# The state after each event, resolved as Synapse does it. The purged have no reference.
STATES = """
    SELECT r.event_id, (
        WITH RECURSIVE chain(id) AS (
            SELECT r.state_group UNION SELECT prev_state_group FROM chain JOIN state_group_edges ON state_group = id)
        SELECT md5(string_agg(concat_ws(' ', type, state_key, event_id), ' ' ORDER BY type, state_key))
        FROM (SELECT DISTINCT ON (type, state_key) *
              FROM state_groups_state WHERE state_group = ANY (ARRAY(TABLE chain))
              ORDER BY type, state_key, state_group DESC) state)
    FROM event_to_state_groups r WHERE r.event_id = ANY (%s)"""


def kill(cluster: Cluster, db: Database, turn: int, dice: random.Random) -> None:
    """Aims at a worker that is in the middle of a task, and takes turns at how it ends the server."""
    log_start = len(cluster.log)
    patience = time.monotonic() + 3
    step = dice.choice(("state_groups", "state_groups: removing", "compress", "reclaim"))
    while True:
        pid = cluster.admin.value(WORKER, [db.name, step if time.monotonic() < patience else ""])
        if pid and turn % 2:
            return cluster.restart("immediate")
        if pid:
            with suppress(ProcessLookupError, TimeoutError):  # it may have just ended by itself
                os.kill(pid, signal.SIGKILL)
                cluster.wait_for_log("reinitializing", log_start, timeout=3)
                cluster.admin.close_if_broken()
                return db.close_if_broken()
        time.sleep(0.003)


def note_new_states(db: Database, traffic: Traffic, states: dict[str, str]) -> None:
    new = [event for room in list(traffic.rooms) for event, _ in list(room.events) if event not in states]
    states.update(db.rows(STATES, [new]))


def check_served_state(api: Api, traffic: Traffic) -> int:
    """A Synapse with cold caches must show each note in the state at that note."""
    notes = [(room, event, key) for room in traffic.rooms for event, key in room.events if key is not None]
    notes = notes[:: len(notes) // MOST_ASKED_OF_SYNAPSE + 1]
    for room, event, key in notes:
        answer = api.need(api.admin, "GET", f"{ADMIN}/rooms/{room.id}/context/{event}?limit=0")
        state = {(entry["type"], entry["state_key"]): entry["event_id"] for entry in answer["state"]}
        assert state.get((NOTE, key)) == event and ("m.room.create", "") in state, f"the state at {event} is wrong"
    return len(notes)


def run(cluster: Cluster, seconds: float, kills: int, seed: int) -> str:
    db, dice = cluster.create_database(templates.schema(cluster)), random.Random(seed)
    cluster.reload(**SETTINGS, prune_databases=db.name)
    with Homeserver(db, workers=True) as homeserver:
        summary = endure(homeserver, seconds, kills, seed, lambda turn: kill(cluster, db, turn, dice))
    wait_until(lambda: cluster.log.count("automatic recovery in progress") >= kills, "every kill to have been a crash")
    return f"crashes: {summary}"


def is_whole(db: Database) -> bool:
    """No snapshot covers two databases, so a group that is being stored can look lost. One that is lost stays so."""
    return any(db.oracle().broken == 0 for _ in range(1 if db.main is db else 20))


def endure(homeserver: Homeserver, seconds: float, kills: int, seed: int, kill: Callable[[int], None]) -> str:
    db, cluster = homeserver.db, homeserver.db.cluster
    states: dict[str, str] = {}

    def has_shown_everything() -> bool:
        note_new_states(db, traffic, states)
        has_pruned = db.value("SELECT total_rows_removed FROM prune_status WHERE task = 'state_groups'")
        has_compressed = re.search("compress: .*?Rewrote [1-9]", cluster.log)
        kinds = ("sends", "joins", "history purges", "room deletions")
        return bool(has_pruned and has_compressed and all(traffic.acknowledged[kind] for kind in kinds))

    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        traffic = Traffic(homeserver.api, seed)
        jobs = [pool.submit(traffic.keep_house), *(pool.submit(traffic.chat, n) for n in range(CLIENTS))]
        try:
            start = time.monotonic()
            for turn in range(kills + 1):
                while time.monotonic() < start + seconds * (turn + 1) / (kills + 1):
                    time.sleep(2)
                    note_new_states(db, traffic, states)
                assert is_whole(db), f"a needed group is missing after {turn} kills"
                if turn < kills:
                    kill(turn)
            wait_until(has_shown_everything, "groups to be removed and compressed beside every kind of request", 300)
        finally:
            traffic.stop.set()
        for job in jobs:
            job.result()
        homeserver.restart()
        asked = check_served_state(homeserver.api, traffic)
        refusals = re.findall(
            "state groups have been deleted|unpersisted prev_group", "".join(map(homeserver.log, homeserver.names))
        )

    events = [event for room in traffic.rooms for event, _ in room.events]
    note_new_states(db, traffic, states)
    now = dict(db.rows(STATES, [events]))
    changed = [event for event in events if not now.get(event) or now[event] != states[event]]
    assert not changed, f"{len(changed)} acknowledged events have lost their state, such as {changed[0]}"
    assert is_whole(db)
    deadlocks = re.findall(r"synapse/client backend: ERROR:  deadlock detected\n(?:.*\n){1,6}", cluster.log)
    assert not deadlocks, f"Synapse lost a deadlock:\n{deadlocks[0]}"
    assert not db.rows("SELECT * FROM prune_history WHERE status = 'failed'")
    removed = dict(db.rows("SELECT task, total_rows_removed FROM prune_status WHERE total_rows_removed <> 0"))
    return (
        f"{kills} kills in {seconds / 60:g} minutes; acknowledged {dict(traffic.acknowledged)}; "
        f"rows removed {removed}; {len(events):,} events kept their state, and Synapse served {asked:,} of them "
        f"from cold caches; {len(refusals)} log lines of Synapse finding a group gone"
    )
