"""Run the long tests."""

import argparse
import os
import signal
import subprocess

from pg_test import bench
from pg_test.soak import (
    crashes,
    federation,
    largest,
    outside_compressor,
    remote_history,
    rounds,
    two_databases,
    unnoticed,
)
from pg_test.support.cluster import Cluster
from pg_test.support.installation import Installation
from pg_test.support.paths import ROOT

PARTS = ("simulation", "rounds", "crashes", "unnoticed")


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, such as state_grace=1min")
    return name.strip().removeprefix("synapse_prune."), value.strip()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pg_test.soak", description=__doc__)
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "form",
        nargs="?",
        choices=["federation", "remote_history", "two_databases", "compressor", "largest"],
        help="instead, run three Synapses that federate, or the same with that task and for a third as long without "
        "it, or one on two servers, or race the compressor in COMPRESSOR, or prune a very large database",
    )
    which.add_argument("--only", choices=PARTS)
    parser.add_argument("--minutes", type=float, default=30, help="of traffic, in each part (default: 30)")
    parser.add_argument("--kills", type=int, help="of PostgreSQL in that time (default: 24; with a form: 20)")
    parser.add_argument(
        "--set", type=setting, action="append", default=[], metavar="NAME=VALUE", help="synapse_prune.*, for federation"
    )
    parser.add_argument("--workers", action="store_true", help="for the Synapse that is pruned, when it federates")
    parser.add_argument("--rounds", type=int, default=10_000, help="of the worker (default: 10,000)")
    parser.add_argument("--schedules", type=int, default=50_000, help="to simulate (default: 50,000)")
    parser.add_argument("--races", type=int, default=200, help="with the compressor (default: 200)")
    parser.add_argument("--groups", type=int, default=33_000_000, help="in the largest (default: 33,000,000)")
    parser.add_argument("--seed", type=int, default=2)
    args = parser.parse_args()
    if args.set and args.form != "federation":
        parser.error("--set is for federation only")
    if args.form == "compressor" and not os.access(os.environ.get("COMPRESSOR", ""), os.X_OK):
        parser.error("set COMPRESSOR to the path of synapse_auto_compressor")
    if args.kills is None:
        args.kills = 20 if args.form else 24
    parts = [part] if (part := args.form or args.only) else PARTS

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
    if "unnoticed" in parts:
        with (
            Installation() as installation,
            Cluster(installation, preload=True) as ours,
            Cluster(installation) as other,
        ):
            print(unnoticed.run(ours, other, 60 * args.minutes, args.seed))
    if "federation" in parts:
        with Installation() as installation, Cluster(installation, preload=True) as cluster:
            print(federation.run(cluster, 60 * args.minutes, args.kills, args.seed, dict(args.set), args.workers, None))
    if "remote_history" in parts:
        runs = remote_history.Cuts(is_on=True), remote_history.Cuts(is_on=False)
        with Installation() as installation:
            for cuts, part in zip(runs, (1, 3), strict=True):
                seconds, kills = 60 * args.minutes / part, args.kills // part
                with Cluster(installation, preload=True) as cluster:
                    print(federation.run(cluster, seconds, kills, args.seed, {}, args.workers, cuts))
                print(cuts.summary(), cuts.lost, flush=True)
        remote_history.compare(*runs)
    if "two_databases" in parts:
        with (
            Installation() as installation,
            Cluster(installation, preload=True) as for_state,
            Cluster(installation, preload=True) as for_main,
        ):
            print(two_databases.run(for_state, for_main, 60 * args.minutes, args.kills, args.seed))
    if "largest" in parts:
        with Installation("release") as installation, Cluster(installation, **bench.SETTINGS) as cluster:
            cluster.reload(max_wal_size="1GB")
            for way in ("offline", "live"):
                print(largest.run(cluster, args.groups, way), flush=True)
    if "compressor" in parts:
        with Installation() as installation, Cluster(installation) as cluster:
            print(outside_compressor.run(cluster, os.environ["COMPRESSOR"], args.races, args.seed))


if __name__ == "__main__":
    main()
