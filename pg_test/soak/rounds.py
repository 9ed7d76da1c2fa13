"""The worker's memory over many rounds. Each round is a process of its own, so only the launcher could grow."""

from pg_test.bench.measure import memory
from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.waiting import wait_until

LAUNCHER = "SELECT pid FROM pg_stat_activity WHERE backend_type = 'synapse_prune launcher'"
WARM_UP = 20
BYTES_ALLOWED = 16 * 1024


def run(cluster: Cluster, rounds: int) -> str:
    db = cluster.create_database(templates.schema(cluster))
    db.close()
    # The postmaster logs each worker's exit at this level.
    cluster.reload(
        prune_tasks="state_groups", prune_databases=db.name, prune_test_without="interval", log_min_messages="debug1"
    )
    launcher = cluster.admin.value(LAUNCHER)

    with cluster.log_path.open() as log:

        def memory_after(count: int) -> int:
            for _ in range(count):
                wait_until(
                    lambda: any('unregistering background worker "synapse_prune worker"' in line for line in log)
                )
            return memory(launcher, "RssAnon")

        before, after = memory_after(WARM_UP), memory_after(rounds)
    assert cluster.admin.value(LAUNCHER) == launcher and "ended early" not in cluster.log
    assert 0 < after <= before + BYTES_ALLOWED, f"the launcher grew from {before} to {after} bytes"
    return f"rounds: the launcher had {before:,} bytes of private memory before {rounds:,} rounds, and {after:,} after"
