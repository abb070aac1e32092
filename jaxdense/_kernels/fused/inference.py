"""Inference: a launch for each layer, or for a few rows one for each large layer."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from ..._primitive import Arrays, Op
from ..layers import FusedLayer
from . import narrow, passes, plans
from .call import Caller, Launch, Result, type_code
from .layers import as_first_factor, coupling_of, problems_of
from .tiles import ceil_div, round_up, shared_layout

# The default of XLA's flag ``xla_gpu_graph_min_graph_size``.
_LEAST_IN_A_GRAPH = 5


def _some_rows(
    call: Caller, layers: Sequence[FusedLayer], x: Array, dtype: Any, width: int, given: bool
) -> Array:
    """One launch, with `width` columns of the last layer to a block.

    If `given`, `x` is the first layer's sums. The result is the last one's if it leaves them.
    """
    specs = [
        layer.after.options | layer.operands | {"depth": len(layer.w), "columns": layer.w.shape[1]}
        for layer in layers
    ]
    if given:
        del specs[0]["w"], specs[0]["depth"]
    columns, leaves_sums = layers[-1].w.shape[1], _leaves_sums(layers[-1], width)
    slices = ceil_div(columns, width)
    # The row comes first in shared memory, and then a quad of sums for each thread.
    threads, row = plans.WHOLE_ROW_THREADS, round_up(4 * max(len(layer.w) for layer in layers), 16)
    offsets, shared_bytes = shared_layout(row, row + 16 * threads, 0, threads)
    y = Result((len(x), columns), jnp.float32 if leaves_sums else dtype)
    chain = {"x": x, "y": y, "layer_count": len(layers), "layers": specs}
    chain |= {"slices": slices, "slice_columns": width, "leaves_sums": leaves_sums}
    spec = {"type": type_code(dtype), **offsets, "chain": chain}
    return call("whole_rows", spec, Launch(len(x) * slices, threads, shared_bytes, 1))[y]


def _leaves_sums(layer: FusedLayer, width: int) -> bool:
    return width < layer.w.shape[1] and coupling_of(layer) == "rows"


def _by_rows(
    call: Caller, layers: Sequence[FusedLayer], x: Array, widths: Sequence[int]
) -> tuple[Array, int]:
    """The outputs, and how many launches they take."""
    dtype, first, given, launches = x.dtype, 0, False, 0
    for position, (layer, width) in enumerate(zip(layers, widths, strict=True)):
        if width < layer.w.shape[1] or position == len(layers) - 1:
            x = _some_rows(call, layers[first : position + 1], x, dtype, width, given)
            given = _leaves_sums(layer, width)
            first, launches = position + (not given), launches + 1
    y = _some_rows(call, layers[-1:], x, dtype, x.shape[1], True) if given else x
    return y, launches + given


@dataclasses.dataclass(frozen=True)
class _Idle(Op):
    target = "idle"
    overwrites = ("y",)

    def reference(self, y: Array) -> Arrays:
        return {"new_y": y}


def _enough_for_a_graph(y: Array, launches: int) -> Array:
    """Without a CUDA graph, a loop waits for the host, which takes longer than these kernels."""
    for _ in range(_LEAST_IN_A_GRAPH - launches - 1):  # the loop's counter is one
        y = _Idle()(y=y)["new_y"]
    return y


def infer(call: Caller, layers: Sequence[FusedLayer], x: Array) -> Array:
    rows, gpu = x.reshape(-1, x.shape[-1]), call.device.gpu
    problems = problems_of(call, layers, len(rows))
    if narrow.infers_sooner(call, layers, x):
        return _enough_for_a_graph(narrow.forward(call, layers, x, {}), 1)
    rows = rows.astype(layers[0].dtype)
    if narrow.may_take_rows(layers) and plans.takes_whole_rows(gpu, problems):
        y, launches = _by_rows(call, layers, rows, plans.slices_of_rows(gpu, problems))
    else:
        a = as_first_factor(rows, rows.dtype)
        y = passes.there(call, layers, len(layers), a, {}, saves=False)[-1]["y"]
        launches = sum(not layer.link.is_side for layer in layers)
    return _enough_for_a_graph(y, launches).reshape(*x.shape[:-1], -1)
