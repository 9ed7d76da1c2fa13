"""The soak of `crashes` with Synapse's stores on two servers that are killed in turn, and a link that fails."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from pg_test.soak import crashes
from pg_test.support import split
from pg_test.support.api import CLIENT
from pg_test.support.cluster import Cluster
from pg_test.support.homeserver import Homeserver
from pg_test.support.relay import Relay, relay_to
from pg_test.support.waiting import wait_until


def disturb(relay: Relay, stop: threading.Event, dice: random.Random) -> int:
    """Cuts or stalls the link now and then. Returns how often."""
    faults = 0
    while not stop.wait(dice.uniform(1, 12)):
        faults += 1
        if dice.random() < 0.7:
            relay.cut()
        else:
            relay.is_stalled = True
        stop.wait(dice.uniform(0.05, 3))
        relay.is_stalled = False
        relay.mend()
    return faults


def run(for_state: Cluster, for_main: Cluster, seconds: float, kills: int, seed: int) -> str:
    db, main = (cluster.create_database(extension=False) for cluster in (for_state, for_main))
    dice = random.Random(seed)
    db.main = main
    with closing(Homeserver(db)) as homeserver:
        homeserver.migrate()
    for database in (db, main):
        database.execute("CREATE EXTENSION synapse_prune")

    def kill(turn: int) -> None:
        if turn % 2:
            for_main.restart("immediate")
        else:
            crashes.kill(for_state, db, turn // 2, dice)

    stop = threading.Event()
    with relay_to(for_main.directory) as relay, ThreadPoolExecutor(1) as pool:
        split.link(db, main, through=relay.path.parent)
        split.show_main_to_tests(db, main)
        for cluster, database in [(for_state, db), (for_main, main)]:
            cluster.reload(**crashes.SETTINGS, prune_databases=database.name)
        with Homeserver(db, workers=True) as homeserver:
            faults = pool.submit(disturb, relay, stop, random.Random(seed))
            try:
                summary = crashes.endure(homeserver, seconds, kills, seed, kill)
            finally:
                stop.set()
            api = homeserver.api
            room = api.create_room(api.admin)

            def is_clean() -> bool:
                api.call(api.admin, "PUT", f"{CLIENT}/rooms/{room}/state/m.room.topic", {"topic": str(dice.random())})
                return db.oracle().clean

            wait_until(is_clean, "the garbage to go", timeout=300)
    assert main.value("SELECT total_rows_removed FROM prune_status WHERE task = 'cache_invalidation'")
    trouble = main.rows("SELECT task, detail FROM prune_history WHERE status IN ('failed', 'refused')")
    assert not trouble, trouble[:3]
    assert "synapse/client backend: ERROR:  deadlock" not in for_main.log
    crashed = [cluster.log.count("automatic recovery in progress") for cluster in (for_state, for_main)]
    assert min(crashed) >= kills // 2
    return f"two_databases: {summary}; the link failed {faults.result()} times, and no garbage is left"
