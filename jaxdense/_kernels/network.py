"""A whole narrow network as one op: a tile of rows goes through every layer while it is in cache.

These ops have a kernel on the CPU. Elsewhere they expand to one call for each layer, unless those
of `gpu_network` find a plan on a GPU.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays, Keeping, Op, Shaped, Site, Spec, Substitute
from .layers import FusedLayer, Link, run_in_turn
from .loss import RowLosses
from .normalize import Normalize
from .parts import matrix_shape

MAX_LAYERS = 16
MAX_WIDTH = 4096
# Every tile of rows reads all weights, and in training adds to all their gradients. That stops
# paying when they are a few times the size of a second-level cache: sooner for a small batch,
# whose step is mostly the optimiser's pass over memory.
_MAX_WEIGHT_BYTES = 1280 << 10
_SMALL_BATCH = 256
# BatchNorm needs all rows at once, and so runs on one thread. Past this many rows times weights,
# a second thread gains more than the calls of single layers cost.
_MAX_MEASURED_WORK = 1 << 21

_LOSS_OPERANDS = ("labels", "targets", "weights")
_MASK_OPERANDS = ("seed", "first_row")
_TRAINED = ("w", "bias", "norm_w", "norm_b")


def is_narrow(layers: Sequence[FusedLayer], x: Shaped, training: bool) -> bool:
    dtype = layers[0].dtype
    if not all("w" in layer.operands and layer.w.dtype == layer.dtype == dtype for layer in layers):
        return False
    shapes = [layer.w.shape for layer in layers]
    size, (rows, _) = sum(map(math.prod, shapes)), matrix_shape(x)
    fits_one_tile = 1 < rows < _SMALL_BATCH and rows * size <= _MAX_MEASURED_WORK
    return (
        dtype == arithmetic_type(dtype)
        and 1 < len(layers) <= MAX_LAYERS
        and max(map(max, shapes)) <= MAX_WIDTH
        and size * dtype.itemsize
        <= _MAX_WEIGHT_BYTES // (2 if training and rows < _SMALL_BATCH else 1)
        and (fits_one_tile or not any(layer.measures for layer in layers))
    )


def picked(names: Sequence[str], operands: Arrays) -> Arrays:
    return {name: operands[name] for name in names if name in operands}


@dataclasses.dataclass(frozen=True)
class Network(Op):
    """The forward pass. The operand `layers` has the operands of each `FusedLayer`."""

    passes: tuple[Normalize, ...]  # after each product
    links: tuple[Link, ...]
    dtype: Any  # of the layers. It may be narrower than that of x and the weights
    exact: bool

    target = "network"
    rows = ("x", "y", "dx", "dy", *_LOSS_OPERANDS)

    @property
    def numbers_rows(self) -> bool:
        return any(after.numbers_rows for after in self.passes)

    def attributes(self) -> dict[str, Any]:
        pairs = zip(self.passes, self.links, strict=True)
        each = enumerate(after.attributes() | link.options for after, link in pairs)
        return {f"{name}{i}": value for i, options in each for name, value in options.items()}

    def results(self, x: Spec, layers: list[Arrays], **_: Spec) -> Arrays:
        return {"y": Spec((*x.shape[:-1], self.links[-1].features), self.dtype)}

    def measured(self, layers: list[Arrays]) -> list[Arrays]:
        """The results for each layer's statistics of the batch."""
        names, dtype = ("batch_mean", "batch_var"), arithmetic_type(self.dtype)
        return [
            dict.fromkeys(names * layer.measures, Spec(layer.shape[1:], dtype))
            for layer in self.fused_layers(layers)
        ]

    def fused_layers(self, layers: list[Arrays]) -> list[FusedLayer]:
        each = zip(self.passes, layers, self.links, strict=True)
        return [FusedLayer(self.dtype, after, own, {}, link=link) for after, own, link in each]

    def in_turn(self, x: Array, layers: list[Arrays], **given: Array) -> Arrays:
        mask = picked(_MASK_OPERANDS, given)
        y, measured = run_in_turn(self.fused_layers(layers), x, mask, self.exact)
        batch = [{f"batch_{name}": array for name, array in own.items()} for own in measured]
        return {"y": y, "measured": batch}

    @property
    def composition(self) -> Substitute:
        return self.in_turn

    def expansion(self, site: Site, x: Spec, layers: list[Arrays], **_: Spec) -> Substitute:
        chain = self.fused_layers(layers)
        is_split = site.devices > 1 and any(layer.measures for layer in chain)
        fits = site.kernels == "cpu" and is_narrow(chain, x, training=False) and not is_split
        return None if fits else self.in_turn


