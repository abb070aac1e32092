"""One layer's kernels. `LayerSpec` in ``ffi/fused/spec.h`` has the terms."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..._primitive import Arrays, Spec
from ..layers import FusedLayer
from ..loss import RowLosses
from . import plans
from .call import Caller, Result, type_code
from .plans import LayerPlan
from .tiles import Coupling, LayerKernel, Problem, pitch_of


class NoPlanError(Exception):
    """No kernel here can hold a norm's row or column, so the caller takes the general path."""


def coupling_of(layer: FusedLayer) -> Coupling:
    return "columns" if layer.measures else "rows" if layer.after.is_row_norm else "none"


def problems_of(call: Caller, layers: Sequence[FusedLayer], rows: int) -> list[Problem]:
    """The forward pass's."""
    return [
        Problem(
            *(rows, columns, depth, layer.dtype.itemsize, coupling_of(layer), call.groups),
            is_on_stream=layer.link.is_on_stream,
            w_itemsize=layer.w.dtype.itemsize if depth else 4,
        )
        for layer in layers
        for depth, columns in [layer.shape]
    ]


def source_of(layers: Sequence[FusedLayer], position: int) -> int:
    """The layer whose result is this one's input, or -1 for x."""
    return position - 1 - layers[position].link.gates


def _floats(*shape: int) -> Result:
    return Result(shape)


def _padded(matrix: Array, rows: int, columns: int) -> Array:
    return jnp.pad(matrix, ((0, rows - matrix.shape[0]), (0, columns - matrix.shape[1])))


@dataclasses.dataclass(frozen=True)
class Sums:
    """The sums that a layer's kernel starts from: ``a @ w``, or ``a @ w.T``, or `a` itself."""

    call: Caller
    plan: LayerPlan
    factors: Arrays  # "a", and any of "w", "twin_a" and "twin_w"
    transposes: bool = False
    is_raw: bool = False  # `a` is the network's input

    @classmethod
    def of(
        cls,
        call: Caller,
        factors: Arrays,
        columns: int,
        coupling: Coupling,
        transposes: bool = False,
        is_raw: bool = False,
        is_on_stream: bool = False,
    ) -> "Sums":
        a, depth = factors["a"], factors["w"].shape[transposes] if "w" in factors else 0
        sizes = len(a), columns, depth, a.dtype.itemsize
        problem = Problem(
            *sizes, coupling, call.groups, transposes, "twin_w" in factors, is_on_stream
        )
        problem = problem._replace(w_itemsize=factors["w"].dtype.itemsize) if depth else problem
        plan = plans.plan_layer(call.device.gpu, problem)
        if plan is None:
            raise NoPlanError
        return cls(call, plan, factors, transposes, is_raw)

    @property
    def a(self) -> Array:
        return self.factors["a"]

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

    def _dot(self, a: Array, w: Array) -> Array:
        factor = _padded(w.astype(a.dtype), *map(pitch_of, w.shape))
        # Given float32 sums and a cast, XLA would fuse the two in a kernel slower than cuBLAS.
        axes = ((1,), (int(self.transposes),)), ((), ())
        return jax.lax.dot_general(a, factor, axes, precision="default")

    def _by_xla(self, measures_a: bool) -> Arrays:
        if "w" not in self.factors:
            return {"sums": self.a}
        sums = self._dot(self.a, self.factors["w"])
        if "twin_w" in self.factors:
            sums += self._dot(self.factors["twin_a"], self.factors["twin_w"])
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
        if product is None:
            formed, parts = self._by_xla(measures_a), 1
        else:
            assert product.tiling is not None
            factors, parts = product.factors(self.factors), product.tiling.splits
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


def factors_of(a: Array, layer: FusedLayer | None) -> Arrays:
    return {"a": a, "w": layer.w} if layer and "w" in layer.operands else {"a": a}


def _result_tells_slope(layer: FusedLayer) -> bool:
    """Whether the backward pass can read y in place of the sums, which then need not be stored."""
    is_plain = layer.after.norm == "none" and not layer.link.gates
    return is_plain and layer.after.activation in ("identity", "relu")


