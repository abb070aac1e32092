"""NVIDIA's run-time compiler, which comes with ``jax[cuda12]`` and ``jax[cuda13]``."""

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any


class Nvrtc:
    def __init__(self, path: str) -> None:
        # It opens this companion by name alone, which works only if that is loaded or on the path.
        if Path(path).is_absolute():
            for builtins in Path(path).parent.glob("libnvrtc-builtins.so.*"):
                ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(path)
        major, minor, count = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        self._call("Version", ctypes.byref(major), ctypes.byref(minor))
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", architectures)
        self.version, self.architectures = (major.value, minor.value), set(architectures)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"nvrtc{name}")(*arguments):
            raise RuntimeError(f"nvrtc{name} failed with status {status}.")

    def _read(self, program: Any, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw

    def compile(self, source: str, options: Sequence[str]) -> tuple[bytes, str]:
        """The machine code, and what the compiler had to say."""
        program = ctypes.c_void_p()
        self._call(
            "CreateProgram", ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None
        )
        try:
            words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
            failed = self._library.nvrtcCompileProgram(program, len(options), words)
            log = self._read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            if failed:
                raise RuntimeError(f"NVRTC could not compile one of jaxdense's kernels:\n{log}")
            return self._read(program, "CUBIN"), log
        finally:
            self._call("DestroyProgram", ctypes.byref(program))


def find(newest_major: int, architecture: int) -> Nvrtc | None:
    """One that knows the architecture, from NVIDIA's Python packages or else from the system."""
    for major in range(newest_major, 11, -1):
        name = f"libnvrtc.so.{major}"
        packaged = [
            path for root in sys.path for path in Path(root).absolute().glob(f"nvidia/*/lib/{name}")
        ]
        for path in (*packaged, name):
            with contextlib.suppress(OSError):
                if architecture in (nvrtc := Nvrtc(str(path))).architectures:
                    return nvrtc
    return None
