"""Stand-ins for the base images of our Debian Dockerfile, made from packages, so that no registry is needed.

buildah plays Docker, as root, with a store of its own in the cache. It runs programs in a chroot, and needs no engine.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from pg_test.support.installation import target_directory
from pg_test.support.paths import CACHE, ROOT

STORE = CACHE / "containers"
BUILDAH = ["buildah", f"--root={STORE}/images", f"--runroot={STORE}/run"]
DEBIAN_WITH = {17: "trixie", 18: "sid"}
DOCKERFILE = ROOT / "packaging/debian.Dockerfile"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CERTIFICATES = Path("/usr/local/share/ca-certificates")  # such as a proxy's, which cargo must trust too


def tool(name: str) -> str:
    return subprocess.check_output([ROOT / "scripts/install-tool", name], text=True).strip()


def buildah(*arguments: object) -> str:
    return subprocess.check_output([*BUILDAH, *map(str, arguments)], text=True).strip()


def has_image(name: str) -> bool:
    tool("buildah")
    return subprocess.run([*BUILDAH, "inspect", "--type=image", name], capture_output=True).returncode == 0


def import_image(name: str, files: Path, *settings: str) -> None:
    container = buildah("from", "scratch")
    try:
        buildah("add", container, files, "/")
        buildah("config", *settings, container)
        buildah("commit", "--quiet", container, f"docker.io/library/{name}")
    finally:
        buildah("rm", container)


def provide_rust() -> None:
    """The two directories that the Dockerfile copies, with this machine's toolchain."""
    (name,) = re.findall(r"^FROM (rust:\S+)", DOCKERFILE.read_text(), re.M)
    if has_image(name):
        return
    with tempfile.TemporaryDirectory() as work:
        toolchain = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
        shutil.copytree(toolchain, Path(work, "usr/local/rustup"), symlinks=True)
        (programs := Path(work, "usr/local/cargo/bin")).mkdir(parents=True)
        for program in ("cargo", "rustc", "rustfmt"):
            (programs / program).symlink_to(f"/usr/local/rustup/bin/{program}")
        import_image(name, Path(work))


def mirror_settings() -> list[str]:
    """What this machine's apt is told about proxies, and about the age of its mirror."""
    settings = subprocess.check_output(["apt-config", "dump"], text=True)
    return re.findall(r"^Acquire::(?:Check-|https?::Proxy).*", settings, re.M)


def provide_postgres(major: int) -> None:
    """`postgres:MAJOR`: Debian's package, with the user and the environment of the official image."""
    if has_image(name := f"postgres:{major}"):
        return
    install = f"""mkdir /etc/postgresql-common
        echo create_main_cluster = false >/etc/postgresql-common/createcluster.conf
        groupadd --system --gid 999 postgres
        useradd --system --uid 999 --gid postgres --home-dir /var/lib/postgresql postgres
        apt-get -qq -o Dpkg::Options::=--force-confold install --no-install-recommends postgresql-{major}"""
    hooks = [f'chroot "$1" sh -ec {shlex.quote(install)}']
    hooks += [f"copy-in {CERTIFICATES} {CERTIFICATES.parent}"] * CERTIFICATES.is_dir()
    with tempfile.TemporaryDirectory() as work:
        files, options = Path(work, "image.tar"), [f"--customize-hook={hook}" for hook in hooks]
        options += ["--variant=apt", "--include=passwd,gosu", *(f"--aptopt={line}" for line in mirror_settings())]
        subprocess.run([tool("mmdebstrap"), *options, DEBIAN_WITH[major], files], check=True)
        import_image(name, files, f"--env=PATH={PATH}:/usr/lib/postgresql/{major}/bin", f"--env=PG_MAJOR={major}")


def docker_environment(directory: Path) -> dict[str, str]:
    """One in which `docker build` is buildah's, which fetches no image, and keeps what cargo has compiled."""
    (target := target_directory(ROOT, dict(os.environ)) / "containers").mkdir(parents=True, exist_ok=True)
    build = [*BUILDAH, "build", "--pull-never", "--layers", "--isolation=chroot", f"--volume={target}:/source/target"]
    build += [f"--ignorefile={DOCKERFILE}.dockerignore"]
    (docker := directory / "docker").write_text(
        f'#!/bin/sh\n[ "$1" = build ] && shift && exec {shlex.join(build)} "$@"\n'
    )
    docker.chmod(0o755)
    return os.environ | {"PATH": f"{directory}:{os.environ['PATH']}"}
