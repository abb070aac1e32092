"""`add`, `cast` and `fill`."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._base.arguments import as_floating, as_scalar, floating_type, static_integer
from .._kernels.combine import Combine


def _factor(name: str, value: Any) -> Array | None:
    return None if isinstance(value, numbers.Real) and value == 1 else as_scalar(name, value)


def add(a: ArrayLike, b: ArrayLike, *, alpha: ArrayLike = 1.0, beta: ArrayLike = 1.0) -> Array:
    """``alpha * a + beta * b`` in ``a``'s type, rounded once.

    Args:
        a: any shape.
        b: a shape that broadcasts with it, in any floating type.
        alpha: a number, which may be traced. So may ``beta``.
    """
    a, b = as_floating("a", a), as_floating("b", b)
    try:
        a, b = jnp.broadcast_arrays(a, b)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"b has shape {b.shape}, which does not broadcast with a's {a.shape}."
        ) from error
    factors = {"alpha": _factor("alpha", alpha), "beta": _factor("beta", beta)}
    return Combine(a.dtype)(a=a, b=b, **factors)["y"]


def cast(x: ArrayLike, dtype: DTypeLike) -> Array:
    """Round a floating ``x`` of any shape to the nearest values of another floating type."""
    return Combine(floating_type("dtype", dtype))(a=as_floating("x", x))["y"]


def fill(shape: int | Sequence[int], value: ArrayLike, dtype: DTypeLike = jnp.float32) -> Array:
    """An array of that shape and floating type, every element the scalar ``value``."""
    sizes = shape if isinstance(shape, Sequence) else (shape,)
    op = Combine(floating_type("dtype", dtype), tuple(static_integer("shape", n, 0) for n in sizes))
    return op(alpha=as_scalar("value", value))["y"]
