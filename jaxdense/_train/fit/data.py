"""A data set on the host. It is read a piece at a time, so a file may be larger than RAM."""

import functools
import warnings
import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._base.arguments import refuse_pixels
from ..._base.foreign import LazyRows
from ..._kernels.loss import OF_LOGITS
from ..._nn.chain import members_of
from ..._primitive import Shaped
from ...ops._loss import Loss, averaging, counted
from .field import Field

# The most that is read at once.
PIECE_BYTES = 8 << 20
# One core reads memory at a fraction of the speed that several reach.
THREADS = 8
_MOST_ROWS = 1024
# Probabilities may have been rounded.
_SLACK = 1e-3


def _warn(message: str) -> None:
    warnings.warn(f"jaxdense: {message}", stacklevel=5)


def _fields_in(name: str, tree: Any) -> Any:
    return jax.tree.map_with_path(
        lambda path, leaf: Field(name + jax.tree_util.keystr(path), leaf),
        tree,
        is_leaf=lambda node: isinstance(node, list),
    )


def _row_bytes(fields: list[Field]) -> int:
    return max(1, sum(field.row_bytes for field in fields))


@functools.lru_cache(maxsize=64)  # a stream asks again for each of its calls
def _check_shapes(loss: Loss, outputs: Shaped, *given: Any) -> None:
    jax.eval_shape(
        lambda *given: averaging(loss, outputs, counted(loss, outputs, *given))[1], *given
    )


