"""A whole narrow network as one op: a tile of rows goes through every layer while it is in cache.

Layer i has the operands `w{i}` and those of its `Normalize`: `shift{i}`, `scale{i}` and so on.
The kernel exists on the CPU. Elsewhere these ops expand to one call for each layer.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax import Array

from .._arguments import arithmetic_type
from .._ffi import Arrays, Op, Shaped, Site, Spec, like, numbered, use_backend
from . import _mask
from ._batch_norm import batch_moments
from ._loss import Loss
from ._normalize import Normalize
from ._parts import matrix_shape
from ._product import Product, wants_exact_products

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

_TRAINED = ("w", "shift", "scale", "bias")
_LOSS_OPERANDS = ("labels", "targets", "weights")


def fits_network(x: Shaped, weights: Sequence[Shaped], training: bool) -> bool:
    dtype = weights[0].dtype
    size = sum(math.prod(w.shape) for w in weights) * dtype.itemsize
    is_small_step = training and matrix_shape(x)[0] < _SMALL_BATCH
    return (
        dtype == arithmetic_type(dtype)
        and 1 < len(weights) <= MAX_LAYERS
        and max(max(w.shape) for w in weights) <= MAX_WIDTH
        and size <= _MAX_WEIGHT_BYTES // (2 if is_small_step else 1)
    )


def fits_one_tile(x: Shaped, weights: Sequence[Shaped]) -> bool:
    rows, _ = matrix_shape(x)
    work = rows * sum(math.prod(w.shape) for w in weights)
    return 1 < rows < _SMALL_BATCH and work <= _MAX_MEASURED_WORK


def apply_measuring_layer(
    after: Normalize, x: Array, operands: Arrays, mask: Arrays, **options: Any
) -> tuple[Array, Array, Array]:
    """A layer with BatchNorm by the batch's own moments: y, the mean and the variance."""
    vectors = dict(operands)
    w = vectors.pop("w")
    z = Product(**options)(a=x, b=w, bias=vectors.pop("shift", None))["y"]
    z, mean, var = batch_moments(z, _mask.batch_axes(x, w))
    return (
        after(x=z, mean=mean, var=var, **vectors, **(mask if after.dropout else {}))["y"],
        mean,
        var,
    )


def apply_layer(
    after: Normalize, x: Array, operands: Arrays, mask: Arrays | None = None, **options: Any
) -> Array:
    """One product and what follows it. A bias and an activation alone fit its epilogue."""
    vectors = dict(operands)
    w = vectors.pop("w")
    if after.norm == "none" and not after.dropout:
        op = Product(after.activation, after.negative_slope, **options)
        return op(a=x, b=w, bias=vectors.get("shift"))["y"]
    z = Product(**options)(a=x, b=w)["y"]
    return after(x=z, **vectors, **(mask if mask and after.dropout else {}))["y"]


@dataclasses.dataclass(frozen=True)
class Network(Op):
    """The forward pass."""

    layers: tuple[Normalize, ...]
    exact: bool = dataclasses.field(default_factory=wants_exact_products)

    target = "network"
    rows = ("x", "y", *_LOSS_OPERANDS)

    @property
    def numbers_rows(self) -> bool:
        return any(layer.numbers_rows for layer in self.layers)

    def attributes(self) -> dict[str, Any]:
        return numbered([layer.attributes() for layer in self.layers])

    def results(self, x: Spec, **operands: Spec) -> dict[str, Spec]:
        width = operands[f"w{len(self.layers) - 1}"].shape[1]
        return {"y": Spec((*x.shape[:-1], width), x.dtype)}

    def measuring(self, operands: Collection[str]) -> list[int]:
        """The layers with BatchNorm that are given no moments."""
        columns = (i for i, layer in enumerate(self.layers) if layer.norm == "columns")
        return [i for i in columns if f"mean{i}" not in operands]

    @staticmethod
    def operands_of(i: int, operands: Arrays) -> Arrays:
        names = (*_TRAINED, "mean", "var")
        return {name: operands[f"{name}{i}"] for name in names if f"{name}{i}" in operands}

    def by_layers(self, x: Array, **operands: Array) -> Arrays:
        mask: Arrays = {name: operands[name] for name in ("seed", "first_row") if name in operands}
        moments: Arrays = {}
        for i, after in enumerate(self.layers):
            own = self.operands_of(i, operands)
            if i in self.measuring(operands):
                x, mean, var = apply_measuring_layer(after, x, own, mask, exact=self.exact)
                moments |= {f"batch_mean{i}": mean, f"batch_var{i}": var}
            else:
                x = apply_layer(after, x, own, mask, exact=self.exact)
        return {"y": x} | moments

    @property
    def composition(self) -> Callable[..., Arrays]:
        return self.by_layers

    def reference(self, **operands: Array) -> Arrays:
        with use_backend("reference"):
            return self.composition(**operands)

    def expansion(self, site: Site, **operands: Spec) -> Callable[..., Arrays] | None:
        devices_meet = site.devices > 1 and self.measuring(operands)
        return None if site.kernels == "cpu" and not devices_meet else self.composition

    def for_pieces(self, operands: Arrays, first_rows: Array) -> tuple[Op, Arrays]:
        return self, _mask.numbered_from(operands, first_rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NetworkGradient(Network):
    """The sum of the rows' losses as `value`, and its gradients as `dw0`, `dshift0` and so on.

    A `measuring` layer i adds the results `batch_mean{i}` and `batch_var{i}`.
    """

    loss: Loss

    target = "network_gradient"

    def attributes(self) -> dict[str, Any]:
        return super().attributes() | self.loss.attributes()

    @staticmethod
    def _trained(operands: dict[str, Any]) -> dict[str, Any]:
        return {name: a for name, a in operands.items() if name.rstrip("0123456789") in _TRAINED}

    def results(self, x: Spec, **operands: Spec) -> dict[str, Spec]:
        gradients = {f"d{name}": like(spec) for name, spec in self._trained(operands).items()}
        moments = {
            f"batch_{name}{i}": Spec(operands[f"w{i}"].shape[1:], x.dtype)
            for i in self.measuring(operands)
            for name in ("mean", "var")
        }
        return {"value": Spec((), x.dtype)} | gradients | moments

    def _by_differentiation(self, **operands: Array) -> Arrays:
        def value_at(trained: Arrays) -> tuple[Array, Arrays]:
            given = {name: operands[name] for name in _LOSS_OPERANDS if name in operands}
            results = self.by_layers(**operands | trained)
            return self.loss(outputs=results.pop("y"), **given)["losses"].sum(), results

        (value, moments), gradients = jax.value_and_grad(value_at, has_aux=True)(
            self._trained(operands)
        )
        return {"value": value} | {f"d{name}": array for name, array in gradients.items()} | moments

    @property
    def composition(self) -> Callable[..., Arrays]:
        return self._by_differentiation

    def scratch(self, site: Site, x: Spec, **operands: Spec) -> Spec | None:
        """The loss and the gradients of each part of the batch but the first."""
        if self.measuring(operands):
            return None
        size = sum(math.prod(spec.shape) for spec in self.results(x, **operands).values())
        rows, _ = matrix_shape(x)
        # A second thread pays early. Each further part costs a pass over the gradients.
        parts = max(min(2, rows // 12), 2 * (rows // 768))
        parts = min(parts, math.ceil(16 / site.groups))
        return Spec((parts - 1, size), x.dtype) if parts > 1 else None
