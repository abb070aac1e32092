"""How many threads the CPU kernels may use."""

import contextlib
import os
from pathlib import Path

MAX_THREADS = 1024


def chosen_threads() -> int:
    """0 if the user has not chosen."""
    text = os.environ.get("JAXDENSE_NUM_THREADS", "")
    if text and not (text.isdecimal() and 1 <= int(text) <= MAX_THREADS):
        raise ValueError(f"JAXDENSE_NUM_THREADS is {text!r}, expected 1 to {MAX_THREADS}.")
    return int(text or 0)


def cores_of_quota(root: Path = Path("/")) -> int:
    """The whole cores' worth of time that Linux's control groups give this process.

    Threads beyond that would use it up while they spin, and then all would be stopped.
    """
    cores, groups = MAX_THREADS, []
    with contextlib.suppress(OSError):
        groups = (root / "proc/self/cgroup").read_text(errors="surrogateescape").splitlines()
    for _, controllers, path in (group.split(":", 2) for group in groups):
        # Version 2 names no controllers. A container may see its own group as the topmost.
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / group
            with contextlib.suppress(OSError, ValueError):  # no limit is "max", or -1
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                cores = min(cores, max(1, quota // period)) if quota > 0 else cores
    return cores
