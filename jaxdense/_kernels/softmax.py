"""The softmax and its logarithm, along the last axis."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Site, Spec, Substitute, like
from .fused.rows import RowKernel


def softmax(x: Array, log: bool) -> Array:
    """With the largest element kept apart, nothing cancels where it has almost all probability."""
    columns = jax.lax.broadcasted_iota(int, x.shape, x.ndim - 1)
    is_largest = x == x.max(-1, keepdims=True, initial=-jnp.inf)
    is_top = columns == jnp.where(is_largest, columns, -1).max(-1, keepdims=True, initial=-1)
    shifted = x - jnp.where(is_top, x, 0).sum(-1, keepdims=True)
    shifted = jnp.where(is_top, jax.lax.stop_gradient(shifted), shifted)
    excess = (jnp.exp(shifted) - is_top.astype(x.dtype)).sum(-1, keepdims=True)
    return shifted - jnp.log1p(excess) if log else jnp.exp(shifted) / (1 + excess)


@dataclasses.dataclass(frozen=True)
class Softmax(Op):
    log: bool

    target = "softmax"
    rows = ("x", "y")
    keeps = ("y",)

    def results(self, x: Spec) -> dict[str, Spec]:
        return {"y": like(x)}

    def reference(self, x: Array) -> Arrays:
        return {"y": softmax(x.astype(arithmetic_type(x.dtype)), self.log).astype(x.dtype)}

    def generated(self, site: Site, x: Spec) -> Substitute:
        kernel = RowKernel.at(site, "softmax", [x], self.results(x))
        return kernel and (lambda x: kernel([x], {}, log=self.log))

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        return {"x": SoftmaxBackward(self.log)(y=saved["y"], dy=cotangents["y"])["dx"]}


@dataclasses.dataclass(frozen=True)
class SoftmaxBackward(Op):
    log: bool

    target = "softmax_backward"
    rows = ("y", "dy", "dx")

    def results(self, y: Spec, dy: Spec) -> dict[str, Spec]:
        return {"dx": like(y)}

    def generated(self, site: Site, y: Spec, dy: Spec) -> Substitute:
        kernel = RowKernel.at(site, "softmax_backward", [y, dy], self.results(y, dy))
        return kernel and (lambda y, dy: kernel([y, dy], {}, log=self.log, descends=True))

    def reference(self, y: Array, dy: Array) -> Arrays:
        dtype = y.dtype
        y, dy = (array.astype(arithmetic_type(dtype)) for array in (y, dy))
        if self.log:
            total = dy.sum(-1, keepdims=True)
            dx = jnp.where(y > -0.25, dy - total - jnp.expm1(y) * total, dy - jnp.exp(y) * total)
            return {"dx": dx.astype(dtype)}
        dy -= jnp.where(y > 0.75, dy, 0).sum(-1, keepdims=True)  # see ffi/math/softmax.h
        return {"dx": (y * (dy - (y * dy).sum(-1, keepdims=True))).astype(dtype)}
