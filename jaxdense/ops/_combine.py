"""``alpha * a + beta * b`` in any mix of types: `add`, `cast` and `fill`."""

import dataclasses
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from .._arguments import arithmetic_type, as_floating, as_scalar, floating_type, static_integer
from .._ffi import Arrays, Op, Spec

_FACTOR_OF = {"a": "alpha", "b": "beta"}


@dataclasses.dataclass(frozen=True)
class Combine(Op):
    """Factors are 1 if absent. Without `a`, the result has the given shape and holds alpha."""

    dtype: Any
    shape: tuple[int, ...] | None = None

    target = "combine"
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
