"""Batches from an iterable, such as a PyTorch `DataLoader`.

Batches of one shape are stacked, so that many share a check and a call. Calls return at once, so
the next stack is read while the device works, and that needs no thread.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from ..._base.foreign import host_numbers, is_frame
from .data import Dataset
from .feed import Batches, Seed, Source
from .placement import Placement

# So that the device gets its first work soon.
_MOST_BATCHES = 64
_LEFT_OUT = "jaxdense: BatchNorm cannot train on a batch of one row, so that is left out."


def _is_batch(value: Any) -> bool:
    is_short = isinstance(value, tuple | list) and 1 <= len(value) <= 3
    return is_short and any(getattr(a, "ndim", 0) > 1 for a in jax.tree.leaves(value[0]))


def is_stream(value: Any) -> bool:
    """Whether it holds batches rather than rows. A list does if each entry begins with a matrix."""
    if isinstance(value, list):
        return bool(value) and all(map(_is_batch, value))
    is_data = isinstance(value, tuple | Mapping | str) or hasattr(value, "shape")
    return isinstance(value, Iterable) and not (is_data or hasattr(value, "__array__"))


def _flattened(name: str, batch: Any) -> tuple[list[Any], Any]:
    if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
        size = f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
        raise TypeError(
            f"{name} is a {type(batch).__name__}{size}, expected (x, targets) or "
            "(x, targets, weights)."
        )
    return jax.tree.flatten(tuple(batch), lambda node: isinstance(node, list))


@dataclasses.dataclass
class _Stack:
    """Copies of batches, since a loader may fill the same arrays again."""

    kind: Any  # the tree, the shapes and the types of each
    first: int  # the number of its first batch
    arrays: list[np.ndarray]
    used: int = 0

    def add(self, arrays: list[np.ndarray]) -> None:
        for stacked, array in zip(self.arrays, arrays, strict=True):
            stacked[self.used] = array
        self.used += 1

    @property
    def size(self) -> int:
        return len(self.arrays[0])

    def rows(self, batches: slice) -> Any:
        return self.kind[0].unflatten(a[batches].reshape(-1, *a.shape[2:]) for a in self.arrays)


def _length(source: Iterable[Any]) -> int | None:
    try:
        return len(source) if isinstance(source, Sized) else None
    except TypeError:  # a DataLoader over a data set without a length
        return None


@dataclasses.dataclass
class Stream(Source):
    name: str
    source: Iterable[Any]
    most_steps: int | None
    placement: Placement
    device: Any
    check: Callable[[Dataset, int], None]  # fits batches of so many rows to the model
    most: Callable[[Dataset], int]  # how many such batches a call may take
    skips_one_row: bool

    def __post_init__(self) -> None:
        self._sizes: dict[Any, int] = {}
        # The first batch is looked at before training. The first epoch goes on from there.
        started = iter(self.source)
        if not (batches := list(itertools.islice(started, 1))):
            raise ValueError(f"{self.name} has no batches, but fit needs at least one.")
        self._started: Any = itertools.chain(batches, started) if self.name == "x" else None
        self._is_read_once = started is self.source
        _flattened(f"batch 0 of {self.name}", batches[0])
        self.sample = self._dataset(0, batches[0])
        self.steps = min(filter(None, (self.most_steps, _length(self.source))), default=None)

    def _dataset(self, number: int, batch: Any) -> Dataset:
        return Dataset(f"{'validation ' * (self.name != 'x')}batch {number}'s ", *batch)

    def _numbers(self, number: int, batch: Any) -> tuple[list[np.ndarray], Any]:
        leaves, form = _flattened(name := f"batch {number} of {self.name}", batch)
        if any(map(is_frame, leaves)):
            (data := self._dataset(number, batch)).arrange_as(self.sample)
            leaves = data.arrays
        arrays = [host_numbers(name, leaf) for leaf in leaves]
        return arrays, (form, *((array.shape, array.dtype) for array in arrays))

    def _stack_size(self, number: int, batch: Any, kind: Any) -> int:
        """Only the first kind gets large stacks, which would be mostly empty for a last batch."""
        if kind not in self._sizes:
            most = min(
                self.most(self._dataset(number, batch)), _MOST_BATCHES, self.steps or _MOST_BATCHES
            )
            self._sizes[kind] = 1 if self._sizes else max(1, most)
        return self._sizes[kind]

    def _checked(self, stack: _Stack, batches: slice) -> Dataset:
        data = self._dataset(stack.first + batches.start, stack.rows(batches))
        self.check(data, stack.arrays[0].shape[1])
        return data

    def _sent(self, stack: _Stack) -> tuple[Batches, int]:
        for array in stack.arrays:
            array[stack.used :] = array[0]
        try:
            data = self._checked(stack, slice(0, None))
        except ValueError:
            for i in range(stack.used):  # to name the batch
                self._checked(stack, slice(i, i + 1))
            raise
        arrays = jax.tree.map(
            lambda a: a.reshape(stack.size, -1, *a.shape[1:]), data.take(slice(None))
        )
        with jax.default_device(self.device):
            used = stack.used if stack.size > 1 else None
            return Batches(self.placement.batches(arrays), None, used), stack.used

    def calls(self, seed: Seed = None) -> Iterator[tuple[Batches, int]]:
        batches = self._started or iter(self.source)
        self._started, stack = batches if self._is_read_once else None, None
        for number, batch in enumerate(itertools.islice(batches, self.most_steps)):
            arrays, kind = self._numbers(number, batch)
            if stack and stack.kind != kind:
                yield self._sent(stack)
                stack = None
            if stack is None:
                size = self._stack_size(number, batch, kind)
                if len(arrays[0]) <= self.skips_one_row:
                    if len(arrays[0]):
                        warnings.warn(_LEFT_OUT, stacklevel=4)
                    continue
                stack = _Stack(kind, number, [np.empty((size, *a.shape), a.dtype) for a in arrays])
            stack.add(arrays)
            if stack.used == stack.size:
                yield self._sent(stack)
                stack = None
        if stack:
            yield self._sent(stack)
