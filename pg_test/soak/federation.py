"""Three Synapses federate, while the worker prunes the database of one every second and its PostgreSQL is killed.

There is no quarantine, so nothing that was wrongly removed can come back unseen.
"""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from pg_test.soak import crashes
from pg_test.soak.remote_history import Cuts
from pg_test.soak.story import Story
from pg_test.support import oracle, served_state, templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import Database
from pg_test.support.federation import Federation, Node
from pg_test.support.scheduler import hurried
from pg_test.support.waiting import wait_until

# The grace must outlast Synapse's work on a rejected event, on a machine that three servers keep busy.
SETTINGS = crashes.SETTINGS | {"prune_state_grace": "10s"}
MOST_ASKED_OF_SYNAPSE = 500
REFERENCES = """
    SELECT event_id, e.room_id, topological_ordering, state_group, p.event_id IS NOT NULL
    FROM event_to_state_groups JOIN events e USING (event_id) LEFT JOIN partial_state_events p USING (event_id)"""
CUTS = "SELECT room_id, below_depth FROM prune_purged_rooms WHERE task = 'remote_history'"
# What the story must have brought about on our server.
EVIDENCE = {
    "rejected events": "SELECT event_id FROM rejections JOIN event_to_state_groups USING (event_id)",
    "soft-failed events": "SELECT event_id FROM event_json WHERE internal_metadata ~ '\"soft_failed\": ?true'",
    "backfilled events": "SELECT event_id FROM events WHERE stream_ordering < 0 AND NOT outlier",
    "fast joins": "SELECT stream_id FROM un_partial_stated_room_stream",
    "resynced events": "SELECT event_id FROM un_partial_stated_event_stream",
}


class Sighting(NamedTuple):
    room: str
    depth: int
    group: int
    is_partial: bool
    state: int | None


class Watch:
    """Holds each event to the state that it had when it was first seen."""

    def __init__(self, db: Database, purged_below: dict[str, int]) -> None:
        self.db, self.purged_below = db, purged_below
        self.events: dict[str, Sighting] = {}
        self.evidence: dict[str, set[object]] = {name: set() for name in EVIDENCE}  # purges and pruning remove it

    def look(self) -> None:
        with self.db.connect() as connection, oracle.one_snapshot(connection):
            description, states = oracle.resolve(connection)
            now = {
                event: Sighting(room, depth, group, is_partial, states.get(group))
                for event, room, depth, group, is_partial in connection.execute(REFERENCES)
            }
            for room, depth in connection.execute(CUTS):
                self.purged_below[room] = max(depth, self.purged_below.get(room, 0))
            for name, query in EVIDENCE.items():
                self.evidence[name].update(connection.execute(query))
        assert description.broken == 0, f"{description.broken} needed groups are missing"
        for event, before in self.events.items():
            after = now.get(event)
            # The resync, or a purge and another backfill, gives an event another group. No group may change.
            may_move = before.is_partial or before.depth < self.purged_below.get(before.room, 0)
            if not (may_move and (after is None or after.group != before.group)):
                assert after and after.state == before.state, f"the state at {event} went from {before} to {after}"
        self.events = now


def configure(cluster: Cluster, db: Database, chosen: dict[str, str], cuts: Cuts | None) -> None:
    known = db.column("SELECT replace(name, 'synapse_prune.', '') FROM pg_settings WHERE name ~ '^synapse_prune[.]'")
    if unknown := sorted(chosen.keys() - set(known)):
        raise SystemExit(f"There is no setting {unknown[0]}. Choose from {', '.join(known)}.")
    tasks = db.column("SELECT task FROM prune_status WHERE task NOT IN ('abandoned_rooms', 'remote_history')")
    settings = SETTINGS | {"prune_tasks": ", ".join(tasks), "prune_databases": db.name}
    if "compress_backfill" in known:
        settings["prune_compress_backfill"] = True
    settings |= cuts.settings(tasks) if cuts else {}
    settings |= {f"prune_{name}": value for name, value in chosen.items()}
    cluster.reload(**settings)
    if invalid := db.column("SELECT name || ' = ' || setting FROM pg_file_settings WHERE error IS NOT NULL"):
        raise SystemExit(f"PostgreSQL does not take {invalid[0]}:\n{cluster.log[-500:]}")


def wait_for_agreement(federation: Federation, rooms: list[str]) -> None:
    """A server learns of what it has missed, and merges forks, only through later events."""
    disputed = set(rooms)

    def agree() -> bool:
        for node in federation.nodes:
            for room in disputed:
                node.say(node.api.admin, room)
        time.sleep(2)
        federation.ours.insist(
            lambda: all(node.has_caught_up() for node in federation.nodes), "the servers to catch up"
        )
        disputed.clear()
        for room in rooms:
            old, peer, ours = (node.current_state(room) for node in federation.nodes)
            if not old == peer == ours:
                disputed.add(room)
        return not disputed

    try:
        federation.ours.insist(agree, "the servers to agree")
    except TimeoutError as error:
        raise AssertionError(f"the servers disagree on the current state of {sorted(disputed)}") from error


