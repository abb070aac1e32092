"""Hands a data set to compiled calls, many batches to each."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._nn.layer import size_of
from ..state import TrainState
from .data import PIECE_BYTES, THREADS, Dataset
from .field import DeviceRows, Field
from .placement import Placement

# On the CPU a resident data set is a second copy in the same memory.
_RESIDENT_CPU_BYTES = 512 << 20
# Parameters times rows for one call: about a tenth of a second, so that Ctrl-C answers soon.
_WORK_PER_CALL = {"cpu": 1e9, "gpu": 3e11}
# With fewer rows than this, a step's time goes to its pass over the parameters.
_LEAST_ROWS = {"cpu": 32, "gpu": 256}
_MOST_BATCHES = 1024
# The cost of an `apply` is not known: a convolution uses each parameter many times a row.
_MOST_BATCHES_WITH_APPLY = 16

# Of the order of an epoch's rows. None leaves them as they are.
Seed = tuple[int, ...] | None


class Resident(NamedTuple):
    """An array on the device, in the parts that it came in. Joining them would copy it."""

    parts: list[Array]  # only the last may be shorter

    def take(self, rows: Array) -> Array:
        first, *others = self.parts
        if not others:
            return first.at[rows].get(mode="promise_in_bounds")
        size = np.int32(len(first))
        which, row = jax.lax.div(rows, size), jax.lax.rem(rows, size)
        taken = [
            part.at[jnp.where(which == i, row, 0)].get(mode="promise_in_bounds")
            for i, part in enumerate(self.parts)
        ]
        return jax.lax.select_n(jax.lax.broadcast_in_dim(which, taken[0].shape, [0]), *taken)

    @staticmethod
    def is_one(node: Any) -> bool:
        return isinstance(node, Resident)


class Batches(NamedTuple):
    """``(x, targets, weights)`` for one call."""

    arrays: Any  # the whole data set, or else the batches themselves, stacked
    rows: Any  # [batches, rows] of the whole data set; None if they are stacked
    used: int | None  # how many of the batches count; None for all

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.arrays if self.rows is None else self.rows)[0])

    def at(self, index: Array) -> Any:
        if self.rows is None:
            return jax.tree.map(lambda stacked: stacked[index], self.arrays)
        rows = self.rows[index]
        return jax.tree.map(lambda array: array.take(rows), self.arrays, is_leaf=Resident.is_one)


def _kind_of(device: Any) -> str:
    return "cpu" if device.platform == "cpu" else "gpu"


def resident_bytes(device: Any) -> int:
    """How large a data set may stay on the device. The rest is for the steps."""
    memory = device.memory_stats()
    if not memory or "bytes_limit" not in memory:
        return _RESIDENT_CPU_BYTES
    return (memory["bytes_limit"] - memory["bytes_in_use"]) // 4


def device_of(state: TrainState) -> Any:
    return state.step.addressable_shards[0].device


def most_batches(state: TrainState, batch_size: int, row_bytes: int, has_apply: bool) -> int:
    """For one call, which brings so many bytes for each row from the host."""
    kind = _kind_of(device_of(state))
    work = sum(map(size_of, jax.tree.leaves(state.params))) * max(batch_size, _LEAST_ROWS[kind])
    limits = [
        _WORK_PER_CALL[kind] // max(1, work),
        _MOST_BATCHES_WITH_APPLY if has_apply else _MOST_BATCHES,
        PIECE_BYTES // max(1, row_bytes * batch_size),
    ]
    return max(1, int(min(limits)))


def _order(rows: int, seed: Seed) -> np.ndarray:
    return np.arange(rows) if seed is None else np.random.default_rng(seed).permutation(rows)


def _sent(field: Field, device: Any) -> Resident:
    """JAX gives each array on its way to a GPU one thread, so a large one goes in parts."""
    rows = field.array
    if isinstance(rows, DeviceRows) and rows.source.devices() == {device}:
        return Resident([rows.source.reshape(rows.shape).astype(field.dtype)])
    array = field.take(slice(None))
    is_large = _kind_of(device) == "gpu" and array.nbytes >= THREADS * PIECE_BYTES
    size = math.ceil(len(array) / (THREADS if is_large else 1))
    return Resident(jax.device_put(np.split(array, range(size, len(array), size))))


@jax.jit
def _extremes(array: Resident) -> tuple[Array, Array, Array]:
    """The least and the largest value, and whether there is a NaN."""
    of_parts = [(part.min(), part.max(), jnp.isnan(part).any()) for part in array.parts]
    low, high, has_nan = zip(*of_parts, strict=True)
    return jnp.stack(low).min(), jnp.stack(high).max(), jnp.stack(has_nan).any()


def _repays_screening(field: Field, sent: Resident) -> bool:
    """A GPU reads an array far sooner than the host, but must first compile that."""
    first = sent.parts[0]
    is_worth_it = isinstance(field.array, DeviceRows) or len(sent.parts) > 1
    return bool(is_worth_it and field.bounds and first.size and first.dtype == field.array.dtype)


class Source:
    """Where an epoch's batches come from."""

    sample: Dataset  # all of the data, or its first batch
    steps: int | None  # in an epoch, if that is known

    def calls(self, seed: Seed = None) -> Iterator[tuple[Batches, int]]:
        """An epoch's batches for each call, and their number."""
        raise NotImplementedError

    def prepare(self, seed: Seed) -> None:
        """Work ahead on the next epoch, while the device is busy."""

    def forget(self) -> None:
        """Drop any copy on the device, after something may have changed the data on the host."""


