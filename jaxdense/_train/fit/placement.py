"""Where `fit` puts the state and the batches."""

import contextlib
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..._base.hosts import spans_processes
from ..state import TrainState
from .data import Dataset


class Placement:
    """On the mesh of `x` or of the state, or else on all devices of a job of several processes."""

    def __init__(self, state: TrainState, x: Any) -> None:
        shardings = [
            getattr(leaf, "sharding", None)
            for leaf in jax.tree.leaves((x, state), lambda n: n is x and isinstance(n, list))
        ]
        named = [s for s in shardings if isinstance(s, NamedSharding) and s.mesh.size > 1]
        self._mesh: Any = named[0].mesh if named else None
        if self._mesh is None and jax.process_count() > 1:
            self._mesh = Mesh(np.array(jax.devices()), ("data",))

    @property
    def is_one_device(self) -> bool:
        return self._mesh is None

    def context(self) -> Any:
        return contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh)

    def check_same_everywhere(self, data: Dataset) -> None:
        if self._mesh is not None and self._mesh.is_multi_process:
            prints = multihost_utils.process_allgather(data.fingerprint())
            if (prints != prints[0]).any():
                raise ValueError(
                    f"the processes gave fit different {data.prefix}data. Give each all of it."
                )

    def _put(self, array: np.ndarray, *spec: Any) -> jax.Array:
        sharding = NamedSharding(self._mesh, PartitionSpec(*spec))
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    def state(self, state: TrainState) -> TrainState:
        def place(leaf: Any) -> jax.Array:
            if self._mesh is None:
                return leaf if isinstance(leaf, jax.Array) else jax.numpy.asarray(leaf)
            on_mesh = (
                spans_processes(leaf)
                or getattr(getattr(leaf, "sharding", None), "mesh", None) == self._mesh
            )
            return leaf if on_mesh else self._put(np.asarray(leaf))

        return jax.tree.map(place, state)

    def batches(self, arrays: Any) -> Any:
        """Send stacked batches, with their rows cut along the mesh's first axis if that is even."""
        if self._mesh is None:
            return jax.device_put(arrays)
        name, size = next(iter(self._mesh.shape.items()))
        return jax.tree.map(
            lambda a: self._put(a, None, name if a.shape[1] % size == 0 else None),
            arrays,
        )
