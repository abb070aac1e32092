"""Data as people have it: frames, PyTorch's tensors, masked arrays and arrays of objects."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .hosts import to_host


def is_frame(value: Any) -> bool:
    return hasattr(value, "iloc") and value.ndim == 2


def is_foreign(value: Any) -> bool:
    """Whether it holds data, but not as JAX does."""
    return isinstance(value, np.ndarray) or any(
        hasattr(value, n) for n in ("iloc", "detach", "nnz")
    )


def is_lazy(value: Any) -> bool:
    """Whether it is an array that reads its values when they are asked for, as h5py's does."""
    is_array = isinstance(getattr(value, "dtype", None), np.dtype) and bool(
        getattr(value, "shape", None)
    )
    return (
        is_array
        and hasattr(value, "__getitem__")
        and not (is_foreign(value) or isinstance(value, Array))
    )


def place_of(name: str, index: Any, columns: Any = None) -> str:
    """Such as "column 'age' in row 7 of x"."""
    row, *rest = map(int, index) if len(index) else (0,)
    column = repr(columns[rest[0]]) if columns and rest else ", ".join(map(str, rest))
    return f"column {column} in row {row} of {name}" if rest else f"row {row} of {name}"


def _from_objects(name: str, value: Any, array: np.ndarray) -> np.ndarray:
    try:
        if hasattr(value, "iloc"):
            return value.to_numpy(np.float64, na_value=np.nan)
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        for i, column in enumerate(array.T if array.ndim == 2 else ()):
            _from_objects(f"column {i} of {name}", column, column)
        raise TypeError(
            f"{name} holds values that are not numbers ({error}). Encode them first."
        ) from error


def host_numbers(name: str, value: Any) -> np.ndarray:
    """The values as they are, on the host. A memory map is not read."""
    if hasattr(value, "nnz"):
        raise TypeError(f"{name} is sparse, expected a dense array. Convert it: {name}.toarray().")
    if np.ma.is_masked(value):
        place = place_of(name, np.argwhere(value.mask)[0])
        raise ValueError(f"{place} is masked. Fill it in, or drop the row.")
    if hasattr(value, "detach"):  # NumPy takes no bfloat16 from PyTorch
        tensor, is_bfloat16 = value.detach().cpu(), str(value.dtype) == "torch.bfloat16"
        value = tensor.float().numpy().astype(jnp.bfloat16) if is_bfloat16 else tensor.numpy()
    if is_frame(value):
        kinds = {each.kind if isinstance(each, np.dtype) else "O" for each in value.dtypes}
        if not (kinds <= set("fiu") or kinds == {"b"}):
            columns = [host_numbers(f"column {n!r} of {name}", own) for n, own in value.items()]
            return np.stack(columns, 1, dtype=np.float64 if len(columns) > 1 else None)
    try:
        array = to_host(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from error
    if array.dtype == object:
        array = _from_objects(name, value, array)
    if array.dtype.kind in "mM":
        raise TypeError(
            f"{name} holds dates or durations ({array.dtype}), expected numbers. "
            "Convert them to a unit of your choice, such as days."
        )
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == bool):
        raise TypeError(f"{name} has type {array.dtype}, expected numbers. Encode them first.")
    return array


class LazyRows:
    """What a data set needs of an array, for one that `is_lazy`."""

    def __init__(self, name: str, source: Any, shape: tuple[int, ...] | None = None) -> None:
        self._name, self._source, self.shape = name, source, shape or tuple(source.shape)
        self.dtype = host_numbers(name, source[:1]).dtype
        self.ndim, self.itemsize = len(self.shape), self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def reshape(self, *shape: int) -> "LazyRows":
        return LazyRows(self._name, self._source, shape)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        if isinstance(rows, slice):
            values = host_numbers(self._name, self._source[rows])
            return values.reshape(len(values), *self.shape[1:])
        wanted, places = np.unique(rows, return_inverse=True)  # h5py reads only rising indices
        is_run = wanted[-1] - wanted[0] < len(wanted)
        values = host_numbers(
            self._name, self._source[slice(wanted[0], wanted[-1] + 1) if is_run else wanted]
        )
        return values[places.ravel()].reshape(*rows.shape, *self.shape[1:])
