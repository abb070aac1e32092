"""Reads and writes named tensors, and says what is wrong with a file that it cannot read."""

import contextlib
import json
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


class TensorFile:
    """An open file. Shapes and types are known before any tensor is read."""

    def __init__(self, path: Path, stack: contextlib.ExitStack) -> None:
        self.path = path
        path.open("rb").close()  # the usual OSError for a missing file or a folder
        self._contents: dict[str, Any] = {}  # of the tensors that are in memory
        self._old_names: dict[str, str] = {}
        try:
            self._file = stack.enter_context(safetensors.safe_open(path, "numpy"))
        except (safetensors.SafetensorError, OSError) as error:
            self.metadata = self._read_despite(error)
            self._headers = {name: (t["dtype"], t["shape"]) for name, t in self._contents.items()}
        else:
            self.metadata = self._file.metadata() or {}
            slices = {name: self._file.get_slice(name) for name in self._file.keys()}  # noqa: SIM118
            self._headers = {name: (s.get_dtype(), s.get_shape()) for name, s in slices.items()}
        self.names = self._headers.keys()

    def fail(self, cause: str) -> NoReturn:
        raise CheckpointError(f"{self.path}: {cause}.")

    def _header_of(self, name: str) -> tuple[str, list[int]]:
        if name not in self._headers:
            self.fail(f"the tensor {name} is missing")
        return self._headers[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._header_of(name)[1])

    def dtype(self, name: str) -> np.dtype:
        code = self._header_of(name)[0]
        return TYPES[code] if code in TYPES else self.fail(f"{name} has the unknown type {code}")

    def read(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        """A copy of the tensor, which must have that shape. It outlives any change to the file."""
        if self.shape(name) != shape:
            self.fail(f"{name} has shape {self.shape(name)}, expected {shape}")
        dtype = self.dtype(name)
        name = self._old_names.get(name, name)
        if name in self._contents:
            return np.frombuffer(self._contents[name]["data"], dtype).reshape(shape)
        return self._file.get_tensor(name)

    # These three serve a migration. They change what is read, and never the file.
    def rename(self, old: str, new: str) -> None:
        self._headers[new], self._old_names[new] = self._headers.pop(old), old

    def take(self, name: str) -> np.ndarray:
        array = self.read(name, self.shape(name))
        del self._headers[name]
        return array

    def put(self, name: str, array: np.ndarray) -> None:
        code = next(code for code, dtype in TYPES.items() if dtype == array.dtype)
        self._headers[name], self._contents[name] = (
            (code, list(array.shape)),
            {"data": array.tobytes()},
        )

    def _parse_header(self) -> tuple[dict[str, Any], int]:
        """The header, and where the data begins."""
        size = self.path.stat().st_size
        with self.path.open("rb") as file:
            start = file.read(32)
            length = int.from_bytes(start[:8], "little")
            if 8 + length > size:
                for signature, description in _OTHER_FORMATS.items():
                    if start.startswith(signature) and start[8:9] != b"{":
                        self.fail(f"it is {description}")
                self.fail(
                    f"it is cut short, or not safetensors: it has {size} bytes, but its header "
                    f"claims {length}"
                    if size
                    else "the file is empty"
                )
            if length > MAX_HEADER_BYTES:
                self.fail(f"its header has {length} bytes, over the limit of {MAX_HEADER_BYTES}")
            file.seek(8)
            header = parse_object(file.read(length))
        if header is None:
            self.fail("it is not safetensors: its header is not a JSON object")
        return header, 8 + length

    def _read_despite(self, error: Exception) -> dict[str, str]:
        """Read a file whose metadata is a list of pairs, as soklyn's is, or name the fault."""
        header, start = self._parse_header()
        pairs = header.pop("__metadata__", None)
        available = self.path.stat().st_size - start
        for name, entry in header.items():
            match entry:
                case {"data_offsets": [_, int(end)]} if end > available:
                    self.fail(f"it is cut short: {name} ends at byte {end} of {available}")
        if not isinstance(pairs, list):
            self.fail(f"it is not valid safetensors ({error})")
        if not all(isinstance(p, list) and list(map(type, p)) == [str, str] for p in pairs):
            self.fail("its metadata is a list, but not of pairs of strings")
        plain = json.dumps(header).encode()
        contents = bytearray(len(plain).to_bytes(8, "little") + plain)
        with self.path.open("rb") as file:
            file.seek(start)
            contents += file.read()
        try:
            whole = bytes(contents)
            del contents
            self._contents = dict(safetensors.deserialize(whole))
        except safetensors.SafetensorError as refusal:
            self.fail(f"it is not valid safetensors ({refusal})")
        return dict(pairs)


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
