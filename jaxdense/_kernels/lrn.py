"""Local response normalisation."""

import dataclasses
from collections.abc import Collection

import jax
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Keeping, Op, Spec, like


def _window_sums(values: Array, before: int, after: int) -> Array:
    before, after = (min(side, values.shape[-1]) for side in (before, after))
    others = values.ndim - 1
    window, margins = [1] * others + [before + after + 1], [(0, 0)] * others + [(before, after)]
    return jax.lax.reduce_window(values, 0.0, jax.lax.add, window, [1] * values.ndim, margins)


@dataclasses.dataclass(frozen=True)
class Lrn(Keeping):
    size: int
    alpha: float
    beta: float
    k: float

    target = "lrn"
    prefers_reference = True
    rows = ("x", "y", "scale", "ratio")
    keeps = ("scale", "ratio")

    def results(self, x: Spec) -> dict[str, Spec]:
        factors = dict.fromkeys(
            self.keeps if self.returns_kept else (), like(x, arithmetic_type(x.dtype))
        )
        return {"y": like(x)} | factors

    def reference(self, x: Array) -> Arrays:
        h = x.astype(arithmetic_type(x.dtype))
        base = self.k + self.alpha / self.size * _window_sums(
            h * h, (self.size - 1) // 2, self.size // 2
        )
        scale = base**-self.beta
        return {"y": (h * scale).astype(x.dtype), "scale": scale, "ratio": h * scale / base}

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        return (
            {"x": LrnBackward(self)(**saved, dy=cotangents["y"])["dx"]}
            if set(cotangents) == {"y"}
            else None
        )


@dataclasses.dataclass(frozen=True)
class LrnBackward(Op):
    forward: Lrn

    target = "lrn_backward"
    prefers_reference = True
    rows = ("x", "scale", "ratio", "dy", "dx")

    def results(self, x: Spec, **_: Spec) -> dict[str, Spec]:
        return {"dx": like(x)}

    def reference(self, x: Array, scale: Array, ratio: Array, dy: Array) -> Arrays:
        op, dy = self.forward, dy.astype(scale.dtype)
        through = x.astype(scale.dtype) * _window_sums(dy * ratio, op.size // 2, (op.size - 1) // 2)
        return {"dx": (dy * scale - 2 * op.alpha / op.size * op.beta * through).astype(x.dtype)}
