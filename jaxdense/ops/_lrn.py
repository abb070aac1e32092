"""`lrn`."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_rows, static_flag, static_integer, static_number
from .._kernels.lrn import Lrn


def lrn(
    x: ArrayLike,
    size: int,
    *,
    alpha: float = 1e-4,
    beta: float = 0.75,
    k: float = 2.0,
    channels_first: bool = False,
) -> Array:
    """``x / (k + alpha / size * sum(x**2)) ** beta``, as in cuDNN and ONNX.

    For channel ``c`` the sum runs from ``c - (size - 1) // 2`` to ``c + size // 2``.

    Args:
        x: ``[..., channels]``, or ``[batch, channels, ...]`` with ``channels_first``.
    """
    x = as_rows("x", x)
    axis = 1 if static_flag("channels_first", channels_first) and x.ndim > 1 else -1
    numbers = (
        static_number("alpha", alpha, 0),
        static_number("beta", beta, 0),
        static_number("k", k, 0, ends="()"),
    )
    return jnp.moveaxis(
        Lrn(static_integer("size", size), *numbers)(x=jnp.moveaxis(x, axis, -1))["y"], -1, axis
    )
