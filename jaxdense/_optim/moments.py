"""How a state lays out its optimisers' moments."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from .._kernels.update import averaged

# What each kind of optimiser keeps for a parameter.
MOMENT_NAMES = {
    "sgd": (),
    "sgd with momentum": ("velocity",),
    "adam": ("first_moment", "second_moment"),
}
# The position and the size of each vector in the pack.
Layout = tuple[tuple[int, int], ...]


class Moments(NamedTuple):
    """Leaf i of the parameters has the moments ``[count, *shape]``, or None.

    If the state keeps running averages, the leaf's follows its moments as one more row.

    Every leaf of a state costs each jitted call a microsecond or more. So the moments of the
    layers' vectors lie side by side in one *pack*, ``[count, sum of sizes]``.
    """

    arrays: tuple[Any, ...]  # one for each leaf, None if it is in the pack; then the pack
    layout: Layout

    @classmethod
    def of(cls, by_leaf: Sequence[Any], layout: Layout) -> "Moments":
        return cls((), layout)._from(by_leaf, None)

    @property
    def pack(self) -> Any:
        return self.arrays[-1]

    @property
    def packed(self) -> list[int]:
        return [position for position, _ in self.layout]

    def by_leaf(self) -> list[Any]:
        by_leaf, ends = list(self.arrays[:-1]), itertools.accumulate(n for _, n in self.layout)
        for (position, size), end in zip(self.layout, ends, strict=True):
            by_leaf[position] = self.pack[..., end - size : end]
        return by_leaf

    def _from(self, by_leaf: Sequence[Any], pack: Any) -> "Moments":
        packed = self.packed
        if pack is None and packed:
            pack = jnp.concatenate([by_leaf[p] for p in packed], -1)
        own = (None if p in packed else moments for p, moments in enumerate(by_leaf))
        return Moments((*own, pack), self.layout)

    def updated(self, new: Mapping[int, Any], pack: Any = None) -> "Moments":
        """With new moments for some leaves. A new `pack` stands for all that are in it."""
        if pack is None and new.keys().isdisjoint(self.packed):
            pack = self.pack
        return self._from([new.get(p, old) for p, old in enumerate(self.by_leaf())], pack)

    def averaged(self, values: Mapping[int, Array], ema: Array | None, finite: Array) -> "Moments":
        """With the averages of some leaves moved toward these values. Kernels move their own."""
        if ema is None:
            return self
        rows = {p: own for p, own in enumerate(self.by_leaf()) if p in values and own is not None}
        moved = {
            p: jnp.where(finite, averaged(rows[p][-1], values[p], ema), rows[p][-1]) for p in rows
        }
        return self.updated({p: rows[p].at[-1].set(moved[p]) for p in rows})

    def in_types_of(self, values: Sequence[Array]) -> "Moments":
        """`TrainState.replace` may have changed the parameters' type."""
        forms = (*values, values[self.packed[0]] if self.layout else None)
        pairs: Any = zip(self.arrays, forms, strict=True)
        return self._replace(arrays=tuple(m if m is None else m.astype(v.dtype) for m, v in pairs))
