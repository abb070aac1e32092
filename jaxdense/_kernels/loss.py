"""The losses. One pass gives each row's loss and its gradient."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Op, Site, Spec, Substitute, like, nominal
from .fused.call import Result, enumerator
from .fused.rows import RowKernel
from .softmax import softmax


def _weighted(weight: Array, value: Array) -> Array:
    """``weight * value``, where a weight of 0 also silences an infinite value."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def _binary_cross_entropy(z: Array, t: Array, _: float) -> Array:
    return -_weighted(t, jax.nn.log_sigmoid(z)) - _weighted(1 - t, jax.nn.log_sigmoid(-z))


def _huber(z: Array, t: Array, delta: float) -> Array:
    gap = z - t
    clamped = jnp.where(jnp.abs(gap) > delta, delta * jnp.sign(gap), gap)
    return clamped * (gap - clamped / 2)


# Each element's term, from its output, its target and `delta`. Cross-entropy is the sum over a row,
# and the others are the mean. The twin of the table in ffi/common/kinds.h.
LOSSES: dict[str, Callable[[Array, Array, float], Array]] = {
    "cross_entropy": lambda z, t, _: -_weighted(t, softmax(z, log=True)),
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": lambda z, t, _: jnp.square(z - t),
    "mae": lambda z, t, _: (z - t) * jnp.sign(z - t),  # whose slope at 0 is 0, unlike that of abs
    "huber": _huber,
    "relative_mse": lambda z, t, _: (z - t) * ((z - t) / (jax.lax.stop_gradient(z) ** 2 + 0.01)),
}
# These take logits, and probabilities as targets.
OF_LOGITS = ("cross_entropy", "binary_cross_entropy")


# From this many outputs on, no cache holds a kept gradient, and forming it again costs less.
_KEPT_ELEMENTS = 1 << 22


@dataclasses.dataclass(frozen=True)
class RowLosses(Op):
    """Each row's loss, times `factor` and its weight.

    The forward pass may keep the gradient, in the arithmetic type, since a loss scale is yet to
    come. One that `recomputes` runs again with the cotangents among its weights, and so can give
    the gradient in the outputs' type.
    """

    kind: str
    label_smoothing: float = 0.0
    delta: float = 1.0
    factor: float = 1.0
    returns_gradient: bool = False
    recomputes: bool = False

    target = "loss"
    rows = ("outputs", "labels", "targets", "weights", "losses", "gradient")

    @property
    def keeps(self) -> tuple[str, ...]:
        return () if self.recomputes else ("gradient",)

    @property
    def options(self) -> dict[str, Any]:
        """As `LayerSpec` in ``ffi/fused/spec.h`` has them."""
        numbers = {"label_smoothing": self.label_smoothing, "delta": self.delta}
        return {"loss": enumerator("LossKind", self.kind), "loss_factor": self.factor, **numbers}

    def of_rows(self, outputs: Array, **operands: Array) -> Array:
        is_large = math.prod(map(nominal, outputs.shape)) >= _KEPT_ELEMENTS
        op = dataclasses.replace(self, recomputes=is_large or outputs.dtype.itemsize == 2)
        return op(outputs=outputs, **operands)["losses"]

    def results(self, outputs: Spec, **_: Spec) -> dict[str, Spec]:
        real = arithmetic_type(outputs.dtype)
        gradient = {"gradient": like(outputs, None if self.recomputes else real)}
        return {"losses": Spec(outputs.shape[:-1], real)} | (
            gradient if self.returns_gradient else {}
        )

    def _unweighted(self, z: Array, targets: Array) -> Array:
        classes, share = z.shape[-1] if self.kind == "cross_entropy" else 2, self.label_smoothing
        smooth = (1 - share) * targets + share / classes if share else targets
        terms = LOSSES[self.kind](z, smooth, self.delta)
        return terms.sum(-1) if self.kind == "cross_entropy" else terms.mean(-1)

    def _losses(self, z: Array, given: Arrays) -> Array:
        factor = self.factor * given.get("weights", jnp.ones((), z.dtype))
        if "labels" in given:
            targets = jax.nn.one_hot(given["labels"], z.shape[-1], dtype=z.dtype)
            stray = (given["labels"] < 0) | (given["labels"] >= z.shape[-1])
            targets = jnp.where(stray[..., None], jnp.nan, targets)
        else:
            targets = given["targets"].astype(z.dtype)
        if "weights" in given:
            # A row of weight 0 that is not finite must not reach any derivative.
            unusable = (given["weights"] == 0) & ~jnp.isfinite(self._unweighted(z, targets))
            z, targets = (jnp.where(unusable[..., None], 0, array) for array in (z, targets))
        return factor * self._unweighted(z, targets)

    def reference(self, outputs: Array, **given: Array) -> Arrays:
        z = outputs.astype(arithmetic_type(outputs.dtype))
        results = {"losses": self._losses(z, given)}
        if self.returns_gradient:
            gradient = jax.grad(lambda z: self._losses(z, given).sum())(z)
            results["gradient"] = gradient.astype(outputs.dtype) if self.recomputes else gradient
        return results

    def generated(
        self, site: Site, outputs: Spec, targets: Spec | None = None, **_: Spec
    ) -> Substitute:
        specs = self.results(outputs)
        losses = {"losses": Result(*specs.pop("losses"))}
        kernel = RowKernel.at(site, "loss", [outputs, targets], specs)
        # A loss's backward pass follows its forward pass, whose last rows are still in the cache.
        descends = self.recomputes and self.returns_gradient
        return kernel and (
            lambda outputs, targets=None, **rest: kernel(
                [outputs, targets], self.options | rest, losses, descends=descends
            )
        )

    def for_gradient(self) -> Op:
        return self if self.recomputes else dataclasses.replace(self, returns_gradient=True)

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if set(wanted) != {"outputs"} or set(cotangents) != {"losses"}:
            return None
        if self.recomputes:
            weights = cotangents["losses"] * saved.get("weights", 1)
            again = dataclasses.replace(self, returns_gradient=True)
            return {"outputs": again(**saved | {"weights": weights})["gradient"]}
        gradient = saved["gradient"] * cotangents["losses"][..., None]
        return {"outputs": gradient.astype(saved["outputs"].dtype)}
