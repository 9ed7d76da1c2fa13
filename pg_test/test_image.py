"""The `postgres` command of our images and of the mounted folder, and the script that builds that folder."""

import os
import shutil
import subprocess
import tarfile
from contextlib import contextmanager
from itertools import takewhile

import pytest

from pg_test.support.installation import server_account
from pg_test.support.paths import ROOT
from pg_test.support.waiting import wait_until

OTHER = "pg_stat_statements"
LAUNCHERS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'synapse_prune'"


@pytest.fixture
def stopped(new_cluster):
    cluster = new_cluster()
    cluster.stop()
    (first := cluster.directory / "first").mkdir()
    first.chmod(0o755)
    shutil.copy(ROOT / "packaging/postgres-with-preload", first / "postgres")
    (first / "postgres").chmod(0o755)
    return cluster


@pytest.fixture
def folder(stopped):
    """Makes the script's directory a folder that fits the server."""
    first, server = stopped.directory / "first", stopped.installation
    libc = "musl" if "musl" in os.environ.get("CARGO_BUILD_TARGET", "") else "glibc"
    (first / "built-for").write_text(f"PostgreSQL {stopped.major}, {libc}, {os.uname().machine}\n")
    (first / "lib").symlink_to(server.pkglibdir)
    (first / "synapse_prune.control").symlink_to(server.sharedir / "extension/synapse_prune.control")
    (first / "built-for").chmod(0o644)
    return first


@contextmanager
def container(cluster, *arguments, first=""):
    """As the official entrypoint ends: `exec postgres ARGUMENTS`, with the data directory in PGDATA."""
    path = f"{cluster.directory}/first:{cluster.installation.bindir}:{os.defpath}"
    env = cluster.env | {"PATH": path, "PGDATA": str(cluster.data)}
    options = {"env": env, "cwd": cluster.directory, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["sh", "-c", f'{first}\nexec postgres "$@"', "sh", *arguments]
    with subprocess.Popen(command, text=True, **options, **server_account()) as process:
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
        wait_until(lambda: stopped.admin.value(LAUNCHERS), "the launcher")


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
        assert output in process.stdout.read()
        assert process.wait() == code


def started(cluster, *arguments, **options):
    """What the container says until the server is up, and what that has preloaded."""
    with container(cluster, *arguments, **options) as process:
        said = "".join(takewhile(lambda line: "ready to accept connections" not in line, process.stdout))
        return said, cluster.admin.value("SHOW shared_preload_libraries")


def test_a_folder_that_fits_is_loaded_also_after_a_crash(stopped, folder):
    """A container's server always has the same process id, so the old lock file names the script."""
    said, preloaded = started(stopped, first="echo $$ >data/postmaster.pid")
    assert preloaded == "synapse_prune"
    assert "ERROR" not in said


@pytest.mark.parametrize("part", [0, 1, 2], ids=["version", "C library", "processor"])
def test_a_folder_for_another_platform_is_named_and_the_server_starts(stopped, folder, part):
    needed = (folder / "built-for").read_text().strip().split(", ")
    found = needed.copy()
    found[part] = ["PostgreSQL 13", "glibc" if "musl" in needed else "musl", "riscv64"][part]
    (folder / "built-for").write_text(", ".join(found))
    stopped.configure(shared_preload_libraries=f'"synapse_prune",{OTHER}')  # as the README has it for packages
    said, preloaded = started(stopped)
    assert f"its folder is for {', '.join(found)}, but this is {', '.join(needed)}" in said
    assert preloaded == OTHER


@pytest.mark.parametrize("length", [0, 20_000])  # the longer one crashes the process that loads it
def test_a_library_that_is_cut_short_is_named_and_the_server_starts(stopped, length):
    library = stopped.directory / "first/synapse_prune.so"
    with (stopped.installation.pkglibdir / library.name).open("rb") as whole:
        library.write_bytes(whole.read(length))
    library.chmod(0o644)
    said, preloaded = started(stopped, "-c", f"dynamic_library_path={library.parent}")
    assert "synapse_prune is not loaded: a trial start ended with" in said
    assert preloaded == ""


@pytest.fixture
def build_folder(tmp_path):
    """Runs the script with a `docker` that only notes its arguments, and gives a tarball with one file."""
    (tmp_path / "built-for").write_text("a test")
    with tarfile.open(tmp_path / "files.tar.gz", "w:gz") as tarball:
        tarball.add(tmp_path / "built-for", "top/built-for")
    (docker := tmp_path / "docker").write_text(
        '#!/bin/sh\necho "$@"\nwhile [ "$1" != --output ]; do shift; done\ncp files.tar.gz "$2"\n'
    )
    docker.chmod(0o755)
    options = {"env": {"PATH": f"{tmp_path}:{os.defpath}"}, "cwd": tmp_path, "capture_output": True, "text": True}
    return lambda image: subprocess.run([ROOT / "packaging/build-folder", image, "out"], **options)


@pytest.mark.parametrize(
    ("typed", "image", "recipe", "name"),
    [
        ("postgres:18-alpine", "postgres:18-alpine", "alpine", "18-alpine"),
        ("17", "postgres:17", "debian", "17"),
        (' image: "Postgres:15.6-Bookworm"', "postgres:15.6-bookworm", "debian", "15-bookworm"),
        ("docker.io/postgres:18.6-alpine3.23", "docker.io/postgres:18.6-alpine3.23", "alpine", "18-alpine"),
        ("10.0.0.1:5000/postgres:19rc1@sha256:0a", "10.0.0.1:5000/postgres:19rc1@sha256:0a", "debian", "19"),
    ],
)
def test_the_image_is_named_as_people_write_it(build_folder, tmp_path, typed, image, recipe, name):
    assert f"{recipe}.Dockerfile --build-arg IMAGE={image} " in build_folder(typed).stdout
    assert (tmp_path / "out" / name / "built-for").exists()


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("", "name the image"),
        ("postgres", "which version"),
        ("postgres:alpine", "which version"),
        ("postgres:13-alpine", "13 is not supported"),
        ("bitnami/postgresql:17", "not the official postgres image"),
    ],
)
def test_an_image_that_will_not_do_is_refused_with_the_cause(build_folder, tmp_path, typed, cause):
    done = build_folder(typed)
    assert done.returncode == 1
    assert cause in done.stderr
    assert not (tmp_path / "out").exists()


def test_building_again_never_writes_into_a_file_that_a_server_has_open(build_folder, tmp_path):
    build_folder("18")
    (file := tmp_path / "out/18/built-for").write_text("old")
    with file.open() as loaded:
        build_folder("18")
        assert (loaded.read(), file.read_text()) == ("old", "a test")
