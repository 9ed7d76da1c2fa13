"""The whole job at the defaults, from the first call to the smaller files."""

from pg_test.bench.measure import Measurement, measure
from pg_test.support.database import Database

SIZE = "SELECT pg_database_size(current_database())"
UNFINISHED = "SELECT string_agg(task || ': ' || detail, ' ') FROM prune_status WHERE status NOT IN ('done', 'off')"
OFFLINE = "CALL prune_all(offline => true)"


def whole_job(db: Database, call: str) -> Measurement:
    """The result is the database's size before and after."""
    before = db.value(SIZE)
    db.close()
    cost = measure(db, lambda: db.execute(call))
    if unfinished := db.value(UNFINISHED):
        raise RuntimeError(f"the job is not finished, so the time means nothing. {unfinished}")
    cost.result = (before, db.value(SIZE))
    return cost


def offline(db: Database) -> Measurement:
    return whole_job(db, OFFLINE)


def live(db: Database) -> Measurement:
    db.set(state_grace=0)
    return whole_job(db, "CALL prune_all()")
