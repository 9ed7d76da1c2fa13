"""What the task reclaim costs a running Synapse, at the worker's default pace.

A pause would stop a vacuum, so each spell is one whole run: vacuum, moves, vacuum and reindex.
"""

import time

from pg_test.bench import Bench
from pg_test.bench.sends import Sends
from pg_test.support import templates
from pg_test.support.database import Database
from pg_test.support.homeserver import Homeserver

SPELLS_PER_RUN = 4
ROWS = 150_000
LONGEST_SPELL_SECONDS = 600
SIZE = "SELECT pg_total_relation_size('state_groups_state')"


def bloat(db: Database) -> None:
    """Rows of groups that Synapse does not know, of which the first four in five are dead."""
    db.cluster.reload(prune_enabled=False)
    db.execute("DELETE FROM state_groups_state WHERE state_group < 0")
    db.execute("VACUUM FULL state_groups_state")
    db.execute(
        """INSERT INTO state_groups_state
           SELECT -n / 10 - 1, '!bloated:example.org', 'm.room.member', '@' || md5(n::text), '$' || md5((-n)::text)
           FROM generate_series(1, %s::int) n""",
        [ROWS],
    )
    db.execute("DELETE FROM state_groups_state WHERE state_group BETWEEN %s AND -1", [-ROWS // 10 * 4 // 5])
    db.execute("CHECKPOINT")


def reclaim_beside(sends: Sends) -> float:
    """Returns the seconds that it took."""
    db = sends.db
    bloat(db)
    before, start = db.value(SIZE), time.monotonic()
    sends.spell(True, lambda seconds: seconds < LONGEST_SPELL_SECONDS and (seconds < 2 or sends.is_busy()))
    if db.value(SIZE) > before / 3:
        raise RuntimeError(f"reclaim did not finish: {db.rows('SELECT * FROM prune_status')}")
    return time.monotonic() - start


def keep_paused(sends: Sends, length: float) -> None:
    bloat(sends.db)  # so that both kinds of spell start alike
    sends.spell(False, lambda seconds: seconds < length)


def run(bench: Bench) -> None:
    bench.cluster.restart(shared_preload_libraries="synapse_prune", prune_enabled=False, prune_tasks="reclaim")
    with bench.fresh(templates.schema(bench.cluster)) as db, Homeserver(db) as homeserver:
        sends = Sends(db, homeserver)
        for _ in range(SPELLS_PER_RUN * bench.runs):
            keep_paused(sends, reclaim_beside(sends))
    sends.report(bench, "reclaim")
