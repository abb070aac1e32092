"""Inference: a launch for each layer, or one for all if the network and the batch are small."""

from collections.abc import Sequence

from jax import Array

from .._ffi import Spec, numbered
from . import plans
from .call import Caller, Launch, type_code
from .layers import Layer, Sums, as_factor, options_of
from .tiles import Problem, round_up, shared_layout


def _by_layers(call: Caller, layers: Sequence[Layer], x: Array) -> Array:
    a = as_factor(x, x.dtype)
    for position, layer in enumerate(layers):
        columns, is_last = layer.w.shape[1], position == len(layers) - 1
        sums = Sums.of(call, a, layer.w, columns, layer.coupling, is_raw=position == 0)
        y = Spec((len(a), columns), a.dtype) if is_last else sums.padded
        options = options_of(layer.after) | {"y_pitch": y.shape[1], "y_is_factor": not is_last}
        a = sums.finish("forward", options, layer.vectors, {"y": y})["y"]
    return a


def _by_rows(call: Caller, layers: Sequence[Layer], x: Array) -> Array:
    operands = [{"w": layer.w} | layer.vectors for layer in layers]
    specs = [
        options_of(layer.after)
        | dict(zip(("depth", "columns"), layer.w.shape, strict=True))
        | {name: f"{name}{i}" for name in operands[i]}
        for i, layer in enumerate(layers)
    ]
    # The row comes first in shared memory, and then a quad of sums for each thread.
    threads, row = plans.WHOLE_ROW_THREADS, round_up(4 * max(len(layer.w) for layer in layers), 16)
    offsets, shared_bytes = shared_layout(row, row + 16 * threads, 0, threads)
    chain = {"x": "x", "y": "y", "layer_count": len(layers), "layers": specs}
    return call(
        "whole_rows",
        {"type": type_code(x.dtype), **offsets, "chain": chain},
        Launch(len(x), threads, shared_bytes, 1),
        {"x": x} | numbered(operands),
        {"y": Spec((len(x), layers[-1].w.shape[1]), x.dtype)},
    )["y"]


def infer(call: Caller, layers: Sequence[Layer], x: Array) -> Array:
    rows = x.reshape(-1, x.shape[-1])
    problems = [
        Problem(
            len(rows), layer.w.shape[1], len(layer.w), x.dtype.itemsize, layer.coupling, call.groups
        )
        for layer in layers
    ]
    run = _by_rows if plans.takes_whole_rows(call.device.gpu, problems) else _by_layers
    return run(call, layers, rows).reshape(*x.shape[:-1], -1)
