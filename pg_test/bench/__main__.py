"""Run the benchmarks. FINDER and COMPRESSOR in the environment give the paths of the peers' programs."""

import argparse
import dataclasses
import datetime
import importlib
import json
import os
import platform
import re
import signal
from pathlib import Path

from pg_test.bench import SETTINGS, Bench, Row
from pg_test.bench.publish import RESULTS, cells, publish
from pg_test.support.cluster import Cluster
from pg_test.support.installation import Installation
from pg_test.support.table import print_table


def hardware() -> dict[str, object]:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
    }


def save(bench: Bench) -> None:
    """Replace this case's results and keep the others'."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    results[bench.case] = {
        "date": datetime.date.today().isoformat(),
        "hardware": hardware(),
        "postgresql": bench.cluster.admin.value("SHOW server_version").split()[0],
        "settings": SETTINGS,
        "runs": bench.runs,
        "rows": [
            {name: round(value, 4) if isinstance(value, float) else value for name, value in fields.items()}
            for fields in map(dataclasses.asdict, bench.rows)
        ],
    }
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(dict(sorted(results.items())), indent=2) + "\n")
    publish()


def main() -> None:
    known = sorted(path.stem.removeprefix("case_") for path in Path(__file__).parent.glob("case_*.py"))
    parser = argparse.ArgumentParser(prog="python -m pg_test.bench", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"any of: {', '.join(known)} (default: all)")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--save", action="store_true", help="write the results into docs/")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(known):
        parser.error(f"no case named {', '.join(sorted(unknown))}; choose from: {', '.join(known)}")
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwind, so that the server stops
    rows: list[Row] = []
    with Installation("release") as installation:
        try:
            for case in args.cases or known:
                with Cluster(installation, **SETTINGS) as cluster:  # its own, so a case may reconfigure it
                    bench = Bench(cluster, case, args.runs)
                    importlib.import_module(f"pg_test.bench.case_{case}").run(bench)
                    rows += bench.rows
                    if args.save:
                        save(bench)
        finally:
            print_table(
                ["case", "measure", "ours", "peer", "ratio", "target"],
                ([row.case, *cells(row)] for row in rows),
                "<<>>><",
            )


if __name__ == "__main__":
    main()
