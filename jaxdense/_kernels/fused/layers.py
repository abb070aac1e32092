"""The two passes through a chain. `LayerSpec` in ``ffi/fused/spec.h`` has the terms."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..._primitive import Arrays
from ..layers import FusedLayer
from ..loss import Loss
from ..normalize import Normalize
from . import plans
from .call import Caller, Result, enumerator, type_code
from .plans import LayerPlan
from .tiles import Coupling, LayerKernel, Problem, pitch_of


class NoPlanError(Exception):
    """No kernel here can hold a norm's row or column, so the caller takes the general path."""


def coupling_of(layer: FusedLayer) -> Coupling:
    return (
        "columns" if layer.measures else "rows" if layer.after.norm in ("rms", "layer") else "none"
    )


def problems_of(call: Caller, layers: Sequence[FusedLayer], rows: int) -> list[Problem]:
    """The forward pass's."""
    return [
        Problem(rows, columns, depth, layer.dtype.itemsize, coupling_of(layer), call.groups)
        for layer in layers
        for depth, columns in [layer.w.shape]
    ]


class LayerGradients(NamedTuple):
    """What a layer leaves for the update."""

    # The "parts" of its weights' gradient, or the two factors: its input "a", and "dz".
    of_w: Arrays
    parts: Arrays  # for each of its vectors, rows that add up to its gradient or its statistic


class Passes(NamedTuple):
    """What the two passes leave for the update."""

    x: Array  # [rows, inputs]
    layers: list[LayerGradients]
    bounds: list[Arrays]  # the largest magnitudes in pairs of factors
    losses: Any  # they add up to the loss
    counters: Any  # the step, the skipped steps and the loss scale, as they were
    # If their launch is to take the step too, it waits here for an `UpdateSpec`, and each of the
    # above is only a `Result`.
    launch: Callable[[Mapping[str, Any]], dict[Any, Array]] | None = None


def _floats(*shape: int) -> Result:
    return Result(shape)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))


@dataclasses.dataclass(frozen=True)
class Sums:
    """The sums that a layer's kernel starts from: ``a @ w``, or ``a @ w.T``, or `a` itself."""

    call: Caller
    plan: LayerPlan
    a: Array
    w: Array | None
    transposes: bool = False
    is_raw: bool = False  # `a` is the network's input

    @classmethod
    def of(
        cls,
        call: Caller,
        a: Array,
        w: Array | None,
        columns: int,
        coupling: Coupling,
        transposes: bool = False,
        is_raw: bool = False,
    ) -> "Sums":
        depth = 0 if w is None else w.shape[transposes]
        problem = Problem(
            len(a), columns, depth, a.dtype.itemsize, coupling, call.groups, transposes
        )
        plan = plans.plan_layer(call.device.gpu, problem)
        if plan is None:
            raise NoPlanError
        return cls(call, plan, a, w, transposes, is_raw)

    @property
    def padded(self) -> Result:
        return Result((len(self.a), pitch_of(self.plan.last.problem.columns)), self.a.dtype)

    @property
    def of_blocks(self) -> Result:
        return _floats(self.plan.last.blocks)

    def gradient_specs(self, vectors: Sequence[str]) -> dict[str, Result]:
        shape = self.plan.last.down, self.plan.last.problem.columns
        return {"dz": self.padded, "largest": self.of_blocks} | {
            f"d{v}": _floats(*shape) for v in vectors
        }

    def _launch(
        self,
        name: str,
        kernel: LayerKernel,
        options: Mapping[str, Any],
        operands: Arrays,
        results: dict[str, Result],
    ) -> Arrays:
        spec = kernel.spec({**options, **operands, **results}) | {"type": type_code(self.a.dtype)}
        made = self.call(name, spec, kernel.launch)
        return {slot: made[result] for slot, result in results.items()}

    def _by_xla(self, measures_a: bool) -> Arrays:
        if self.w is None:
            return {"sums": self.a}
        factor = _padded(self.w.astype(self.a.dtype), *map(pitch_of, self.w.shape))
        # Given float32 sums and a cast, XLA would fuse the two in a kernel slower than cuBLAS.
        axes = ((1,), (int(self.transposes),)), ((), ())
        sums = jax.lax.dot_general(self.a, factor, axes, precision="default")
        return {"sums": sums} | (
            {"largest_a": jnp.abs(self.a).max().astype(jnp.float32)} if measures_a else {}
        )

    def finish(
        self,
        name: str,
        options: Mapping[str, Any],
        operands: Arrays,
        results: dict[str, Result],
        measures_a: bool = False,
    ) -> Arrays:
        """The results of the kernel `name`, any stored "sums", and if asked "largest_a"."""
        product, finish = self.plan
        if product is None or self.w is None:
            formed, parts = self._by_xla(measures_a), 1
        else:
            assert product.tiling is not None
            factors, parts = product.factors(self.a, self.w), product.tiling.splits
            how = {"transposes_w": self.transposes, "a_is_raw": self.is_raw}
            measured = {"largest_a": _floats(product.blocks)} if measures_a else {}
            if finish is None:
                return self._launch(
                    name, product, {**options, **how}, factors | operands, results | measured
                )
            stored = {"sums": _floats(parts, *self.padded.shape)} | measured
            formed = self._launch("partial_sums", product, how, factors, stored)
        given = {"sums": formed["sums"]} | operands
        return formed | self._launch(
            name, self.plan.last, {**options, "sum_parts": parts}, given, results
        )


