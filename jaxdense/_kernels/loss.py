"""The losses, and their gradients."""

import dataclasses
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import (
    Arrays,
    Keeping,
    Op,
    Site,
    Spec,
    Substitute,
    expects_gpu,
    hides_cotangents,
    is_known_one,
    like,
    nominal,
)
from .fused.call import Result, enumerator
from .fused.rows import RowKernel, loss_gradient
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


# From this many outputs on, no cache holds a gradient, and it is quicker to form than to scale.
_SCALED_ELEMENTS = 1 << 22
# A GPU measures rows again at no cost, unless they are this short or the cache holds them all.
# Statistics have a price too: even a program that wants no loss must then run the forward pass.
_SHORT_COLUMNS, _CACHED_BYTES = 160, 32 << 20


@dataclasses.dataclass(frozen=True)
class RowLosses(Keeping):
    """Each row's loss, times `factor` and its weight, or their "total" if it `adds_up`.

    The forward pass `saves` any of the "gradient" and a cross-entropy's "statistics". If the
    backward pass `scales` that gradient, it has the arithmetic type, since a loss scale is yet to
    come. Otherwise it serves only a cotangent of 1, and `LossBackward` serves the others.
    """

    kind: str
    label_smoothing: float = 0.0
    delta: float = 1.0
    factor: float = 1.0
    saves: tuple[str, ...] = ("gradient",)
    scales: bool = True
    adds_up: bool = False

    target = "loss"
    rows = ("outputs", "labels", "targets", "weights", "losses", "gradient", "statistics")

    @property
    def keeps(self) -> tuple[str, ...]:
        return self.saves

    @property
    def options(self) -> dict[str, Any]:
        """As `LayerSpec` in ``ffi/fused/spec.h`` has them."""
        numbers = {"label_smoothing": self.label_smoothing, "delta": self.delta}
        return {"loss": enumerator("LossKind", self.kind), "loss_factor": self.factor, **numbers}

    def _for(self, outputs: Array, adds_up: bool) -> "RowLosses":
        size, itemsize = math.prod(map(nominal, outputs.shape)), outputs.dtype.itemsize
        # On a GPU, XLA is slow to scale a gradient, but drops a factor of 1 that is hidden from us.
        is_hidden = adds_up and hides_cotangents(outputs)
        if size < _SCALED_ELEMENTS and itemsize > 2 and (is_hidden or not expects_gpu()):
            return dataclasses.replace(self, adds_up=adds_up)
        # Float16 is trained under a loss scale.
        expects_one = adds_up and not is_hidden and outputs.dtype != jnp.float16
        is_short = nominal(outputs.shape[-1]) <= _SHORT_COLUMNS
        gains = self.kind == "cross_entropy" and (is_short or size * itemsize <= _CACHED_BYTES)
        saves = ("gradient",) * expects_one + ("statistics",) * gains
        return dataclasses.replace(self, saves=saves, scales=False, adds_up=adds_up)

    def keeping_only(self, read: Collection[str]) -> "RowLosses":
        return dataclasses.replace(self, saves=tuple(name for name in self.saves if name in read))

    def of_rows(self, outputs: Array, **operands: Array) -> Array:
        return self._for(outputs, adds_up=False)(outputs=outputs, **operands)["losses"]

    def total(self, outputs: Array, **operands: Array) -> Array:
        return self._for(outputs, adds_up=True)(outputs=outputs, **operands)["total"]

    def results(self, outputs: Spec, **given: Spec) -> dict[str, Spec]:
        real, rows = arithmetic_type(outputs.dtype), outputs.shape[:-1]
        kept = {
            "gradient": like(outputs, real if self.scales else None),
            "statistics": Spec((*rows, 2 + ("targets" in given)), real),
        }
        own = {"total": Spec((), real)} if self.adds_up else {"losses": Spec(rows, real)}
        return own | {name: kept[name] for name in self.keeps if self.returns_kept}

    def _smooth(self, targets: Array) -> Array:
        classes = targets.shape[-1] if self.kind == "cross_entropy" else 2
        share = self.label_smoothing
        return (1 - share) * targets + share / classes if share else targets

    def _unweighted(self, z: Array, targets: Array) -> Array:
        terms = LOSSES[self.kind](z, self._smooth(targets), self.delta)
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

    def gradient(self, z: Array, given: Arrays) -> Array:
        return jax.grad(lambda z: self._losses(z, given).sum())(z)

    def _statistics(self, z: Array, given: Arrays) -> Array:
        """The largest output, the sum of ``exp(z - largest)`` less 1, and any targets' sum."""
        shifted = z - (largest := z.max(-1))[..., None]
        excess = (shifted == 0).sum(-1) - 1 + jnp.where(shifted == 0, 0, jnp.exp(shifted)).sum(-1)
        of_targets = (
            [self._smooth(given["targets"].astype(z.dtype)).sum(-1)] if "targets" in given else []
        )
        return jnp.stack([largest, excess, *of_targets], -1)

    def _finished(self, losses: Array, **kept: Array) -> Arrays:
        return ({"total": losses.sum()} if self.adds_up else {"losses": losses}) | kept

    def reference(self, outputs: Array, **given: Array) -> Arrays:
        z = outputs.astype(arithmetic_type(outputs.dtype))
        forms = {"gradient": self.gradient, "statistics": self._statistics}
        kept = {name: forms[name](z, given) for name in self.keeps if self.returns_kept}
        if "gradient" in kept and not self.scales:
            kept["gradient"] = kept["gradient"].astype(outputs.dtype)
        return self._finished(self._losses(z, given), **kept)

    def expansion(self, site: Site, **operands: Spec) -> Substitute:
        """Only a generated kernel adds up."""
        if not self.adds_up or (site.devices == 1 and self.generated(site, **operands)):
            return None
        by_rows = dataclasses.replace(self, adds_up=False)
        return lambda **operands: self._finished(**by_rows(**operands))

    def generated(self, site: Site, outputs: Spec, **given: Spec) -> Substitute:
        specs = self.results(outputs, **given)
        gradient = {"gradient": specs.get("gradient")}
        inputs = [outputs, given.get("targets")]
        if not (kernel := RowKernel.at(site, "loss", inputs, gradient, is_loss=True)):
            return None
        losses = Result((kernel.plan.launch.blocks,) if self.adds_up else outputs.shape[:-1])
        statistics = Result(*specs["statistics"]) if "statistics" in specs else None

        def run(outputs: Array, targets: Array | None = None, **rest: Array) -> Arrays:
            layer = self.options | rest | {"losses": losses}
            options = {"adds_up": self.adds_up, "descends": "gradient" in specs}
            made = kernel([outputs, targets], layer, statistics=statistics, **options)
            return self._finished(**made)

        return run

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if set(wanted) != {"outputs"} or not cotangents.keys() <= {"losses", "total"}:
            return None
        (cotangent,) = cotangents.values()
        operands = dict(saved)
        if (kept := operands.pop("gradient", None)) is not None:
            if self.scales:
                return {"outputs": (kept * cotangent[..., None]).astype(saved["outputs"].dtype)}
            if is_known_one(cotangent):
                return {"outputs": kept}
        if self.adds_up:
            operands["dtotal"] = cotangent
        else:
            operands["weights"] = cotangent * saved.get("weights", 1)
        return {"outputs": LossBackward(self)(**operands)["gradient"]}


