"""Where things are, and files that are made once and kept between runs."""

import fcntl
import os
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "synapse_prune"


def cached(name: str, write: Callable[[Path], object]) -> Path:
    """The cache's file of this name, written if it is missing. Safe beside other test runs."""
    path = CACHE / "sql" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            write(unfinished := path.with_name(f"{name}.unfinished"))
            unfinished.rename(path)
    return path
