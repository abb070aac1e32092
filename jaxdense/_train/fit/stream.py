"""Batches from an iterable, such as a PyTorch `DataLoader`.

Batches of one shape are stacked, so that many share a check and a call. Calls return at once, so
the next stack is read while the device works, and that needs no thread.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import jax
import numpy as np

from ..._base.foreign import host_numbers, is_frame
from .data import Dataset
from .feed import Batches
from .placement import Placement

# So that the device gets its first work soon.
_MOST_BATCHES = 64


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


class Stream:
    """`suit` fits data to the model, and `most` says how many such batches a call may take."""

    def __init__(
        self,
        name: str,
        source: Iterable[Any],
        steps: int | None,
        placement: Placement,
        device: Any,
        suit: Callable[[Dataset, int], Any],
        most: Callable[[Dataset], int],
    ) -> None:
        self._name, self._source, self._steps = name, source, steps
        self._placement, self._device, self._suit, self._most = placement, device, suit, most
        self._sizes: dict[Any, int] = {}
        # The first batch is looked at before training. The first epoch goes on from there.
        started = iter(source)
        if not (batches := list(itertools.islice(started, 1))):
            raise ValueError(f"{name} has no batches, but fit needs at least one.")
        self._started: Iterator[Any] | None = (
            itertools.chain(batches, started) if name == "x" else None
        )
        self._is_read_once = started is source
        _flattened(f"batch 0 of {name}", batches[0])
        self.first = self._dataset(0, batches[0])

    @property
    def steps(self) -> int | None:
        """In an epoch, if that is known."""
        try:
            length = len(self._source) if isinstance(self._source, Sized) else None
        except TypeError:  # a DataLoader over a data set without a length
            length = None
        return min(filter(None, (self._steps, length)), default=None)

    def forget(self) -> None:
        """Nothing is kept on the device."""

    def _dataset(self, number: int, batch: Any) -> Dataset:
        return Dataset(f"{'validation ' * (self._name != 'x')}batch {number}'s ", *batch)

    def _numbers(self, number: int, batch: Any) -> tuple[list[np.ndarray], Any]:
        leaves, form = _flattened(name := f"batch {number} of {self._name}", batch)
        if any(map(is_frame, leaves)):
            (data := self._dataset(number, batch)).arrange_as(self.first)
            leaves = data.arrays
        arrays = [host_numbers(name, leaf) for leaf in leaves]
        return arrays, (form, *((array.shape, array.dtype) for array in arrays))

    def _stack_size(self, number: int, batch: Any, kind: Any) -> int:
        """Only the first kind gets large stacks, which would be mostly empty for a last batch."""
        if kind not in self._sizes:
            most = min(
                self._most(self._dataset(number, batch)), _MOST_BATCHES, self.steps or _MOST_BATCHES
            )
            self._sizes[kind] = 1 if self._sizes else max(1, most)
        return self._sizes[kind]

    def _checked(self, stack: _Stack, batches: slice) -> Dataset:
        data = self._dataset(stack.first + batches.start, stack.rows(batches))
        self._suit(data, stack.arrays[0].shape[1])
        data.check_values(is_whole=False)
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
        with jax.default_device(self._device):
            used = stack.used if stack.size > 1 else None
            return Batches(self._placement.batches(arrays), None, used), stack.used

    def calls(self, takes: Callable[[int], bool] = bool) -> Iterator[tuple[Batches, int]]:
        """An epoch's batches and their number, for each call. `takes` admits a count of rows."""
        batches = self._started or iter(self._source)
        self._started, stack = batches if self._is_read_once else None, None
        for number, batch in enumerate(itertools.islice(batches, self._steps)):
            arrays, kind = self._numbers(number, batch)
            if stack and stack.kind != kind:
                yield self._sent(stack)
                stack = None
            if stack is None:
                size = self._stack_size(number, batch, kind)
                if not takes(len(arrays[0])):
                    continue
                stack = _Stack(kind, number, [np.empty((size, *a.shape), a.dtype) for a in arrays])
            stack.add(arrays)
            if stack.used == stack.size:
                yield self._sent(stack)
                stack = None
        if stack:
            yield self._sent(stack)
