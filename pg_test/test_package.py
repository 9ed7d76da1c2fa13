"""Each way to install, outside the checkout, followed by the manual's first steps. Run by `make test-package`."""

import json
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from pg_test.support import templates
from pg_test.support.cluster import Cluster
from pg_test.support.database import OWNER
from pg_test.support.installation import Installation, borrow_dependencies, target_directory
from pg_test.support.paths import ROOT
from pg_test.support.state import assert_clean

pytestmark = pytest.mark.timeout(1800)


def output(*command, **options):
    return subprocess.check_output([*map(str, command)], text=True, **options)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    output(ROOT / "scripts/package", directory)
    return directory


@pytest.fixture
def server():
    with Installation(build=None) as installation:
        yield installation


@pytest.fixture(scope="module")
def cargo_pgrx():
    return output(ROOT / "scripts/install-tool", "cargo-pgrx").strip()


def files_below(directory):
    return {path for path in directory.rglob("*") if not path.is_dir()}


def assert_has_all_the_sql(server):
    installed = {path.name: path.read_text() for path in server.sharedir.glob("extension/synapse_prune--*")}
    for update in ROOT.glob("sql/synapse_prune--*.sql"):
        assert installed.pop(update.name) == update.read_text()
    (script,) = installed.values()
    assert "".join(path.read_text() for path in sorted(ROOT.glob("sql/install/*.sql"))).strip() in script


def assert_prunes(server):
    with Cluster(server, preload=True) as cluster:
        db = cluster.create_database(templates.fixture(cluster), extension=False)
        before = db.oracle()
        db.execute("CREATE EXTENSION synapse_prune")
        assert any(notice.severity == "WARNING" and "pg_restore" in notice.hint for notice in db.notices)
        assert db.rows("SELECT name FROM pg_settings WHERE name LIKE 'synapse_prune.test%'") == []
        db.close()
        db.run_script(b"SELECT * FROM prune_now(dry_run => true); CALL prune_all(offline => true);", OWNER)
        assert_clean(db, before)
        db.execute("DROP EXTENSION synapse_prune")


def test_the_deb(dist, server):
    (deb,) = dist.glob(f"postgresql-{server.major}-synapse-prune_*.deb")
    depends = output("dpkg-deb", "--field", deb, "Depends").strip().split(", ")
    assert [item.split()[0] for item in depends] == [f"postgresql-{server.major}", "libc6", "libgcc-s1"]
    # The server's own packages may be unpacked elsewhere than at the root.
    output("dpkg-deb", "--extract", deb, str(server.pkglibdir).removesuffix(f"/usr/lib/postgresql/{server.major}/lib"))
    needed = output("objdump", "--private-headers", server.pkglibdir / "synapse_prune.so")
    assert all(re.match(r"libc\.|libm\.|libgcc_s|ld-linux", name) for name in re.findall(r"NEEDED +(\S+)", needed))
    assert_prunes(server)


def test_the_tarball(dist, server, tmp_path):
    (tarball,) = dist.glob("*.tar.gz")
    output("tar", "-xf", tarball, "--strip-components=1", "-C", tmp_path)
    shutil.copy(tmp_path / "lib/synapse_prune.so", server.pkglibdir)
    shutil.copytree(tmp_path / "share/extension", server.sharedir / "extension", dirs_exist_ok=True)
    assert "Permission is hereby granted" in output("zcat", tmp_path / "doc/third-party-licences.gz")
    assert_prunes(server)


def test_make_install_takes_what_was_built_for_a_copy_of_the_server(dist, server, tmp_path):
    """As after `make demo`. This server has no headers, and there is no Rust."""
    env = {"HOME": str(tmp_path / "home"), "PATH": os.defpath}
    env["SYNAPSE_PRUNE_BUILD_DIR"] = os.environ.get("SYNAPSE_PRUNE_BUILD_DIR", "")
    output("make", "--directory", ROOT, "install", f"PG_CONFIG={server.bindir}/pg_config", env=env, umask=0o22)
    assert not (tmp_path / "home").exists()
    assert_prunes(server)