class Feed(Source):
    """Data that fits stays on the device and is gathered there. Other data goes piece by piece.

    The rows after the whole batches are one more batch. If it `joins_last_row`, they are a single
    row, which goes into the batch before.
    """

    def __init__(
        self,
        data: Dataset,
        state: TrainState,
        placement: Placement,
        batch_size: int,
        has_apply: bool,
        steps: int | None,
        joins_last_row: bool,
    ) -> None:
        self.sample, self._placement, self._batch_size = data, placement, batch_size
        self._device = device_of(state)
        self._resident: Any = None
        fits = data.rows * data.row_bytes <= resident_bytes(self._device) and data.rows < 1 << 31
        self._is_resident = placement.is_one_device and fits and not data.is_lazy
        row_bytes = 0 if self._is_resident else data.row_bytes
        self._most = most_batches(state, batch_size, row_bytes, has_apply)
        self._order = functools.lru_cache(maxsize=1)(functools.partial(_order, data.rows))
        full = max(0, data.rows // batch_size - joins_last_row)
        self.steps = min(full + (full * batch_size < data.rows), steps or data.rows)
        self._full = min(full, self.steps)

    def prepare(self, seed: Seed) -> None:
        self._order(seed)

    def forget(self) -> None:
        self._resident = None

    def send(self) -> None:
        """Start to copy any data that is to stay on the device."""
        if self._is_resident and self._resident is None:
            with jax.default_device(self._device):
                self._resident = jax.tree.map(lambda f: _sent(f, self._device), self.sample.parts)

    def screen(self) -> list[Field]:
        """What a GPU finds sound among the data that was sent."""
        if not self._is_resident or _kind_of(self._device) != "gpu":
            return []
        arrays = jax.tree.leaves(self._resident, Resident.is_one)
        pairs = zip(jax.tree.leaves(self.sample.parts), arrays, strict=True)
        asked = {field: _extremes(sent) for field, sent in pairs if _repays_screening(field, sent)}
        found = zip(asked, jax.device_get(list(asked.values())), strict=True)
        return [f for f, (low, high, nan) in found if not nan and f.admits(low.item(), high.item())]

    def _batches(self, rows: np.ndarray, count: int | None) -> Batches:
        if self._is_resident:
            self.send()
            return Batches(self._resident, rows.astype(np.int32), count)
        with jax.default_device(self._device):
            return Batches(self._placement.batches(self.sample.take(rows)), None, count)

    def calls(self, seed: Seed = None) -> Iterator[tuple[Batches, int]]:
        full, size, is_gpu = self._full, self._batch_size, _kind_of(self._device) == "gpu"
        whole, rest = np.split(self._order(seed), [full * size])
        whole, most = whole.reshape(full, size), max(1, min(full, self._most))
        if is_gpu:
            # A loop whose length is an argument makes the host wait for the GPU at every step. So
            # each length is compiled, and it is best if all calls have the same.
            most = next((n for n in range(most, most // 4, -1) if full % n == 0), most)
        for first in range(0, full, most):
            rows = whole[first : first + most]
            if is_gpu:
                yield self._batches(rows, None), len(rows)
            else:
                yield self._batches(np.resize(rows, (most, size)), len(rows)), len(rows)
        if self.steps != full:
            yield self._batches(rest[None], None), 1
