"""Run the long tests. `make test` runs short versions of them."""

import argparse
import os
import signal
import subprocess

from pg_test.soak import crashes, rounds
from pg_test.support.cluster import Cluster
from pg_test.support.installation import Installation
from pg_test.support.paths import ROOT

PARTS = ("simulation", "rounds", "crashes")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pg_test.soak", description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--minutes", type=float, default=30, help="of traffic and crashes (default: 30)")
    parser.add_argument("--kills", type=int, default=24, help="of PostgreSQL in that time (default: 24)")
    parser.add_argument("--rounds", type=int, default=10_000, help="of the worker (default: 10,000)")
    parser.add_argument("--schedules", type=int, default=50_000, help="to simulate (default: 50,000)")
    parser.add_argument("--seed", type=int, default=2)
    args = parser.parse_args()
    parts = [args.only] if args.only else PARTS

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the servers stop
    if "simulation" in parts:
        env = os.environ | {"SIMULATION_CASES": str(args.schedules), "SIMULATION_SEED": str(args.seed)}
        subprocess.run(
            [ROOT / "scripts/cargo", "test", "--lib", "--features", "test_hooks", "simulation"], env=env, check=True
        )
    if "rounds" in parts:
        with Installation() as installation, Cluster(installation, preload=True) as cluster:
            print(rounds.run(cluster, args.rounds), flush=True)
    if "crashes" in parts:
        with Installation() as installation, Cluster(installation, preload=True) as cluster:
            print(crashes.run(cluster, 60 * args.minutes, args.kills, args.seed))


if __name__ == "__main__":
    main()
