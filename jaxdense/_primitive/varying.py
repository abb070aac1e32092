"""The mesh axes along which a value differs inside ``shard_map``."""

from collections.abc import Hashable
from typing import Any

import jax
from jax import Array


def varying_axes(*arrays: Any) -> frozenset[Hashable]:
    """The axes along which any of the arrays varies. None outside ``shard_map``."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = [jax.typeof(array) for array in arrays if array is not None]
    return frozenset().union(
        *(t.manual_axis_type.varying if hasattr(t, "manual_axis_type") else t.vma for t in types)
    )


def in_mesh_order(axes: frozenset[Hashable]) -> tuple[Any, ...]:
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in axes)


def _vary(array: Array, axes: frozenset[Hashable]) -> Array:
    missing = in_mesh_order(axes - varying_axes(array))
    if not missing:
        return array
    if hasattr(jax.lax, "pcast"):
        return jax.lax.pcast(array, missing, to="varying")
    return jax.lax.pvary(array, missing)  # type: ignore[attr-defined]  # before JAX 0.8


def vary_together(operands: Any) -> Any:
    """Mark every operand as varying where any does. This transposes to the gradient's ``psum``."""
    axes = varying_axes(*jax.tree.leaves(operands))
    return jax.tree.map(lambda array: _vary(array, axes), operands) if axes else operands
