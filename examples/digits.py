"""The examples' images: files in the format of MNIST, or scikit-learn's bundled digits."""

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxdense as jd


class Split(NamedTuple):
    images: np.ndarray  # [count, height, width], float32 in [0, 1]
    labels: np.ndarray  # [count], int32

    @property
    def rows(self) -> np.ndarray:
        return self.images.reshape(len(self.images), -1)

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def batches(self, size: int) -> int:
        return math.ceil(len(self.labels) / size)


def _read_idx(folder: Path, stem: str, axes: int) -> np.ndarray:
    """An IDX file of bytes, gzipped or not. Copies differ in a dash or a dot before "idx"."""
    names = [f"{stem}{mark}idx{axes}-ubyte{suffix}" for mark in "-." for suffix in ("", ".gz")]
    path = next((folder / name for name in names if (folder / name).is_file()), None)
    if path is None:
        raise SystemExit(f"{folder} has no file {names[0]} or {names[1]}.")
    data = path.read_bytes()
    if data[:2] == b"\x1f\x8b":
        try:
            data = gzip.decompress(data)
        except (EOFError, OSError, zlib.error) as error:
            raise SystemExit(f"{path} is a damaged gzip file: {error}") from error
    header = 4 + 4 * axes
    if len(data) < header or data[:4] != bytes([0, 0, 8, axes]):
        raise SystemExit(f"{path} is not an IDX file of bytes with {axes} axes.")
    shape = struct.unpack(f">{axes}I", data[4:header])
    if len(data) - header != math.prod(shape):
        raise SystemExit(f"{path} declares shape {shape}, but holds {len(data) - header} values.")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)


def _read_split(folder: Path, prefix: str) -> Split:
    images = _read_idx(folder, f"{prefix}-images", 3)
    labels = _read_idx(folder, f"{prefix}-labels", 1)
    if len(images) != len(labels) or not len(labels):
        raise SystemExit(f"{folder} has {len(images)} {prefix} images and {len(labels)} labels.")
    return Split(images.astype(np.float32) / 255, labels.astype(np.int32))


def load(folder: Path | None) -> tuple[Split, Split]:
    """The training and the test split."""
    if folder is not None:
        folder = folder.expanduser()
        return _read_split(folder, "train"), _read_split(folder, "t10k")
    from sklearn.datasets import load_digits

    digits = load_digits()
    images, labels = digits.images.astype(np.float32) / 16, digits.target.astype(np.int32)
    held_out = np.arange(len(labels)) % 5 == 0
    return Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="a folder of MNIST-format files, gzipped or not")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--at-least", type=float, default=0, help="fail below this test accuracy")
    return parser


def report(logits: Any, labels: np.ndarray, at_least: float) -> None:
    accuracy = np.mean(np.argmax(logits, -1) == labels)
    print(f"test accuracy {accuracy:.4f}, with {jd.describe_backend()} on {jax.devices()[0]}")
    if accuracy < at_least:
        raise SystemExit(f"That is less than {at_least}.")
