"""`softmax` and `log_softmax`."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_rows, static_integer
from .._kernels.softmax import Softmax


def _along(op: Softmax, x: Any, axis: Any) -> Array:
    x = as_rows("x", x)
    given = range(x.ndim) if axis is None else axis if isinstance(axis, list | tuple) else [axis]
    if not all(-x.ndim <= static_integer("axis", each, -jnp.inf) < x.ndim for each in given):
        raise ValueError(f"axis is {axis}, but x has shape {x.shape}.")
    axes, last = sorted({each % x.ndim for each in given}), range(x.ndim - len(given), x.ndim)
    if len(axes) != len(given):
        raise ValueError(f"axis is {axis}, which names an axis twice.")
    moved = jnp.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: last.start], math.prod(moved.shape[last.start :]))
    return jnp.moveaxis(op(x=rows)["y"].reshape(moved.shape), last, axes)


def softmax(x: ArrayLike, axis: int | Sequence[int] | None = -1) -> Array:
    """``exp(x) / sum(exp(x))`` over one axis, several, or with None all. The last are fastest."""
    return _along(Softmax(log=False), x, axis)


def log_softmax(x: ArrayLike, axis: int | Sequence[int] | None = -1) -> Array:
    """``x - log(sum(exp(x)))``, with the axes of `softmax`."""
    return _along(Softmax(log=True), x, axis)
