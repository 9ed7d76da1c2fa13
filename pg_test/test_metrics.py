"""prune_metrics(), and the exporter's script, the alert rules and the dashboard that build on it."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress

import pytest

from pg_test.support import templates
from pg_test.support.database import OWNER
from pg_test.support.growth import record_days
from pg_test.support.paths import ROOT
from pg_test.support.state import TASK, pass_grace
from pg_test.support.waiting import wait_until

MONITORING = ROOT / "monitoring"
LABEL = r'(\w+)="((?:[^"\\]|\\.)*)"'


def tool(name):
    return subprocess.check_output([ROOT / "scripts/install-tool", name], text=True).strip()


def promtool(*args, text=None):
    done = subprocess.run([tool("promtool"), *args], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def samples(text):
    """By name and the values of the labels other than `database`."""
    found = {}
    for name, labels, value in re.findall(r"^synapse_prune_(\w+)\{(.*)\} (\S+)$", text, re.M):
        key = (name, *(text for label, text in re.findall(LABEL, labels) if label != "database"))
        assert key not in found
        found[key] = float(value)
    return found


def scrape(db):
    text = db.value("SELECT prune_metrics()")
    promtool("check", "metrics", text=text)
    return samples(text)


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


def fetch(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as answer:
        return answer.read().decode()


@contextmanager
def running(name, directory, address, *options, **env):
    with subprocess.Popen([tool(name), f"--web.listen-address={address}", *options], cwd=directory, env=env) as server:
        try:
            yield
        finally:
            server.kill()


def parts_down(found):
    return {key[1] for key, value in found.items() if key[0] == "part_up" and not value}


def test_the_figures_follow_a_prune(fixture_db):
    db = fixture_db
    assert scrape(db)["task_last_progress_timestamp_seconds", TASK] == 0
    db.execute("SELECT prune_now(ARRAY['positions', 'state_groups']), prune_hold('reader', 'events', 5)")
    found = scrape(db)
    assert (found["task_status", TASK, "waiting"], found["task_status", TASK, "done"]) == (1, 0)
    assert found["task_waits_until_timestamp_seconds", TASK] == pytest.approx(time.time() + 3600, abs=120)
    assert (found["state_groups_marked",], found["stream_holds", "events"], found["worker_state", "off"]) == (412, 1, 1)

    pass_grace(db)
    removed = db.prune_until_settled(TASK).rows_removed
    db.execute("UPDATE stats_incremental_position SET stream_id = (SELECT last_value - 7 FROM events_stream_seq)")
    size = db.value("SELECT pg_total_relation_size('state_groups')")
    position = db.value("SELECT position FROM prune_positions WHERE (stream, writer) = ('events', 'master')")
    db.execute("SET ROLE pg_monitor")
    found = scrape(db)
    assert found["task_rows_removed_total", TASK] == removed > 0
    assert (found["state_groups_marked",], found["state_groups_quarantined",]) == (0, 412)
    assert ("task_waits_until_timestamp_seconds", TASK) not in found
    assert (found["table_bytes", "state_groups"], found["stream_position", "events", "master"]) == (size, position)
    assert found["consumer_behind_ids", "room statistics", "events"] == 7 and parts_down(found) == set()


def test_a_scrape_writes_nothing_and_reads_little(workload_db):
    db = workload_db(groups=5000, cache_rows=1000)
    db.execute("SELECT prune_metrics()")
    with db.session.transaction():
        (plan,) = db.value("EXPLAIN (ANALYZE, BUFFERS, FORMAT JSON) SELECT prune_metrics()")
        assert db.value("SELECT pg_current_xact_id_if_assigned()") is None
    assert plan["Plan"]["Shared Hit Blocks"] + plan["Plan"]["Shared Read Blocks"] < 5000


def test_any_name_can_be_a_label(db):
    db.execute("INSERT INTO synapse_prune.stream_writers VALUES ('events', %s, 3, now())", ['a"b\\c\né'])
    assert scrape(db)["stream_position", "events", 'a\\"b\\\\c\\né'] == 3


def test_trouble_takes_away_only_its_own_part(db, empty_db):
    with db.connect(autocommit=False) as migration:
        migration.execute("LOCK state_groups")
        assert parts_down(scrape(db)) == {"tables"}
    empty_db.prune(TASK)
    found = scrape(empty_db)
    assert found["task_status", TASK, "refused"] == 1 and parts_down(found) == {"tables", "consumers"}


def test_the_workers_states(new_cluster):
    cluster = new_cluster(preload=True, prune_tasks="positions")
    db = cluster.create_database(templates.schema(cluster))

    def wait_for(state, db=db):
        wait_until(lambda: samples(db.value("SELECT prune_metrics()"))["worker_state", state], state)

    wait_until(lambda: ("worker_last_round_timestamp_seconds",) in scrape(db), "a round")
    wait_for("running")
    copy = cluster.standby().database(db.name)
    assert scrape(copy)["worker_state", "standby"] == 1 and parts_down(scrape(copy)) == set()
    db.execute("UPDATE pg_extension SET extversion = '0' WHERE extname = 'synapse_prune'")
    cluster.reload()
    wait_for("stuck")
    cluster.reload(prune_enabled=False)
    wait_for("off")


def test_the_node_exporter_serves_them(db, tmp_path):
    def write(database):
        script = [MONITORING / "synapse-prune-metrics", tmp_path / "synapse_prune.prom"]
        return subprocess.run([*script, db.cluster.bin("psql"), "-d", database], env=db.cluster.env).returncode

    assert write(db.name) == 0 and write("no_such_database") != 0
    assert [path.name for path in tmp_path.iterdir()] == ["synapse_prune.prom"]
    address = free_address()
    collector = ["--collector.disable-defaults", "--collector.textfile", f"--collector.textfile.directory={tmp_path}"]
    with running("prometheus-node-exporter", tmp_path, address, *collector):
        page = wait_until(lambda: fetch(f"http://{address}/metrics"), "the exporter")
    assert "node_textfile_scrape_error 0" in page and len(samples(page)) == len(scrape(db)) > 50


def test_the_view_has_the_same_samples(db):
    db.execute("CALL prune_all()")
    db.execute("SET ROLE pg_monitor")
    rows, found = db.rows("SELECT * FROM prune_metric_samples"), scrape(db)
    assert len(rows) == len(found) and all(row.labels["database"] == db.name and row.help for row in rows)
    row = next(row for row in rows if row.labels.get("task") == TASK and row.name.endswith("rows_removed_total"))
    assert (row.type, row.value) == ("counter", 0)
    assert found["disk_free_bytes", "data"] > 0 and found["wal_bytes",] >= 16 << 20


@pytest.mark.parametrize("exporter", ["postgres", "sql"])
def test_prometheus_gets_the_same_from_a_real_exporter(fixture_db, tmp_path, exporter):
    db, address, prometheus = fixture_db, free_address(), free_address()
    db.execute("CALL prune_all()")
    record_days(db, database_bytes_per_day=1 << 30)
    db.execute("SELECT prune_hold('reader', 'events', 1e9::bigint)")
    host, port = db.cluster.env["PGHOST"], db.cluster.env["PGPORT"]
    uri = f"postgres://{OWNER}@/{db.name}?host={host}&port={port}&sslmode=disable"
    config = (MONITORING / f"{exporter}_exporter.yml").read_text()
    (tmp_path / "exporter.yml").write_text(re.sub('"postgres://.*"', f'"{uri}"', config))
    scraping = (MONITORING / "prometheus.yml").read_text().replace("localhost:9187", address)
    (tmp_path / "prometheus.yml").write_text("global: {scrape_interval: 1s}\n" + scraping)
    shutil.copy(MONITORING / "alerts.yml", tmp_path)
    option = {"postgres": "--extend.query-path", "sql": "-config.file"}[exporter]

    def series():
        answer = fetch(f"http://{prometheus}/api/v1/query?query=%7B__name__%3D~%22synapse_prune_.%2B%22%7D")
        return answer and [each["metric"] for each in json.loads(answer)["data"]["result"]]

    with (
        running(f"prometheus-{exporter}-exporter", tmp_path, address, f"{option}=exporter.yml", DATA_SOURCE_NAME=uri),
        running("prometheus", tmp_path, prometheus, "--config.file=prometheus.yml", "--storage.tsdb.path=data"),
    ):
        found = wait_until(series, "Prometheus to have scraped", timeout=60)
    theirs = {"job", "instance", "server", "col", "driver", "host", "user", "sql_job"}
    expected = db.rows("SELECT name, labels FROM prune_metric_samples")
    assert {frozenset(pair for pair in labels.items() if pair[0] not in theirs) for labels in found} == {
        frozenset((labels | {"__name__": name}).items()) for name, labels in expected
    }
    assert {"synapse_prune_room_bytes", "synapse_prune_disk_full_timestamp_seconds"} <= {name for name, _ in expected}


def test_the_alert_rules():
    promtool("test", "rules", MONITORING / "alerts.test.yml")


def test_the_dashboards_queries_parse(tmp_path):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    rules = [{"record": f"panel{p['id']}{t['refId']}", "expr": t["expr"]} for p in panels for t in p["targets"]]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


def test_rules_dashboard_and_manual_name_real_metrics(db):
    real = set(re.findall(r"# TYPE synapse_prune_(\w+)", db.value("SELECT prune_metrics()")))
    for name in ("alerts.yml", "dashboard.json"):
        assert set() < set(re.findall(r"synapse_prune_(\w+)", (MONITORING / name).read_text())) <= real
    rows = re.findall(r"^\|.*", (ROOT / "docs/monitoring.md").read_text().split("## Metrics")[1], re.M)
    assert set(re.findall(r"`(\w+)`", " ".join(rows))) == real
