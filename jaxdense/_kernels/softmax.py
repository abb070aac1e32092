"""The softmax and its logarithm, along the last axis."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Spec, like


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