class Dataset:
    """`x` and `targets` are arrays, or dicts or tuples of them. `prefix` is for errors."""

    def __init__(self, prefix: str, x: Any, targets: Any = None, weights: Any = None) -> None:
        self.prefix, given = prefix, {"x": x, "targets": targets, "weights": weights}
        self.parts = tuple(_fields_in(prefix + name, tree) for name, tree in given.items())
        self._x, self._targets, self._weights = self.parts
        self._fields: list[Field] = jax.tree.leaves(self.parts)
        if not jax.tree.leaves(self._x):
            raise ValueError(f"{prefix}x is {x!r}, expected an array.")
        self.rows, self._first_type = len(self._fields[0].array), None
        for field in self._fields:
            if len(field.array) != self.rows:
                raise ValueError(
                    f"{field.name} has {len(field.array)} rows, but {prefix}x has {self.rows}."
                )

    @property
    def row_bytes(self) -> int:
        return _row_bytes(self._fields)

    @property
    def arrays(self) -> list[Any]:
        return [field.array[:] for field in self._fields]

    @property
    def is_lazy(self) -> bool:
        return any(isinstance(field.array, LazyRows) for field in self._fields)

    @property
    def usual_batch_size(self) -> int:
        """For inference, if none is given."""
        return max(1, min(_MOST_ROWS, PIECE_BYTES // self.row_bytes))

    def arrange_as(self, other: "Dataset") -> None:
        by_name = {field.name.removeprefix(other.prefix): field for field in other._fields}
        for field in self._fields:
            field.arrange_as(by_name.get(field.name.removeprefix(self.prefix), field))

    def suit_blocks(self, blocks: Any) -> None:
        if not isinstance(x := self._x, Field):
            raise TypeError(f"{self.prefix}x is a {type(x).__name__}, but blocks take one array.")
        first = members_of(blocks)[0]
        if x.columns is None:
            refuse_pixels(x.name, x.array.dtype)
        if x.array.ndim == 1 and first.in_features == 1:
            x.reshape_rows(1)
        x.expect_reals()
        self._first_type = first.dtype

    def suit_loss(self, loss: Loss, outputs: Shaped) -> None:
        """`outputs` are the model's for a few rows."""
        targets, weights, (_, *shape) = self._targets, self._weights, outputs.shape
        kind = loss.kind
        if not isinstance(targets, Field) or not isinstance(weights, Field | None):
            raise TypeError(f"the loss {kind!r} takes one array of targets, and one of weights.")
        is_categorical, came = kind == "cross_entropy", list(targets.array.shape[1:])
        targets.expect_reals()
        if is_categorical and came != shape and came in (shape[:-1], [*shape[:-1], 1]):
            targets.reshape_rows(*shape[:-1])
            targets.convert_to(np.int32)
            otherwise = f"a label outside [0, {shape[-1]}), or not whole: {{}}"
            targets.expect_between(0, shape[-1] - 1, otherwise, loss.ignore_label)
        elif kind in OF_LOGITS:
            high = float(jnp.finfo(targets.dtype).max) if is_categorical else 1 + _SLACK
            targets.expect_between(-_SLACK, high, f"{{}}, but {kind} takes probabilities, 0 to 1")
        if not is_categorical and [*came, 1] == shape:
            targets.reshape_rows(*shape)
        if weights:
            weights.expect_reals()
            if list(weights.array.shape[1:]) == [*shape[:-1], 1]:
                weights.reshape_rows(*shape[:-1])
        _, *given = self.shapes(outputs.shape[0])
        _check_shapes(loss, jax.ShapeDtypeStruct(outputs.shape, outputs.dtype), *given)

    def shapes(self, rows: int) -> tuple[Any, Any, Any]:
        return jax.tree.map(
            lambda f: jax.ShapeDtypeStruct((rows, *f.array.shape[1:]), f.dtype), self.parts
        )

    def _pieces(self, fields: list[Field]) -> Iterator[slice]:
        step = max(1, PIECE_BYTES // _row_bytes(fields))
        return (slice(first, first + step) for first in range(0, self.rows, step))

    def take(self, rows: np.ndarray | slice) -> tuple[Any, Any, Any]:
        """``(x, targets, weights)`` at some rows, in the types that JAX will use."""
        return jax.tree.map(lambda field: field.take(rows), self.parts)

    def fingerprint(self) -> np.ndarray:
        sample = jax.tree.leaves(self.take(np.linspace(0, self.rows - 1, 16).astype(int)))
        return np.array([self.rows % 2**32, *(zlib.crc32(a.tobytes()) for a in sample)], np.uint32)

    def has_binary_targets(self) -> bool:
        pieces = self._pieces([self._targets])
        return all(np.isin(self._targets.array[piece], (0, 1)).all() for piece in pieces)

    def _check_piece(self, fields: list[Field], piece: slice) -> None:
        counts = None
        if self._weights and self._targets in fields:
            counts = self._weights.array[piece] != 0
        faults = (
            field.first_fault(piece, counts if field is self._targets else None) for field in fields
        )
        if fault := min(filter(None, faults), key=lambda fault: fault[0], default=None):
            raise ValueError(fault[1])

    def check_values(self, is_whole: bool = True, sound: Collection[Field] = ()) -> None:
        """Name the first value that cannot arrive as it is meant. The `sound` fields have none."""
        weights, fields = self._weights, [field for field in self._fields if field not in sound]
        check = functools.partial(self._check_piece, fields)
        pieces = list(self._pieces(fields))
        if len(pieces) > 1 and is_whole and not self.is_lazy:
            with ThreadPoolExecutor(THREADS) as pool:
                list(pool.map(check, pieces))
        else:  # a stream's batches are small, and a file's reader may not be safe in threads
            for piece in pieces:
                check(piece)
        if is_whole and weights and not any(weights.extremes):
            raise ValueError(f"{weights.name} are all 0, so there is nothing to learn from.")
        if weights and min(weights.extremes) < 0:
            _warn(f"{weights.name} has negative values, and each batch is divided by their sum.")
        largest = max(map(abs, self._fields[0].extremes))
        if self._first_type is not None and largest > float(jnp.finfo(self._first_type).max):
            _warn(f"{self._x.name} has {largest:g}, which overflows {self._first_type}. Scale it.")
