"""What the federating soak checks when the task remote_history is on, and in its control run."""

import re
import time
from collections import Counter

from pg_test.support.cluster import Cluster
from pg_test.support.federation import Federation, Node
from pg_test.support.waiting import wait_until

# The events that a client can see: not rejected, not soft-failed, and not those that only join forks.
SHOWN = """SELECT event_id, events.room_id, sender FROM events JOIN event_json USING (event_id)
           WHERE NOT outlier AND rejection_reason IS NULL AND internal_metadata !~ '"soft_failed": ?true'
             AND type <> 'org.matrix.dummy_event'"""
DESCRIBE = """SELECT event_id, depth, outlier, rejection_reason, b.room_id IS NOT NULL AS is_gap, last_cause,
                     ARRAY(SELECT (e.event_id, outlier, depth)::text FROM event_edges JOIN events e USING (event_id)
                           WHERE prev_event_id = missing.event_id) AS successors
              FROM unnest(%s::text[]) missing(event_id) LEFT JOIN events USING (event_id)
              LEFT JOIN event_backward_extremities b USING (event_id)
              LEFT JOIN event_failed_pull_attempts USING (event_id)"""
RECOVERY_SECONDS = 10
# In Synapse's log, two ways in which a kill fails a request however much later.
KILL_EFFECTS = (
    "psycopg2.OperationalError: server closed the connection unexpectedly",  # the next use of a pooled connection
    ".room_queues\n",  # a join that met the kill keeps all others out of its room, until Synapse is restarted
)
IDS = r"(?<=/)(?:[!@$%][^/?\s]*?|[0-9a-f]{16})(?=[/?]|: )|\?\S*(?=: )"


class Cuts:
    def __init__(self, is_on: bool) -> None:
        self.is_on = is_on
        self.seen: dict[str, tuple[str, str]] = {}  # each event's room and sender
        self.purged: set[str] = set()
        self.failures: Counter[str] = Counter()
        self.lost: list[tuple[object, ...]] = []
        self.errors_read, self.kill_effects = 0, 0
        self.requests: list[tuple[str, int]] = []
        self.cuts_by_busy_room: list[int] = []

    def settings(self, other_tasks: list[str]) -> dict[str, object]:
        tasks = ", ".join(other_tasks + ["remote_history"] * self.is_on)
        return {"prune_tasks": tasks, "prune_remote_history_age": "45s", "prune_test_without": "least_purge_age"}

    def look(self, ours: Node) -> None:
        self.seen |= {event: (room, sender) for event, room, sender in ours.rows(SHOWN)}
        gone = self.seen.keys() - {event for (event,) in ours.rows("SELECT event_id FROM events")}
        local = [event for event in gone if self.seen[event][1].endswith(f":{ours.name}")]
        assert not local, f"local events were deleted: {local}"
        self.purged |= gone
        self.count_failures(ours)

    def take_failures(self, ours: Node) -> list[str]:
        """Those since the last call, but for the server errors that Synapse's log puts down to a kill."""
        errors = ours.api.errors[self.errors_read :]
        self.errors_read += len(errors)
        logs = map(ours.homeserver.log, ours.homeserver.names)
        before, self.kill_effects = self.kill_effects, sum(log.count(text) for log in logs for text in KILL_EFFECTS)
        status = r": 4\d\d " if self.kill_effects > before else r": \d{3} "
        return [error for error in errors if re.search(status, error)]

    def count_failures(self, ours: Node) -> None:
        errors = self.take_failures(ours)
        self.failures.update(map(kind_of, errors))
        for error in filter(re.compile(r": 5\d\d ").search, errors):
            print(f"{time.strftime('%X')} {error}. Synapse's last exceptions:")
            print(*log_lines(ours, r"^[\w.]+(Error|Exception|Failure)\b| - ERROR - "), sep="\n", flush=True)

    def excuse_failures(self, ours: Node) -> None:
        """After a kill, any request can fail for a while."""
        time.sleep(RECOVERY_SECONDS)
        self.take_failures(ours)

    def end(self, cluster: Cluster, ours: Node, busy_rooms: list[str]) -> None:
        cluster.reload(prune_remote_history_age="180d")
        is_open = "SELECT FROM prune_purged_rooms WHERE status = 'requested'"
        wait_until(lambda: not ours.rows(is_open), "the last purge to end", timeout=120)
        self.look(ours)
        self.requests = ours.rows("SELECT status, count(*) FROM prune_purged_rooms GROUP BY 1 ORDER BY 1")
        assert bool(self.purged) == self.is_on and "harmed" not in dict(self.requests), self.requests
        cuts = dict(ours.rows("SELECT room_id, count(*) FROM prune_purged_rooms WHERE status = 'purged' GROUP BY 1"))
        self.cuts_by_busy_room = [cuts.get(room, 0) for room in busy_rooms]

    def check(self, federation: Federation, rooms: list[str]) -> None:
        ours = federation.ours
        for room in rooms:
            assert ours.say(ours.api.admin, room), f"{room} takes no message: {ours.api.errors[-1]}"
            # What ours alone was given cannot come back. Its own events must.
            known = {event for event, of_room, _ in federation.old.rows(SHOWN) if of_room == room}
            local = {event for event, at in self.seen.items() if at[0] == room and at[1].endswith(f":{ours.name}")}
            missing, deadline = (self.purged & known) | (local if self.is_on else set()), time.monotonic() + 60
            while missing and time.monotonic() < deadline:  # Synapse also fetches in the background
                missing -= ours.whole_history(room).keys()
            self.lost += [
                (room, *row, log_lines(ours, re.escape(row[0]))) for row in ours.rows(DESCRIBE, [list(missing)])
            ]

    def summary(self) -> str:
        local = len(self.seen) - len(self.purged)
        return (
            f"remote_history {'on' if self.is_on else 'off'}: requests {self.requests}; "
            f"cuts in each busy room {self.cuts_by_busy_room}; "
            f"{len(self.purged):,} messages were purged, of which {len(self.lost)} did not come back, "
            f"and {local:,} other events stayed; failed requests: {dict(self.failures)}"
        )


def log_lines(node: Node, pattern: str) -> list[str]:
    """The last few of each process."""
    logs = map(node.homeserver.log, node.homeserver.names)
    return [line for log in logs for line in list(filter(re.compile(pattern).search, log.splitlines()))[-5:]]


def kind_of(error: str) -> str:
    """A request that Synapse has answered with an error, without its ids."""
    return re.sub(IDS, "", re.sub(r"(?<=: \d{3}) .*?('M_\w+').*", r" \1", error))


def compare(on: Cuts, control: Cuts) -> None:
    assert not on.lost, f"scrolling back does not return: {on.lost}"
    assert min(on.cuts_by_busy_room) >= 2, "a busy room was hardly cut, so little was shown"
    new = on.failures.keys() - control.failures.keys()
    assert not new, f"these failed only with remote_history: {new}"
