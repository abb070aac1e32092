"""Single ops in PyTorch: the forward and the backward pass together."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from .harness import Runner, burst, busy_seconds
from .op_rows import CELLS, Row
from .with_torch import DEVICE, wait

# Otherwise a bfloat16 RNN's weights stay apart, and cuDNN has to gather them in every call.
torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)


def _function(op: str) -> Callable[..., Any]:
    """A norm works in float32, the type of its scale."""

    def layer_norm(x: Any, scale: Any, bias: Any) -> Any:
        return functional.layer_norm(x.float(), scale.shape, scale, bias, 1e-6).to(x.dtype)

    def rms_norm(x: Any, scale: Any) -> Any:
        return functional.rms_norm(x.float(), scale.shape, scale, 1e-6).to(x.dtype)

    def after_adding(norm: Any, x: Any, residual: Any, *vectors: Any) -> Any:
        total = x + residual
        return norm(total, *vectors), total

    def conv(x: Any, w: Any, padding: int, strides: int = 1, groups: int = 1) -> Any:
        return functional.conv2d(x, w, None, strides, padding, 1, groups)

    return {
        "add_layer_norm": functools.partial(after_adding, layer_norm),
        "add_rms_norm": functools.partial(after_adding, rms_norm),
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "cross_entropy": lambda logits, labels: functional.cross_entropy(logits.float(), labels),
        "matmul": torch.matmul,
        "max_pool": lambda x, window: functional.max_pool2d(x, window),
        **locals(),
    }[op]


def _busy_clock(runner: Runner, calls: int) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        burst(runner, calls)
    on_gpu = (e.time_range for e in profile.events() if e.device_type.name == "CUDA")
    return busy_seconds([(span.start / 1e6, span.end / 1e6) for span in on_gpu]) / calls


def _runner(row: Row, function: Callable[[], Any], leaves: list[Any]) -> Runner:
    if row.backward:
        results = function()
        cotangents = [
            torch.randn_like(r) for r in (results if isinstance(results, tuple) else [results])
        ]
        runner = Runner(lambda: torch.autograd.grad(function(), leaves, cotangents), wait)
    else:
        runner = Runner(torch.inference_mode()(function), wait)
    clock = functools.partial(_busy_clock, runner) if DEVICE == "cuda" else None
    return dataclasses.replace(runner, clock=clock)


def in_torch(row: Row) -> Runner:
    """On a GPU, recurrent networks are cuDNN's, and the rest is compiled."""
    leaves = [
        0.1 * torch.randn(shape, dtype=getattr(torch, dtype), device=DEVICE)
        for shape, dtype in row.typed_shapes
    ]
    if leaves[0].ndim == 4:  # PyTorch's axes, with the channels last in memory, its faster layout
        orders = (0, 3, 1, 2), (3, 2, 0, 1)
        leaves = [
            t.permute(o).contiguous(memory_format=torch.channels_last)
            for t, o in zip(leaves, orders, strict=False)
        ]
    leaves = [leaf.requires_grad_() for leaf in leaves]
    if row.op in CELLS:
        net = getattr(torch.nn, row.op.upper())(row.shapes[0][-1], row.hidden, batch_first=True)
        net.to(DEVICE, leaves[0].dtype)
        return _runner(row, lambda: net(leaves[0])[0], [*leaves, *net.parameters()])
    function, options = _function(row.op), dict(row.options)
    if row.op == "cross_entropy":
        options["labels"] = torch.from_numpy(row.labels()).to(DEVICE, torch.int64)
    if DEVICE == "cuda":
        torch.compiler.reset()  # it would stop compiling a function after a few shapes
        function = torch.compile(function, dynamic=False)
    return _runner(row, lambda: function(*leaves, **options), leaves)
