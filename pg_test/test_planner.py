"""No planner setting of the user's changes the plan of any of our statements."""

import re
from contextlib import suppress

import psycopg
import pytest

from pg_test.support import templates
from pg_test.support.harm import no_harm

SWITCHES = "indexscan indexonlyscan tidscan nestloop sort incremental_sort hashagg material memoize hashjoin seqscan"
HOSTILE = {f"enable_{name}": "off" for name in SWITCHES.split()} | {
    "join_collapse_limit": "1",
    "from_collapse_limit": "1",
    "geqo_threshold": "2",
    "random_page_cost": "1e12",
    "seq_page_cost": "0",
    "cpu_index_tuple_cost": "1e12",
    "cpu_tuple_cost": "0",
    "cpu_operator_cost": "0",
    "effective_cache_size": "8kB",
    "plan_cache_mode": "force_custom_plan",
}
EXPLAIN = {"log_min_duration": "0", "log_nested_statements": "on", "log_level": "notice"}


def plans(db, settings):
    """Runs every task, and gives the first plan of each statement, without its numbers."""
    db.execute("UPDATE events SET received_ts = 1; INSERT INTO received_transactions (ts) VALUES (1)")
    db.execute("INSERT INTO device_federation_inbox VALUES ('remote', 'id', 1)")
    db.execute("ANALYZE")
    db.set(stream_retention=0, state_grace=0, reclaim_min_size="8kB")
    tasks = db.column("SELECT task FROM prune_status")
    db.execute("LOAD 'auto_explain'")
    for name, value in (settings | {f"auto_explain.{name}": value for name, value in EXPLAIN.items()}).items():
        db.execute("SELECT set_config(%s, %s, false)", [name, value])
    for dry_run in (True, False):
        with suppress(psycopg.errors.QueryCanceled):
            db.execute("SELECT prune_now(%s, dry_run => %s, budget => '1min')", [tasks, dry_run])
    assert settings or [notice for notice in db.notices if re.match(r"\w+: (failed|refused)", notice.message)] == []
    found = {}
    for notice in db.notices:
        if logged := re.search(r"Query Text: (.*?)\n([^\n]*  \(cost=.*)", notice.message, re.DOTALL):
            found.setdefault(logged[1].split("\nQuery Parameters")[0], re.findall(r"(.*)  \(cost=", logged[2]))
    return {text: plan for text, plan in found.items() if "public." in text}


@pytest.mark.guard("planner_defaults")
def test_every_task_keeps_its_plans(cluster, new_db, guard_off):
    limit = {"statement_timeout": "5s"} if guard_off else {}  # the bad plans can take many minutes
    usual, hostile = (plans(new_db(templates.fixture(cluster)), settings) for settings in ({}, HOSTILE | limit))
    assert len(usual) > 50
    with no_harm():
        assert {text: plan for text, plan in hostile.items() if usual.get(text, plan) != plan} == {}
    assert len(usual.keys() & hostile.keys()) > 50
