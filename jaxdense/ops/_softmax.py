"""softmax and log_softmax."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._arguments import arithmetic_type, as_rows, static_integer
from .._ffi import Arrays, Op, Spec, like


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    log: bool

    target = "softmax"
    rows = ("x", "y")
    keeps = ("y",)

    def results(self, x: Spec) -> dict[str, Spec]:
        return {"y": like(x)}

    def reference(self, x: Array) -> Arrays:
        function = jax.nn.log_softmax if self.log else jax.nn.softmax
        return {"y": function(x.astype(arithmetic_type(x.dtype))).astype(x.dtype)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        return {"x": SoftmaxBackward(self.log)(y=saved["y"], dy=cotangents["y"])["dx"]}


@dataclasses.dataclass(frozen=True)
class SoftmaxBackward(Op):
    log: bool

    target = "softmax_backward"
    rows = ("y", "dy", "dx")

    def results(self, y: Spec, dy: Spec) -> dict[str, Spec]:
        return {"dx": like(y)}

    def reference(self, y: Array, dy: Array) -> Arrays:
        dtype = y.dtype
        y, dy = (array.astype(arithmetic_type(dtype)) for array in (y, dy))
        if self.log:
            return {"dx": (dy - jnp.exp(y) * dy.sum(-1, keepdims=True)).astype(dtype)}
        return {"dx": (y * (dy - (y * dy).sum(-1, keepdims=True))).astype(dtype)}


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
