"""Compiles generated sources, several at a time, and keeps the results on disk."""

import contextlib
import dataclasses
import functools
import hashlib
import os
import subprocess
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

from ..._primitive import modules
from .nvrtc import Nvrtc

# The build installs the headers of ffi/ beside the native modules.
HEADERS = Path(modules.cpu.__file__ or "").with_name("include")
# Division and roots as in cmake/Cuda.cmake. Subnormal numbers become 0, as on the CPU.
_ARITHMETIC = ["--prec-div=false", "--prec-sqrt=false", "--ftz=true"]


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "jaxdense")
    return Path(os.environ.get("JAXDENSE_CACHE_DIR") or shared)


@functools.cache
def _digest_of(folder: Path) -> str:
    texts = (path.read_bytes() for path in sorted(folder.rglob("*.h")))
    return hashlib.sha256(b"".join(texts)).hexdigest()


def _digest(*texts: object) -> str:
    return hashlib.sha256(repr((_digest_of(HEADERS), *texts)).encode()).hexdigest()[:32]


def _write_whole(path: Path, content: bytes) -> None:
    """Other processes see all of the file or nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


@dataclasses.dataclass(frozen=True)
class ForGpu:
    nvrtc: Nvrtc
    architecture: str  # such as "sm_90a"

    def options(self) -> list[str]:
        folders = [f"-I{HEADERS}", f"-I{HEADERS / 'fused' / 'nvrtc'}"]
        return [
            f"-arch={self.architecture}",
            "-std=c++17",
            "-default-device",
            "-w",
            *_ARITHMETIC,
            *folders,
        ]

    def build(self, source: str) -> bytes:
        path = (
            cache_folder()
            / f"{_digest(source, self.nvrtc.version, self.architecture, _ARITHMETIC)}.cubin"
        )
        with contextlib.suppress(OSError):
            stored = path.read_bytes()
            if hashlib.sha256(stored[:-32]).digest() == stored[-32:]:  # the driver trusts its input
                return stored[:-32]
        code, _ = self.nvrtc.compile(source, self.options())
        with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
            _write_whole(path, code + hashlib.sha256(code).digest())
        return code


@dataclasses.dataclass(frozen=True)
class ForEmulator:
    """In a test build. The code is the path of a library for the host."""

    module: ModuleType

    def build(self, source: str) -> bytes:
        emulator, headers = str(self.module.__file__), Path(self.module.headers)
        path = cache_folder() / f"{_digest(source, _digest_of(headers), emulator)}.so"
        if not path.exists():
            flags = [
                "-std=c++17",
                "-shared",
                "-fPIC",
                "-fvisibility=hidden",
                "-fno-strict-aliasing",
            ]
            with tempfile.TemporaryDirectory() as folder:
                built = Path(folder, "kernel.so")
                inputs = [f"-I{headers}", f"-I{HEADERS}", "-xc++", "-", "-xnone", emulator]
                subprocess.run(
                    [self.module.compiler, *flags, *inputs, "-o", built],
                    input=source,
                    text=True,
                    check=True,
                )
                _write_whole(path, built.read_bytes())
        return bytes(path)


Compiler = ForGpu | ForEmulator


@functools.cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(16, os.cpu_count() or 1), "jaxdense-compiler")


@functools.lru_cache(maxsize=1024)
def start(compiler: Compiler, source: str) -> Future[bytes]:
    return _workers().submit(compiler.build, source)
