"""The recipes of docs/deployments.md, on stand-ins for the official Debian images. Run by `make test-package`.

Nothing stands in for Alpine, so its recipes run here with Debian's paths.
"""

import json
import os
import re
import shutil
import subprocess

import pytest

from pg_test.support import stand_ins, templates
from pg_test.support.cluster import Cluster
from pg_test.support.container import Volume
from pg_test.support.database import OWNER
from pg_test.support.installation import Installation
from pg_test.support.paths import ROOT
from pg_test.support.state import TASK, assert_clean, pass_grace
from pg_test.support.waiting import wait_until

pytestmark = [pytest.mark.timeout(1800), pytest.mark.skipif(os.geteuid() != 0, reason="containers need root")]

RECIPES = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/deployments.md").read_text(), re.S)
UNINSTALL = re.search(r"## Uninstall\n.*?```sql\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.S)[1]
RELEASES = dict(re.findall(r"^([^#\s]+) +(\S+)", (ROOT / "sql/upgrade/releases.txt").read_text(), re.M))
LAUNCHERS = "SELECT count(*) FROM pg_stat_activity WHERE backend_type ~ 'synapse_prune'"


def recipe(containing):
    (found,) = [text for text in RECIPES if containing in text]
    return found


def compose(major):
    command = [stand_ins.tool("docker-compose"), "--project-name=test", "--file=-", "config", "--format=json"]
    text = recipe(f"image: postgres:{major}\n")
    service = json.loads(subprocess.check_output(command, input=text, text=True))["services"]["db"]
    assert all(volume["read_only"] for volume in service["volumes"])
    return {"mounts": [f"{volume['source']}:{volume['target']}:ro" for volume in service["volumes"]]}


def playbook(major):
    """It has a user and a command of its own."""
    mounts = re.findall(r"- --volume=(\S+)", recipe("postgres_container_extra_arguments_custom:"))
    command = ["postgres", "-c", "max_connections=200", "-c", "max_worker_processes=2"]
    return {"mounts": [on_debian(mount, major) for mount in mounts], "user": 998, "command": command}


def ess_helm(major):
    text = recipe("extraVolumeMounts:")
    (folder,) = re.findall(r"hostPath: \{path: ([^,]+)", text)
    pairs = re.findall(r"mountPath: ([^,}]+)(?:, subPath: ([^}]+))?", text)
    mounts = [on_debian(f"{folder}/{part}:{target}:ro", major) for target, part in pairs]
    return {"mounts": mounts, "user": 10091, "command": ["-c", "max_connections=256"]}


def on_debian(mount, major):
    mount = mount.replace("/usr/local/lib/postgresql", f"/usr/lib/postgresql/{major}/lib")
    return mount.replace("/usr/local/share/postgresql", f"/usr/share/postgresql/{major}").replace("-alpine", "")


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    stand_ins.provide_rust()
    for major in stand_ins.DEBIAN_WITH:
        stand_ins.provide_postgres(major)
    yield stand_ins.docker_environment(tmp_path_factory.mktemp("docker"))
    stand_ins.buildah("rmi", "--prune")  # the layers of the builds take gigabytes


@pytest.fixture(scope="module")
def folders(docker, tmp_path_factory):
    """In place of /opt/synapse_prune."""
    directory = tmp_path_factory.mktemp("folders")
    for major in stand_ins.DEBIAN_WITH:
        command = [ROOT / "packaging/build-folder", f"postgres:{major}", directory]
        subprocess.run(command, env=docker, check=True, umask=0o77)
    return directory


@pytest.fixture
def follow(folders):
    """Gives the arguments of `Volume.server` for a recipe."""

    def arguments(way, major):
        given = way(major)
        return given | {"mounts": [mount.replace("/opt/synapse_prune", str(folders)) for mount in given["mounts"]]}

    return arguments


@pytest.fixture(scope="module")
def clients():
    with Installation(build=None) as installation:
        yield installation


@pytest.fixture(scope="module")
def dump(clients):
    with Cluster(clients) as cluster:
        db = cluster.create_database(templates.fixture(cluster), extension=False)
        return cluster.run("pg_dump", "--no-owner", db.name)


@pytest.fixture
def new_volume(docker, clients, dump, tmp_path):
    """Makes the data directory of a homeserver that has run on the unchanged image."""

    def make(major):
        volume = Volume(tmp_path / "volume", f"postgres:{major}", clients)
        volume.restore(dump)
        return volume

    yield make
    shutil.rmtree(tmp_path / "volume", ignore_errors=True)


def assert_works(db):
    before = db.oracle()
    db.execute("CREATE EXTENSION synapse_prune")
    wait_until(lambda: db.value("SELECT count(*) FROM prune_history WHERE driver = 'worker'"), "the worker")
    db.close()
    db.run_script(b"CALL prune_all(offline => true)", OWNER)
    assert_clean(db, before)


@pytest.mark.parametrize(("way", "major"), [(compose, 18), (compose, 17), (playbook, 18), (ess_helm, 17)])
def test_the_way_in_and_the_way_out(new_volume, follow, way, major):
    volume, arguments = new_volume(major), follow(way, major)
    with volume.server(**arguments) as db:
        own = [f"/usr/lib/postgresql/{major}/lib", f"/usr/share/postgresql/{major}/extension"]
        ours = "SELECT count(*) FROM unnest(%s::text[]) directory, pg_ls_dir(directory) f WHERE f ~ 'synapse_prune'"
        assert db.value(ours, [own]) == (0 if major >= 18 else 2)
        assert_works(db)
        db.execute("CREATE EXTENSION pg_trgm")  # the server still finds its own
        assert db.value("SELECT similarity('a', 'a')") == 1
        pruned = db.oracle()
        db.run_script(UNINSTALL.encode(), "postgres")
    with volume.server(**arguments | {"mounts": []}) as db:
        assert db.value(LAUNCHERS) == 0
        assert db.oracle() == pruned


def test_an_update_from_0_2_0(new_volume, follow, tmp_path):
    (source := tmp_path / "source").mkdir()
    archive = subprocess.check_output(["git", "-C", ROOT, "archive", RELEASES["0.2.0"]])
    subprocess.run(["tar", "-xC", source], input=archive, check=True)
    volume = new_volume(18)
    with Installation(build=None, major=18) as old:
        old.install_release(RELEASES["0.2.0"], source)
        # Where its image has them.
        mounts = [f"{old.pkglibdir}/synapse_prune.so:/usr/lib/postgresql/18/lib/synapse_prune.so"]
        mounts += [
            f"{path}:/usr/share/postgresql/18/extension/{path.name}"
            for path in old.sharedir.glob("extension/synapse_prune*")
        ]
        with volume.server(mounts) as db:
            before = db.oracle()
            db.execute("CREATE EXTENSION synapse_prune VERSION '0.2.0'")
            assert db.prune_until_settled(TASK).status == "waiting"

    with volume.server(**follow(compose, 18)) as db:
        db.execute("ALTER EXTENSION synapse_prune UPDATE")
        assert db.value("SELECT installed_version = default_version FROM pg_available_extensions WHERE name ~ 'prune'")
        wait_until(lambda: db.value("SELECT count(*) FROM prune_history WHERE driver = 'worker'"), "the worker")
        pass_grace(db)
        db.execute("CALL prune_all()")
        assert_clean(db, before)


@pytest.mark.parametrize(
    ("major", "folder", "said"),
    [
        (18, "17", "its folder is for PostgreSQL 17, glibc, .*, but this is PostgreSQL 18, glibc"),
        (17, "18", "its folder is for PostgreSQL 18, glibc, .*, but this is PostgreSQL 17, glibc"),
        (17, "17", "Mount lib/synapse_prune.so at /usr/lib/postgresql/17/lib/synapse_prune.so"),
        (18, "misspelt", None),
    ],
)
def test_with_the_wrong_folder_the_database_starts_and_can_be_dumped(new_volume, follow, folders, major, folder, said):
    volume = new_volume(major)
    with volume.server(**follow(compose, major)) as db:
        db.execute("CREATE EXTENSION synapse_prune; SELECT prune_hold('reader', 'events', 5)")
    (folders / folder).mkdir(exist_ok=True)  # as Docker does
    with volume.server([f"{folders / folder}:/usr/local/sbin:ro"]) as db:
        assert db.value(LAUNCHERS) == 0
        assert "COPY public.state_groups " in volume.run_once(volume.image, "pg_dump", "-h", "/volume", "synapse")
    assert re.search(said, volume.log) if said else "synapse_prune" not in volume.log


def test_an_image_instead(docker, folders, new_volume):
    name = "postgres-synapse-prune:17"
    build = ["docker", "build", "--file", stand_ins.DOCKERFILE, "--build-arg", "IMAGE=postgres:17", "--tag", name, ROOT]
    subprocess.run(build, env=docker, check=True, umask=0o22)
    try:
        with new_volume(17).server(image=name, command=playbook(17)["command"]) as db:
            assert_works(db)
    finally:
        stand_ins.buildah("rmi", name)
