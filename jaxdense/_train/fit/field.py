"""One array of a data set: the type that it will get, and the values that it may hold."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.foreign import LazyRows, host_numbers, is_frame, is_lazy, place_of


class DeviceRows:
    """What a data set needs of a JAX array, which comes to the host only if that reads it."""

    def __init__(self, source: jax.Array, shape: tuple[int, ...]) -> None:
        self.source, self.shape, self.dtype = source, shape, source.dtype
        self.ndim, self.itemsize = len(shape), source.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "DeviceRows":
        return DeviceRows(self.source, shape)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return np.asarray(self.source).reshape(self.shape)[rows]  # JAX keeps that copy


def _rows_of(name: str, value: Any) -> Any:
    is_in_jax = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.number)
    if is_in_jax and not value.committed:  # else it would commit the state to its device as well
        return DeviceRows(value, value.shape)
    return LazyRows(name, value) if is_lazy(value) else host_numbers(name, value)


class Field:
    def __init__(self, name: str, value: Any) -> None:
        self.name = name
        self.array: Any = _rows_of(name, value)
        if self.array.ndim == 0:
            raise ValueError(f"{name} is a scalar, expected one entry a row.")
        self.columns = list(value.columns) if is_frame(value) else None
        self.convert_to(self.array.dtype.newbyteorder("="))
        self._exempt: int | None = None  # a value that may lie outside the bounds
        self.may_be_infinite = True  # for a function of the user's
        self.extremes = [0.0]  # and those of each piece that has been checked

    @property
    def row_bytes(self) -> int:
        return math.prod(self.array.shape[1:]) * max(self.array.itemsize, self.dtype.itemsize)

    def convert_to(self, dtype: Any) -> None:
        self.dtype = jax.dtypes.canonicalize_dtype(dtype)
        self.bounds: tuple[Any, Any] | None = None
        self._beyond = f"{{}}, which {self.dtype} cannot hold. Scale it, or use JAX's x64 mode"
        if jnp.issubdtype(self.dtype, jnp.integer):
            self.bounds = jnp.iinfo(self.dtype).min, jnp.iinfo(self.dtype).max
        elif jnp.issubdtype(self.dtype, jnp.floating):
            self.bounds = float(jnp.finfo(self.dtype).min), float(jnp.finfo(self.dtype).max)

    def expect_reals(self) -> None:
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            raise TypeError(f"{self.name} has type {self.array.dtype}, expected real numbers.")
        if not jnp.issubdtype(self.dtype, jnp.floating):
            self.convert_to(float)
        self.may_be_infinite = False

    def expect_between(
        self, low: float, high: float, otherwise: str, exempt: int | None = None
    ) -> None:
        self.bounds, self._beyond, self._exempt = (low, high), otherwise, exempt

    def reshape_rows(self, *shape: int) -> None:
        self.array = self.array.reshape(len(self.array), *shape)

    def arrange_as(self, other: "Field") -> None:
        """Match the columns of two frames by name."""
        own, wanted = self.columns, other.columns
        if own is None or wanted is None or own == wanted or set(own).isdisjoint(wanted):
            return
        missing = [name for name in wanted if own.count(name) != 1 or wanted.count(name) != 1]
        if not missing:
            self.array, self.columns = self.array[:, list(map(own.index, wanted))], wanted
            return
        problem = f"{self.name} has no single column {missing[0]!r}, which {other.name} has"
        pairs = zip(own, wanted, strict=False)
        if len(own) != len(wanted) or any(a != b and a in wanted for a, b in pairs):
            raise ValueError(f"{problem}. Give both the same columns.")
        warnings.warn(f"jaxdense: {problem}. Columns are matched by position.", stacklevel=5)

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        with np.errstate(over="ignore", invalid="ignore"):  # `first_fault` names those
            return self.array[rows].astype(self.dtype, copy=False)

    def admits(self, low: float, high: float) -> bool:
        """Whether values with these extremes, which are NaN if any is, need no closer look."""
        self.extremes.extend([low, high])
        return self.bounds is not None and self.bounds[0] <= low and high <= self.bounds[1]

    def first_fault(self, rows: slice, counts: np.ndarray | None) -> tuple[int, str] | None:
        """The row and the message. Where `counts` is false, anything goes."""
        values = self.array[rows]
        if values.dtype in (np.float16, jnp.bfloat16):  # in which NumPy is slow
            values = values.astype(np.float32)
        is_rounded = values.dtype.kind == "f" and self.dtype.kind == "i"
        is_bounded = self.bounds and values.size
        if is_bounded and self.admits(values.min().item(), values.max().item()) and not is_rounded:
            return None
        flags = values != (np.rint(values) if is_rounded else values)
        if self.bounds:
            outside = (values < np.float64(self.bounds[0])) | (values > np.float64(self.bounds[1]))
            flags |= outside & ~(np.isinf(values) & self.may_be_infinite)
        if self._exempt is not None:
            flags &= values != np.float64(self._exempt)
        if counts is not None:
            flags[~counts] = False
        if not flags.any():
            return None
        row, *rest = np.unravel_index(flags.argmax(), flags.shape)
        value = values[row, *rest]
        problem = "a NaN" if value != value else "an infinity" if np.isinf(value) else self._beyond
        place = place_of(self.name, (rows.start + row, *rest), self.columns)
        return rows.start + row, f"{place} has {problem.replace('{}', str(value))}."