@dataclasses.dataclass(frozen=True)
class LossBackward(Op):
    """The gradient of the rows' total, times any `dtotal`, in the outputs' type.

    A cross-entropy's `statistics` only save work, so no derivative passes through them.
    """

    forward: RowLosses

    target = "loss"
    rows = RowLosses.rows

    def results(self, outputs: Spec, **_: Spec) -> dict[str, Spec]:
        return {"gradient": like(outputs)}

    def reference(self, outputs: Array, dtotal: Array | None = None, **given: Array) -> Arrays:
        if dtotal is not None:
            given["weights"] = dtotal * given.get("weights", 1)
        z = outputs.astype(arithmetic_type(outputs.dtype))
        return {"gradient": self.forward.gradient(z, given).astype(outputs.dtype)}

    def expansion(self, site: Site, **operands: Spec) -> Substitute:
        """The general kernels have no use for statistics, so they need not wait for them."""
        if "statistics" not in operands or self.generated(site, **operands):
            return None
        return lambda statistics, **rest: self(**rest)

    def generated(
        self, site: Site, outputs: Spec, targets: Spec | None = None, **given: Spec
    ) -> Substitute:
        options = self.forward.options
        if "statistics" in given or self.forward.kind != "cross_entropy":
            return loss_gradient(site, options, outputs, targets)
        kernel = RowKernel.at(site, "loss", [outputs, targets], self.results(outputs), is_loss=True)
        return kernel and (
            lambda outputs, targets=None, **rest: kernel(
                [outputs, targets], options | rest, descends=True
            )
        )
