"""No text crashes the server, hangs it or fills its memory. FUZZ_SCALE=30 tries 30 times as many; FUZZ_SEED others."""

import json
import os
import random
import re
from collections import Counter
from pathlib import Path

import psycopg
import pytest

from pg_test.support import sql_grammar
from pg_test.support.harm import no_harm
from pg_test.support.slot import Service

SCALE, SEED = int(os.environ.get("FUZZ_SCALE", "1")), int(os.environ.get("FUZZ_SEED", "1"))
MAX_GROWTH_MB = 100
ADD = "SELECT prune_shape_add('p', 's', 't', columns => %s, filter => %s)"
SYNC = "SELECT prune_shapes_sync('p', %s)"


class Target:
    """A session of the database's owner, on a server of its own in which each error captures a backtrace."""

    def __init__(self, cluster):
        self.db = cluster.create_database()
        self.service = Service.start(self.db, sql_grammar.TABLE, columns=True, filters=True)
        self.outcomes = Counter()
        self.use(self.service.connection)

    def use(self, connection):
        self.connection = connection
        connection.execute("SET statement_timeout = '20s'")
        connection.execute("TABLE prune_publications")
        with pytest.raises(psycopg.Error):  # the first backtrace reads the debug information
            connection.execute(ADD, [None, "("])
        self.baseline = self.peak_mb()

    def peak_mb(self):
        status = Path(f"/proc/{self.connection.info.backend_pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024

    def survives(self, query, *params):
        """Returns the error's message, if there is one."""
        state, message, case = "ok", None, str(params)[:9000]
        try:
            self.connection.execute(query, params or None)
        except psycopg.Error as error:
            state, message = error.sqlstate, str(error)
        with no_harm():
            assert not self.connection.broken, f"crashed: {case}"
            assert state != "57014", f"timed out: {case}"
            assert self.peak_mb() - self.baseline < MAX_GROWTH_MB, f"took too much memory: {case}"
        assert not state.startswith("XX"), f"{message}: {case}"
        self.outcomes[state] += 1
        return message


@pytest.fixture
def target(new_cluster, monkeypatch):
    monkeypatch.setenv("RUST_BACKTRACE", "1")
    # A crash of this cluster is a finding, not something to recover from.
    return Target(new_cluster(log_min_messages="log", restart_after_crash=False))


@pytest.mark.guard("filter_syntax")
def test_a_star_is_refused(target):
    message = target.survives(ADD, None, "*")
    assert "it has a * in place of a column" in message and "For every row, give NULL" in message


def test_a_filter_past_the_limits_is_refused(target):
    for text, why in {
        "NOT " * 2000 + "nope": "more than 100 levels deep",
        "id" + "+1" * 4000 + ">0": "more than 100 levels deep",
        "(" * 40 + "ok" + " BETWEEN ok AND ok)" * 40: "more than 20000 parts",
        "(" * 20 + "ok" + " BETWEEN SYMMETRIC ok AND ok)" * 20: "more than 20000 parts",
        "(ok BETWEEN SYMMETRIC ok AND " * 40 + "ok" + ")" * 40: "more than 20000 parts",
        "(" * 40 + "ok" + " IN (ok, ok, ok))" * 40: "more than 20000 parts",
        "(" * 12 + f"x = '{'a' * 7000}'" + " BETWEEN ok AND ok)" * 12: "more than 20000 parts",
        "ROW(t.*) IS NULL": "has a *",
    }.items():
        assert why in target.survives(ADD, None, text), text


@pytest.mark.guard("filter_cost")
def test_costly_constants_are_not_worked_out(target):
    for text in [
        "x = repeat(repeat('x', 30000), 10000)",
        "x IN (" + ", ".join(["'x'::char(10000000)"] * 30) + ")",
        "x = (1::bit(80000000))::text",
        "amount IN (" + ",".join(["1e131071"] * 900) + ")",
        "amount = ANY ('{" + ",".join(["1e131071"] * 900) + "}')",
        "amount IN (" + ",".join(["'1e131071'::text::numeric"] * 300) + ")",
        "amount = factorial(32000)",
    ]:
        assert target.survives(ADD, None, text) is None
        assert "too long" in target.db.value("SELECT detail FROM prune_shapes"), text
    assert target.survives(ADD, None, "x = '[" + ",".join(["1e131071"] * 900) + "]'::jsonb::text") is None


@pytest.mark.guard("json_size")
def test_json_is_measured_before_it_is_written_out(target):
    assert "only strings belong" in target.survives(SYNC, "[" + ",".join(["1e100000"] * 2000) + "]")


def test_an_extreme_filter_written_straight_into_the_publication_is_replaced(target):
    service = target.service
    for text in ["NOT " * 2000 + "ok", "x = repeat(repeat('x', 30000), 0)", "amount IN (" + "1e131071," * 900 + "1)"]:
        service.execute("ALTER PUBLICATION p SET TABLE t" + f" WHERE ({text})" * service.narrows)
        assert target.survives("TABLE prune_publications") is None
        assert target.survives(ADD, None, None) is None
        assert service.view("t").filter is None


def test_filters(target):
    chance, published = random.Random(SEED), 0
    for _ in range(2500 * SCALE):
        text = sql_grammar.expression(chance)
        if target.survives(ADD, None, text) is None and chance.random() < 0.2:
            # The task writes the filter into the publication, and must then recognise it there.
            assert target.survives("SELECT prune_now('{publications}')") is None
            row = target.service.view("t")
            assert row.state == "published", (text, row)
            published += row.filter is not None
    assert target.outcomes["ok"] > 500 * SCALE and {"42601", "0A000", "54001"} <= set(target.outcomes)
    assert published > 20 * SCALE or not target.service.narrows


def junk(chance, ordinary):
    text = chance.choice(ordinary)
    odd = [sql_grammar.mutate(chance, text), sql_grammar.expression(chance), text * 3000, text.upper(), f'"{text}"', ""]
    return text if chance.random() < 0.6 else chance.choice(odd)


def column_list(chance):
    return [junk(chance, ["id", "x", "tags"]) for _ in range(chance.choice([0, 1, 1, 2, 3]))] * chance.choice([1, 1, 9])


def test_column_lists(target):
    chance = random.Random(SEED)
    for _ in range(400 * SCALE):
        columns = column_list(chance)
        odd = [
            [columns, columns],
            [*columns, None],
            sql_grammar.mutate(chance, "{id, x}"),
            "[5:6]={id,x}",
            ["id"] * 2000,
        ]
        target.survives(ADD, columns if chance.random() < 0.7 else chance.choice(odd), None)
    assert target.outcomes["ok"] > 40 * SCALE and target.outcomes["42703"]


def test_json(target):
    chance = random.Random(SEED)

    def shape():
        fields = {
            "id": str(chance.randrange(50)),
            "table": "t",
            "columns": ["id"],
            "filter": "id > 1",
            "expires_in": "1 hour",
        }
        odd = {
            "id": junk(chance, ["a", "\x01é"]),
            "table": junk(chance, ["public.t", "a.b.c.d", "-", "0", "4294967296", "pg_toast.pg_toast_1255"]),
            "columns": column_list(chance),
            "filter": sql_grammar.expression(chance),
            "expires_in": junk(chance, ["P1D", "178000000 years", "infinity", "-2147483648 days ago", "1 us"]),
        }
        key = chance.choice(list(fields))
        wrong_type = chance.choice([None, True, 1e308, [], {}, [[fields["id"]]]])
        return fields | {key: odd[key] if chance.random() < 0.8 else wrong_type}

    for _ in range(500 * SCALE):
        text = json.dumps([shape() for _ in range(chance.randint(1, 2))])
        nested = "[" * (depth := chance.choice([1, 200, 5000])) + text + "]" * depth
        odd = [sql_grammar.mutate(chance, text), text.replace('"t"', "1e100000"), nested]
        target.survives(SYNC, text if chance.random() < 0.7 else chance.choice(odd))
    assert target.outcomes["ok"] > 40 * SCALE and target.outcomes["22023"]


def test_settings(target):
    chance = random.Random(SEED)
    target.use(target.db.connect())
    ordinary = {
        "tasks": ["publications, State Groups,", "'positions'"],
        "work_hours": ["23:00-5:00, 12:00\u201313:00,", "24:00-24:00", "255:255-0:0"],
        "reclaim_tables": ["events, 'Rooms',"],
        "schema": ["public"],
        "publication_linger": ["1 min", "1e9"],
    }
    for _ in range(500 * SCALE):
        name = chance.choice(list(ordinary))
        value = junk(chance, ordinary[name])
        if target.survives("SELECT set_config(%s, %s, false)", f"synapse_prune.{name}", value) is None:
            assert target.survives("TABLE prune_status") is None, (name, value)
    assert target.outcomes["ok"] > 100 * SCALE and target.outcomes["22023"] > 50 * SCALE
