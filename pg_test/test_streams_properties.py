"""Random streams: gaps, several writers, a retired one, NULL writers, skewed clocks and the limits of bigint."""

import random
import time
from typing import NamedTuple

import pytest

from pg_test.test_streams_cache import DAY, TABLE, TASK
from pg_test.test_streams_tasks import DELTA_CONSUMERS, age_samples

LARGEST = 2**63 - 1
SEEDS = range(12)


class Row(NamedTuple):
    ordinal: int
    writer: str | None
    extra: object = None


class Shape(NamedTuple):
    task: str
    stream: str
    sequence: str
    table: str
    id: str
    other_columns: str
    other_values: str
    sign: int = 1


CACHE = Shape(
    TASK, "caches", "cache_invalidation_stream_seq", TABLE, "stream_id", "cache_func, invalidation_ts", "'f', x"
)
SAMPLED = [
    Shape(
        "deleted_pushers",
        "pushers",
        "pushers_sequence",
        "deleted_pushers",
        "stream_id",
        "app_id, pushkey, user_id",
        "1, 1, 1",
    ),
    Shape(
        "ex_outlier",
        "backfill",
        "events_backfill_stream_seq",
        "ex_outlier_stream",
        "event_stream_ordering",
        "event_id, state_group",
        "1, 1",
        -1,
    ),
    Shape(
        "push_rules",
        "push_rules_stream",
        "push_rules_stream_sequence",
        "push_rules_stream",
        "stream_id",
        "event_stream_ordering, rule_id, op, user_id",
        "1, 1, 1, x",
    ),
    Shape(
        "current_state_deltas",
        "events",
        "events_stream_seq",
        "current_state_delta_stream",
        "stream_id",
        "room_id, type, state_key",
        "1, 1, 1",
    ),
]


def random_rows(dice, writers, repeats=False):
    """Some are short, and some long enough to need several batches."""
    count = dice.choice([1, 30, 300, 12_000])
    gaps = [0] * repeats + dice.choice([[1], [1, 1, 2, 9], [1, 10**12]])
    steps = [dice.choice(gaps) for _ in range(count - 1)]
    ordinal = dice.choice([2, LARGEST - sum(steps)])
    retires = dice.randrange(count)
    rows = []
    for index, step in enumerate([0, *steps]):
        ordinal += step
        rows.append(Row(ordinal, dice.choice(writers + ["retired"] * (index < retires))))
    return rows


def load(db, shape, rows):
    """Replaces the table's rows, and all that was known of them."""
    db.execute(f"TRUNCATE {shape.table}")
    for table in ("samples", "bookmarks", "losses", "holds"):
        db.execute(f"DELETE FROM synapse_prune.stream_{table}")
    db.execute(
        f"""INSERT INTO {shape.table} ({shape.id}, instance_name, {shape.other_columns})
            SELECT {shape.sign} * n, w, {shape.other_values}
            FROM unnest(%b::int8[], %b::text[], %b::int8[]) r(n, w, x)""",
        [list(column) for column in zip(*rows, strict=True)],
    )
    db.execute("SELECT setval(%s, %s)", [shape.sequence, rows[-1].ordinal])


def random_hold(db, dice, shape, rows):
    position = dice.choice([LARGEST, dice.choice(rows).ordinal])
    db.execute("SELECT prune_hold('reader', %s, %s)", [shape.stream, shape.sign * position])
    return position


def prune(db, dice, shape, rows):
    """The ordinals that went. Checks the dry run, and what readers are told afterwards."""
    db.set(batch_time=dice.choice(["5ms", "100ms"]))
    foreseen = db.prune(shape.task, dry_run=True, budget="1min")
    outcome = db.prune_until_settled(shape.task, budget=dice.choice(["0", "1min"]))
    left = db.column(f"SELECT {shape.sign} * {shape.id} FROM {shape.table}")
    assert outcome.status in ("done", "waiting"), outcome.detail
    assert foreseen.rows_removed == outcome.rows_removed == len(rows) - len(left)
    gone = {row.ordinal for row in rows} - set(left)
    for writer, last in {row.writer or "master": row.ordinal for row in rows if row.ordinal in gone}.items():
        assert db.value("SELECT prune_has_gap(%s, %s, %s)", [shape.stream, writer, shape.sign * (last - 1)])
    return gone


def newest(rows):
    return set({row.writer or "master": row.ordinal for row in rows}.values())


def test_the_cache_table_loses_exactly_its_old_unheld_rows(db):
    now, total = int(time.time() * 1000), 0
    for seed in SEEDS:
        dice = random.Random(seed)
        rows = random_rows(dice, ["a", "b", "c"])
        skew = {writer: dice.choice([0, 0, DAY // 2, -DAY // 2]) for writer in ("a", "b", "c", "retired")}
        undated = dice.choice([0, 0, 0.3, 0.999])
        for index, row in enumerate(rows):
            days = 20 - 16 * index // len(rows)  # whole days and a quarter, so that no row comes of age meanwhile
            written = now - days * DAY + DAY // 4 + skew[row.writer]
            rows[index] = row._replace(extra=None if dice.random() < undated else written)
        load(db, CACHE, rows)
        hold = random_hold(db, dice, CACHE, rows)

        young = next((row.ordinal for row in rows if row.extra and row.extra > now - 7 * DAY), LARGEST + 1)
        last_old = max((row.ordinal for row in rows if row.extra and row.ordinal < young), default=0)
        expected = {row.ordinal for row in rows if row.ordinal <= min(last_old, hold)} - newest(rows)
        assert prune(db, dice, CACHE, rows) == expected, f"seed {seed}"
        total += len(expected)
    assert total > 5000


@pytest.mark.parametrize("shape", SAMPLED, ids=lambda shape: shape.task)
def test_a_sampled_table_loses_no_young_held_unread_or_newest_row(db, shape):
    total = 0
    for seed in SEEDS:
        dice = random.Random(seed)
        is_deltas = shape.task == "current_state_deltas"
        rows = [row._replace(extra=dice.randrange(20)) for row in random_rows(dice, [None, "master", "b"], is_deltas)]
        load(db, shape, rows)
        sampled = dice.choice([rows[-1], dice.choice(rows)]).ordinal
        db.execute("INSERT INTO synapse_prune.stream_samples VALUES (%s, now(), %s)", [shape.stream, sampled])
        age_samples(db, days=9)
        limit = min(sampled, random_hold(db, dice, shape, rows))
        for table in DELTA_CONSUMERS if is_deltas else ():
            position = dice.choice([LARGEST, LARGEST, dice.choice(rows).ordinal])
            db.execute(f"UPDATE {table} SET stream_id = %s", [position])
            limit = min(limit, position - 1)

        allowed = {row.ordinal for row in rows if row.ordinal <= limit} - newest(rows)
        if shape.task == "push_rules":
            allowed -= set({row.extra: row.ordinal for row in rows}.values())
        gone = prune(db, dice, shape, rows)
        assert gone <= allowed, f"seed {seed}"
        assert len(allowed - gone) <= 1, f"seed {seed}"  # a writer's next row may be too far ahead to be seen
        total += len(gone)
    assert total > 5000
