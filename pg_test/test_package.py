"""Each way to install, outside the checkout, followed by the manual's first steps. Run by `make test-package`."""

import os
import re
import shutil
import subprocess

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


def assert_prunes(server):
    with Cluster(server, preload=True) as cluster:
        db = cluster.create_database(templates.fixture(cluster), extension=False)
        before = db.oracle()
        db.execute("CREATE EXTENSION synapse_prune")
        assert db.rows("SELECT name FROM pg_settings WHERE name LIKE 'synapse_prune.test%'") == []
        db.close()
        db.run_script(b"SELECT * FROM prune_now(dry_run => true); CALL prune_all(offline => true);", OWNER)
        assert_clean(db, before)
        db.execute("DROP EXTENSION synapse_prune")


def test_the_deb(dist, server):
    (deb,) = dist.glob(f"postgresql-{server.major}-synapse-prune_*.deb")
    depends = output("dpkg-deb", "--field", deb, "Depends").strip().split(", ")
    assert [item.split()[0] for item in depends] == [f"postgresql-{server.major}", "libc6", "libgcc-s1"]
    output("dpkg-deb", "--extract", deb, server.root)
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


def test_a_clone(dist, server, tmp_path):
    clone, env = tmp_path / "clone", {k: v for k, v in os.environ.items() if k != "SYNAPSE_PRUNE_BUILD_DIR"}
    output("git", "clone", "--quiet", ROOT.as_uri(), clone)
    borrow_dependencies(target_directory(clone, env) / "release", server.pg_config)
    output("make", "install", f"PG_CONFIG={server.pg_config}", f"DESTDIR={server.root}", cwd=clone, env=env, umask=0o22)
    assert_prunes(server)
