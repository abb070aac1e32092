"""The losses. One pass gives each row's loss and its gradient."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type, as_array, one_of
from .._primitive import Arrays, Op, Shaped, Site, Spec, like, nominal
from .fused.call import Result, enumerator
from .fused.rows import RowKernel
from .softmax import softmax


def _weighted(weight: Array, value: Array) -> Array:
    """``weight * value``, where a weight of 0 also silences an infinite value."""
    return weight * jnp.where((weight == 0) & jnp.isinf(value), 0, value)


def _binary_cross_entropy(z: Array, t: Array) -> Array:
    return -(_weighted(t, jax.nn.log_sigmoid(z)) + _weighted(1 - t, jax.nn.log_sigmoid(-z))).mean(
        -1
    )


# Each row's loss, from its outputs and targets. The twin of the table in ffi/common/kinds.h.
LOSSES: dict[str, Callable[[Array, Array], Array]] = {
    "cross_entropy": lambda z, t: -_weighted(t, softmax(z, log=True)).sum(-1),
    "binary_cross_entropy": _binary_cross_entropy,
    "mse": lambda z, t: jnp.square(z - t).mean(-1),
}


# From this many outputs on, no cache holds a kept gradient, and forming it again costs less.
_KEPT_ELEMENTS = 1 << 22


@dataclasses.dataclass(frozen=True)
class Loss(Op):
    """Each row's loss, times `factor` and its weight.

    The forward pass may keep the gradient, in the arithmetic type, since a loss scale is yet to
    come. One that `recomputes` runs again with the cotangents among its weights, and so can give
    the gradient in the outputs' type.
    """

    kind: str
    label_smoothing: float = 0.0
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
        return {"loss": enumerator("LossKind", self.kind), "loss_factor": self.factor}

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
        return LOSSES[self.kind](z, (1 - share) * targets + share / classes if share else targets)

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
    ) -> Callable[..., Arrays] | None:
        specs = self.results(outputs)
        losses = {"losses": Result(*specs.pop("losses"))}
        kernel = RowKernel.at(site, "loss", [outputs, targets], specs)
        return kernel and (
            lambda outputs, targets=None, **rest: kernel(
                [outputs, targets],
                self.options | rest,
                losses,
                label_smoothing=self.label_smoothing,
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


def checked_targets(kind: str, outputs: Shaped, targets: Any, weights: Any) -> Arrays:
    """The operands that go with `outputs`: labels or targets, and any weights."""
    one_of("the loss", kind, LOSSES)
    shape, rows, real = outputs.shape, outputs.shape[:-1], arithmetic_type(outputs.dtype)
    targets = as_array("targets", targets, real=getattr(targets, "shape", None) == shape)
    if jnp.issubdtype(targets.dtype, jnp.complexfloating):
        raise TypeError(f"targets has type {targets.dtype}, expected real numbers.")
    if kind == "cross_entropy" and shape[-1] < 2:
        raise ValueError(
            f"outputs has shape {shape}, but cross_entropy over one class is always 0. "
            "Use 'binary_cross_entropy' for a single logit."
        )
    if targets.shape == shape:
        operands = {"targets": as_array("targets", targets, real=True)}
    elif kind != "cross_entropy":
        raise ValueError(
            f"targets has shape {targets.shape}, expected the outputs' {shape}. "
            f"{kind} never broadcasts; reshape the targets."
        )
    elif targets.shape != rows:
        raise ValueError(
            f"targets has shape {targets.shape}, expected labels {rows} or probabilities {shape}."
        )
    elif not jnp.issubdtype(targets.dtype, jnp.integer):
        raise TypeError(
            f"targets has one {targets.dtype} a row, expected integer labels. "
            "Convert them: targets.astype(jnp.int32)."
        )
    else:
        if targets.dtype.itemsize > 4:  # a huge label must not wrap into range
            targets = jnp.where((targets >= 0) & (targets < shape[-1]), targets, shape[-1])
        operands = {"labels": targets.astype(jnp.int32)}
    if weights is not None:
        operands["weights"] = as_array("weights", weights, real=True).astype(real)
        if operands["weights"].shape != rows:
            came = operands["weights"].shape
            raise ValueError(f"weights has shape {came}, expected {rows}, one a row.")
    return operands


def as_mean(
    operands: Arrays, rows: tuple[int, ...], axes: tuple[Any, ...] = ()
) -> tuple[float, Arrays]:
    """A factor and operands with which the rows' losses, on all `axes`, add up to their mean."""
    count = math.prod(rows) * math.prod(map(jax.lax.axis_size, axes))
    if count == 0:
        raise ValueError(f"the batch has shape {rows}, but a mean loss needs at least one row.")
    if "weights" in operands:
        total = jax.lax.psum(operands["weights"].sum(), axes)
        return 1.0, operands | {"weights": operands["weights"] / jnp.where(total == 0, 1, total)}
    if nominal(count) is not count:
        real = jnp.result_type(float)
        return 1.0, operands | {"weights": jnp.full(rows, 1 / jnp.asarray(count, real))}
    return 1 / count, operands
