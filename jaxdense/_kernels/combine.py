"""``alpha * a + beta * b`` in any mix of types."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Spec

_FACTOR_OF = {"a": "alpha", "b": "beta"}


@dataclasses.dataclass(frozen=True)
class Combine(Op):
    """Factors are 1 if absent. Without `a`, the result has the given shape and holds alpha."""

    dtype: Any
    shape: tuple[int, ...] | None = None

    target = "combine"
    prefers_reference = True
    feature_axes = 0

    @property
    def rows(self) -> tuple[str, ...]:
        return ("a", "b", "y") if self.shape is None else ()

    def results(self, **operands: Spec) -> dict[str, Spec]:
        return {"y": Spec(operands["a"].shape if self.shape is None else self.shape, self.dtype)}

    def reference(self, **operands: Array) -> Arrays:
        if self.shape is not None:
            return {"y": jnp.full(self.shape, operands["alpha"].astype(self.dtype))}
        names = [name for name in _FACTOR_OF if name in operands]
        real = arithmetic_type(self.dtype, *(operands[name].dtype for name in names))
        first, *rest = (
            operands[name].astype(real) * operands[_FACTOR_OF[name]].astype(real)
            if _FACTOR_OF[name] in operands
            else operands[name].astype(real)
            for name in names
        )
        return {"y": sum(rest, first).astype(self.dtype)}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays:
        dy, gradients = cotangents["y"], {}
        for name, factor in _FACTOR_OF.items():
            if name in wanted:
                dtype = saved[name].dtype
                same = factor not in saved and dtype == dy.dtype
                gradients[name] = dy if same else Combine(dtype)(a=dy, alpha=saved.get(factor))["y"]
            if factor in wanted:
                wide = saved[factor].dtype
                term = saved[name].astype(wide) if name in saved else 1
                gradients[factor] = jnp.sum(dy.astype(wide) * term)
        return gradients
