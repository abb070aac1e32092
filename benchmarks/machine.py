"""What this machine is, and the most that its cores can do."""

import ctypes
import importlib.metadata
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

from .harness import Runner


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def limit(name: str) -> Runner:
    """A function of peak.cc, as a system to time beside the others."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "peak.so"), Path(__file__).with_name("peak.cc")
        flags = ["-O2", "-std=c++17", "-march=native", "-ffp-contract=fast", "-pthread"]
        command = [os.environ.get("CXX", "c++"), *flags, "-shared", "-fPIC", source, "-o", library]
        subprocess.run(command, check=True)
        function = getattr(ctypes.CDLL(str(library)), name)
    function.restype = ctypes.c_double
    return Runner(lambda: function(cores()), lambda _: None, work=function(cores()))


def describe() -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax", "torch"))
    return f"{model[1] if model else platform.machine()}, {cores()} cores; {', '.join(versions)}"