def _options(layer: FusedLayer) -> dict[str, Any]:
    return layer.after.options | layer.link.options


def forward_of(
    call: Caller,
    layer: FusedLayer,
    a: Array,
    given: Arrays,
    side: FusedLayer | None,
    *,
    is_raw: bool,
    y_is_factor: bool,
    y_pitch: int,
    saves: bool,
) -> Arrays:
    """A gate forms the `side`, or is `given` its result, as it is any mask and any "skip"."""
    columns, factors, operands = layer.shape[1], factors_of(a, layer), layer.vectors | given
    if side:
        factors["twin_w"], operands["side_bias"] = side.w, side.operands.get("bias")
    sums = Sums.of(
        call, factors, columns, coupling_of(layer), False, is_raw, layer.link.is_on_stream
    )
    results = {"y": Result((len(a), y_pitch), a.dtype)}
    needs_z = layer.link.keeps or (saves and not _result_tells_slope(layer))
    if needs_z and (sums.plan.product or layer.link.is_on_stream):
        results["z"] = sums.padded
    if saves:
        results |= {"largest": sums.of_blocks} | ({"side": sums.padded} if side else {})
        results |= {"statistics": _floats(len(a), 2)} if coupling_of(layer) == "rows" else {}
        results |= {name: _floats(columns) for name in ("mean", "var") * layer.measures}
    options = _options(layer) | {"y_pitch": y_pitch, "y_is_factor": y_is_factor}
    saved = sums.finish("forward", options, operands, results, measures_a=is_raw and saves)
    return saved if sums.plan.product else {"z": saved["sums"]} | saved


def backward_of(
    call: Caller,
    layer: FusedLayer,
    saved: Arrays,
    factors: Arrays,
    given: Arrays,
    side: FusedLayer | None,
) -> Arrays:
    """From the `factors` of y's gradient. It is `given` any mask, "direct" and "side".

    A gate also finds its side's gradients.
    """
    sums = Sums.of(
        call,
        factors,
        layer.shape[1],
        coupling_of(layer),
        True,
        is_on_stream=layer.link.is_on_stream,
    )
    operands = given | layer.vectors
    if _result_tells_slope(layer) or layer.link.is_on_stream:
        operands.pop("bias", None)
    operands["z"] = saved["y" if _result_tells_slope(layer) else "z"]
    operands |= {name: saved[name] for name in ("statistics", "mean", "var") if name in saved}
    of_side = [f"side_{name}" for name in side.trained_vectors] if side else []
    results = sums.gradient_specs(layer.trained_vectors + of_side)
    results |= {"dside": sums.padded} if side else {}
    return sums.finish("backward", _options(layer), operands, results)


def loss_of(
    call: Caller,
    loss: RowLosses,
    a: Array,
    layer: FusedLayer | None,
    columns: int,
    operands: Arrays,
    is_first: bool,
) -> Arrays:
    """Of the `layer`'s result for `a`, or of `a` itself."""
    coupling: Coupling = "rows" if loss.kind == "cross_entropy" else "none"
    sums = Sums.of(call, factors_of(a, layer), columns, coupling, is_raw=is_first)
    vectors = layer.vectors if layer else {}
    results = sums.gradient_specs(list(vectors))
    results |= {"losses": sums.of_blocks, "counters": Result((3,), jnp.int32)}
    return sums.finish("loss", loss.options, operands | vectors, results, measures_a=is_first)


def saved_specs(layer: FusedLayer, rows: int) -> dict[str, Spec]:
    """What `backward_of` needs from `forward_of`, whatever the plan is."""
    columns = layer.shape[1]
    names = ["y"] + ["z"] * (not _result_tells_slope(layer))
    specs = dict.fromkeys(names, Spec((rows, pitch_of(columns)), layer.dtype))
    if coupling_of(layer) == "rows":
        specs["statistics"] = Spec((rows, 2), jnp.float32)
    return specs | dict.fromkeys(("mean", "var") * layer.measures, Spec((columns,), jnp.float32))
