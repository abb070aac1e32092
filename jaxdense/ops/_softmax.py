"""`softmax` and `log_softmax`."""

from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_rows, static_integer
from .._kernels.softmax import Softmax


def _along(op: Softmax, x: Any, axis: int) -> Array:
    x = as_rows("x", x)
    if not -x.ndim <= static_integer("axis", axis, -jnp.inf) < x.ndim:
        raise ValueError(f"axis is {axis}, but x has shape {x.shape}.")
    return jnp.moveaxis(op(x=jnp.moveaxis(x, axis, -1))["y"], -1, axis)


def softmax(x: ArrayLike, axis: int = -1) -> Array:
    """``exp(x) / sum(exp(x))`` along an axis, for ``x`` of any shape. The last axis is fastest."""
    return _along(Softmax(log=False), x, axis)


def log_softmax(x: ArrayLike, axis: int = -1) -> Array:
    """``x - log(sum(exp(x)))`` along an axis, for ``x`` of any shape. The last axis is fastest."""
    return _along(Softmax(log=True), x, axis)
