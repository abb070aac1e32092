"""How a state lays out its optimisers' moments.

Leaf i of the parameters has moments ``[count, *shape]``, or None. Every leaf of a state costs each
jitted call a microsecond or more, so those of the layers' vectors lie side by side in one *pack*,
``[count, sum of sizes]``. It follows the others, and their own entries are None.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ._parameters import Parameter
from .ops._update import MAX_PARAMETERS

Moments = tuple[Array | None, ...]
# The position and the size of each vector in the pack.
Layout = tuple[tuple[int, int], ...]


def zero_moments(parameter: Parameter) -> Array | None:
    if parameter.rule is None or not parameter.is_trained:
        return None
    count = parameter.rule.moment_count
    # Stacking, unlike a new array, keeps the parameter's sharding.
    return jnp.stack([jnp.zeros_like(parameter.value)] * count) if count else None


def layout_for(leaves: Sequence[Parameter]) -> Layout:
    """Vectors that take their step in one call."""

    def can_join(leaf: Parameter) -> bool:
        if leaf.is_bare or leaf.rule is None or not leaf.is_trained or leaf.value.ndim != 1:
            return False
        return leaf.rule.moment_count > 0 and not any(jax.typeof(leaf.value).sharding.spec)

    kinds = {p: (leaf.rule, leaf.value.dtype) for p, leaf in enumerate(leaves) if can_join(leaf)}
    alike = [p for p, kind in kinds.items() if kind == kinds[min(kinds)]]
    return tuple((p, leaves[p].value.size) for p in alike[:MAX_PARAMETERS])


def packed(of_leaves: Sequence[Any], layout: Layout, pack: Array | None = None) -> Moments:
    """From each leaf's moments. Those of the vectors are not read if their `pack` is given."""
    positions = [position for position, _ in layout]
    if pack is None and layout:
        pack = jnp.concatenate([of_leaves[p] for p in positions], -1)
    return *(None if p in positions else own for p, own in enumerate(of_leaves)), pack


def unpacked(moments: Moments, layout: Layout) -> list[Any]:
    """Each leaf's moments."""
    *of_leaves, pack = moments
    ends = itertools.accumulate(size for _, size in layout)
    for (position, size), end in zip(layout, ends, strict=True):
        assert pack is not None
        of_leaves[position] = pack[..., end - size : end]
    return of_leaves