def check_served_state(ours: Node, watch: Watch) -> int:
    """Synapse has just started, so it answers from the database."""
    questions = served_state.questions(ours.db, every=len(watch.events) // MOST_ASKED_OF_SYNAPSE + 10)
    for event, state in served_state.event_states(ours.api, questions).items():
        assert state == watch.events[event].state, f"Synapse serves another state at {event} than the oracle finds"
    return len(questions)


def run(
    cluster: Cluster, seconds: float, kills: int, seed: int, settings: dict[str, str], workers: bool, cuts: Cuts | None
) -> str:
    """With `cuts`, the story purges no history itself."""
    db, dice = cluster.create_database(templates.schema(cluster)), random.Random(seed)
    configure(cluster, db, settings, cuts)
    with Cluster(cluster.installation) as elsewhere:  # never killed, and never pruned
        old, peer = (elsewhere.create_database(templates.schema(elsewhere), extension=False) for _ in range(2))
        with Federation(old, peer, db, workers) as federation, ThreadPoolExecutor(1) as pool, ExitStack() as hurry:
            if cuts:
                hurry.enter_context(hurried(federation.ours.api, every=3))
            story, start, killed = Story(federation, seed, purges_itself=not cuts), time.monotonic(), 0
            watch, job = Watch(db, story.purged_below), pool.submit(story.run, start + seconds)
            try:
                while not job.done() or (killed < kills and not job.exception()):
                    began = time.monotonic()
                    watch.look()
                    if cuts:
                        cuts.look(federation.ours)
                    time.sleep(max(1, 3 * (time.monotonic() - began)))
                    if killed < kills and time.monotonic() > start + seconds * (killed + 1) / (kills + 1):
                        with story.no_kill:
                            if cuts:
                                cuts.count_failures(federation.ours)
                            print(f"{time.strftime('%X')} kill", flush=True)
                            crashes.kill(cluster, db, killed, dice)
                            cluster.wait_until_ready()
                        killed += 1
                        if cuts:
                            cuts.excuse_failures(federation.ours)
            except BaseException:
                federation.abandon()
                raise
            job.result()
            minutes = (time.monotonic() - start) / 60
            hurry.close()
            if cuts:
                cuts.end(cluster, federation.ours, story.busy_rooms)
            federation.ours.homeserver.restart()
            rooms = story.rooms + story.busy_rooms
            wait_for_agreement(federation, rooms)
            if cuts:
                cuts.check(federation, rooms)
            federation.ours.homeserver.restart()
            watch.look()
            asked = check_served_state(federation.ours, watch)
            watch.look()
        unpruned = old.event_states()

    brought_about = {name: len(seen) for name, seen in watch.evidence.items()} | story.done
    assert all(brought_about.values()), f"something never happened, so it was not tested: {brought_about}"
    deadlocks = re.findall(r"synapse/client backend: ERROR:  deadlock detected\n(?:.*\n){1,6}", cluster.log)
    assert not deadlocks, f"Synapse lost a deadlock:\n{deadlocks[0]}"
    failures = db.rows("SELECT task, detail FROM prune_history WHERE status = 'failed'")
    assert not failures, failures
    removed = dict(db.rows("SELECT task, total_rows_removed FROM prune_status WHERE total_rows_removed <> 0"))
    running = db.column("SELECT task FROM prune_status WHERE status <> 'off'")
    assert removed.get("state_groups") or "state_groups" not in running, "nothing was pruned, so nothing was shown"
    assert removed.get("old_extremities") or "old_extremities" not in running, "no extremities were removed"
    has_compressed = re.search("compress: .*?Rewrote [1-9]", cluster.log)
    assert has_compressed or "compress" not in running, "nothing was compressed, so nothing was shown"
    wait_until(lambda: cluster.log.count("automatic recovery in progress") >= kills, "every kill to have been a crash")
    shared = {event: seen for event, seen in watch.events.items() if event in unpruned}
    differing = [event for event, seen in shared.items() if seen.state != unpruned[event]]
    for event in differing:
        cut = watch.purged_below.get(shared[event].room)
        print(f"{event} has another state on the server that made its room: {shared[event]}; purged below depth {cut}")
    return (
        f"federation: {kills} kills in {minutes:.1f} minutes; {brought_about}; rows removed {removed}; "
        f"{len(watch.events):,} events kept their state, and Synapse served {asked:,} of them from cold caches; "
        f"{len(shared) - len(differing):,} of {len(shared):,} have the same state on the server that made their room; "
        f"the three servers agree on all {len(rooms)} rooms"
    )
