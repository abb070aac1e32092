"""What this machine is, and the most that its cores can do."""

import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    gflops: float
    copy_gb_per_second: float


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def measure_limits() -> Limits:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "peak"), Path(__file__).with_name("peak.cc")
        flags = ["-O2", "-std=c++17", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        return Limits(*map(float, subprocess.check_output([program, str(cores())]).split()))


def describe() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax", "torch"))
    return f"{model[1] if model else platform.machine()}, {cores()} cores; {', '.join(versions)}"
