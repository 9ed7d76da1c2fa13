"""Task compress with compress_backfill, on a large room whose history arrived from new to old.

The room has 20 million state rows, so it runs once whatever --runs says.
"""

from pg_test.bench import Bench
from pg_test.bench.case_compress import compress, read_times
from pg_test.bench.measure import measure_program
from pg_test.support import large_room, templates
from pg_test.support.database import OWNER, Database

MEMBERS, SNAPSHOTS = 20_000, 2000
READS = 100


def state_rows(db: Database) -> int:
    return int(db.value("SELECT count(*) FROM state_groups_state"))


def run(bench: Bench) -> None:
    bench.runs = 1
    schema, program = templates.schema(bench.cluster), bench.peer("COMPRESSOR")
    with bench.fresh(schema) as db:
        large_room.load(db, MEMBERS, SNAPSHOTS, in_order=True)
        compress(db)
        in_order, states = state_rows(db), db.event_states()
    bench.say(f"in order: {in_order:,} rows")

    template = bench.cluster.template("backfilled", lambda db: large_room.load(db, MEMBERS, SNAPSHOTS), schema)
    with bench.fresh(template) as db, bench.fresh(template) as untouched:
        db.set(compress_backfill=True)
        db.close()  # so that the memory is a new backend's
        cost = compress(db)
        after = db.oracle()
        bench.say(f"backfilled: {after} in {cost}")
        if db.event_states() != states:
            raise RuntimeError("compress changed some state")

        bench.report("state rows, against the same history in order", after.state_rows, in_order, at_most=1.5)
        bench.report("greatest depth", after.max_hops, limit=99)
        bench.report("time", cost.seconds, unit="s")
        bench.report("private memory", cost.backend_bytes / 2**20, unit="MB", limit=128)
        for name, (own, old) in read_times(db, untouched, reads=READS).items():
            bench.report(f"Synapse reads {name}, against before", own, old, unit="ms", at_most=1.1)
            bench.say(f"{name}: {own:.2f} ms against {old:.2f} ms")
        if program:
            peer = measure_program(untouched, program, "-p", untouched.dsn_for(OWNER), "-c", 500, "-n", 100_000)
            bench.report("state rows, against the peer", after.state_rows, state_rows(untouched), at_most=1)
            bench.report("time, against the peer", cost.seconds, peer.seconds, unit="s")