def as_first_factor(x: Array, dtype: Any) -> Array:
    """The network's input as the first product takes it."""
    rows = x.reshape(-1, x.shape[-1]).astype(dtype)
    return _padded(rows, len(rows), pitch_of(x.shape[-1]))


def options_of(after: Normalize) -> dict[str, Any]:
    numbers = {
        name: getattr(after, name) for name in ("eps", "negative_slope", "dropout", "stream")
    }
    return numbers | {
        "norm": enumerator("Norm", after.norm),
        "activation": enumerator("Activation", after.activation),
    }


def options_of_loss(loss: Loss) -> dict[str, Any]:
    return {"loss": enumerator("LossKind", loss.kind), "loss_factor": loss.factor}


def _result_tells_slope(layer: FusedLayer) -> bool:
    """Whether the backward pass can read y in place of the sums, which then need not be stored."""
    return layer.after.norm == "none" and layer.after.activation in ("identity", "relu")


def _forward(
    call: Caller, layer: FusedLayer, a: Array, mask: Arrays, is_first: bool, is_last: bool
) -> Arrays:
    columns = layer.w.shape[1]
    sums = Sums.of(call, a, layer.w, columns, coupling_of(layer), is_raw=is_first)
    results = {"y": sums.padded, "largest": sums.of_blocks}
    if sums.plan.product and not _result_tells_slope(layer):
        results["z"] = sums.padded
    if coupling_of(layer) == "rows":
        results["statistics"] = _floats(len(a), 2)
    if layer.measures:
        results |= {name: _floats(columns) for name in ("mean", "var")}
    options = options_of(layer.after) | {"y_pitch": pitch_of(columns), "y_is_factor": not is_last}
    operands = layer.vectors | (mask if layer.after.dropout else {})
    saved = sums.finish("forward", options, operands, results, measures_a=is_first)
    return saved if sums.plan.product else saved | {"z": saved["sums"]}


def _backward(
    call: Caller, layer: FusedLayer, saved: Arrays, mask: Arrays, dz: Array, w: Array | None
) -> Arrays:
    """From the next layer's `dz` and `w`, or from the gradient of y itself."""
    sums = Sums.of(call, dz, w, layer.w.shape[1], coupling_of(layer), transposes=True)
    operands = (mask if layer.after.dropout else {}) | layer.vectors
    if _result_tells_slope(layer):
        operands.pop("bias", None)
    operands["z"] = saved["y" if _result_tells_slope(layer) else "z"]
    operands |= {name: saved[name] for name in ("statistics", "mean", "var") if name in saved}
    results = sums.gradient_specs(layer.trained_vectors)
    return sums.finish("backward", options_of(layer.after), operands, results)


def _loss(
    call: Caller,
    loss: Loss,
    a: Array,
    layer: FusedLayer | None,
    columns: int,
    operands: Arrays,
    is_first: bool,
) -> Arrays:
    """Of the `layer`'s result for `a`, or of `a` itself."""
    coupling: Coupling = "rows" if loss.kind == "cross_entropy" else "none"
    sums = Sums.of(call, a, layer.w if layer else None, columns, coupling, is_raw=is_first)
    vectors = layer.vectors if layer else {}
    results = sums.gradient_specs(list(vectors))
    results |= {"losses": sums.of_blocks, "counters": Result((3,), jnp.int32)}
    return sums.finish(
        "loss", options_of_loss(loss), operands | vectors, results, measures_a=is_first
    )


def differentiate(
    call: Caller, layers: Sequence[FusedLayer], x: Array, mask: Arrays, loss: Loss, of_loss: Arrays
) -> Passes:
    """Both passes. `of_loss` has the loss call's operands."""
    last = layers[-1]
    # Only a bare product fits in front of the loss. Any other last layer gets calls of its own.
    is_bare = (
        last.after.norm == "none" and last.after.activation == "identity" and not last.after.dropout
    )
    inputs, saved = [as_first_factor(x, last.dtype)], []
    for position, layer in enumerate(layers[:-1] if is_bare else layers):
        is_last = position == len(layers) - 1
        saved.append(_forward(call, layer, inputs[-1], mask, position == 0, is_last))
        inputs.append(saved[-1]["y"])
    head = _loss(
        call, loss, inputs[-1], last if is_bare else None, last.w.shape[1], of_loss, not saved
    )

    chain = [head]
    for position in reversed(range(len(saved))):
        w = layers[position + 1].w if position + 1 < len(layers) else None
        chain.insert(0, _backward(call, layers[position], saved[position], mask, chain[0]["dz"], w))

    gradients = []
    for position, (layer, found) in enumerate(zip(layers, chain, strict=False)):
        parts = {name: found[f"d{name}"] for name in layer.vectors if f"d{name}" in found}
        if layer.measures:
            parts |= {name: saved[position][name] for name in ("mean", "var")}
        gradients.append(LayerGradients({"a": inputs[position], "dz": found["dz"]}, parts))
    of_inputs = [(saved or chain)[0]["largest_a"], *(each["largest"] for each in saved)]
    bounds = [
        {"of_a": of_input, "of_dz": found["largest"]}
        for of_input, found in zip(of_inputs, chain, strict=True)
    ]
    return Passes(inputs[0], gradients, bounds, head["losses"], head["counters"])
