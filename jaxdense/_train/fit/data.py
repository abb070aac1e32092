"""A data set on the host. It is read a piece at a time, so a memory map may be larger than RAM."""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.hosts import to_host

# The most that is read at once.
PIECE_BYTES = 8 << 20


def _as_host_array(name: str, value: Any) -> np.ndarray:
    array = to_host(value)
    if array.dtype == object:  # a pandas frame of mixed or nullable columns
        try:
            array = value.to_numpy(np.float64, na_value=np.nan)
        except (AttributeError, TypeError, ValueError) as error:
            raise TypeError(
                f"{name} holds values that are not numbers. Encode them first."
            ) from error
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} has type {array.dtype}, expected numbers. Encode them first.")
    if array.ndim == 0:
        raise ValueError(f"{name} is a scalar, expected one entry a row.")
    return array


def _first(flags: np.ndarray) -> float:
    rows = np.flatnonzero(flags.reshape(len(flags), -1).any(1))
    return rows[0] if len(rows) else math.inf


class Dataset:
    """`x` and `targets` are arrays, or dicts or tuples of them. `name` prefixes them in errors."""

    def __init__(self, name: str, x: Any, targets: Any, weights: Any = None) -> None:
        self.name = name
        given = {"x": x, "targets": targets, "weights": weights}
        self.arrays = {
            part: jax.tree.map(
                lambda leaf, part=part: _as_host_array(name + part, leaf),
                tree,
                is_leaf=lambda node: isinstance(node, list),
            )
            for part, tree in given.items()
        }
        leaves = jax.tree.leaves(self.arrays["x"])
        self.rows = len(leaves[0]) if leaves else 0
        if self.rows == 0:
            raise ValueError(f"{name}x has no rows, but fit needs at least one.")
        for part, array in self._named_leaves():
            if len(array) != self.rows:
                raise ValueError(
                    f"{name}{part} has {len(array)} rows, but {name}x has {self.rows}."
                )
        self.row_bytes = max(1, sum(array[:1].nbytes for _, array in self._named_leaves()))
        self.converts_int64 = False

    def _named_leaves(self) -> list[tuple[str, np.ndarray]]:
        return [(part, a) for part, tree in self.arrays.items() for a in jax.tree.leaves(tree)]

    def pieces(self) -> Iterator[slice]:
        step = max(1, PIECE_BYTES // self.row_bytes)
        return (slice(first, first + step) for first in range(0, self.rows, step))

    def take(self, rows: np.ndarray | slice) -> tuple[Any, Any, Any]:
        """``(x, targets, weights)`` at some rows, in the types that JAX will use."""

        def gather(array: np.ndarray) -> np.ndarray:
            return array[rows].astype(
                jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("=")), copy=False
            )

        x, targets, weights = self.arrays.values()
        if self.converts_int64 and getattr(x, "dtype", None) == np.int64:
            return x[rows].astype(jnp.result_type(float)), *jax.tree.map(gather, (targets, weights))
        return jax.tree.map(gather, (x, targets, weights))

    def fingerprint(self) -> np.ndarray:
        sample = jax.tree.leaves(self.take(np.linspace(0, self.rows - 1, 16).astype(int)))
        return np.array([self.rows % 2**32, *(zlib.crc32(a.tobytes()) for a in sample)], np.uint32)

    def has_binary_targets(self) -> bool:
        return all(np.isin(self.arrays["targets"][piece], (0, 1)).all() for piece in self.pieces())

    def check_values(self, classes: int | None) -> None:
        """Name the first row with a NaN, or with a label outside `classes`."""
        weights = self.arrays["weights"]
        for piece in self.pieces():
            faults = []
            for part, array in self._named_leaves():
                values = array[piece]
                # A minimum is NaN if any value is, and is found several times as fast.
                if values.dtype in (np.float32, np.float64) and not np.isnan(values.min(initial=0)):
                    continue
                flags, problem = values != values, "a NaN"
                if part == "targets" and classes is not None:
                    flags = (values < 0) | (values >= classes)
                    problem = f"a label outside [0, {classes})"
                if part == "targets" and weights is not None:
                    flags[weights[piece] == 0] = False
                faults.append((_first(flags), part, problem))
            row, part, problem = min(faults, key=lambda fault: fault[0], default=(math.inf, "", ""))
            if row < math.inf:
                raise ValueError(f"row {piece.start + row} of {self.name}{part} has {problem}.")
