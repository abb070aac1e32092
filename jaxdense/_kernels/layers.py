"""Fuses stages into layers as the kernels know them, and runs those one after the other."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._base.arguments import arithmetic_type
from .._primitive import Arrays
from . import masks, stages
from .batch_norm import batch_statistics
from .combine import Combine
from .gate import Gate
from .normalize import AddNormalize, Normalize
from .product import Product, as_factor
from .stages import Stage

# The order in which a kernel applies the stages.
_ORDER = (
    stages.Cast,
    stages.Product,
    stages.Add,
    stages.Keep,
    stages.Norm,
    stages.Activation,
    stages.Dropout,
    stages.Gate,
)


class Link(NamedTuple):
    """How a layer is tied to others than its neighbours."""

    adds: bool = False  # the innermost open residual, to its product and bias
    keeps: bool = False  # that sum, which opens a residual
    is_side: bool = False  # of the next gate, which has the same input
    gates: bool = False  # its result is multiplied by that of its side
    features: int = 0  # of its result, if no product tells them

    @property
    def is_on_stream(self) -> bool:
        return self.adds or self.keeps

    @property
    def options(self) -> dict[str, bool]:
        """As the kernels have them."""
        return {"adds": self.adds, "keeps": self.keeps, "gates": self.gates}


class FusedLayer(NamedTuple):
    """At most one stage of each kind: a product, and the pass `after` it. Or a `function`."""

    dtype: Any
    after: Normalize
    operands: Arrays  # "w", if it has a product, and those of `after`
    running: Arrays  # BatchNorm's "mean" and "var", if it measures
    momentum: float = 0.0
    link: Link = Link()
    function: Callable[..., Array] | None = None  # of x and the operands

    @property
    def measures(self) -> bool:
        """Whether it is BatchNorm by the batch's own statistics."""
        return self.after.norm == "columns" and "mean" not in self.operands

    @property
    def w(self) -> Array:
        return self.operands["w"]

    @property
    def shape(self) -> tuple[int, ...]:
        """The depth of its product, which is 0 if it has none, and its columns."""
        return self.w.shape if "w" in self.operands else (0, self.link.features)

    @property
    def is_bare(self) -> bool:
        """Whether nothing follows its sums."""
        return self.after.norm == "none" and not self.after.activates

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


def _extended(layer: FusedLayer, stage: Stage, stream: int) -> FusedLayer:
    arrays: Arrays = {}
    options: dict[str, Any] = {}
    link: dict[str, Any] = {}
    match stage:
        case stages.Cast(dtype):
            layer = layer._replace(dtype=dtype)
        case stages.Product(w, bias, is_side):
            arrays, link = {"w": w, "bias": bias}, {"is_side": is_side}
        case stages.Add() | stages.Keep() | stages.Gate():
            link = {f"{type(stage).__name__.lower()}s": True}
        case stages.Function(function, dtype, features, table):
            layer = layer._replace(dtype=dtype, function=function)
            arrays, link = {"table": table}, {"features": features or 0}
        case stages.Norm(kind, eps, norm_w, norm_b, mean, var, momentum):
            options = {"norm": "columns" if kind == "batch" else kind, "eps": eps}
            arrays, statistics = {"norm_w": norm_w, "norm_b": norm_b}, {"mean": mean, "var": var}
            if momentum is None:
                arrays |= statistics
            else:
                layer = layer._replace(running=statistics, momentum=momentum)
        case stages.Activation(kind, coefficient):
            options = {"activation": kind, "coefficient": coefficient}
        case stages.Dropout(rate):
            options = {"dropout": rate, "stream": stream}
    return layer._replace(
        after=dataclasses.replace(layer.after, **options),
        operands=layer.operands | {name: a for name, a in arrays.items() if a is not None},
        link=layer.link._replace(**link),
    )


def _does_nothing(stage: Stage, dtype: Any) -> bool:
    match stage:
        case stages.Cast():
            return dtype is not None and stage.dtype == dtype
        case stages.Activation("identity") | stages.Dropout(0):
            return True
    return False


