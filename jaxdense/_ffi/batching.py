"""``vmap``: one more row axis where rows are independent, and otherwise one more group axis."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from .op import Arrays, Op, bind, group_shape, primitive


def over_groups(function: Callable[..., Any], operands: Arrays, groups: int) -> Any:
    """Apply a function of one group's named operands to all groups."""
    if groups == 0:
        return function(**operands)
    (size,) = group_shape(operands, 1)
    shared = {name: a[0] for name, a in operands.items() if a.shape[0] == 1 and size != 1}
    mapped = {name: a for name, a in operands.items() if name not in shared}
    return jax.vmap(lambda own: over_groups(function, own | shared, groups - 1))(mapped)


def _batch(
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    *,
    op: Op,
    names: tuple[str, ...],
    groups: int,
    backend: str,
) -> tuple[list[Array], list[int]]:
    batched = {name for name, dim in zip(names, dims, strict=True) if dim is not None}
    shapes = {
        name: jax.ShapeDtypeStruct(
            [size for axis, size in enumerate(array.shape) if axis != dim][groups:], array.dtype
        )
        for name, array, dim in zip(names, arrays, dims, strict=True)
    }
    folds = not op.numbers_rows and {*batched, *op.results(**shapes)} <= set(op.rows)
    axis = groups if folds else 0
    axes = tuple(axis if name in (op.rows if folds else batched) else None for name in names)
    moved = jax.vmap(lambda *same: same, tuple(dims), axes)(*arrays)
    share = functools.partial(jnp.expand_dims, axis=0)
    operands = {
        name: array if folds or name in batched else share(array)
        for name, array in zip(names, moved, strict=True)
    }
    results = bind(op, operands, groups=groups + (not folds), backend=backend)
    return list(results.values()), [axis] * len(results)


batching.primitive_batchers[primitive] = _batch