def test_a_clone_in_the_way_of_pgxn(dist, server, tmp_path):
    clone, env = tmp_path / "clone", {k: v for k, v in os.environ.items() if k != "SYNAPSE_PRUNE_BUILD_DIR"}
    output("git", "clone", "--quiet", ROOT.as_uri(), clone)
    borrow_dependencies(target_directory(clone, env) / "release", server.pg_config)
    make = ["make", "--directory", clone, f"PG_CONFIG={server.pg_config}", f"DESTDIR={server.root}"]
    before = files_below(server.root)

    output(*make, env=env)
    assert files_below(server.root) == before
    # As under sudo, where there is no Rust and none must be fetched.
    homeless = {"HOME": str(tmp_path / "home"), "PATH": os.defpath}
    output(*make, "install", env=homeless, umask=0o22)
    assert not (tmp_path / "home").exists()
    assert_prunes(server)

    with Cluster(server) as cluster:
        assert "passed" in output(*make, "installcheck", env=cluster.env)
        provided = json.loads((clone / "META.json").read_text())["provides"]
        available = "SELECT name, default_version FROM pg_available_extensions WHERE name = 'synapse_prune'"
        assert {name: item["version"] for name, item in provided.items()} == dict(cluster.admin.rows(available))
        output(*make, "uninstall", env=env)
        assert files_below(server.root) == before
        with pytest.raises(subprocess.CalledProcessError):
            output(*make, "installcheck", env=cluster.env)


def test_cargo_pgrx_package(cargo_pgrx, server, tmp_path):
    output(cargo_pgrx, "pgrx", "package", "--pg-config", server.pg_config, "--out-dir", tmp_path, cwd=ROOT, umask=0o22)
    for directory in (server.pkglibdir, server.sharedir / "extension"):
        shutil.copytree(tmp_path / directory.relative_to(server.root), directory, dirs_exist_ok=True)
    assert_has_all_the_sql(server)
    assert_prunes(server)


def test_cargo_pgrx_install_run_and_test(cargo_pgrx, server, tmp_path):
    """These write into the server that they are given, so they get the copy, and a target directory of their own."""
    pg_config, version = server.bindir / "pg_config", f"pg{server.major}"
    headers = Path(output(pg_config, "--includedir-server").strip())
    assert headers.is_relative_to(server.root)
    headers.parent.mkdir(parents=True, exist_ok=True)
    headers.symlink_to(output(server.pg_config, "--includedir-server").strip())
    target = target_directory(ROOT, dict(os.environ)) / "cargo-pgrx"
    borrow_dependencies(target / "debug", server.pg_config)
    env = {name: value for name, value in os.environ.items() if not name.startswith("PG")}
    env |= {"PGRX_HOME": str(tmp_path), "CARGO_TARGET_DIR": str(target)}
    # PostgreSQL refuses to run as root, and another user could not read root's Rust. So root goes by another name.
    disguise = ["unshare", "--map-user=nobody", "--map-group=65534", "env", "USER=nobody"] * (os.geteuid() == 0)

    def pgrx(*arguments, **options):
        return output(*disguise, cargo_pgrx, "pgrx", *arguments, cwd=ROOT, env=env, umask=0o22, **options)

    with socket.create_server(("localhost", 0)) as free:
        port = free.getsockname()[1]
    pgrx("init", f"--{version}", pg_config, "--base-port", port - server.major)
    pgrx("install", "--pg-config", pg_config)
    assert_has_all_the_sql(server)
    assert_prunes(server)

    (server.pkglibdir / "synapse_prune.so").unlink()
    try:
        script = "CREATE EXTENSION synapse_prune; SELECT status FROM prune_now('{state_groups}');"
        assert re.search(r"^ refused$", pgrx("run", version, input=script), re.MULTILINE)
    finally:
        pgrx("stop", version)
    assert "2 passed" in pgrx("test", version, "schema::", "--pgdata", tmp_path / "test-data")