def fuse(all_stages: Iterable[Stage]) -> list[FusedLayer]:
    """A stage joins the layer before it, if it comes later in a kernel than all that are there.

    Dropouts are numbered, those of rate 0 too, so that each has a mask of its own.
    """
    layers: list[FusedLayer] = []
    reached, dtype, stream = len(_ORDER), None, -1
    for stage in all_stages:
        stream += isinstance(stage, stages.Dropout)
        if _does_nothing(stage, dtype):
            continue
        place = len(_ORDER) if isinstance(stage, stages.Function) else _ORDER.index(type(stage))
        if not reached < place < len(_ORDER):
            layers.append(FusedLayer(dtype, Normalize(), {}, {}))
        layers[-1] = _extended(layers[-1], stage, stream)
        reached, dtype = place, layers[-1].dtype
    return layers


def with_arrays(
    layers: Sequence[FusedLayer], leaves: Sequence[Array], features: int
) -> list[FusedLayer]:
    """For layers that hold the positions of their arrays, and whose x has so many features."""
    filled = []
    for layer in layers:
        layer = layer.with_arrays(leaves)
        features = layer.shape[-1] or features
        filled.append(layer._replace(link=layer.link._replace(features=features)))
    return filled


def lacks_rows(layers: Sequence[FusedLayer], x: Array) -> bool:
    """Whether BatchNorm would measure a single row, which `run_in_turn` refuses."""
    return x.size == x.shape[-1] and any(layer.measures for layer in layers)


def _run(
    layer: FusedLayer, x: Array, mask: Arrays, exact: bool, waiting: list[Array]
) -> tuple[Array, Arrays]:
    after, link, vectors, measured = layer.after, layer.link, layer.vectors, {}
    if (w := layer.operands.get("w")) is not None:
        if after.norm == "none" and not after.dropout and not link.is_on_stream:
            op = Product(after.activation, after.coefficient, exact)  # its epilogue does the rest
            return op(a=x, b=w, bias=vectors.get("bias"))["y"], {}
        bias = vectors.pop("bias", None) if layer.measures or link.is_on_stream else None
        x = Product(exact=exact)(a=x, b=w, bias=bias)["y"]
    given = vectors | (mask if after.dropout else {})
    if link.adds and after.is_row_norm:
        results = AddNormalize(**vars(after))(x=x, residual=waiting.pop(), **given)
        waiting += [results["pre_norm"]] * link.keeps
        return results["y"], {}
    x = Combine(x.dtype)(a=x, b=waiting.pop())["y"] if link.adds else x
    waiting += [x] * link.keeps
    if layer.measures:
        axes = masks.batch_axes(x, *layer.operands.values())
        x, measured["mean"], measured["var"] = batch_statistics(x, axes)
    return x if layer.is_bare else after(x=x, **given, **measured)["y"], measured


def run_in_turn(
    layers: Sequence[FusedLayer], x: Array, mask: Arrays, exact: bool
) -> tuple[Array, list[Arrays]]:
    """The outputs, and each layer's "mean" and "var" of the batch if it measures."""
    measured: list[Arrays] = []
    waiting: list[Array] = []  # open residuals, and a gate's side
    for layer in layers:
        statistics: Arrays = {}
        after, gate = layer.after, Gate()
        if layer.link.gates and not after.dropout:  # the gate's pass can activate too
            gate = Gate(after.activation, after.coefficient)
            layer = layer._replace(after=dataclasses.replace(after, activation="identity"))
        if layer.function:
            y = layer.function(x, **layer.operands)
        else:
            x = x.astype(layer.dtype)
            y, statistics = _run(layer, x, mask, exact, waiting)
        measured.append(statistics)
        if layer.link.is_side:
            waiting.append(y)
        else:
            x = gate(x=y, side=waiting.pop())["y"] if layer.link.gates else y
    return x, measured
