"""``vmap``: one more row axis where rows are independent, and otherwise one more group axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import batching

from .op import Arrays, Op, Spec, bind, group_shape, primitive, row_paths
from .trees import by_path, paths_of


def over_groups(function: Callable[..., Any], operands: Arrays, groups: int) -> Any:
    """Apply a function of one group's named operands to all groups."""
    if groups == 0:
        return function(**operands)
    (size,) = group_shape(operands, 1)
    arrays, tree = jax.tree.flatten(operands)
    axes = [None if array.shape[0] == 1 and size != 1 else 0 for array in arrays]
    own = [array[0] if axis is None else array for array, axis in zip(arrays, axes, strict=True)]
    return jax.vmap(
        lambda *one: over_groups(function, jax.tree.unflatten(tree, one), groups - 1), axes
    )(*own)


def _batch(
    arrays: Sequence[Array],
    dims: Sequence[int | None],
    *,
    op: Op,
    tree: Any,
    groups: int,
    backend: str,
) -> tuple[list[Array], list[int]]:
    paths, rows = paths_of(tree), set(row_paths(op))
    batched = {path for path, dim in zip(paths, dims, strict=True) if dim is not None}
    specs = tree.unflatten(
        Spec(tuple(size for axis, size in enumerate(a.shape) if axis != dim)[groups:], a.dtype)
        for a, dim in zip(arrays, dims, strict=True)
    )
    folds = not op.numbers_rows and {*batched, *by_path(op.results(**specs))} <= rows
    axis = groups if folds else 0
    axes = tuple(axis if path in (rows if folds else batched) else None for path in paths)
    moved = jax.vmap(lambda *same: same, tuple(dims), axes)(*arrays)
    operands = tree.unflatten(
        array if folds or path in batched else jnp.expand_dims(array, 0)
        for path, array in zip(paths, moved, strict=True)
    )
    results = jax.tree.leaves(bind(op, operands, groups=groups + (not folds), backend=backend))
    return results, [axis] * len(results)


batching.primitive_batchers[primitive] = _batch
