"""`dense` and `matmul`."""

import functools

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._base.arguments import as_floating, as_rows, per_feature, static_flag
from .._kernels.activations import with_coefficient
from .._kernels.product import Product, WeightGradient, as_factor, wants_exact_products


def dense(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    activation: str = "identity",
    negative_slope: float = 0.01,
    frequency: float = 1.0,
) -> Array:
    """``activation(x @ w + b)`` in one kernel.

    Args:
        x: ``[..., in]``.
        w: ``[in, out]``. It is rounded to ``x``'s type.
        b: ``[out]``; zeros if omitted.
        activation: a kind of `activation`.
    """
    x, w = as_rows("x", x), as_floating("w", w)
    if w.ndim != 2 or w.shape[0] != x.shape[-1]:
        raise ValueError(f"w has shape {w.shape}, expected ({x.shape[-1]}, out) for x {x.shape}.")
    op = Product(*with_coefficient(activation, negative_slope, frequency))
    return op(a=x, b=as_factor(w, x.dtype), bias=per_feature("b", b, w.shape[1], x.dtype))["y"]


def _matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> Array:
    if b.ndim == 2 and not transpose_a:
        return Product(transpose_b=transpose_b)(a=a, b=b)["y"]
    if a.ndim == b.ndim == 2:
        if transpose_b:
            return _matmul(b.astype(a.dtype), a, False, False).T
        return WeightGradient(a.dtype, wants_exact_products())(a=a, b=b.astype(a.dtype))["y"]
    pair = functools.partial(_matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    return jnp.vectorize(pair, signature="(i,j),(k,l)->(m,n)")(a, b)


def matmul(
    a: ArrayLike, b: ArrayLike, *, transpose_a: bool = False, transpose_b: bool = False
) -> Array:
    """``a @ b`` in ``a``'s type, with either factor's last two axes swapped first.

    Args:
        a: ``[..., m, k]`` or ``[k]``; ``[..., k, m]`` with ``transpose_a``.
        b: ``[..., k, n]`` or ``[k]``; ``[..., n, k]`` with ``transpose_b``. Leading axes broadcast.
    """
    a = as_rows("a", a)
    b = as_factor(as_rows("b", b), a.dtype)
    transpose_a = static_flag("transpose_a", transpose_a) and a.ndim > 1
    transpose_b = static_flag("transpose_b", transpose_b) and b.ndim > 1
    depth_a, depth_b = a.shape[-1 - transpose_a], b.shape[-1 if transpose_b or b.ndim == 1 else -2]
    if depth_a != depth_b:
        raise ValueError(
            f"a {a.shape} and b {b.shape} do not fit: the inner sizes are {depth_a} and {depth_b}."
        )
    y = _matmul(jnp.atleast_2d(a), b[:, None] if b.ndim == 1 else b, transpose_a, transpose_b)
    return y.squeeze([axis for axis, factor in ((-2, a), (-1, b)) if factor.ndim == 1])
