"""Reads and writes named tensors, and says what is wrong with a file that it cannot read."""

import contextlib
import json
import math
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

# safetensors' own limit.
MAX_HEADER_BYTES = 100_000_000

TYPES = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    "C64": np.dtype(np.complex64),
    **{f"F{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}

_OTHER_FORMATS = {
    b"version https://git-lfs": "a Git LFS pointer, not the file itself. Run `git lfs pull`",
    b"PK\x03\x04": "a zip archive, as torch.save and numpy.savez write, not safetensors",
    b"\x93NUMPY": "a NumPy .npy file, not safetensors",
    b"\x89HDF": "an HDF5 file, not safetensors",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first",
    **{bytes([0x80, n]): "a pickle, which jaxdense never opens" for n in range(2, 6)},
}


class CheckpointError(ValueError):
    """A file is not a usable checkpoint. The message names the file, the tensor and the cause."""


def empty(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Aligned, so that JAX on a CPU takes the memory over and makes no copy."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


class TensorFile:
    """An open file. Shapes and types are known before any tensor is read.

    safetensors checks it. Its reader would keep the whole file mapped, beside the copies.
    """

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path, self._file = path, stack.enter_context(path.open("rb"))
        self._size = os.fstat(self._file.fileno()).st_size
        self._headers, self._start = self._parse_header()
        pairs = self._headers.pop("__metadata__", None)
        try:
            with safetensors.safe_open(path, "numpy"):
                self.metadata = dict(pairs or {})
        except (safetensors.SafetensorError, OSError) as error:
            self.metadata = self._metadata_despite(error, pairs)
        self.names = self._headers.keys()

    def fail(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.path}: {cause}.")

    def _header_of(self, name: str) -> dict[str, Any]:
        if name not in self._headers:
            self.fail(f"the tensor {name} is missing")
        return self._headers[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header_of(name)["shape"])

    def dtype(self, name: str) -> np.dtype:
        code = self._header_of(name)["dtype"]
        return TYPES[code] if code in TYPES else self.fail(f"{name} has the unknown type {code}")

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape(name) != shape:
            self.fail(f"{name} has shape {self.shape(name)}, expected {shape}")

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A copy of the tensor, which must have that shape. It outlives any change to the file."""
        self._check_shape(name, shape)
        return self.read_into(name, empty(shape, self.dtype(name)))

    def read_into(self, name: str, array: np.ndarray) -> np.ndarray:
        self._check_shape(name, array.shape)
        header = self._header_of(name)
        if array.dtype != self.dtype(name):
            array[...] = self.read(name, array.shape)
        elif "data_offsets" not in header:
            array[...] = header["array"]
        else:
            self._file.seek(self._start + header["data_offsets"][0])
            if self._file.readinto(array.reshape(-1).view(np.uint8).data) != array.nbytes:
                self.fail(f"it was cut short while {name} was read")
        return array

    # These three serve a migration. They change what is read, and never the file.
    def rename(self, old: str, new: str) -> None:
        self._headers[new] = self._headers.pop(old)

    def take(self, name: str) -> np.ndarray:
        array = self.read(name, self.shape(name))
        del self._headers[name]
        return array

    def put(self, name: str, array: np.ndarray) -> None:
        code = next(code for code, dtype in TYPES.items() if dtype == array.dtype)
        self._headers[name] = {"dtype": code, "shape": array.shape, "array": array}

    def _parse_header(self) -> tuple[dict[str, Any], int]:
        """The header, and where the data begins."""
        start = self._file.read(32)
        length = int.from_bytes(start[:8], "little")
        if 8 + length > self._size:
            for signature, description in _OTHER_FORMATS.items():
                if start.startswith(signature) and start[8:9] != b"{":
                    self.fail(f"it is {description}")
            self.fail(
                f"it is cut short, or not safetensors: it has {self._size} bytes, but its header "
                f"claims {length}"
                if self._size
                else "the file is empty"
            )
        if length > MAX_HEADER_BYTES:
            self.fail(f"its header has {length} bytes, over the limit of {MAX_HEADER_BYTES}")
        self._file.seek(8)
        header = parse_object(self._file.read(length))
        if header is None:
            self.fail("it is not safetensors: its header is not a JSON object")
        return header, 8 + length

    def _metadata_despite(self, error: Exception, pairs: Any) -> dict[str, str]:
        """Accept a file whose metadata is a list of pairs, as soklyn's is, or name the fault."""
        available = self._size - self._start
        for name, entry in self._headers.items():
            match entry:
                case {"data_offsets": [_, int(end)]} if end > available:
                    self.fail(f"it is cut short: {name} ends at byte {end} of {available}")
        if not isinstance(pairs, list):
            self.fail(f"it is not valid safetensors ({error})")
        if not all(isinstance(p, list) and list(map(type, p)) == [str, str] for p in pairs):
            self.fail("its metadata is a list, but not of pairs of strings")
        # The rest of the header is checked in a file of the right length that holds no data.
        plain = json.dumps(self._headers).encode()
        with tempfile.NamedTemporaryFile() as hollow:
            hollow.write(len(plain).to_bytes(8, "little") + plain)
            hollow.truncate(8 + len(plain) + available)
            try:
                with safetensors.safe_open(hollow.name, "numpy"):
                    return dict(pairs)
            except safetensors.SafetensorError as refusal:
                self.fail(f"it is not valid safetensors ({refusal})")


def parse_object(text: str | bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


@contextlib.contextmanager
def open_tensors(path: Path) -> Iterator[TensorFile]:
    with contextlib.ExitStack() as stack:
        yield TensorFile(path, stack)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_tensors(path: Path, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Write beside the target, sync and rename, so that the target is always a whole file."""
    path = path.resolve()  # a link keeps pointing at the checkpoint
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot save {path}: the folder {path.parent} does not exist.")
    if path.exists() and not path.is_file():
        raise IsADirectoryError(f"cannot save {path}: it exists, and is not a regular file.")
    if path.exists():  # a rename asks only for the right to change the folder
        os.close(os.open(path, os.O_WRONLY))
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    with tempfile.TemporaryDirectory(prefix=".jaxdense-save-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        draft.touch()
        mode = stat.S_IMODE((path if path.exists() else draft).stat().st_mode)
        try:
            safetensors.numpy.save_file(contiguous, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save {path}, which is left as it was: {error}") from error
        _sync(draft)
        draft.chmod(mode)
        draft.replace(path)
    _sync(path.parent)
