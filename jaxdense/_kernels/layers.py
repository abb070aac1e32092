"""Fuses stages into layers as the kernels know them, and runs those one after the other."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays
from . import masks, stages
from .batch_norm import batch_statistics
from .normalize import Normalize
from .product import Product, as_factor
from .stages import Stage

# The order in which a kernel applies the stages.
_ORDER = (stages.Cast, stages.Product, stages.Norm, stages.Activation, stages.Dropout)


class FusedLayer(NamedTuple):
    """At most one stage of each kind: a product, and the pass `after` it."""

    dtype: Any
    after: Normalize
    operands: Arrays  # "w", if it has a product, and those of `after`
    running: Arrays  # BatchNorm's "mean" and "var", if it measures
    momentum: float = 0.0

    @property
    def measures(self) -> bool:
        """Whether it is BatchNorm by the batch's own statistics."""
        return self.after.norm == "columns" and "mean" not in self.operands

    @property
    def w(self) -> Array:
        return self.operands["w"]

    @property
    def vectors(self) -> Arrays:
        return {name: array for name, array in self.operands.items() if name != "w"}

    @property
    def trained_vectors(self) -> list[str]:
        return [name for name in ("bias", "norm_w", "norm_b") if name in self.operands]

    def with_arrays(self, leaves: Sequence[Array]) -> "FusedLayer":
        """For a layer that holds the positions of its arrays among `leaves`."""

        def operand(name: str, leaf: Array) -> Array:
            if name == "w":
                return as_factor(leaf, self.dtype)
            leaf = jax.lax.stop_gradient(leaf) if name in ("mean", "var") else leaf
            return leaf.astype(arithmetic_type(self.dtype))

        return self._replace(
            operands={name: operand(name, leaves[p]) for name, p in self.operands.items()},
            running={name: leaves[p] for name, p in self.running.items()},
        )


def _extended(layer: FusedLayer, stage: Stage, position: int) -> FusedLayer:
    arrays: Arrays = {}
    options: dict[str, Any] = {}
    match stage:
        case stages.Cast(dtype):
            layer = layer._replace(dtype=dtype)
        case stages.Product():
            arrays = stage._asdict()
        case stages.Norm(kind, eps, norm_w, norm_b, mean, var, momentum):
            options = {"norm": "columns" if kind == "batch" else kind, "eps": eps}
            arrays, statistics = {"norm_w": norm_w, "norm_b": norm_b}, {"mean": mean, "var": var}
            if momentum is None:
                arrays |= statistics
            else:
                layer = layer._replace(running=statistics, momentum=momentum)
        case stages.Activation(kind, negative_slope):
            options = {"activation": kind, "negative_slope": negative_slope}
        case stages.Dropout(rate) if rate:
            options = {"dropout": rate, "stream": position}  # so each has a mask of its own
    return layer._replace(
        after=dataclasses.replace(layer.after, **options),
        operands=layer.operands | {name: a for name, a in arrays.items() if a is not None},
    )


def fuse(all_stages: Iterable[Stage]) -> list[FusedLayer]:
    """A stage joins the layer before it, if it comes later in a kernel than all that are there."""
    layers: list[FusedLayer] = []
    reached, dtype = len(_ORDER), None
    for stage in all_stages:
        if isinstance(stage, stages.Cast) and layers and stage.dtype == dtype:
            continue
        if _ORDER.index(type(stage)) <= reached:
            layers.append(FusedLayer(dtype, Normalize(), {}, {}))
        layers[-1] = _extended(layers[-1], stage, len(layers) - 1)
        reached, dtype = _ORDER.index(type(stage)), layers[-1].dtype
    return layers


def lacks_rows(layers: Sequence[FusedLayer], x: Array) -> bool:
    """Whether BatchNorm would measure a single row, which `run_in_turn` refuses."""
    return x.size == x.shape[-1] and any(layer.measures for layer in layers)


def _run(layer: FusedLayer, x: Array, mask: Arrays, exact: bool) -> tuple[Array, Arrays]:
    after, w, vectors, measured = layer.after, layer.operands.get("w"), layer.vectors, {}
    if w is not None and after.norm == "none" and not after.dropout:
        op = Product(after.activation, after.negative_slope, exact)  # its epilogue does the rest
        return op(a=x, b=w, bias=vectors.get("bias"))["y"], {}
    if w is not None:
        bias = vectors.pop("bias", None) if layer.measures else None
        x = Product(exact=exact)(a=x, b=w, bias=bias)["y"]
    if layer.measures:
        axes = masks.batch_axes(x, *layer.operands.values())
        x, measured["mean"], measured["var"] = batch_statistics(x, axes)
    return after(x=x, **vectors, **measured, **(mask if after.dropout else {}))["y"], measured


def run_in_turn(
    layers: Sequence[FusedLayer], x: Array, mask: Arrays, exact: bool
) -> tuple[Array, list[Arrays]]:
    """The outputs, and each layer's "mean" and "var" of the batch if it measures."""
    measured = []
    for layer in layers:
        x, statistics = _run(layer, x.astype(layer.dtype), mask, exact)
        measured.append(statistics)
    return x, measured