@dataclasses.dataclass(frozen=True)
class _WithGradients(Network):
    target = "network_gradient"

    def scratch(self, site: Site, x: Spec, layers: list[Arrays], **_: Spec) -> Spec | None:
        """The loss and the gradients of each part of the batch but the first."""
        if any(layer.measures for layer in self.fused_layers(layers)):
            return None
        size = 1 + sum(math.prod(spec.shape) for spec in jax.tree.leaves(as_gradients(layers)))
        rows = matrix_shape(x)[0]
        # A second thread pays early. Each further part costs a pass over the gradients.
        parts = max(min(2, rows // 12), 2 * (rows // 768))
        parts = min(parts, math.ceil(16 / site.groups))
        return Spec((parts - 1, size), x.dtype) if parts > 1 else None


@dataclasses.dataclass(frozen=True)
class NetworkBackward(_WithGradients):
    """The layers' `gradients` from `dy`, and `dx` if wanted. It runs the forward pass again."""

    wants_dx: bool

    def results(self, x: Spec, layers: list[Arrays], **_: Spec) -> Arrays:
        return {"gradients": as_gradients(layers)} | ({"dx": x} if self.wants_dx else {})

    def in_turn(self, x: Array, layers: list[Arrays], **given: Array) -> Arrays:
        def outputs(x: Array, layers: list[Arrays]) -> Array:
            return Network.in_turn(self, x, layers, **given)["y"]

        dx, gradients = jax.vjp(outputs, x, layers)[1](given["dy"])
        return {"gradients": as_gradients(gradients), "dx": dx}

    composition = None


@dataclasses.dataclass(frozen=True)
class NetworkLoss(_WithGradients, Keeping):
    """The sum of the rows' losses as `value`, and what each layer has `measured`.

    Under differentiation the same pass forms the layers' `gradients`, so no second one is needed.
    """

    loss: RowLosses

    keeps = ("gradients",)

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | self.loss.attributes()

    def results(self, x: Spec, layers: list[Arrays], **_: Spec) -> Arrays:
        gradients = {"gradients": as_gradients(layers)} if self.returns_kept else {}
        return {"value": Spec((), x.dtype), "measured": self.measured(layers)} | gradients

    def in_turn(self, x: Array, layers: list[Arrays], **given: Array) -> Arrays:
        def value_at(layers: list[Arrays]) -> tuple[Array, Any]:
            results = Network.in_turn(self, x, layers, **given)
            losses = self.loss(outputs=results["y"], **picked(_LOSS_OPERANDS, given))["losses"]
            return losses.sum(), results["measured"]

        if not self.returns_kept:
            return dict(zip(("value", "measured"), value_at(layers), strict=True))
        (value, measured), gradients = jax.value_and_grad(value_at, has_aux=True)(layers)
        return {"value": value, "measured": measured, "gradients": as_gradients(gradients)}

    @property
    def composition(self) -> Substitute:
        return self.in_turn if self.returns_kept else None

    def expansion(self, site: Site, x: Spec, layers: list[Arrays], **_: Spec) -> Substitute:
        return super().expansion(site, x, layers) if self.returns_kept else self.in_turn

    def backward(self, saved: Arrays, cotangents: Arrays, wanted: Collection[str]) -> Arrays | None:
        if set(wanted) != {"layers"} or set(cotangents) != {"value"}:
            return None
        scaled = jax.tree.map(
            functools.partial(jax.lax.mul, cotangents["value"]), saved["gradients"]
        )
        return {"layers": by_operand(scaled)}


def as_gradients(layers: list[Arrays]) -> list[Arrays]:
    return [{f"d{name}": a for name, a in picked(_TRAINED, own).items()} for own in layers]


def by_operand(gradients: list[Arrays]) -> list[Arrays]:
    """The inverse of `as_gradients`."""
    return [{name[1:]: gradient for name, gradient in own.items()} for own in gradients]
