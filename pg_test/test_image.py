"""The images' `postgres` command, on a data directory that was made without it."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from pg_test.support.installation import server_account
from pg_test.support.paths import ROOT
from pg_test.support.waiting import wait_until

OTHER = "pg_stat_statements"


@pytest.fixture
def stopped(new_cluster):
    cluster = new_cluster()
    cluster.stop()
    (first := cluster.directory / "first").mkdir()
    first.chmod(0o755)
    shutil.copy(ROOT / "packaging/postgres-with-preload", first / "postgres")
    (first / "postgres").chmod(0o755)
    return cluster


@contextmanager
def container(cluster, *arguments):
    """As the official entrypoint ends: `exec postgres ARGUMENTS`, with the data directory in PGDATA."""
    path = f"{cluster.directory}/first:{cluster.installation.bindir}:{os.defpath}"
    env = cluster.env | {"PATH": path, "PGDATA": str(cluster.data)}
    options = {"env": env, "cwd": cluster.directory, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["env", "postgres", *arguments], text=True, **options, **server_account()) as process:
        try:
            yield process
        finally:
            cluster.admin.close()
            process.terminate()


@pytest.mark.parametrize(
    ("configured", "arguments", "preloaded"),
    [
        (None, [], "synapse_prune"),
        (None, ["-c", "max_worker_processes=2", "-c", "cluster_name=two words"], "synapse_prune"),
        (OTHER, ["-c", "max_connections=200"], f"{OTHER},synapse_prune"),
        ("auto_explain", ["-c", f"shared_preload_libraries={OTHER}"], f"{OTHER},synapse_prune"),
        (None, [f"--shared-preload-libraries={OTHER}"], f"{OTHER},synapse_prune"),
        (f'"synapse_prune", {OTHER}', [], f'"synapse_prune", {OTHER}'),
    ],
)
def test_it_preloads_whatever_the_command_and_drops_no_library(stopped, configured, arguments, preloaded):
    stopped.configure(shared_preload_libraries=configured)
    with container(stopped, *arguments) as process:
        assert any("ready to accept connections" in line for line in process.stdout)
        assert stopped.admin.value("SHOW shared_preload_libraries") == preloaded
        # The container's signals must reach the server itself.
        assert int((stopped.data / "postmaster.pid").read_text().split()[0]) == process.pid
        ours = "SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'synapse_prune'"
        wait_until(lambda: stopped.admin.value(ours), "the launcher")


@pytest.mark.parametrize(
    ("arguments", "code", "output"),
    [
        (["--version"], 0, "postgres (PostgreSQL)"),
        (["-C", "password_encryption", "-c", "password_encryption=md5"], 0, "md5"),  # the official entrypoint asks
        (["-c", "no_such_setting=1"], 1, 'unrecognized configuration parameter "no_such_setting"'),
    ],
)
def test_commands_that_start_no_server_answer_as_usual(stopped, arguments, code, output):
    with container(stopped, *arguments) as process:
        assert output in process.stdout.read() and process.wait() == code
