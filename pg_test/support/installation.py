"""A private copy of the PostgreSQL programs with the extension installed, so the machine's own stays untouched.

PostgreSQL finds its files relative to its executable, so a copy works wherever the layout is kept.
"""

import hashlib
import os
import pwd
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any, Literal

from pg_test.support.paths import ROOT, cached

Build = Literal["test-hooks", "release"]
DEFAULT_BUILD: Build = "release" if os.environ.get("RELEASE") else "test-hooks"


def server_account() -> dict[str, Any]:
    """Arguments for subprocess that run a program as the server's user: PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}


def server_directory() -> Path:
    """A new temporary directory that only the server's user can enter."""
    path = Path(tempfile.mkdtemp(prefix="synapse_prune-"))
    if account := server_account():
        os.chown(path, account["user"], account["group"])
    return path


def find_pg_config(major: int | None = None) -> str:
    """The pg_config that PG or PG_CONFIG chose, or that of another major version, installed if need be."""
    env = dict(os.environ)
    if major:
        env |= {"PG": str(major), "PG_CONFIG": ""}
        subprocess.run([ROOT / "scripts/setup", "--build-only"], env=env, check=True)
    return subprocess.check_output([ROOT / "scripts/run", "printenv", "PG_CONFIG"], env=env, text=True).strip()


def target_directory(source: Path, env: dict[str, str]) -> Path:
    command = [str(source / "scripts/run"), "printenv", "CARGO_TARGET_DIR"]
    return Path(subprocess.check_output(command, env=env, text=True).strip())


def borrow_dependencies(profile: Path, pg_config: str) -> None:
    """Start a new directory of cargo's, such as `target/debug`, with the crates that this checkout has compiled."""
    built = target_directory(ROOT, os.environ | {"PG_CONFIG": pg_config}) / profile.name
    if built.exists() and not profile.exists():
        shutil.copytree(built, profile, ignore=shutil.ignore_patterns("*synapse_prune*"), dirs_exist_ok=True)


class Installation:
    """With `build=None` the extension is left out, for the caller to unpack below `root`."""

    def __init__(self, build: Build | None = DEFAULT_BUILD, major: int | None = None) -> None:
        self.pg_config = find_pg_config(major)
        self.major = int(re.findall(r"\d+", self._ask("--version"))[0])  # as in 15.18 or 19rc1
        self.root = Path(tempfile.mkdtemp(prefix="synapse_prune-"))
        umask = os.umask(0o022)  # the server's user must be able to read the copy
        try:
            self.root.chmod(0o755)
            self.bindir, self.pkglibdir, self.sharedir = map(self._copy, ("--bindir", "--pkglibdir", "--sharedir"))
            if Path(self._ask("--bindir"), "../conda-meta").exists():
                self._repoint_conda_programs()
            if build:
                self.install(build)
        except BaseException:
            self.close()
            raise
        finally:
            os.umask(umask)

    def install(self, build: Build, source: Path = ROOT) -> None:
        """Build the extension, from this checkout or from a tree of another version, and put it in the copy."""
        command = [str(source / "scripts/install-extension"), f"--{build}"]
        subprocess.run(command, env=self.build_environment(source), check=True, umask=0o022)

    def install_release(self, commit: str, source: Path) -> None:
        """As `install`, for a tree that never changes, so that it is built only once on this machine."""

        def build(archive: Path) -> None:
            self.install("test-hooks", source)
            files = [path.relative_to(self.root) for path in self.root.rglob("synapse_prune*") if path.is_file()]
            subprocess.run(["tar", "-cf", archive, "-C", self.root, *files], check=True)

        server = hashlib.sha256((self.pg_config + self._ask("--version")).encode()).hexdigest()[:12]
        subprocess.run(["tar", "-xpf", cached(f"release-{commit}-{server}.tar", build), "-C", self.root], check=True)

    def build_environment(self, source: Path) -> dict[str, str]:
        env = os.environ | {"PG_CONFIG": self.pg_config, "DESTDIR": str(self.root)}
        if source != ROOT:
            # Cargo gives every version's library the same file name, and would then take it for the one it built last.
            (source / "src/lib.rs").touch()
            ours = Path(env.get("SYNAPSE_PRUNE_BUILD_DIR") or ROOT / "target")
            env["SYNAPSE_PRUNE_BUILD_DIR"] = str(ours / "other-versions")
            borrow_dependencies(target_directory(source, env) / "debug", self.pg_config)
        return env

    def _ask(self, option: str) -> str:
        return subprocess.check_output([self.pg_config, option], text=True).strip()

    def _copy(self, option: str) -> Path:
        source = Path(self._ask(option))
        copy = self.root / source.relative_to("/")
        unwanted = shutil.ignore_patterns("synapse_prune*", "bitcode", "*.a", "man", "doc", "locale", "terminfo")
        shutil.copytree(source, copy, symlinks=True, ignore=unwanted, dirs_exist_ok=True)
        return copy

    def _repoint_conda_programs(self) -> None:
        """conda writes its paths into the programs, padded with zeros, which stops them from finding a copy's files."""
        root, directories = bytes(self.root), [self._ask(option).encode() for option in ("--sharedir", "--pkglibdir")]
        for program in (self.bindir / name for name in ("postgres", "initdb", "pg_config")):
            code = program.read_bytes()
            for directory in directories:
                code = code.replace(directory + bytes(len(root) + 1), root + directory + b"\0")
            program.write_bytes(code)

    def close(self) -> None:
        shutil.rmtree(self.root)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
